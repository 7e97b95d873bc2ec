"""Answers an outside simulator with policies, and records it."""

import itertools
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from marl_wrappers.core.errors import WorkerError
from marl_wrappers.core.nests import take
from marl_wrappers.core.reading import reader_for
from marl_wrappers.core.types import Agent
from marl_wrappers.rollouts.external.mailbox import Call, Reply
from marl_wrappers.rollouts.external.simulator import ExternalMultiAgentEnv, mailbox_of
from marl_wrappers.rollouts.fragments import Fragments
from marl_wrappers.rollouts.pairing import AgentTimesteps, timesteps_spec
from marl_wrappers.rollouts.policies import Decisions, PolicyCaller, policy_names

_Rows = list[tuple[Call, Agent]]


class SimulatorServer:
    def __init__(
        self,
        simulator: ExternalMultiAgentEnv,
        callers: Mapping[str, PolicyCaller],
        fragments: Fragments,
        first_episode: int,
        timeout: float | None,
    ) -> None:
        self._simulator = simulator
        self._mailbox = mailbox_of(simulator)
        self._callers = callers
        self._fragments = fragments
        self._first_episode = first_episode
        self._timeout = timeout and min(timeout, threading.TIMEOUT_MAX)
        self._names = policy_names(self._mailbox.layout, callers)
        self._readers = {n: reader_for(timesteps_spec(c.group)[:-1]) for n, c in callers.items()}
        self._action_readers = {n: reader_for(c.group.action_spec) for n, c in callers.items()}
        self._thread = threading.Thread(target=self._run, name="simulator", daemon=True)
        self._inbox: list[Call | BaseException | None] = []
        self._outbox: dict[Reply, dict[Agent, Any]] = {}
        self._asking: list[Call] = []
        self._questions: dict[str, tuple[_Rows, AgentTimesteps]] = {}
        self._returned = False
        self._failure: BaseException | None = None

    def _run(self) -> None:
        try:
            self._simulator.run()
            for episode_id in self._mailbox.open_ids():
                self._mailbox.end(episode_id, {}, truncated=True)
        except BaseException as error:
            error.add_note(f"Raised in {type(self._simulator).__name__}.run().")
            self._mailbox.calls.put(error)
        else:
            self._mailbox.calls.put(None)

    def advance(self) -> bool:
        """Answers the waiting calls and records the next ones. Returns whether more can follow."""
        self._start()
        if self._failure is not None:
            raise self._failure
        if self._returned:
            return False
        self._send()
        self._completely(self._answer)
        self._send()
        self._receive()
        self._completely(self._read_inbox)
        self._send()
        return True

    def _completely(self, change: Callable[[], None]) -> None:
        """After an interrupt nothing has changed, so the next `advance` can do it all again."""
        before = self._fragments.savepoint(self)
        try:
            change()
        except BaseException:
            before.restore()
            raise

    def _send(self) -> None:
        for reply, actions in self._outbox.items():
            reply.put(actions)
        self._outbox = {}

    def _read_inbox(self) -> None:
        for message in self._inbox:
            if message is None:
                self._returned = True
            elif isinstance(message, BaseException):
                self._failure = self._failure or message
        calls = [message for message in self._inbox if isinstance(message, Call)]
        self._inbox = []
        told = [call for call in calls if call.actions is not None]
        for name, (rows, _) in self._record(told).items():
            logged = [(c.actions or {})[agent] for c, agent in rows if c.training and not c.ended]
            if logged:
                actions = self._action_readers[name].many(logged, (len(logged),))
                self._fragments.pairings[name].decisions.append(Decisions(actions, None))
        self._outbox = {call.reply: {} for call in told}
        # These are answered by the next call, so after a full batch by the next policies.
        self._asking = [call for call in calls if call.actions is None]
        self._questions = self._record(self._asking)

    def _start(self) -> None:
        if self._mailbox.thread is None:
            self._mailbox.thread = self._thread
        if self._mailbox.thread is not self._thread:
            raise ValueError("Another worker runs this simulator. Let the factory make a new one.")
        if self._thread.ident is None:
            self._thread.start()

    def _receive(self) -> None:
        """Waits for one message, and takes all others that have come."""
        calls = self._mailbox.calls
        # With `extend` and `map`, no Python code runs that could be interrupted holding a message.
        try:
            if not self._inbox:
                self._inbox.extend(map(calls.get, [True], [self._timeout]))
        except queue.Empty:
            raise WorkerError(
                f"The simulator has been silent for {self._timeout} seconds: it has not called "
                "get_action(), log_action() or end_episode(). Call sample() again to wait longer, "
                "or raise the worker's timeout."
            ) from None
        self._inbox.extend(map(calls.get, itertools.repeat(False, calls.qsize())))

    def _record(self, calls: list[Call]) -> dict[str, tuple[_Rows, AgentTimesteps]]:
        fragments = self._fragments
        members: dict[str, _Rows] = {}
        for call in calls:
            for agent in call.timesteps:
                members.setdefault(self._names[agent], []).append((call, agent))
            if call.training:
                fragments.count(call.gained[fragments.by_agent_steps])
                if episode := call.ended:
                    length = episode.rows if fragments.by_agent_steps else episode.steps
                    fragments.end([self._first_episode + episode.number], length)
        recorded = {}
        for name, rows in members.items():
            values = [call.timesteps[agent][:-1] for call, agent in rows]
            seen = AgentTimesteps(*self._readers[name].many(values, (len(rows),)), state=None)  # type: ignore[misc]
            seen.episode_id[:] += self._first_episode
            if (training := _training(seen, rows)) is not None:
                fragments.pairings[name].timesteps.append(training)
            recorded[name] = rows, seen
        return recorded

    def _answer(self) -> None:
        decided = {}
        for name, (_, seen) in self._questions.items():
            caller = self._callers[name]
            decided[name] = caller(seen.observation, seen.legal_actions, seen.agent_index)
            self._fragments.pairings[name].admit(decided[name].columns)
        replies = {call.reply: dict.fromkeys(call.timesteps) for call in self._asking}
        for name, (rows, _) in self._questions.items():
            if (training := _training(decided[name], rows)) is not None:
                self._fragments.pairings[name].decisions.append(training)
            actions = self._callers[name].group.checker.for_backends(decided[name].action, 1)
            for (call, agent), action in zip(rows, actions, strict=True):
                replies[call.reply][agent] = action
        self._outbox = replies
        self._asking = []
        self._questions = {}


def _training(values: Any, rows: _Rows) -> Any:
    """The rows that belong in batches, or None if none does."""
    kept = [call.training for call, _ in rows]
    if all(kept):
        return values
    return take(values, np.array(kept)) if any(kept) else None

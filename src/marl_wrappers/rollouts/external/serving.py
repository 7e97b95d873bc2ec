"""Answers an outside simulator with policies, and records it."""

import itertools
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from marl_wrappers.arrays.errors import WorkerError
from marl_wrappers.arrays.nests import map_leaves, take
from marl_wrappers.arrays.reading import reader_for
from marl_wrappers.core.types import Agent
from marl_wrappers.rollouts.external.mailbox import Call, Reply
from marl_wrappers.rollouts.external.simulator import ExternalMultiAgentEnv, mailbox_of
from marl_wrappers.rollouts.fragments import Fragments
from marl_wrappers.rollouts.memories import Memories
from marl_wrappers.rollouts.pairing import AgentTimesteps, timesteps_spec
from marl_wrappers.rollouts.policies import Decisions
from marl_wrappers.rollouts.roster import Roster
from marl_wrappers.rollouts.sheet import Sheet

_Rows = list[tuple[Call, Agent]]


class SimulatorServer:
    def __init__(
        self,
        simulator: ExternalMultiAgentEnv,
        roster: Roster,
        fragments: Fragments,
        first_episode: int,
        timeout: float | None,
    ) -> None:
        self._simulator = simulator
        self._mailbox = mailbox_of(simulator)
        self._roster = roster
        self._fragments = fragments
        self._first_episode = first_episode
        self._timeout = timeout and min(timeout, threading.TIMEOUT_MAX)
        groups = roster.layout.groups.values()
        self._readers = {group: reader_for(timesteps_spec(group)[:-1]) for group in groups}
        self._action_readers = {group: reader_for(group.action_spec) for group in groups}
        self._memories = Memories(len(roster.layout.agents), 1)
        self._line_ups: dict[int, np.ndarray] = {}
        """By `env_index`, that of the latest episode in which a policy took a context."""
        self._answered: list[Sheet] = []
        self._thread = threading.Thread(target=self._run, name="simulator", daemon=True)
        self._inbox: list[Call | BaseException | None] = []
        self._outbox: dict[Reply, dict[Agent, Any]] = {}
        self._asking: list[Call] = []
        self._questions: dict[int, tuple[_Rows, AgentTimesteps]] = {}
        self._returned = False
        self._failure: BaseException | None = None

    def _run(self) -> None:
        try:
            self._simulator.run()
            self._mailbox.truncate_open_episodes()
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

    def forget_memories(self, policies: list[int]) -> None:
        self._send()  # or memories that an interrupt has held up would come back
        for env, line_up in self._line_ups.items():
            agents = np.flatnonzero(np.isin(line_up, policies))
            self._memories.forget(self._memories.slots(np.array(env), agents))

    def _completely(self, change: Callable[[], None]) -> None:
        """After an interrupt nothing has changed, so the next `advance` can do it all again."""
        before = self._fragments.savepoint(self)
        try:
            change()
        except BaseException:
            before.restore()
            raise

    def _send(self) -> None:
        for sheet in self._answered:
            sheet.keep_memories()
        self._answered = []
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
        for policy, (rows, _) in self._record(told).items():
            logged = [
                (call.actions or {})[agent]
                for call, agent in rows
                if call.episode.training and not call.ending
            ]
            if logged and self._roster.recorded[policy]:
                pairing = self._fragments.pairing(policy)
                actions = self._action_readers[pairing.group].many(logged, (len(logged),))
                pairing.decisions.append(Decisions(actions, None))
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

    def _record(self, calls: list[Call]) -> dict[int, tuple[_Rows, AgentTimesteps]]:
        fragments = self._fragments
        members: dict[int, _Rows] = {}
        for call in calls:
            episode = call.episode
            episode_id = self._first_episode + episode.number
            if episode.line_up is None:  # it outlasts an interrupt, so it is asked for once
                episode.line_up = self._roster.line_up(episode_id)
            for agent, timestep in call.timesteps.items():
                policy = episode.line_up.item(timestep.agent_index)
                members.setdefault(policy, []).append((call, agent))
            if episode.training:
                fragments.count(call.gained[fragments.by_agent_steps])
                if call.ending:
                    length = episode.rows if fragments.by_agent_steps else episode.steps
                    fragments.end(np.array([episode_id]), episode.line_up[None], length)
        recorded = {}
        for policy, rows in members.items():
            values = [call.timesteps[agent][:-1] for call, agent in rows]
            reader = self._readers[self._roster.callers[policy].group]
            seen = AgentTimesteps(*reader.many(values, (len(rows),)), state=None)  # type: ignore[misc]
            seen.episode_id[:] += self._first_episode
            paid = np.array([call.rewards[agent] for call, agent in rows])
            if (training := _training((seen, paid), rows)) is not None:
                fragments.record(policy, policy, *training)
            recorded[policy] = rows, seen
        return recorded

    def _answer(self) -> None:
        replies = {call.reply: dict.fromkeys(call.timesteps) for call in self._asking}
        for policy, (rows, seen) in self._questions.items():
            decisions = self._decide(policy, rows, seen)
            if self._roster.recorded[policy]:
                pairing = self._fragments.pairing(policy)
                pairing.admit(decisions.columns)
                if (training := _training(decisions, rows)) is not None:
                    pairing.decisions.append(training)
            actions = self._roster.callers[policy].group.checker.for_backends(decisions.action, 1)
            for (call, agent), action in zip(rows, actions, strict=True):
                replies[call.reply][agent] = action
        self._outbox = replies
        self._asking = []
        self._questions = {}

    def _decide(self, policy: int, rows: _Rows, seen: AgentTimesteps) -> Decisions:
        caller = self._roster.callers[policy]
        context = None
        if caller.takes_context:
            envs = np.array([call.episode.env_index for call, _ in rows], np.int64)
            self._memories.reserve(int(envs.max()) + 1)
            for call, _ in rows:
                assert call.episode.line_up is not None
                self._line_ups[call.episode.env_index] = call.episode.line_up
            context = seen.context(envs, np.arange(len(rows)))
        observation = map_leaves(np.array, seen.observation)
        sheet = Sheet(observation, seen.legal_actions, seen.agent_index, context, self._memories)
        self._answered.append(sheet)
        return sheet.ask_alone(caller)


def _training(values: Any, rows: _Rows) -> Any:
    """The rows that belong in batches, or None if none does."""
    kept = [call.episode.training for call, _ in rows]
    if all(kept):
        return values
    return take(values, np.array(kept)) if any(kept) else None

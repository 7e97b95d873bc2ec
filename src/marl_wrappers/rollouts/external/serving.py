"""Answers an outside simulator with policies, and records it."""

import threading
import time
from typing import Any

import numpy as np

from marl_wrappers.arrays.errors import WorkerError
from marl_wrappers.arrays.reading import reader_for
from marl_wrappers.core.layout import Group
from marl_wrappers.core.types import Agent
from marl_wrappers.rollouts.asking import AgentTimesteps, Answer
from marl_wrappers.rollouts.batch_size import BatchSize
from marl_wrappers.rollouts.external.mailbox import Call
from marl_wrappers.rollouts.external.simulator import ExternalMultiAgentEnv, mailbox_of
from marl_wrappers.rollouts.recorder import Outcomes, Receipt
from marl_wrappers.rollouts.roster import Roster
from marl_wrappers.rollouts.sampler import Sampler

_LOOK_SECONDS = 0.1
"""How long one wait for the simulator lasts, and so how long Ctrl-C may have to wait."""

_Entries = list[tuple[Call, Agent]]


class SimulatorSampler(Sampler):
    """Runs the simulator in a thread, and serves its calls in rounds.

    A round records the calls that have come. Those that ask for actions are answered in the next
    round, so after a full batch by the policies that are set by then.
    """

    def __init__(
        self,
        simulator: ExternalMultiAgentEnv,
        size: BatchSize,
        roster: Roster,
        worker_index: int,
        timeout: float | None,
    ) -> None:
        super().__init__(size, roster, worker_index)
        self._simulator = simulator
        self._mailbox = mailbox_of(simulator)
        self._timeout = timeout
        self._silent_seconds = 0.0
        kinds = set(roster.kinds.values())
        self._action_readers = {kind: reader_for(kind.action_spec) for kind in kinds}
        self._thread = threading.Thread(target=self._run, name="simulator", daemon=True)
        self._unanswered: list[tuple[_Entries, AgentTimesteps, Receipt]] = []

    def advance(self) -> None:
        if self._recording:
            raise RuntimeError(
                "An earlier sample() was interrupted while it recorded a call of the simulator, "
                "so its episodes cannot go on. Make a new worker."
            )
        if self._recorder.may_be_full:
            self._cut()
            return
        self._start()
        messages = self._mailbox.messages
        if messages and not isinstance(ending := messages[0], Call):  # which stays there
            if ending is not None:
                raise ending
            self._cut_last_batch()
            return
        self._answer()
        self._wait_a_little()
        self._read_calls()

    def _run(self) -> None:
        try:
            self._simulator.run()
            self._mailbox.truncate_open_episodes()
        except BaseException as error:
            error.add_note(f"Raised in {type(self._simulator).__name__}.run().")
            self._mailbox.send(error)
        else:
            self._mailbox.send(None)

    def _start(self) -> None:
        if self._mailbox.thread is None:
            self._mailbox.thread = self._thread
        if self._mailbox.thread is not self._thread:
            raise ValueError("Another worker runs this simulator. Let the factory make a new one.")
        if self._thread.ident is None:
            self._thread.start()

    def _cut_last_batch(self) -> None:
        self._cut(short=True)
        if not self.ready:
            raise WorkerError(
                "The simulator's run() has returned, and has left no more rows. Make a new worker, "
                "or let run() loop for ever."
            )

    def _wait_a_little(self) -> None:
        started = time.monotonic()
        if self._mailbox.wait_for_message(_LOOK_SECONDS):
            self._silent_seconds = 0
            return
        self._silent_seconds += time.monotonic() - started
        if self._timeout is not None and self._silent_seconds >= self._timeout:
            self._silent_seconds = 0
            raise WorkerError(
                f"The simulator has been silent for {self._timeout} seconds: it has not called "
                "get_action(), log_action() or end_episode(). Call sample() again to wait longer, "
                "or raise the worker's timeout."
            )

    def _next_round(self) -> list[Call]:
        """The oldest calls that can be recorded together."""
        calls = []
        asked_for: dict[int, set[Agent]] = {}
        for call in self._mailbox.messages.copy():
            if not isinstance(call, Call):
                break
            # Threads may share an episode. What follows a question must wait for its answer.
            waiting = asked_for.setdefault(call.episode.env_index, set())
            if waiting and (call.actions is not None or not waiting.isdisjoint(call.sightings)):
                break
            if call.actions is None:
                waiting.update(call.sightings)
            calls.append(call)
        return calls

    def _read_calls(self) -> None:
        calls = self._next_round()
        episodes = self._recorder.episodes
        episodes.draw_line_ups(self._id_of(call) for call in calls if call.starts_episode)
        self._recording = True
        for call in calls:
            self._mailbox.messages.popleft()
            if call.starts_episode:
                env = call.episode.env_index
                self._reserve(env + 1)
                episodes.start(np.array([env]), range(self._id_of(call), self._id_of(call) + 1))
            if call.actions is not None:
                self._record_told(call, call.actions)
                call.replies.put({})
        self._unanswered = self._observe([call for call in calls if call.actions is None])
        self._recording = False

    def _id_of(self, call: Call) -> int:
        return self._first_episode + call.episode.number

    def _record_told(self, call: Call, actions: dict[Agent, Any]) -> None:
        """Records a call that needs no policy: logged actions, or the end of an episode."""
        if not call.episode.training:
            return
        for entries, timesteps, receipt in self._observe([call]):
            if not call.ending:
                logged = [actions[agent] for _, agent in entries]
                stacked = self._action_readers[timesteps.kind].many(logged, (len(logged),))
                self._recorder.act(receipt, Answer(timesteps, stacked, replies=[]))
        if call.ending:
            self._recorder.end(np.array([call.episode.env_index]))

    def _observe(self, calls: list[Call]) -> list[tuple[_Entries, AgentTimesteps, Receipt]]:
        """Records the timesteps of some calls, and returns them by kind."""
        seats = self.roster.layout.seats
        by_kind: dict[Group, _Entries] = {}
        for call in calls:
            if call.episode.training:
                self._recorder.count(call.new_steps)
            for agent in call.sightings:
                by_kind.setdefault(self.roster.kinds[seats[agent].group], []).append((call, agent))
        observed = []
        for kind, entries in by_kind.items():
            timesteps, outcomes = self._stacked(kind, entries)
            training = np.array([call.episode.training for call, _ in entries])
            receipt = self._recorder.observe(timesteps, outcomes, wanted=training)
            observed.append((entries, timesteps, receipt))
        return observed

    def _stacked(self, kind: Group, entries: _Entries) -> tuple[AgentTimesteps, Outcomes]:
        count = (len(entries),)
        seats = self.roster.layout.seats
        views, rewards, terminated, steps = zip(
            *(call.sightings[agent] for call, agent in entries), strict=True
        )
        envs = np.array([call.episode.env_index for call, _ in entries], np.int64)
        agents = np.array([seats[agent].number for _, agent in entries], np.int64)
        episodes = self._recorder.episodes.latest
        outcomes = Outcomes(
            reward=np.array(rewards, np.float32),
            raw_reward=np.array(rewards, np.float64),
            discount=1 - np.array(terminated, np.float32),
            step=np.array(steps, np.int64),
        )
        timesteps = AgentTimesteps(
            kind=kind,
            observation=kind.observation_reader.many([view.observation for view in views], count),
            legal_actions=kind.mask_reader.many([view.legal_actions for view in views], count),
            terminal=np.array([call.ending for call, _ in entries]),
            first=outcomes.step < 0,
            env_index=envs,
            agent_index=agents,
            slots=envs * len(seats) + agents,
            episode_id=episodes.ids[envs],
            t=np.array([call.t for call, _ in entries], np.int64),
            policy=episodes.line_ups[envs, agents],
            state=None,
        )
        return timesteps, outcomes

    def _answer(self) -> None:
        answers = self._ask([timesteps for _, timesteps, _ in self._unanswered])
        self._recording = True
        replies = {}
        for (entries, timesteps, receipt), answer in zip(self._unanswered, answers, strict=True):
            self._recorder.act(receipt, answer)
            self._memories.keep(answer, self.roster.callers)
            actions = timesteps.kind.checker.for_backends(answer.actions, 1)
            for (call, agent), action in zip(entries, actions, strict=True):
                if call.replies not in replies:
                    replies[call.replies] = dict.fromkeys(call.sightings)
                replies[call.replies][agent] = action
        for waiting, by_agent in replies.items():
            waiting.put(by_agent)
        self._unanswered = []
        self._recording = False

"""What playing a vector and serving an outside simulator have in common."""

import abc
import uuid
from collections.abc import Sequence

import numpy as np

from marl_wrappers.batches.episode_ids import EPISODES_PER_WORKER
from marl_wrappers.batches.sample_batch import SampleBatch
from marl_wrappers.rollouts.asking import AgentTimesteps, Answer, Memories, ask
from marl_wrappers.rollouts.batch_size import BatchSize
from marl_wrappers.rollouts.policy import Policies
from marl_wrappers.rollouts.recorder import Recorder
from marl_wrappers.rollouts.roster import Roster


class Sampler(abc.ABC):
    """Lets a roster's policies play, step by step, and feeds a recorder.

    Users' code runs only while the recorder is whole, so its errors lose no row. While the recorder
    changes, `_recording` is True. If something strikes just then, as a second Ctrl-C may, it stays
    True, and nothing in that recorder is trusted again.

    Attributes:
        ready: A batch that is full, until someone takes it. So no interrupt finds it in no place.
    """

    def __init__(
        self, size: BatchSize, roster: Roster, worker_index: int, info_keys: Sequence[str] = ()
    ) -> None:
        self.roster = roster
        self._size = size
        self._first_episode = worker_index * EPISODES_PER_WORKER
        self._workers = {uuid.uuid4().hex: worker_index}
        self._recorder = Recorder(size, roster, self._workers, info_keys)
        self._memories = Memories(len(roster.layout.agents), 0)
        self._recording = False
        self.ready: list[SampleBatch] = []

    @abc.abstractmethod
    def advance(self) -> None:
        """Makes a batch `ready` if one is full. Otherwise it plays one step, or waits a little."""

    def next_batch(self) -> SampleBatch:
        while not self.ready:
            self.advance()
        return self.ready.pop()

    def set_policies(self, policies: Policies) -> None:
        if forgetful := self.roster.set_policies(policies):
            line_ups = self._recorder.episodes.latest.line_ups
            self._memories.forget(np.flatnonzero(np.isin(line_ups, forgetful)))

    def resize(self, length: int) -> None:
        """Sets the length of the batches to come."""
        self._size = self._size._replace(length=length)
        self._size.check(self.roster)
        self._recorder.resize(self._size)

    def _reserve(self, num_envs: int) -> None:
        self._recorder.reserve(num_envs)
        self._memories.reserve(len(self._recorder.episodes.under_way))

    def _ask(self, timesteps: Sequence[AgentTimesteps]) -> list[Answer]:
        memories = self._memories if self.roster.takes_context else None
        answers = ask(timesteps, self.roster.callers, memories)
        for answer in answers:
            self._recorder.admit(answer)
        return answers

    def _cut(self, short: bool = False) -> None:
        self._recording = True
        if (batch := self._recorder.cut(short)) is not None:
            self.ready.append(batch)
        self._recording = False

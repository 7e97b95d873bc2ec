"""Holds what has been recorded, and decides which rows make up the next batch."""

import uuid
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from marl_wrappers.arrays.errors import WorkerError, suggest, whole_number
from marl_wrappers.arrays.nests import take_rows
from marl_wrappers.arrays.sizes import bytes_of, check_size
from marl_wrappers.batches.sample_batch import SampleBatch, batch_from
from marl_wrappers.batches.storage import BatchParts
from marl_wrappers.core.rows import places_by_value
from marl_wrappers.rollouts.ledger import Ledger
from marl_wrappers.rollouts.pairing import (
    AgentTimesteps,
    BatchedPairing,
    RowPairing,
    joined_timesteps,
    narrowed,
    timesteps_spec,
)
from marl_wrappers.rollouts.roster import Roster
from marl_wrappers.rollouts.savepoint import Savepoint

BatchMode: TypeAlias = Literal["truncate_episodes", "complete_episodes"]
StepUnit: TypeAlias = Literal["env_steps", "agent_steps"]

_UNRECORDED = -1
"""Stands for all policies that give no rows. Their steps count all the same."""


class FragmentSize(NamedTuple):
    length: int
    whole_episodes: bool = False
    by_agent_steps: bool = False

    @classmethod
    def of(cls, length: int, batch_mode: BatchMode, count_steps_by: StepUnit) -> "FragmentSize":
        return cls(
            whole_number("rollout_fragment_length", length),
            _is_second("batch_mode", batch_mode, get_args(BatchMode)),
            _is_second("count_steps_by", count_steps_by, get_args(StepUnit)),
        )

    def check(self, roster: Roster) -> None:
        """Refuses too large a batch. It counts on every agent that may give rows being in play."""
        layout = roster.layout
        row_bytes = {}
        for name, group in layout.groups.items():
            timestep = timesteps_spec(group, layout.state_space)
            row_bytes[name] = 2 * bytes_of(timestep) + bytes_of(group.action_spec)
        rows = [
            row_bytes[seat.group]
            for seat in layout.seats.values()
            if roster.fixed is None or roster.recorded[roster.fixed[seat.number]]
        ]
        one_row_each = self.by_agent_steps or layout.sequential
        check_size(
            f"A batch with rollout_fragment_length={self.length}",
            self.length * (max(rows) if one_row_each else sum(rows)),
            "Take several shorter batches. In collect, lower steps.",
        )


def _is_second(name: str, value: str, choices: tuple[str, ...]) -> bool:
    if value not in choices:
        raise ValueError(
            f"{name} must be {choices[0]!r} or {choices[1]!r}, not {value!r}."
            + suggest(str(value), choices)
        )
    return value == choices[1]


class _Entry(NamedTuple):
    """The timesteps of one step that have equal spaces."""

    kind: int
    policy: int | np.ndarray
    timesteps: AgentTimesteps
    raw_reward: np.ndarray


class Fragments:
    """Counts what it holds, and cuts batches from that. A surplus opens the next batch.

    Timesteps are divided among the policies only when a batch is cut, so that a step costs little
    for each policy.
    """

    def __init__(self, size: FragmentSize, roster: Roster, worker_index: int = 0) -> None:
        self._workers = {uuid.uuid4().hex: worker_index}
        self._length, self._whole_episodes, self.by_agent_steps = size
        self._roster = roster
        self._records_all = roster.record is None
        self._entries: list[_Entry] = []
        self._pairings: dict[int, RowPairing] = {}
        self._unrecorded = BatchedPairing()
        self._ledger = Ledger(roster.layout.agents)
        self._available = 0
        self._counted = -1
        """The latest step that a batch has counted. Further rows of it add no environment step."""

    def next_batch(self, advance: Callable[[], bool]) -> SampleBatch:
        """Calls `advance` until a batch is full or it says that no more can follow."""
        while True:
            more = True
            while more and self._available < self._length:
                more = advance()
            uncut = self.savepoint()
            try:
                if (batch := self._cut(short=not more)) is not None:
                    return batch
            except BaseException:  # the caller has not got these rows
                uncut.restore()
                raise
            if not more:
                raise WorkerError(
                    "The simulator's run() has returned, and has left no more rows. Make a new "
                    "worker, or let run() loop for ever."
                )

    def savepoint(self, *others: object) -> Savepoint:
        return Savepoint(self, self._ledger, self._unrecorded, *self._pairings.values(), *others)

    def pairing(self, policy: int) -> RowPairing:
        """That of a policy which gives rows."""
        caller = self._roster.callers[policy]
        pairing = self._pairings.get(policy)
        if pairing is None or pairing.group is not caller.group:  # its first seat sets its group
            pairing = RowPairing(caller.name, caller.group, self._roster.layout.state_space)
            self._pairings = self._pairings | {policy: pairing}
        return pairing

    def record(
        self, kind: int, policy: int | np.ndarray, timesteps: AgentTimesteps, raw_reward: np.ndarray
    ) -> None:
        """Takes one or more timesteps. Within a `kind`, `policy` is always one number or never."""
        if self._records_all or (recorded := self._roster.recorded[policy]).all():
            self._entries.append(_Entry(kind, policy, timesteps, raw_reward))
            return
        others = (timesteps._replace(observation=(), legal_actions=(), state=None), raw_reward)
        if recorded.any():
            own = take_rows((policy, timesteps, raw_reward), recorded.nonzero()[0])
            self._entries.append(_Entry(kind, *own))
            others = take_rows(others, (~recorded).nonzero()[0])
        self._entries.append(_Entry(_UNRECORDED, _UNRECORDED, *others))

    def count(self, length: int) -> None:
        """Notes steps whose outcomes have been recorded. Too high a count only costs time."""
        if not self._whole_episodes:
            self._available += length

    def end(self, episodes: np.ndarray, line_ups: np.ndarray, length: int) -> None:
        """Notes episodes that have ended, and their summed length."""
        self._ledger.end(episodes, line_ups)
        if self._whole_episodes:
            self._available += length

    def truncate(self, before_step: int) -> None:
        """Forgets later steps, and ends every life at its latest timestep."""
        before = self.savepoint()
        try:
            self._entries = [each for each in self._entries if each.timesteps.step[0] < before_step]
            self._divide_entries()
            for pairing in (self._unrecorded, *self._pairings.values()):
                pairing.truncate(before_step)
        except BaseException:
            before.restore()
            raise

    def _divide_entries(self) -> None:
        if not self._entries:
            return
        by_kind: dict[int, list[_Entry]] = {}
        for entry in self._entries:
            by_kind.setdefault(entry.kind, []).append(entry)
        for entries in by_kind.values():
            _, policies, timesteps, _ = zip(*entries, strict=True)
            if isinstance(only := policies[0], int):
                pairing = self._unrecorded if only == _UNRECORDED else self.pairing(only)
                pairing.timesteps += timesteps
                continue
            self._divide(np.concatenate(policies), timesteps)
        paid = ((s.episode_id, s.agent_index, s.t, reward) for _, _, s, reward in self._entries)
        self._ledger.add(*map(np.concatenate, zip(*paid, strict=True)))
        self._entries = []

    def _divide(self, policies: np.ndarray, timesteps: Sequence[AgentTimesteps]) -> None:
        """What the pairings hold is joined in here, so that they need not copy it all again."""
        present = np.bincount(policies).nonzero()[0].tolist()
        held = [(policy, part) for policy in present for part in self.pairing(policy).timesteps]
        owners = [np.full(len(part.t), policy) for policy, part in held]
        joined = joined_timesteps([*(part for _, part in held), *timesteps])
        for policy, places in places_by_value(narrowed(np.concatenate([*owners, policies]))):
            self.pairing(policy).timesteps = [joined.only(places)]

    def _cut(self, short: bool) -> SampleBatch | None:
        """The next batch, or None if it is not full after all. With `short`, any row will do."""
        self._divide_entries()
        roster = self._roster
        recorded = np.flatnonzero(roster.recorded).tolist()
        pairings = [self.pairing(policy) for policy in recorded]
        found = [pairing.pair() for pairing in pairings]
        num_recorded = sum(len(steps) for steps, _ in found)
        if not roster.recorded.all():
            found.append(self._unrecorded.pair())
        steps, episodes = map(np.concatenate, zip(*found, strict=True))
        rows, env_steps = self._choose(steps, episodes, num_recorded, short)
        if not len(rows):
            return None
        chosen = np.zeros(len(steps), bool)
        chosen[rows] = True
        shares = np.split(chosen, np.cumsum([len(own) for own, _ in found])[:-1])
        if not roster.recorded.all():
            self._unrecorded.forget(shares.pop())
        columns = {
            pairing.name: pairing.remove(share)
            for pairing, share in zip(pairings, shares, strict=True)
        }
        finished = self._ledger.remove(episodes[~chosen], roster.names)
        parts = BatchParts(columns, env_steps, roster.description(), finished, {})
        return batch_from(parts, workers=self._workers)

    def _choose(
        self, steps: np.ndarray, episodes: np.ndarray, num_recorded: int, short: bool
    ) -> tuple[np.ndarray, int]:
        """The next batch's rows, if any, and its environment steps. Recorded rows come first."""
        rows = np.argsort(steps, kind="stable")
        if self._whole_episodes:
            rows = rows[np.isin(episodes[rows], self._ledger.ended())]
        ordered = steps[rows]
        # The first row of each environment step that no earlier batch counted.
        starts = np.flatnonzero(np.diff(np.maximum(ordered, self._counted), prepend=self._counted))
        units = np.flatnonzero(rows < num_recorded) if self.by_agent_steps else starts
        self._available = len(units)
        if not len(rows) or (len(units) < self._length and not short):
            return rows[:0], 0
        if self._whole_episodes:
            self._available = 0
        else:
            if len(units) > self._length:
                rows = rows[: units[self._length]]
            self._available = max(len(units) - self._length, 0)
            self._counted = max(self._counted, ordered[len(rows) - 1])
        return rows, int(np.searchsorted(starts, len(rows)))

"""Decides which of the recorded rows make up the next batch."""

from collections.abc import Iterable, Mapping

import numpy as np

from marl_wrappers.core.errors import suggest, whole_number
from marl_wrappers.rollouts.pairing import BatchedPairing
from marl_wrappers.rollouts.sample_batch import SampleBatch
from marl_wrappers.rollouts.savepoint import Savepoint


def _is_second(name: str, value: str, choices: tuple[str, str]) -> bool:
    if value not in choices:
        raise ValueError(
            f"{name} must be {choices[0]!r} or {choices[1]!r}, not {value!r}."
            + suggest(str(value), choices)
        )
    return value == choices[1]


class Fragments:
    """Counts what the pairings hold, and cuts batches from them. A surplus opens the next batch."""

    def __init__(self, length: int, batch_mode: str, count_steps_by: str) -> None:
        self._length = whole_number("rollout_fragment_length", length)
        modes = ("truncate_episodes", "complete_episodes")
        units = ("env_steps", "agent_steps")
        self._whole_episodes = _is_second("batch_mode", batch_mode, modes)
        self.by_agent_steps = _is_second("count_steps_by", count_steps_by, units)
        self.pairings: Mapping[str, BatchedPairing] = {}
        self._available = 0
        self._ended: list[int] = []
        self._counted = -1
        """The latest step that a batch has counted. Further rows of it add no environment step."""

    @property
    def full(self) -> bool:
        return self._available >= self._length

    def savepoint(self, *others: object) -> Savepoint:
        return Savepoint(self, *self.pairings.values(), *others)

    def count(self, length: int) -> None:
        """Notes steps whose outcomes have been recorded."""
        if not self._whole_episodes:
            self._available += length

    def end(self, episodes: Iterable[int], length: int) -> None:
        """Notes episodes that have ended, and their summed length."""
        if self._whole_episodes:
            self._ended.extend(episodes)
            self._available += length

    def cut(self, short: bool = False) -> SampleBatch | None:
        """The next batch, or None if it is not full after all. With `short`, any row will do."""
        found = [pairing.pair() for pairing in self.pairings.values()]
        steps, episodes = map(np.concatenate, zip(*found, strict=True))
        rows = np.argsort(steps, kind="stable")
        if self._whole_episodes:
            rows = rows[np.isin(episodes[rows], self._ended)]
        ordered = steps[rows]
        # The first row of each environment step that no earlier batch counted.
        starts = np.flatnonzero(np.diff(np.maximum(ordered, self._counted), prepend=self._counted))
        self._available = len(rows if self.by_agent_steps else starts)
        if not (self.full or (short and len(rows))):
            return None
        if self._whole_episodes:
            self._ended = []
            self._available = 0
        else:
            if self._available > self._length:
                rows = rows[: self._length if self.by_agent_steps else starts[self._length]]
            self._available = max(self._available - self._length, 0)
            self._counted = max(self._counted, ordered[len(rows) - 1])
        chosen = np.zeros(len(steps), bool)
        chosen[rows] = True
        shares = np.split(chosen, np.cumsum([len(own) for own, _ in found])[:-1])
        columns = {
            name: pairing.remove(share)
            for (name, pairing), share in zip(self.pairings.items(), shares, strict=True)
        }
        return SampleBatch(columns, int(np.searchsorted(starts, len(rows))))

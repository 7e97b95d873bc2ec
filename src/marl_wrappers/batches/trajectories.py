"""Finds the trajectories among a policy's rows, and sums rewards along them."""

from collections.abc import Mapping
from typing import Any

import numpy as np


class Lives:
    """Rows sorted by episode, agent and time, with the places where a trajectory ends."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = columns
        keys = [columns[name] for name in ("t", "agent_index", "episode_id")]
        self._order = order = np.lexsort(keys)
        t, agent, episode = (key[order] for key in keys)
        same_agent = (agent[1:] == agent[:-1]) & (episode[1:] == episode[:-1])
        if (same_agent & (t[1:] == t[:-1])).any():
            raise ValueError(
                "Two rows have the same episode_id, agent_index and t, so their trajectories "
                "cannot be told apart. Join each batch only once. If you save the batches of "
                "several workers, give each worker a worker_index of its own."
            )
        self._ends = columns["terminal"][order].astype(bool)
        self._ends[:-1] |= ~same_agent | (columns["next_t"][order[:-1]] != t[1:])
        self._ends[-1:] = True

    def rows(self) -> list[np.ndarray]:
        return np.split(self._order, np.flatnonzero(self._ends) + 1)[:-1]

    def ages(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows in order, and how many rows of its trajectory come before each."""
        places = np.arange(len(self._order))
        starts = np.where(np.roll(self._ends, 1), places, 0)
        return self._order, places - np.maximum.accumulate(starts)

    def advantages(
        self, values: Any, next_values: Any, gamma: float, lam: float
    ) -> tuple[np.ndarray, np.ndarray]:
        for name, factor in (("gamma", gamma), ("lam", lam)):
            if not 0 <= factor <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {factor!r}.")
        reward, discount = (self._sorted(n, self._columns[n]) for n in ("reward", "discount"))
        unfinished = np.count_nonzero(self._ends & (discount > 0))
        if next_values is None and unfinished:
            raise ValueError(
                f"{unfinished} trajectories are truncated or go on outside this batch. Give "
                "next_values to bootstrap from, or next_values=0 to count only the rewards here."
            )
        value = self._sorted("values", values)
        beyond = self._sorted("next_values", 0 if next_values is None else next_values)
        ahead = np.where(self._ends, beyond, np.roll(value, -1))
        # Not a plain product: a value over an empty mask may be infinite.
        errors = reward + gamma * discount * np.where(discount > 0, ahead, 0) - value
        decays = np.where(self._ends, 0, gamma * lam * discount)
        total = 0.0
        totals = []
        for error, decay in zip(errors[::-1].tolist(), decays[::-1].tolist(), strict=True):
            total = error + decay * total if decay else error
            totals.append(total)
        advantages, targets = np.empty((2, len(totals)), np.float32)
        advantages[self._order] = totals[::-1]
        targets[self._order] = totals[::-1] + value
        return advantages, targets

    def _sorted(self, name: str, given: Any) -> np.ndarray:
        array = np.asarray(given, np.float64)
        count = len(self._order)
        if array.shape not in ((), (count,), (count, 1)):
            raise ValueError(
                f"{name} must have a number for each of the {count} rows, but has the shape "
                f"{array.shape}."
            )
        return np.broadcast_to(array.ravel(), count)[self._order]

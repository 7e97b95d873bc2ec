"""Reads named numbers from the backends' `info` dicts, and follows them to an episode's end.

*Info values* are a float32 array of `[environments, agents, keys]`, with NaN where an agent has no
such entry.
"""

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.errors import BackendError, suggest
from marl_wrappers.arrays.kernels import float32_array
from marl_wrappers.arrays.nests import Raw, Shape
from marl_wrappers.core.types import Agent

PREFIX = "info/"
"""With the key after it, the name of a column."""

_NO_INFO: Mapping[str, object] = {}


def checked_keys(keys: object) -> list[str]:
    """The `info_keys` that a user gave, each once. None means no keys."""
    if keys is None:
        return []
    listed: list[Raw] = (
        list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [None]
    )
    if not all(isinstance(key, str) for key in listed):
        raise ValueError(
            f"info_keys must be a list of names, such as ['battle_won'], not {keys!r:.100}."
        )
    return list(dict.fromkeys(listed))


def info_columns(keys: Sequence[str], values: Iterable[float]) -> dict[str, float]:
    """One value for each key, under the name of its column."""
    return {PREFIX + key: value for key, value in zip(keys, values, strict=True)}


def read_info_values(
    infos: Sequence[Mapping[Agent, Raw]], agents: Sequence[Agent], keys: Sequence[str]
) -> np.ndarray:
    """The info values in each environment's dicts by agent."""
    entries: list[Raw] = []
    for by_agent in infos:
        entries += map(by_agent.get, agents, repeat(_NO_INFO))
    values = np.empty((len(entries), len(keys)), np.float32)
    for column, key in enumerate(keys):
        try:  # the short way, for dicts of plain numbers
            found = list(map(dict.get, entries, repeat(key), repeat(math.nan)))
            values[:, column] = float32_array(found, (len(found),))
        except TypeError:
            for place, entry in enumerate(entries):
                value = entry.get(key, math.nan) if isinstance(entry, Mapping) else math.nan
                values[place, column] = as_numbers(value, (), key, agents[place % len(agents)])
    return values.reshape(len(infos), len(agents), len(keys))


def as_numbers(value: Raw, shape: Shape, key: str, agent: Agent) -> np.ndarray:
    """One agent's entry as float32, with one number for each place of `shape`."""
    with contextlib.suppress(TypeError, ValueError, FloatingPointError), np.errstate(over="raise"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array.reshape(shape).astype(np.float32)
    raise BackendError(
        f"The info {key!r} of agent {agent!r} must be one number or boolean that fits a float32, "
        f"not {value!r:.100}. Name another key, or let a wrapper of the backend add a number."
    )


class LatestInfos(NamedTuple):
    """Each agent's latest info values in an episode. The arrays end in `[agents, keys]`.

    Attributes:
        times: When each value was seen, counted from 1. It is 0 where the agent never had one.
    """

    values: np.ndarray
    times: np.ndarray

    @classmethod
    def blank(cls, *shape: int) -> "LatestInfos":
        return cls(np.zeros(shape, np.float32), np.zeros(shape, np.int64))

    def note(self, values: np.ndarray, time: int) -> None:
        given = ~np.isnan(values)
        np.copyto(self.values, values, where=given)
        np.copyto(self.times, time, where=given)

    def means(self) -> np.ndarray:
        """For each key, the mean over the agents that had it at the last step on which any did."""
        latest = (self.times == self.times.max(-2, keepdims=True)) & (self.times > 0)
        totals = np.where(latest, self.values, 0).sum(-2, np.float64)
        counts = latest.sum(-2)
        means: np.ndarray = np.where(counts, totals / np.maximum(counts, 1), np.nan)
        return means


class KeyWatch:
    """Finds a key that no agent ever has, which is most likely a spelling mistake."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._seen = np.zeros(len(keys), bool)
        self._others: set[str] = set()
        self.unsure = bool(keys)
        """Whether some key has yet to be seen."""
        self.episodes = 0
        """Those that have ended meanwhile."""

    def note(self, values: np.ndarray) -> None:
        if self.unsure:
            self._seen |= ~np.isnan(values).all((0, 1))
            self.unsure = not self._seen.all()

    def note_ends(self, count: int, present: Collection[str]) -> None:
        """For while it is `unsure`. `present` are the keys that the backends have now."""
        self.episodes += count
        self._others.update(present)

    def check(self, after_episodes: int = 1) -> None:
        if self.unsure and self.episodes >= after_episodes:
            key = self._keys[int(self._seen.argmin())]
            others = sorted(self._others - {key})
            found = f"Choose among {others[:50]}." if others else "They had no info at all."
            raise ValueError(
                f"No agent had a number under the info key {key!r} in the first episodes that "
                f"ended.{suggest(key, others)} {found}"
            )

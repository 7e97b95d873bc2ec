"""Running means and variances."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from marl_wrappers.arrays.kernels import sum_rows
from marl_wrappers.arrays.nests import Array, Shape, leaves
from marl_wrappers.core.array_env import Layer
from marl_wrappers.core.rows import places_by_value
from marl_wrappers.core.statistics import FIELDS, VERSION, Statistic
from marl_wrappers.core.step import Block

EPSILON = 1e-8
"""Added to a variance before its root is taken."""
_EPSILON = np.array(EPSILON)  # NumPy takes an array faster than a Python float
_FLOAT64 = np.dtype(np.float64)
_MOST_TILED_WORK = 4096
_ROUNDING = 1e-14
"""A constant feature can seem to deviate by this share of its value."""


class RunningMoments:
    """The count, mean and summed squared deviations of each feature, in float64 (Welford).

    With `rows`, every update has just that many, and it may keep a copy of itself for each.

    Attributes:
        deviation: The standard deviation. It is 1 before any data, and for a frozen feature that
            has never varied.
    """

    def __init__(self, name: str, shape: Shape, rows: int | None) -> None:
        self._name = name
        self._keys = [f"{name}/{field}" for field in FIELDS]
        self._shape = shape
        self._ones = None
        if rows is not None and len(shape) == 1 and rows * rows * shape[0] <= _MOST_TILED_WORK:
            self._ones = np.ones((rows, rows))
        empty = dict(zip(self._keys, (np.zeros(()), np.zeros(shape), np.zeros(shape))))
        self.set(Statistic(name, empty, empty, frozen=False))

    def get(self) -> Statistic:
        mean = self.mean if self._ones is None else self.mean[0]
        m2 = self.m2 if self._ones is None else self.m2[0]
        values = map(np.array, (self.count, mean, m2))
        return Statistic(self._name, dict(zip(self._keys, values)), self._loaded, self._frozen)

    def set(self, statistic: Statistic) -> None:
        count, mean, m2 = (statistic.values[key] for key in self._keys)
        shape = self._shape if self._ones is None else (len(self._ones), *self._shape)
        self.count = float(count)
        self.mean = np.full(shape, mean)
        self.m2 = np.full(shape, m2)
        # Only frozen statistics need this: an update counts a new value before it is scaled.
        variance = self.m2 / (self.count or 1)
        varied = np.sqrt(variance) > np.maximum(EPSILON, _ROUNDING * np.abs(self.mean))
        self.deviation = np.where(varied, np.sqrt(variance + _EPSILON), 1.0)
        self._loaded = statistic.loaded
        self._frozen = statistic.frozen

    def centered(self, values: Array, counted: Array = None) -> Array:
        """Takes in values (those marked by `counted`), and returns all of them less the mean."""
        before = values.astype(_FLOAT64) - self.mean
        if self._frozen:
            return before
        single = counted is None and before.ndim == len(self._shape)
        total, count = (before, 1) if single else sum_rows(before, counted, self._shape, self._ones)
        if not count:
            return before
        if not math.isfinite(np.vdot(total, total)):
            raise ValueError(
                f"NaN or an infinite value reached the running statistics {self._name!r}, which "
                "are unchanged. Put ValidateSpecs beneath this wrapper to find its source."
            )
        seen = self.count + count
        divisor = np.array(seen)
        shift = total / divisor
        after = before - shift
        # Before any data the mean is not near the values, and `before` would cost precision.
        squares = after * (before if self.count else after)
        m2 = self.m2 + (
            squares if single else sum_rows(squares, counted, self._shape, self._ones)[0]
        )
        deviation = np.sqrt(m2 / divisor + _EPSILON)
        # In one statement, so that an interrupt leaves either the old statistics or the new.
        self.count, self.mean, self.m2, self.deviation = seen, self.mean + shift, m2, deviation
        return after


class MomentsMaker:
    """Gives a layer its moments, under names that no layer beneath has taken."""

    def __init__(self, layer: Layer, kind: str) -> None:
        # Only statistics of the same kind count, so a state also fits a stack with other
        # stateless wrappers, and a vector's state fits a single environment.
        taken = {each.name.split("/")[1] for each in leaves(layer.get_statistics())}
        ordinal = sum(name.startswith(f"{kind}.") for name in taken)
        self._layer = layer
        self._prefix = f"{VERSION}/{kind}.{ordinal}"

    def create(self, name: str, shape: Shape, rows: int | None = None) -> RunningMoments:
        key = f"{self._prefix}/{name}"
        if key in self._layer.statistics:
            raise ValueError(f"Two sets of statistics would be called {key!r}. Rename a group.")
        moments = self._layer.statistics[key] = RunningMoments(key, shape, rows)
        return moments

    def for_group(
        self, group: str, per_agent: bool, path: str, shape: Shape
    ) -> list[RunningMoments]:
        """One set for the group, or one for each of its agents."""
        layout = self._layer.layout
        agents = layout.groups[group].agents
        if per_agent:
            return [self.create(f"agent:{agent}{path}", shape) for agent in agents]
        whole_group = not layout.sequential and layout.num_envs is None
        return [self.create(f"group:{group}{path}", shape, len(agents) if whole_group else None)]


def places_by_slot(block: Block) -> Iterator[tuple[int, Any]]:
    """Each agent that is in a block, with the index that picks it from the leading axes."""
    if isinstance(block.index, tuple):
        yield from places_by_value(block.index[1])
    elif block.terminal.ndim:
        *envs, size = block.terminal.shape
        for slot in range(size):
            yield slot, (*[slice(None)] * len(envs), slot)
    else:
        yield block.index, ()

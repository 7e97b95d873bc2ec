"""Running means and variances."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from marl_wrappers.core.statistics import VERSION
from marl_wrappers.core.step import Block
from marl_wrappers.wrappers.base import Wrapper

EPSILON = 1e-8
"""Added to a variance before its root is taken."""
_EPSILON, _ONE, _FLOAT64 = np.array(EPSILON), np.array(1.0), np.dtype(np.float64)
_MOST_TILED_WORK = 4096


class RunningMoments:
    """The count, mean and summed squared deviations of each feature, in float64 (Welford)."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self._name, self._shape, self._ndim = name, shape, len(shape)
        self.frozen = False
        self.restore(0, np.zeros(shape), np.zeros(shape))

    def export(self) -> tuple[float, np.ndarray, np.ndarray]:
        return self.count, self.mean, self.m2

    def restore(self, count: Any, mean: np.ndarray, m2: np.ndarray) -> None:
        self.count, self.mean, self.m2 = float(count), np.array(mean), np.array(m2)
        self._divisor = np.array(self.count)  # NumPy takes an array faster than a Python float
        self.deviation = np.sqrt(self.m2 / self.count + _EPSILON) if self.count else _ONE
        """The standard deviation, or 1 before any data."""

    def centered(self, values: Any, counted: Any = None) -> Any:
        """Takes in values (those marked by `counted`), and returns all of them less the mean."""
        before = values.astype(_FLOAT64) - self.mean
        if self.frozen:
            return before
        single = counted is None and before.ndim == self._ndim
        total, count = (before, 1) if single else self._sum(before, counted)
        if not count:
            return before
        if not math.isfinite(np.vdot(total, total)):
            raise ValueError(
                f"NaN or an infinite value reached the running statistics {self._name!r}, which "
                "are unchanged. Put ValidateSpecs beneath this wrapper to find its source."
            )
        divisor, starting = self._divisor, not self.count
        self.count = divisor[()] = self.count + count
        shift = total / divisor
        after = before - shift
        self.mean += shift
        # Before any data the mean is not near the values, and `before` would cost precision.
        squares = after * (after if starting else before)
        self.m2 += squares if single else self._sum(squares, counted)[0]
        self.deviation = np.sqrt(self.m2 / divisor + _EPSILON)
        return after

    def _sum(self, values: Any, counted: Any) -> tuple[Any, int]:
        rows = values.reshape(-1, *self._shape) if counted is None else values[counted]
        return np.add.reduce(rows), len(rows)


class _TiledMoments(RunningMoments):
    """For a few short vectors at a time. It keeps a copy of the statistics for each row.

    NumPy then neither broadcasts nor reduces, which on such arrays is most of the cost.
    """

    def __init__(self, name: str, shape: tuple[int, ...], rows: int) -> None:
        self._ones = np.ones((rows, rows))
        super().__init__(name, shape)

    def export(self) -> tuple[float, np.ndarray, np.ndarray]:
        return self.count, self.mean[0], self.m2[0]

    def restore(self, count: Any, mean: np.ndarray, m2: np.ndarray) -> None:
        super().restore(count, *(np.tile(each, (len(self._ones), 1)) for each in (mean, m2)))

    def _sum(self, values: Any, counted: Any) -> tuple[Any, int]:
        if counted is None:
            return self._ones.dot(values), len(values)
        return (self._ones * counted).dot(values), int(np.count_nonzero(counted))


class MomentsRegistry:
    """Makes the moments of one wrapper, under names that no wrapper beneath has taken."""

    def __init__(self, wrapper: Wrapper, kind: str) -> None:
        # Only statistics of the same kind count, so a state also fits a stack with other
        # stateless wrappers, and a vector's state fits a single environment.
        taken = {key.split("/")[1] for key in wrapper.state_dict()}
        ordinal = sum(name.startswith(f"{kind}.") for name in taken)
        self._wrapper, self._prefix = wrapper, f"{VERSION}/{kind}.{ordinal}"

    def create(self, name: str, shape: tuple[int, ...], rows: int | None = None) -> RunningMoments:
        """`rows` is the length of the only leading axis, if every update has that one."""
        key = f"{self._prefix}/{name}"
        if key in self._wrapper._stack.moments:
            raise ValueError(f"two sets of statistics would be called {key!r}. Rename a group.")
        if rows is not None and len(shape) == 1 and rows * rows * shape[0] <= _MOST_TILED_WORK:
            moments: RunningMoments = _TiledMoments(key, shape, rows)
        else:
            moments = RunningMoments(key, shape)
        self._wrapper._stack.moments[key] = moments
        return moments

    def for_group(
        self, group: str, per_agent: bool, path: str, shape: tuple[int, ...]
    ) -> list[RunningMoments]:
        """One set for the group, or one for each of its agents."""
        layout = self._wrapper._layout
        agents = layout.groups[group].agents
        if per_agent:
            return [self.create(f"agent:{agent}{path}", shape) for agent in agents]
        whole_group = not layout.sequential and layout.num_envs is None
        return [self.create(f"group:{group}{path}", shape, len(agents) if whole_group else None)]


def rows_by_slot(block: Block) -> Iterator[tuple[int, Any]]:
    """Each agent that has rows in a block, with the index that picks them."""
    if block.index is ...:
        *envs, size = block.terminal.shape
        for slot in range(size):
            yield slot, (*[slice(None)] * len(envs), slot)
    elif isinstance(block.index, tuple):
        slots = block.index[1]
        for slot in np.unique(slots):
            yield slot, slots == slot
    else:
        yield block.index, ()

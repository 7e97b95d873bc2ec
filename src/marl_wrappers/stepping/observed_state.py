"""`with_state="observations"`: the global state is all agents' observations, end to end."""

from collections.abc import Iterator

import numpy as np

from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.flattening import Flattener
from marl_wrappers.arrays.nests import Nest, Shape
from marl_wrappers.arrays.reading import cast
from marl_wrappers.arrays.spaces import box
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.types import Agent

_FLOAT32 = np.dtype(np.float32)


class ObservedState:
    """Each agent has its own columns of a float32 vector. Those of an absent agent are zeros."""

    def __init__(self, layout: Layout) -> None:
        by_group = {name: Flattener(each.observation_space) for name, each in layout.groups.items()}
        self._flatteners = {agent: by_group[seat.group] for agent, seat in layout.seats.items()}
        self._columns = dict(self._columns_in_order())
        low = np.concatenate([each.space.low for each in self._flatteners.values()])
        high = np.concatenate([each.space.high for each in self._flatteners.values()])
        with np.errstate(over="ignore"):  # a bound beyond float32 becomes infinite
            self.space = box(np.minimum(low, 0), np.maximum(high, 0), low.shape, _FLOAT32)

    def zeros(self, leading: Shape) -> np.ndarray:
        return np.zeros(leading + self.space.shape, _FLOAT32)

    def write(self, state: np.ndarray, agent: Agent, seen: Nest, rows: np.ndarray | None) -> None:
        """Fills in an agent's columns: of one state, or of some rows of a batch of states."""
        try:
            flat = cast(self._flatteners[agent](seen, () if rows is None else rows.shape), _FLOAT32)
        except ValueError as error:
            raise BackendError(
                f"The observation of agent {agent!r} cannot go into the state: {error}"
            ) from None
        state[... if rows is None else rows, self._columns[agent]] = flat

    def _columns_in_order(self) -> Iterator[tuple[Agent, slice]]:
        start = 0
        for agent, flattener in self._flatteners.items():
            end = start + flattener.space.shape[0]
            yield agent, slice(start, end)
            start = end

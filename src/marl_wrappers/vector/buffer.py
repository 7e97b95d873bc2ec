"""Room for one step of a whole vector, in memory that processes share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from dm_env import specs

from marl_wrappers.arrays.kernels import all_equal, any_true
from marl_wrappers.arrays.nests import Nest, Shape, leaves, map_leaves, put, take
from marl_wrappers.arrays.spaces import spec_of
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.rows import block_index
from marl_wrappers.core.step import Actions, ArrayStep, Block
from marl_wrappers.core.types import Rows

_ALIGNMENT = 64
_LARGE_FIELDS = ("observation", "legal_actions")
_SMALL_FIELDS = ("terminal", "reward", "raw_reward", "discount")


def _describe(layout: Layout, make: Callable[[Shape, Any], Any]) -> dict[str, Nest]:
    """Calls `make(shape, dtype)` for every array."""

    def arrays(spec: Nest, leading: Shape) -> Nest:
        return map_leaves(lambda leaf: make(leading + leaf.shape, leaf.dtype), spec)

    tables = {}
    for name, group in layout.block_groups.items():
        table = dict.fromkeys(("terminal", "present", "first"), specs.Array((), bool))
        table |= dict.fromkeys(("reward", "raw_reward", "discount"), specs.Array((), np.float32))
        table |= {"observation": group.observation_spec, "legal_actions": group.legal_spec}
        tables[name] = arrays(table | {"action": group.action_spec}, layout.leading_shape(name))
    rows = layout.batch_shape
    return {
        "tables": tables,
        "step_type": make(rows, np.dtype(np.int8)),
        "moves": make(rows, np.dtype(np.int64)),
        "agent": make(rows, np.dtype(np.int64)),
        "state": None if layout.state_space is None else arrays(spec_of(layout.state_space), rows),
    }


def _room(shape: Shape, dtype: np.dtype[Any]) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT


def _texts_in(arrays: Nest) -> list[np.ndarray]:
    return [array for array in leaves(arrays) if array.dtype.hasobject]


def bytes_per_step(layout: Layout) -> int:
    return sum(leaves(_describe(layout, _room)))


class StepBuffer:
    """The arrays of a step and of the actions that answer it, for the rows in `share`.

    Attributes:
        tables: By group, the arrays of its block and its `"action"`.
        texts: The step's arrays of strings. Shared memory cannot hold those, so they must be sent.
        action_texts: The same for the actions.
    """

    def __init__(self, layout: Layout, memory: Any, share: slice = slice(None)) -> None:
        offset = 0

        def make(shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
            nonlocal offset
            if dtype.hasobject:
                return np.full(shape, "", dtype)[share]
            array = np.ndarray(shape, dtype, memory, offset)
            offset += _room(shape, dtype)
            return array[share]

        self._layout = layout
        self._arrays = _describe(layout, make)
        self.tables: dict[str, dict[str, Nest]] = self._arrays["tables"]
        seen = tuple(table["observation"] for table in self.tables.values())
        self.texts = _texts_in((seen, self._arrays["state"]))
        self.action_texts = _texts_in(tuple(table["action"] for table in self.tables.values()))

    def write(self, step: ArrayStep) -> None:
        """NumPy skips the arrays that are in place already."""
        rows = ... if step.rows is None else step.rows
        self._arrays["step_type"][rows] = step.step_type
        self._arrays["moves"][rows] = step.moves
        if step.agent is not None:
            self._arrays["agent"][rows] = step.agent
        if step.state is not None:
            put(self._arrays["state"], rows, step.state)
        for table, block in zip(self.tables.values(), step.blocks, strict=True):
            for name in _LARGE_FIELDS + _SMALL_FIELDS:
                put(table[name], rows, getattr(block, name))
            table["present"][rows] = True if block.present is None else block.present
            table["first"][rows] = False if block.first is None else block.first

    def read(self, rows: Rows, copy: bool) -> ArrayStep:
        """The stored step. Unless `copy`, its observations, masks and state may be views."""
        arrays = self._arrays if rows is None else take(self._arrays, rows)
        large = np.ndarray.copy if copy and rows is None else np.asarray
        agent = arrays["agent"].copy() if self._layout.sequential else None
        blocks = [
            Block(
                name,
                block_index(self._layout, rows, agent),
                **{field: map_leaves(large, table[field]) for field in _LARGE_FIELDS},
                **{field: table[field].copy() for field in _SMALL_FIELDS},
                present=None if all_equal(table["present"], True) else table["present"].copy(),
                first=table["first"].copy() if any_true(table["first"]) else None,
            )
            for name, table in arrays["tables"].items()
        ]
        state = None if arrays["state"] is None else map_leaves(large, arrays["state"])
        return ArrayStep(
            arrays["step_type"].copy(), blocks, arrays["moves"].copy(), agent, state, rows
        )

    def write_actions(self, actions: Actions, rows: Rows) -> None:
        for table, values in zip(self.tables.values(), actions, strict=True):
            put(table["action"], ... if rows is None else rows, values)

    def read_actions(self, rows: Rows, texts: Sequence[np.ndarray]) -> Actions:
        """`texts` are this share of the `action_texts` of the buffer that they were written to."""
        if texts:
            for array, sent in zip(self.action_texts, texts, strict=True):
                array[...] = sent
        index = ... if rows is None else rows
        return [
            map_leaves(np.array, take(table["action"], index)) for table in self.tables.values()
        ]

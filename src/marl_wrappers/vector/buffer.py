"""Room for one step of a whole vector, in ordinary or in shared memory."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from dm_env import specs

from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import leaves, map_leaves, put, take
from marl_wrappers.core.source import Actions
from marl_wrappers.core.spaces import spec_of
from marl_wrappers.core.step import (
    ROW_FIELDS,
    Block,
    Step,
    join_rows,
    join_turns,
    split_rows,
    split_turns,
)
from marl_wrappers.core.types import Nest

_ALIGNMENT = 64


def _describe(layout: Layout, make: Callable[[tuple[int, ...], Any], Any]) -> dict[str, Any]:
    """Calls `make(shape, dtype)` for every array. A sequential vector has one table for all."""

    def arrays(spec: Nest, leading: tuple[int, ...]) -> Nest:
        return map_leaves(lambda leaf: make(leading + leaf.shape, leaf.dtype), spec)

    flag, number = specs.Array((), bool), specs.Array((), np.float32)
    tables = {}
    for name, group in list(layout.groups.items())[: 1 if layout.sequential else None]:
        table = dict.fromkeys(("terminal", "present", "first"), flag)
        table |= dict.fromkeys(("reward", "raw_reward", "discount"), number)
        table |= {"observation": group.observation_spec, "legal_actions": group.legal_spec}
        tables[name] = arrays(table | {"action": group.action_spec}, layout.leading_shape(name))
    rows, state_space = layout.batch_shape, layout.state_space
    return {
        "tables": tables,
        "step_type": make(rows, np.dtype(np.int8)),
        "moves": make(rows, np.dtype(np.int64)),
        "agent": make(rows, np.dtype(np.int64)),
        "state": None if state_space is None else arrays(spec_of(state_space), rows),
    }


def _room(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def bytes_per_step(layout: Layout) -> int:
    return sum(leaves(_describe(layout, _room)))


class StepBuffer:
    """The arrays of a step and of the actions that answer it, with a row for each environment."""

    def __init__(self, layout: Layout, memory: Any = None) -> None:
        offset = 0

        def make(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
            nonlocal offset
            if memory is None or dtype.hasobject:
                return np.zeros(shape, dtype)
            start, offset = offset, offset + _room(shape, dtype)
            return np.ndarray(shape, dtype, memory, start)

        self._layout = layout
        self._adopt(_describe(layout, make))

    def _adopt(self, arrays: dict[str, Any]) -> None:
        self.arrays = arrays
        self.tables: dict[str, dict[str, Nest]] = arrays["tables"]
        self.texts = [array for array in leaves(arrays) if array.dtype.hasobject]
        """Arrays of strings, which shared memory cannot hold."""

    def part(self, rows: slice, layout: Layout) -> "StepBuffer":
        """A view of some rows."""
        part = copy.copy(self)
        part._layout = layout
        part._adopt(take(self.arrays, rows))
        return part

    def write(self, rows: Any, step: Step) -> None:
        """Stores the step of one environment (`rows` is its index) or of a vector (`...`)."""
        arrays, blocks = self.arrays, step.blocks
        arrays["step_type"][rows], arrays["moves"][rows] = step.step_type, step.moves
        if step.agent is not None:
            arrays["agent"][rows], blocks = step.agent, [join_turns(blocks)]
        if step.state is not None:
            put(arrays["state"], rows, step.state)
        for table, block in zip(self.tables.values(), blocks, strict=True):
            for name in ROW_FIELDS:
                put(table[name], rows, getattr(block, name))
            table["present"][rows] = True if block.present is None else block.present
            table["first"][rows] = False if block.first is None else block.first

    def read(self, copy_large: bool) -> Step:
        """The stored step. Unless `copy_large`, its observations, masks and state are views."""
        large = np.ndarray.copy if copy_large else np.asarray
        blocks = [
            Block(
                name,
                ...,
                map_leaves(large, table["observation"]),
                map_leaves(large, table["legal_actions"]),
                table["terminal"].copy(),
                table["reward"].copy(),
                table["raw_reward"].copy(),
                table["discount"].copy(),
                table["present"].copy() if 0 in table["present"].tobytes() else None,
                table["first"].copy() if 1 in table["first"].tobytes() else None,
            )
            for name, table in self.tables.items()
        ]
        arrays, agent = self.arrays, None
        if self._layout.sequential:
            agent = arrays["agent"].copy()
            blocks = split_turns(blocks[0], agent, self._layout)
        state = None if arrays["state"] is None else map_leaves(large, arrays["state"])
        return Step(arrays["step_type"].copy(), blocks, arrays["moves"].copy(), agent, state)

    def write_actions(self, actions: Actions, answered: list[Block]) -> None:
        if self._layout.sequential:
            actions = [join_rows(answered, actions)]
        for table, values in zip(self.tables.values(), actions, strict=True):
            put(table["action"], ..., values)

    def read_actions(self, answered: list[Block]) -> Actions:
        actions = [map_leaves(np.array, table["action"]) for table in self.tables.values()]
        return split_rows(answered, actions[0]) if self._layout.sequential else actions

"""Selects some environments from a vector's step, and merges such steps again.

`rows` always names environments here, as it does in `ArrayEnv`.
"""

import reprlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from marl_wrappers.arrays.errors import whole_number
from marl_wrappers.arrays.kernels import all_equal, any_true
from marl_wrappers.arrays.nests import Array, map_leaves
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import ArrayStep, Block, first_flags, present_flags
from marl_wrappers.core.types import RowNumbers, Rows

_fields = attrgetter("observation", "legal_actions", "terminal", "reward", "raw_reward", "discount")


def row_numbers(layout: Layout, rows: Rows) -> np.ndarray:
    """The rows as an array, even where None abbreviates it."""
    return np.arange(layout.num_envs or 1) if rows is None else rows


def chosen_rows(layout: Layout, rows: RowNumbers | None) -> list[int]:
    """Checks a caller's choice of rows, and keeps its order. None means all of them."""
    count = layout.num_envs or 1
    if rows is None:
        return list(range(count))
    if layout.num_envs is None:
        raise ValueError("A single environment has no rows. Leave `rows` out.")
    if layout.batched:
        raise ValueError("A batched simulator is one object for all its rows. Leave `rows` out.")
    if not np.iterable(rows):
        raise ValueError(f"rows must be a list of row numbers, not {rows!r}.")
    numbers = [whole_number("Each of rows", row, 0) for row in rows]
    if max(numbers, default=0) >= count or len(set(numbers)) < len(numbers):
        raise ValueError(f"rows must be distinct and below {count}, not {reprlib.repr(numbers)}.")
    return numbers


def block_index(layout: Layout, rows: Rows, agent: Array) -> Any:
    """`Block.index` for these rows of a vector."""
    if layout.sequential:
        return row_numbers(layout, rows), agent if layout.mixed else layout.slots[agent]
    return ... if rows is None else rows


def map_blocks(function: Callable[..., Array], group: str, index: Any, *blocks: Block) -> Block:
    """A block in which each array is `function` of the matching arrays of some blocks."""
    observation, legal, terminal, reward, raw_reward, discount = [
        map_leaves(function, *nests) for nests in zip(*map(_fields, blocks))
    ]
    present = first = None
    if any(block.present is not None for block in blocks):
        flags = function(*map(present_flags, blocks))
        present = None if all_equal(flags, True) else flags
    if any(block.first is not None for block in blocks):
        flags = function(*map(first_flags, blocks))
        first = flags if any_true(flags) else None
    return Block(
        group, index, observation, legal, terminal, reward, raw_reward, discount, present, first
    )


def map_steps(
    function: Callable[..., Array], layout: Layout, rows: Rows, *steps: ArrayStep
) -> ArrayStep:
    """A step of `rows` in which each array is `function` of the matching arrays of some steps."""
    agent = function(*(step.agent for step in steps)) if layout.sequential else None
    index = block_index(layout, rows, agent)
    by_group = zip(layout.block_groups, *(step.blocks for step in steps))
    blocks = [map_blocks(function, name, index, *parts) for name, *parts in by_group]
    step_type = function(*(step.step_type for step in steps)).astype(np.int8, copy=False)
    moves = function(*(step.moves for step in steps))
    states = [step.state for step in steps]
    state = None if layout.state_space is None else map_leaves(function, *states)
    return ArrayStep(step_type, blocks, moves, agent, state, rows)


def select_rows(layout: Layout, step: ArrayStep, rows: Rows) -> ArrayStep:
    """The part of a step that concerns some of its rows."""
    if rows is None:
        return step
    places = rows if step.rows is None else np.searchsorted(step.rows, rows)
    return map_steps(lambda array: array[places], layout, rows, step)


def merge_rows(layout: Layout, *steps: ArrayStep) -> ArrayStep:
    """One step with the rows of all. A row that several have comes from the last of them."""
    given = np.concatenate([row_numbers(layout, step.rows) for step in steps])
    rows, from_end = np.unique(given[::-1], return_index=True)
    order = len(given) - 1 - from_end
    complete = len(rows) == layout.num_envs
    merged = map_steps(
        lambda *arrays: np.concatenate(arrays)[order], layout, None if complete else rows, *steps
    )
    merged.finished = steps[-1].finished
    return merged


def places_by_value(values: np.ndarray) -> Sequence[tuple[int, np.ndarray]]:
    """Each distinct value with the places that hold it, in time that follows `values` alone."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, starts[1:])))

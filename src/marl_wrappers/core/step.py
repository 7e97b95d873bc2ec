"""A step in array form, as it travels from a backend up through the wrappers."""

import dataclasses
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from dm_env import StepType

from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import map_leaves, take
from marl_wrappers.core.types import Agent, Nest

# Looking up an enum's member is slow enough to show on the step path.
FIRST, MID, LAST = StepType.FIRST, StepType.MID, StepType.LAST

# What became of an agent on a step (0 means that nothing did). They index the tables below.
PLAYING, TERMINATED, TRUNCATED, ABSENT = range(4)
TERMINAL = np.array([False, True, True, True])
DISCOUNT = np.array([1, 0, 1, 0], np.float32)


@dataclasses.dataclass(slots=True, eq=False)
class Block:
    """One group's share of a step, which a wrapper's hook receives.

    Every array has the same leading axes: none for one turn, `[agents]`, `[envs]` or
    `[envs, agents]`. A hook should work on the trailing axes and change no array in place.

    Attributes:
        group: The group's name.
        index: Picks these rows from an array of shape `[agents in the group, ...]`, or
            `[envs, agents in the group, ...]` for a vector. Keep per-agent memory that way.
        observation: The observations.
        legal_actions: The masks.
        terminal: True where the agent does not act.
        reward: The rewards.
        raw_reward: The rewards before any reward wrapper.
        discount: The discounts.
        present: False for padding rows; None if every row is real.
        first: True where the agent has just entered; None if no row has.
    """

    group: str
    index: Any
    observation: Nest
    legal_actions: Nest
    terminal: Any
    reward: Any
    raw_reward: Any
    discount: Any
    present: Any
    first: Any

    @property
    def rewarded(self) -> Any:
        """True where a reward wrapper applies; None if it does on every row."""
        if self.first is None:
            return self.present
        counted = ~self.first | (self.raw_reward != 0)
        return counted if self.present is None else counted & self.present


class FinishedEpisode(NamedTuple):
    """An episode that has just ended in a vector environment.

    Attributes:
        row: The environment's index.
        length: Joint steps, or moves in a turn-based game.
        returns: Each agent's return before any reward wrapper.
    """

    row: int
    length: int
    returns: dict[Agent, float]


@dataclasses.dataclass(slots=True, eq=False)
class Step:
    """A timestep before it is split by agent. In a vector, the scalars have shape `[envs]`.

    A parallel step has a block for every group, in order. A sequential step has a block for
    each group whose turn it is somewhere. Actions answer it as a list with an entry per block.
    """

    step_type: Any
    blocks: list[Block]
    moves: Any
    """Joint steps or moves since the episode began."""
    agent: Any
    """Whose turn it is, as an index into `possible_agents`. None in a parallel step."""
    state: Nest
    finished: Sequence[FinishedEpisode] = ()


ROW_FIELDS = ("observation", "legal_actions", "terminal", "reward", "raw_reward", "discount")
_fields = attrgetter(*(field.name for field in dataclasses.fields(Block)))


def snapshot(block: Block) -> Block:
    """The block as it is now. Wrappers further up replace the original's arrays."""
    return Block(*_fields(block))


def flags(block: Block, name: str) -> np.ndarray:
    """`present` or `first` as an array, even where None abbreviates it."""
    value = getattr(block, name)
    return np.full(np.shape(block.terminal), name == "present") if value is None else value


def whose(layout: Layout, block: Block, row: tuple[int, ...]) -> str:
    """Names the agent, and in a vector the environment, that a row of a block belongs to."""
    if block.index is ...:
        *env, slot = row
    elif row:
        env, slot = [block.index[0][row]], block.index[1][row]
    else:
        env, slot = [], block.index
    agent = layout.groups[block.group].agents[slot]
    return f"agent {agent!r} in row {env[0]}" if env else f"agent {agent!r}"


def pick(block: Block, rows: Any, group: str, index: Any) -> Block:
    """A new block from some of a block's rows."""
    fields = {name: take(getattr(block, name), rows) for name in ROW_FIELDS}
    present, first = flags(block, "present")[rows], flags(block, "first")[rows]
    return Block(
        group,
        index,
        **fields,
        present=None if present.all() else present,
        first=first if first.any() else None,
    )


def split_turns(turns: Block, agents: np.ndarray, layout: Layout) -> list[Block]:
    """Splits a block with a row for each environment by the group whose turn it is."""
    positions, slots = layout.seat_table[:, agents]
    if len(layout.groups) == 1:
        turns.group, turns.index = next(iter(layout.groups)), (np.arange(len(agents)), slots)
        return [turns]
    blocks = []
    for position, name in enumerate(layout.groups):
        rows = np.flatnonzero(positions == position)
        if len(rows):
            blocks.append(pick(turns, rows, name, (rows, slots[rows])))
    return blocks


def join_rows(blocks: Sequence[Block], values: Sequence[Nest]) -> Nest:
    """Puts values, one for each block of a sequential vector, back in environment order."""
    if len(blocks) == 1:
        return values[0]
    order = np.argsort(np.concatenate([block.index[0] for block in blocks]))
    return map_leaves(lambda *parts: np.concatenate(parts)[order], *values)


def split_rows(blocks: Sequence[Block], values: Nest) -> list[Nest]:
    """The inverse of `join_rows`."""
    return [values] if len(blocks) == 1 else [take(values, block.index[0]) for block in blocks]


def join_turns(blocks: Sequence[Block]) -> Block:
    """The inverse of `split_turns`. The result's `group` and `index` mean nothing."""
    if len(blocks) == 1:
        return blocks[0]
    fields = {
        name: join_rows(blocks, [getattr(block, name) for block in blocks]) for name in ROW_FIELDS
    }
    first = join_rows(blocks, [flags(block, "first") for block in blocks])
    return Block(
        blocks[0].group, None, **fields, present=None, first=first if first.any() else None
    )

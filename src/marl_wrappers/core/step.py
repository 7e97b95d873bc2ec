"""A step in array form, as it travels from a backend up through the wrappers."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from dm_env import StepType

from marl_wrappers.arrays.nests import Array, Nest, map_leaves
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.types import Agent, Rows

# Looking up an enum's member is slow enough to show on the step path.
FIRST = StepType.FIRST
MID = StepType.MID
LAST = StepType.LAST

Actions = list[Nest]
"""Checked actions: an entry for each block of the step that they answer."""


@dataclasses.dataclass(slots=True, eq=False)
class Block:
    """The part of a step that belongs to one group of agents. A wrapper's `transform` gets it.

    All its arrays have the same leading axes: none for a single turn, or `[agents]`, `[envs]` or
    `[envs, agents]`. An entry is one place on these axes, so it belongs to one agent in one
    environment. A `transform` should work on the trailing axes, and must not change an array in
    place.

    Attributes:
        group: The group's name.
        index: Selects this block's entries from an array of the shape `[agents in the group, ...]`,
            or `[envs, agents in the group, ...]` in a vector. Use it to keep memory for each
            agent.
        observation: The observations.
        legal_actions: The masks.
        terminal: True where the agent does not act.
        reward: The rewards.
        raw_reward: The rewards before any reward wrapper.
        discount: The discounts.
        present: False in entries that are only padding for an absent agent. It is None if every
            entry is real.
        first: True where the agent has just entered the game. It is None if no agent has.
    """

    group: str
    index: Any
    observation: Nest
    legal_actions: Nest
    terminal: Array
    reward: Array
    raw_reward: Array
    discount: Array
    present: Array
    first: Array

    @property
    def rewarded(self) -> Array:
        """True in the entries to which a reward wrapper applies. None if it applies to all."""
        if self.first is None:
            return self.present
        counted = ~self.first | (self.raw_reward != 0)
        return counted if self.present is None else counted & self.present


class FinishedEpisode(NamedTuple):
    """An episode that has just ended in a vector environment.

    Attributes:
        row: The index of the environment in the vector.
        length: The number of joint steps, or of moves in a turn-based game.
        returns: Each agent's return before any reward wrapper.
    """

    row: int
    length: int
    returns: dict[Agent, float]


@dataclasses.dataclass(slots=True, eq=False)
class FinishedRows:
    """The episodes that one step has ended, in arrays until someone asks for each of them."""

    rows: np.ndarray
    lengths: np.ndarray
    agents: Sequence[Agent]
    returns: np.ndarray

    def __iter__(self) -> Iterator[FinishedEpisode]:
        by_agent = [dict(zip(self.agents, returns)) for returns in self.returns.tolist()]
        return map(FinishedEpisode, self.rows.tolist(), self.lengths.tolist(), by_agent)


@dataclasses.dataclass(slots=True, eq=False)
class ArrayStep:
    """A timestep before it is split by agent.

    Whoever receives a step may replace its fields and those of its blocks, but never writes into
    its arrays. In a vector, every array has a first axis with an entry for each of `rows`.

    Attributes:
        step_type: FIRST, MID or LAST.
        blocks: In a parallel step, one for each group. A sequential step has just one.
        moves: Joint steps or moves since the episode began.
        agent: Whose turn it is, as an index into `possible_agents`. None in a parallel step.
        state: The global state, or None.
        rows: The environments that have moved.
        finished: The episodes that this step has ended in a vector.
    """

    step_type: Array
    blocks: list[Block]
    moves: Array
    agent: Array
    state: Nest
    rows: Rows = None
    finished: Iterable[FinishedEpisode] = ()

    def has_type(self, step_type: StepType) -> Array:
        # With a member of an enum, NumPy compares slowly and can swallow a KeyboardInterrupt.
        return self.step_type == int(step_type)

    def copy(self) -> "ArrayStep":
        """The step as it is now, with the same arrays. Layers above replace the original's."""
        blocks = [Block(*_block_fields(block)) for block in self.blocks]
        return ArrayStep(self.step_type, blocks, self.moves, self.agent, self.state, self.rows)

    def detached(self) -> "ArrayStep":
        """A copy with its own arrays, where a caller may get these and write into them."""
        step = self.copy()
        step.finished = self.finished
        if step.state is not None:
            step.state = map_leaves(own_copy, step.state)
        for block in step.blocks:
            block.observation = map_leaves(own_copy, block.observation)
            block.legal_actions = map_leaves(own_copy, block.legal_actions)
        return step


def own_copy(leaf: Array) -> Array:
    """Numbers and texts cannot change, and need none."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


_block_fields = attrgetter(*(field.name for field in dataclasses.fields(Block)))


def present_flags(block: Block) -> Array:
    """`block.present` as an array, even where None abbreviates it."""
    return np.ones(block.terminal.shape, bool) if block.present is None else block.present


def first_flags(block: Block) -> Array:
    """`block.first` as an array, even where None abbreviates it."""
    return np.zeros(block.terminal.shape, bool) if block.first is None else block.first


def whose(layout: Layout, block: Block, place: tuple[int, ...]) -> str:
    """Names the agent at a place of a block's leading axes. Without a place, names the group."""
    if len(place) < block.terminal.ndim:
        return f"group {block.group!r}"
    agents = layout.group_named(block.group).agents
    if layout.num_envs is None:
        return f"agent {agents[place[0] if place else block.index]!r}"
    if layout.sequential:
        row, slot = (part[place] for part in block.index)
    else:
        row = place[0] if block.index is ... else block.index[place[0]]
        slot = place[1]
    return f"agent {agents[slot]!r} in row {row}"


def check_actions(layout: Layout, block: Block, actions: object) -> Nest:
    """Checks the actions that answer a block, or raises `IllegalActionError`."""
    legal = block.legal_actions if layout.check_masks else None
    checker = layout.group_named(block.group).checker
    return checker.check(actions, legal, block.terminal, functools.partial(whose, layout, block))

"""The record of an episode as a value, and the rules that both forms share.

A *table* has a first axis of agents. The axis of rows follows, if there is one, so that a flag for
each row broadcasts over a table. Nothing here writes into an array or raises on a value, so JAX can
compile it.
"""

import abc
from types import ModuleType
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.kernels import any_true
from marl_wrappers.arrays.masks import with_a_choice
from marl_wrappers.arrays.nests import Array, Nest, map_leaves
from marl_wrappers.core.layout import Group, Layout
from marl_wrappers.stepping.options import WrapOptions


class Turns(NamedTuple):
    """What only a turn-based game needs. All but the first two are tables."""

    mover: Array
    awaiting_move: Array
    """False after a closing timestep, whose action is ignored."""
    shown: Array
    """Who has had a timestep in this life."""
    closing: Array
    """Whose closing timestep is still to come."""
    terminated: Array
    rank: Array
    """The lowest closes first: those who have left, and then the others by their time of entry."""


class ArrayBooks(NamedTuple):
    """All that is known of each row's episode. From `playing` on, the arrays are tables."""

    over: Array
    """Whether the next step starts an episode."""
    last_move: Array
    """Whether the next move truncates the episode."""
    moves: Array
    playing: Array
    """Who is in the simulator's game."""
    left: Array
    """Whose life has ended in this episode."""
    owed: Array
    """Every reward that no timestep has carried yet."""
    in_state: Array
    """Whose observations are part of the state that is built from them."""
    turns: Turns | None = None


class Orders(NamedTuple):
    """What each row does on a step. No row both moves and starts."""

    asked: Array
    """It gives a timestep. The books of the other rows stay as they are."""
    moving: Array
    starting: Array


class Report(NamedTuple):
    """What a simulator says, as in `BatchedStep`, in arrays that broadcast to tables."""

    rewards: Array
    terminations: Array
    truncations: Array
    in_play: Array = None


class Outcome(NamedTuple):
    """What a report means for each agent, in tables. A row that has not moved has no reward."""

    rewards: Array
    terminated: Array
    truncated: Array
    staying: Array
    """Who is in play now."""
    unflagged: Array
    """Who has left without a flag. None if the simulator does not say who is in play."""


def outcome_of(xp: ModuleType, report: Report, playing: Array, orders: Orders) -> Outcome:
    """`playing` holds those who were in play, with none in the rows that have started."""
    moved = orders.moving | xp.zeros_like(playing)
    rewards = xp.where(moved, report.rewards, 0)
    terminated = moved & report.terminations
    truncated = moved & report.truncations
    unfinished = ~(terminated | truncated)
    if report.in_play is None:
        staying = (playing | orders.starting) & unfinished
        return Outcome(rewards, terminated, truncated, staying, None)
    listed = xp.where(moved | orders.starting, report.in_play, playing)
    unflagged = playing & unfinished & ~listed
    return Outcome(rewards, terminated, truncated, listed & unfinished, unflagged)


def paid_too_late(books: ArrayBooks, outcome: Outcome) -> Array:
    """Who has gone, and has a reward all the same."""
    return books.left & ~(books.playing | outcome.staying) & (outcome.rewards != 0)


def may_be_any(flags: Array) -> bool:
    """Lets NumPy skip work that would change nothing. Compiled code cannot look, and does it."""
    return not isinstance(flags, np.ndarray) or any_true(flags)


class Rules(abc.ABC):
    """Works out the next books. A subclass adds `advance`, with the rules of its form.

    A step has four parts: ask for the `orders`, carry them out in the simulator, get the books that
    are `opened` for them, and `advance` those by the outcome.

    Args:
        xp: `numpy` or `jax.numpy`.
    """

    def __init__(self, layout: Layout, options: WrapOptions, xp: ModuleType) -> None:
        self.layout = layout
        self.options = options
        self.xp = xp

    def new_books(self) -> ArrayBooks:
        """The books before the first episode."""
        xp = self.xp
        rows = self.layout.batch_shape
        nobody = xp.zeros((len(self.layout.agents), *rows), bool)
        return ArrayBooks(
            over=xp.ones(rows, bool),
            last_move=xp.zeros(rows, bool),
            moves=xp.zeros(rows, int),
            playing=nobody,
            left=nobody,
            owed=xp.zeros(nobody.shape),
            in_state=nobody,
        )

    @abc.abstractmethod
    def orders(self, books: ArrayBooks, asked: Array) -> Orders:
        """A row that is asked for starts an episode if it is `over`."""

    @abc.abstractmethod
    def present(self, books: ArrayBooks) -> Array:
        """Who is in play or awaits a closing turn."""

    def opened(self, books: ArrayBooks, orders: Orders) -> ArrayBooks:
        """Counts the moves, and clears the rows that start."""
        moves = books.moves + orders.moving
        if not may_be_any(orders.starting):
            return books._replace(moves=moves)
        goes_on = ~orders.starting
        return books._replace(
            last_move=books.last_move & goes_on,
            moves=moves * goes_on,
            playing=books.playing & goes_on,
            left=books.left & goes_on,
            owed=self.xp.where(goes_on, books.owed, 0),
        )

    def step_type(self, books: ArrayBooks, orders: Orders) -> Array:
        # FIRST, MID and LAST are 0, 1 and 2, and no episode is over at its start.
        return (~orders.starting).astype(np.int8) + books.over

    def padded(self, missing: Array, values: Nest, padding: Nest) -> Nest:
        """`values`, with `padding` where `missing`, which covers their leading axes, is True."""
        if not may_be_any(missing):
            return values

        def pad(leaf: Array, blank: Array) -> Array:
            flags = missing.reshape(missing.shape + (1,) * (leaf.ndim - missing.ndim))
            return self.xp.where(flags, np.asarray(blank, leaf.dtype), leaf)

        return map_leaves(pad, values, padding)

    def final_masks(self, group: Group, legal: Nest, terminal: Array, live: Array) -> Nest:
        """Nothing is legal for an agent that has terminated, and something for a truncated one."""
        legal = self.padded(~live, legal, group.mask_reader.nothing)
        truncated = terminal & live
        if not may_be_any(truncated):
            return legal
        return with_a_choice(group.action_space, legal, truncated)

    def _owed(self, books: ArrayBooks, outcome: Outcome) -> Array:
        rewards = outcome.rewards
        if self.options.keep_all_agents is False:
            rewards = self.xp.where(paid_too_late(books, outcome), 0, rewards)
        return books.owed + rewards.astype(books.owed.dtype)

    def _terminated(self, books: ArrayBooks, outcome: Outcome) -> Array:
        terminated = outcome.terminated
        if outcome.unflagged is not None:
            terminated = terminated | outcome.unflagged
        if limit := self.options.backend_time_limit:
            return terminated & ((books.moves != limit) | outcome.staying.any(0))
        return terminated

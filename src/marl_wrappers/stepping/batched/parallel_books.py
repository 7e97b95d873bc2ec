"""The rules for agents that act together, as pure functions of the books."""

from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.masks import idle_mask
from marl_wrappers.arrays.nests import Array, Nest, map_leaves, take
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.stepping.batched.books import ArrayBooks, Orders, Outcome, Rules
from marl_wrappers.stepping.options import WrapOptions


class Lives(NamedTuple):
    """What one step shows of each agent."""

    present: Array
    """It is in play, or has just finished."""
    real: Array
    """Its observation and its mask are the simulator's."""
    acting: Array
    live: Array
    """Its discount is 1."""
    entered: Array
    reward: Array


class ParallelRules(Rules):
    """Works out who enters, plays on and leaves.

    After each step, these things are true:

    - A row is `over` exactly if nobody in it is `playing`.
    - An agent that is present in a row that has moved has been paid all that it was owed. All other
      rewards of the step are 0.
    - An absent agent has padding as its observation. Nothing is legal for it or a terminated one.
    - Under `keep_all_agents`, nobody is absent, and all agents of a row finish on the same step.
    """

    def __init__(self, layout: Layout, options: WrapOptions, xp: ModuleType) -> None:
        super().__init__(layout, options, xp)
        self._idle_masks = {name: idle_mask(g.action_space) for name, g in layout.groups.items()}
        self._all_rows = (slice(None),) * len(layout.batch_shape)

    def orders(self, books: ArrayBooks, asked: Array) -> Orders:
        return Orders(asked, moving=asked & ~books.over, starting=asked & books.over)

    def present(self, books: ArrayBooks) -> Array:
        if self.options.keep_all_agents:
            return books.playing | books.playing.any(0)
        return books.playing

    def joint_actions(self, books: ArrayBooks, by_group: Mapping[str, Nest]) -> dict[Agent, Nest]:
        """The actions by agent. One that the simulator lacks has the blank action."""
        played = {
            name: self.padded(~self.members(name, books.playing), by_group[name], g.checker.filler)
            for name, g in self.layout.groups.items()
        }
        return {
            agent: take(played[seat.group], (*self._all_rows, seat.slot))
            for agent, seat in self.layout.seats.items()
        }

    def advance(
        self, books: ArrayBooks, outcome: Outcome, orders: Orders
    ) -> tuple[ArrayBooks, dict[str, Lives]]:
        """The next books, and the lives of each group's members."""
        xp = self.xp
        before = books.playing
        staying = outcome.staying
        # A life of just this step shows by its reward, since flags may be set for all absent.
        flagged = outcome.terminated | outcome.truncated
        present = before | staying | (flagged & ~books.left & (outcome.rewards != 0))
        playing = staying & ~(orders.moving & books.last_move)
        left = (books.left | present) & ~playing
        over = ~playing.any(0)
        live = present & ~self._terminated(books, outcome)
        real, acting, entered = present, playing, present & ~before
        if self.options.keep_all_agents:
            # Those whom the simulator lacks play on with padding, and finish with the others.
            goes_on = staying.any(0)
            cut_short = (before & live).any(0)
            real = staying | (before & ~goes_on)
            live = (real & live) | (~real & (goes_on | cut_short))
            present = xp.ones_like(real)
            acting = present & ~over
            entered = present & orders.starting
        owed = self._owed(books, outcome)
        paid = present & orders.moving
        reward = xp.where(paid, owed, 0).astype(np.float32)
        books = books._replace(
            over=over, playing=playing, left=left, owed=xp.where(paid, 0, owed), in_state=real
        )
        tables = Lives(present, real, acting, live, entered, reward)
        return books, {
            name: Lives(*(self.members(name, table) for table in tables))
            for name in self.layout.groups
        }

    def members(self, group: str, table: Array) -> Array:
        """A group's part of a table, with the agents on the last axis, as in a timestep."""
        return table[self.layout.numbers[group]].T.copy()

    def stacked(self, by_member: list[Nest]) -> Nest:
        """Joins the values of a group's members on an axis of agents."""
        return map_leaves(lambda *parts: self.xp.stack(parts, len(self._all_rows)), *by_member)

    def seen(self, name: str, lives: Lives, observation: Nest, legal: Nest) -> OLT:
        """What a group's members get, from the simulator's observations and masks for them."""
        group = self.layout.groups[name]
        lacking = ~lives.real
        if self.options.keep_all_agents:
            legal = self.padded(lacking, legal, self._idle_masks[name])
        terminal = ~lives.acting
        return OLT(
            observation=self.padded(lacking, observation, group.blank_observation),
            legal_actions=self.final_masks(group, legal, terminal, lives.live),
            terminal=terminal,
        )

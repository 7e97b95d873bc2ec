"""The rules for agents that take turns, as pure functions of the books."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.nests import Array
from marl_wrappers.core.layout import Layout
from marl_wrappers.stepping.batched.books import ArrayBooks, Orders, Outcome, Rules, Turns
from marl_wrappers.stepping.options import WrapOptions


class Visit(NamedTuple):
    """Whose timestep each row gives, and what that carries."""

    agent: Array
    terminal: Array
    live: Array
    """Its discount is 1."""
    entered: Array
    reward: Array


def turns_of(books: ArrayBooks) -> Turns:
    assert books.turns is not None
    return books.turns


class SequentialRules(Rules):
    """Decides whose timestep comes next, and adds up rewards between turns.

    After each step, these things are true:

    - A row shows its `closing` timesteps before its next move, or at the episode's end under
      `keep_all_agents`.
    - A timestep pays all that its agent is owed. Only FIRST pays 0, and leaves it for later.
    - A row is `over` exactly if nobody in it is `playing` or `closing`.
    """

    def __init__(self, layout: Layout, options: WrapOptions, xp: ModuleType) -> None:
        super().__init__(layout, options, xp)
        self.group = next(iter(layout.groups.values()))
        """Any group, since all have equal spaces."""
        self._count = len(layout.agents)
        self._numbers = np.arange(self._count).reshape(-1, *[1] * len(layout.batch_shape))

    def new_books(self) -> ArrayBooks:
        books = super().new_books()
        nobody = books.playing
        turns = Turns(
            mover=books.moves,
            awaiting_move=~books.over,
            shown=nobody,
            closing=nobody,
            terminated=nobody,
            rank=self.xp.zeros(nobody.shape, int),
        )
        return books._replace(turns=turns)

    def orders(self, books: ArrayBooks, asked: Array) -> Orders:
        moving = asked & ~books.over & turns_of(books).awaiting_move
        return Orders(asked, moving, starting=asked & books.over)

    def present(self, books: ArrayBooks) -> Array:
        return books.playing | turns_of(books).closing

    def advance(
        self, books: ArrayBooks, outcome: Outcome, orders: Orders, mover: Array
    ) -> tuple[ArrayBooks, Visit]:
        """`mover` is read in the rows that have moved or started, and go on."""
        return self._visited(self._recorded(books, outcome, orders, mover), orders)

    def _recorded(
        self, books: ArrayBooks, outcome: Outcome, orders: Orders, mover: Array
    ) -> ArrayBooks:
        """Books the rewards, and who has entered or left."""
        xp = self.xp
        turns = turns_of(books)
        staying = outcome.staying
        same_episode = ~orders.starting
        changed = orders.moving | orders.starting
        exits = books.playing & ~staying
        terminated = exits & self._terminated(books, outcome)
        closing = turns.closing & same_episode
        if self.options.keep_all_agents:
            # Those who may never enter get a closing turn. The life of one that is back goes on.
            absent = orders.starting & ~staying
            exits = exits | absent
            terminated = terminated | absent
            closing = closing & ~staying
        cut = staying & (orders.moving & books.last_move)
        closing = closing | exits | cut
        # A rank's remainder is the agent's number, which also settles a tie.
        on_entry = (books.moves + 1) * self._count + self._numbers
        rank = xp.where(staying & ~books.playing, on_entry, turns.rank)
        return books._replace(
            playing=staying & ~cut,
            left=books.left | closing,
            owed=self._owed(books, outcome),
            in_state=(changed & (books.playing | staying)) | (~changed & books.in_state),
            turns=turns._replace(
                mover=xp.where(changed & staying.any(0), mover, turns.mover),
                shown=turns.shown & same_episode,
                closing=closing,
                terminated=terminated | (turns.terminated & same_episode & ~staying),
                rank=xp.where(exits, self._numbers, rank),
            ),
        )

    def _visited(self, books: ArrayBooks, orders: Orders) -> tuple[ArrayBooks, Visit]:
        """Gives the timestep to the first whose closing turn is due, or else to the mover."""
        xp = self.xp
        turns = turns_of(books)
        terminal = orders.asked & turns.closing.any(0)
        if self.options.keep_all_agents:  # closing turns wait for the end
            terminal = terminal & ~books.playing.any(0)
        first_due = xp.where(turns.closing, turns.rank, xp.iinfo(turns.rank.dtype).max).min(0)
        agent = xp.where(terminal, first_due % self._count, turns.mover)
        visited = (self._numbers == agent) & orders.asked
        closed = visited & terminal
        paid = visited & ~orders.starting
        visit = Visit(
            agent=agent,
            terminal=terminal,
            live=~(closed & turns.terminated).any(0),
            entered=(visited & ~turns.shown).any(0),
            reward=xp.where(paid, books.owed, 0).sum(0).astype(np.float32),
        )
        closing = turns.closing & ~closed
        books = books._replace(
            over=~(books.playing | closing).any(0),
            owed=xp.where(paid, 0, books.owed),
            turns=turns._replace(
                awaiting_move=~terminal & (orders.asked | turns.awaiting_move),
                shown=(turns.shown | visited) & ~closed,
                closing=closing,
            ),
        )
        return books, visit

"""Advances parallel books, and copies their results into a block for each group."""

import functools
from collections.abc import Iterable
from itertools import cycle, repeat

import numpy as np

from marl_wrappers.arrays.errors import CONVERSION_ERRORS
from marl_wrappers.arrays.kernels import any_true, byte_array, chained, float32_array
from marl_wrappers.arrays.masks import with_a_choice
from marl_wrappers.arrays.nests import Nest, constant, map_leaves, select, take
from marl_wrappers.arrays.reading import read_all, reward_amount
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import ArrayStep, Block
from marl_wrappers.core.types import Rows
from marl_wrappers.stepping.books import ABSENT, DISCOUNT, TERMINAL
from marl_wrappers.stepping.parallel import ParallelBooks
from marl_wrappers.stepping.stepper import Stepper


class _GroupGatherer:
    """Builds one group's block. The group's members begin at `start` in the books' `order`."""

    def __init__(self, layout: Layout, name: str, start: int) -> None:
        self.name = name
        self._group = layout.groups[name]
        self.checker = self._group.checker
        self._reader = self._group.observation_reader
        self._members = slice(start, start + len(self._group.agents))
        self._leading = layout.members_shape(name)
        self._constants = (
            self._group.mask_reader.filled(self._leading, True),
            constant(self._leading, False, bool),
            constant(self._leading, 1, np.float32),
        )
        """The masks, `terminal` and `discount` of a step on which all play on without masks."""
        self._nested_masks = isinstance(self._group.legal_spec, (dict, tuple))

    def block(self, all_books: list[ParallelBooks], rows: Rows, out: Nest) -> Block:
        """The group's block from these books. Its observations go into `out`, if that is given."""
        leading = self._leading
        legal, terminal, discount = self._constants
        if rows is not None:
            leading = (len(rows), leading[-1])
            legal, terminal, discount = take(self._constants, slice(len(rows)))
        observations: list[object] = []
        rewards: list[object] = []
        members = self._members
        steady = True
        masked = False
        for books in all_books:
            observations += books.observations[members]
            rewards += books.rewards[members]
            if not books.steady:
                steady = False
            if books.masks:
                masked = books.masked = True
        try:
            observation = self._reader.many(observations, leading, out)
        except CONVERSION_ERRORS:
            describe = functools.partial(self._describe, "observation", all_books)
            observation = read_all(self._reader, observations, leading, describe)
        try:
            reward = float32_array(rewards, leading)
        except CONVERSION_ERRORS:
            amounts = list(map(reward_amount, cycle(self._group.agents), rewards))
            reward = np.array(amounts, np.float32).reshape(leading)
        all_ones = discount
        present = first = None
        if not steady:
            terminal, discount, present, first = self._read_fates(all_books, terminal, discount)
        if masked:
            legal = self._masks(all_books, discount)
            if not steady and any_true(truncated := terminal & (discount != 0)):
                legal = with_a_choice(self._group.action_space, legal, truncated)
        elif discount is not all_ones and not discount.all():
            legal = select(discount != 0, legal, self._group.mask_reader.nothing)
        elif self._nested_masks:
            legal = map_leaves(lambda leaf: leaf, legal)  # a dict is not read-only
        index = ... if rows is None else rows
        # By position, because keywords would slow every step.
        return Block(
            self.name, index, observation, legal, terminal, reward, reward, discount, present, first
        )

    def _read_fates(
        self, all_books: list[ParallelBooks], terminal: np.ndarray, discount: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None]:
        """A block's `terminal`, `discount`, `present` and `first`.

        If all members play on, the first two are the constants that were given.
        """
        present = first = None
        entered = chained(books.entered[self._members] for books in all_books)
        if any(entered):
            first = byte_array(entered, bool).reshape(terminal.shape)
        fates = chained(books.fates[self._members] for books in all_books)
        if any(fates):
            fate = byte_array(fates, np.uint8).reshape(terminal.shape)
            terminal = TERMINAL.take(fate)
            discount = DISCOUNT.take(fate)
            present = fate != ABSENT if ABSENT in fates else None
        return terminal, discount, present, first

    def _masks(self, all_books: list[ParallelBooks], discount: np.ndarray) -> Nest:
        """The backends' masks. Nothing is legal for an agent that is terminated or absent."""
        reader = self._group.mask_reader
        masks = [books.masks.get(agent) for books in all_books for agent in self._group.agents]
        if discount is not self._constants[2]:
            for entry in np.flatnonzero(discount == 0):
                masks[entry] = reader.nothing
        describe = functools.partial(self._describe, "action mask", all_books)
        return read_all(reader, masks, discount.shape, describe)

    def _describe(self, what: str, all_books: list[ParallelBooks], entry: int) -> str:
        index, slot = divmod(entry, len(self._group.agents))
        return all_books[index].describe_value(what, self._group.agents[slot])


class ParallelStepper(Stepper[ParallelBooks]):
    """One parallel environment."""

    def __init__(self, all_books: list[ParallelBooks], layout: Layout) -> None:
        super().__init__(all_books, layout)
        self._gatherers = []
        start = 0
        for name, group in layout.groups.items():
            self._gatherers.append(_GroupGatherer(layout, name, start))
            start += len(group.agents)

    def recv(self) -> ArrayStep:
        joint: list[object] = []
        for position, actions in enumerate(self._actions or ()):
            joint += self._gatherers[position].checker.for_backends(actions, 1)
        books = self.all_books[0]
        books.advance(joint)
        blocks = []
        for gatherer in self._gatherers:
            blocks.append(gatherer.block(self.all_books, None, None))
        state = self._single_state() if self._has_state else None
        return ArrayStep(books.step_type, blocks, books.moves, None, state)


class ParallelVectorStepper(ParallelStepper):
    """Many parallel environments."""

    def recv(self) -> ArrayStep:
        joints: Iterable[object] = repeat(())
        if self._actions is not None:
            pairs = zip(self._gatherers, self._actions)
            by_group = [gatherer.checker.for_backends(actions, 2) for gatherer, actions in pairs]
            joints = by_group[0] if len(by_group) == 1 else map(chained, zip(*by_group))
        all_books = self._books_of(self._rows)
        self._advance_all(all_books, joints)
        blocks = [
            gatherer.block(all_books, self._rows, self._observation_buffer(gatherer.name))
            for gatherer in self._gatherers
        ]
        return self._vector_step(all_books, blocks, None)

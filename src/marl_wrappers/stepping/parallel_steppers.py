"""Gathers what parallel episodes report into a block for each group."""

import functools
from collections.abc import Iterable
from itertools import cycle, repeat

import numpy as np

from marl_wrappers.arrays.errors import CONVERSION_ERRORS
from marl_wrappers.arrays.kernels import any_true, byte_array, float32_array, joined
from marl_wrappers.arrays.nests import Nest, Raw, constant, map_leaves, select, take
from marl_wrappers.arrays.reading import read_all, reward_amount
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import ArrayStep, Block
from marl_wrappers.core.types import Rows
from marl_wrappers.stepping.books import ABSENT, DISCOUNT, TERMINAL, with_a_choice
from marl_wrappers.stepping.parallel import ParallelBooks
from marl_wrappers.stepping.stepper import Stepper


class _GroupGatherer:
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
        self._nested_masks = isinstance(self._group.legal_spec, (dict, tuple))

    def block(self, all_books: list[ParallelBooks], rows: Rows, out: Nest) -> Block:
        """First a block in which all play on without masks. Then it adds whatever else is so."""
        leading = self._leading
        legal, terminal, discount = self._constants
        if rows is not None:
            leading = (len(rows), leading[-1])
            legal, terminal, discount = take(self._constants, slice(len(rows)))
        observations: list[Raw] = []
        rewards: list[Raw] = []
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
        index = ... if rows is None else rows
        block = Block(
            self.name, index, observation, legal, terminal, reward, reward, discount, None, None
        )
        if not steady:
            self._add_fates(block, all_books)
        if masked:
            block.legal_actions = self._masks(block, all_books)
            if not steady and any_true(truncated := block.terminal & (block.discount != 0)):
                space = self._group.action_space
                block.legal_actions = with_a_choice(space, block.legal_actions, truncated)
        elif block.discount is not discount and not block.discount.all():
            block.legal_actions = select(
                block.discount != 0, legal, self._group.mask_reader.nothing
            )
        elif self._nested_masks:
            block.legal_actions = map_leaves(lambda leaf: leaf, legal)  # a dict is not read-only
        return block

    def _add_fates(self, block: Block, all_books: list[ParallelBooks]) -> None:
        entered = joined(books.entered[self._members] for books in all_books)
        if any(entered):
            block.first = byte_array(entered, bool).reshape(block.reward.shape)
        fates = joined(books.fates[self._members] for books in all_books)
        if any(fates):
            fate = byte_array(fates, np.uint8).reshape(block.reward.shape)
            block.terminal = TERMINAL.take(fate)
            block.discount = DISCOUNT.take(fate)
            block.present = fate != ABSENT if ABSENT in fates else None

    def _masks(self, block: Block, all_books: list[ParallelBooks]) -> Nest:
        reader = self._group.mask_reader
        masks = [books.masks.get(agent) for books in all_books for agent in self._group.agents]
        if block.discount is not self._constants[2]:
            for place in np.flatnonzero(block.discount == 0):
                masks[place] = reader.nothing
        describe = functools.partial(self._describe, "action mask", all_books)
        return read_all(reader, masks, block.reward.shape, describe)

    def _describe(self, what: str, all_books: list[ParallelBooks], place: int) -> str:
        row, slot = divmod(place, len(self._group.agents))
        return all_books[row].describe(f"The {what} of agent {self._group.agents[slot]!r}")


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
        joint: list[Raw] = []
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
        joints: Iterable[Raw] = repeat(())
        if self._actions is not None:
            pairs = zip(self._gatherers, self._actions)
            by_group = [gatherer.checker.for_backends(actions, 2) for gatherer, actions in pairs]
            joints = by_group[0] if len(by_group) == 1 else map(joined, zip(*by_group))
        all_books = self._books_of(self._rows)
        self._advance_rows(all_books, joints)
        blocks = [
            gatherer.block(all_books, self._rows, self._observation_buffer(gatherer.name))
            for gatherer in self._gatherers
        ]
        return self._vector_step(all_books, blocks, None)

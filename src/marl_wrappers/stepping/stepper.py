"""The `ArrayEnv` at the bottom of a stack, for backends that are one environment each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from marl_wrappers.arrays.kernels import byte_array
from marl_wrappers.arrays.nests import Nest, Raw
from marl_wrappers.arrays.reading import read_all, read_one, reader_for
from marl_wrappers.arrays.spaces import spec_of
from marl_wrappers.core.array_env import ArrayEnv
from marl_wrappers.core.infos import read_info_values
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import Actions, ArrayStep, Block
from marl_wrappers.core.types import Agent, Infos, Origin, ResetOptions, Rows, Saved
from marl_wrappers.stepping.books import Books

BooksType = TypeVar("BooksType", bound=Books[Any])


class Stepper(ArrayEnv, Generic[BooksType]):
    """Holds the books of each environment, and steps them one after another.

    `send` only keeps the actions. In `recv`, a subclass advances the books and copies their results
    into blocks.

    Attributes:
        all_books: The books of each environment.
        observation_buffers: By group, where a step of all environments puts its observations. By
            default they go into new arrays.
    """

    def __init__(self, all_books: list[BooksType], layout: Layout) -> None:
        self.all_books = all_books
        self.layout = layout
        self.observation_buffers: Mapping[str, Nest] = {}
        self._actions: Actions | None = None
        self._rows: Rows = None
        self._has_state = layout.state_space is not None
        if layout.state_space is not None:
            self._state_reader = reader_for(spec_of(layout.state_space))

    def seed(self, seeds: Sequence[int]) -> None:
        for books, seed in zip(self.all_books, seeds, strict=True):
            books.seeds.seed(seed)

    def get_seed_streams(self) -> Saved:
        return [books.get_seed_streams() for books in self.all_books]

    def set_seed_streams(self, saved: Saved) -> None:
        for books, streams in zip(self.all_books, saved, strict=True):
            books.set_seed_streams(streams)

    def reset(self, reset_options: ResetOptions, rows: Rows = None) -> ArrayStep:
        for books in self._books_of(rows):
            books.reset_options = reset_options
            books.over = True
        self._actions = None
        self._rows = rows
        return self.recv()

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        self._actions = actions
        self._rows = rows

    def truncate_after_move(self, rows: Sequence[int]) -> None:
        for row in rows:
            self.all_books[row].last_move = True

    def agents(self) -> list[list[Agent]]:
        return [books.agents() for books in self.all_books]

    def infos(self) -> list[Infos]:
        return [books.infos() for books in self.all_books]

    def info_values(self, keys: Sequence[str]) -> np.ndarray:
        uncopied = [books.adapter.infos() for books in self.all_books]
        return read_info_values(uncopied, self.layout.agents, keys)

    def render(self) -> list[Raw]:
        return [books.render() for books in self.all_books]

    def backends(self) -> list[Raw]:
        return [books.adapter.environment for books in self.all_books]

    def origin(self) -> Origin:
        return tuple(books.layout.origin for books in self.all_books)

    def snapshot(self) -> Saved:
        return [books.snapshot() for books in self.all_books]

    def restore(self, saved: Saved, seeds: Sequence[int] | None) -> None:
        for index, books in enumerate(self.all_books):
            books.restore(saved[index], None if seeds is None else seeds[index])

    def close(self) -> None:
        for books in self.all_books:
            books.close()

    def _books_of(self, rows: Rows) -> list[BooksType]:
        return self.all_books if rows is None else [self.all_books[row] for row in rows.tolist()]

    def _observation_buffer(self, group: str) -> Nest:
        return self.observation_buffers.get(group) if self._rows is None else None

    def _advance_all(self, all_books: list[BooksType], actions: Iterable[object]) -> None:
        try:
            for books, action in zip(all_books, actions):
                books.advance(action)
        except Exception as error:
            error.add_note(f"Raised in row {books.env_index} of the vector.")
            raise

    def _single_state(self) -> Nest:
        return read_one(self._state_reader, self.all_books[0].state(), "The global state")

    def _vector_step(
        self, all_books: list[BooksType], blocks: list[Block], agents: np.ndarray | None
    ) -> ArrayStep:
        state = None
        if self._has_state:
            states = [books.state() for books in all_books]
            state = read_all(
                self._state_reader,
                states,
                (len(states),),
                lambda entry: all_books[entry].describe("The global state"),
            )
        step_types = byte_array([books.step_type for books in all_books], np.int8)
        moves = np.array([books.moves for books in all_books])
        return ArrayStep(step_types, blocks, moves, agents, state, self._rows)

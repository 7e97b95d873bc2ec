"""The `ArrayEnv` at the bottom of a stack, which steps one adapter after another."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from marl_wrappers.arrays.kernels import byte_array
from marl_wrappers.arrays.nests import Array, Nest, Raw
from marl_wrappers.arrays.reading import read_all, read_one, reader_for
from marl_wrappers.arrays.spaces import spec_of
from marl_wrappers.core.array_env import ArrayEnv
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import Actions, ArrayStep, Block
from marl_wrappers.core.types import Agent, Infos, Options, Origin, Rows, Saved
from marl_wrappers.stepping.episode import Episode

EpisodeType = TypeVar("EpisodeType", bound=Episode[Any])


class Stepper(ArrayEnv, Generic[EpisodeType]):
    """A subclass advances the episodes in `recv`, and copies what they report into blocks.

    Attributes:
        observation_buffers: By group, where a step of all rows puts its observations. By default
            they go into new arrays.
    """

    def __init__(self, episodes: list[EpisodeType], layout: Layout) -> None:
        self.episodes = episodes
        self.layout = layout
        self.observation_buffers: Mapping[str, Nest] = {}
        self._actions: Actions | None = None
        self._rows: Rows = None
        self._has_state = layout.state_space is not None
        if layout.state_space is not None:
            self._state_reader = reader_for(spec_of(layout.state_space))

    def seed(self, seeds: Sequence[int]) -> None:
        for episode, seed in zip(self.episodes, seeds, strict=True):
            episode.seeds.restart(seed)

    def get_seed_streams(self) -> Saved:
        return [episode.get_seed_streams() for episode in self.episodes]

    def set_seed_streams(self, saved: Saved) -> None:
        for episode, streams in zip(self.episodes, saved, strict=True):
            episode.set_seed_streams(streams)

    def reset(self, options: Options, rows: Rows = None) -> ArrayStep:
        for episode in self._episodes_of(rows):
            episode.reset_options = options
            episode.over = True
        self._actions = None
        self._rows = rows
        return self.recv()

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        self._actions = actions
        self._rows = rows

    def truncate_after_move(self, rows: Sequence[int]) -> None:
        for row in rows:
            self.episodes[row].last_move = True

    def agents(self) -> list[list[Agent]]:
        return [episode.agents() for episode in self.episodes]

    def infos(self) -> list[Infos]:
        return [episode.infos() for episode in self.episodes]

    def render(self) -> list[Raw]:
        return [episode.render() for episode in self.episodes]

    def backends(self) -> list[Raw]:
        return [episode.adapter.environment for episode in self.episodes]

    def origin(self) -> Origin:
        return tuple(episode.layout.origin for episode in self.episodes)

    def snapshot(self) -> Saved:
        return [episode.snapshot() for episode in self.episodes]

    def restore(self, saved: Saved, seeds: Sequence[int] | None) -> None:
        for row, episode in enumerate(self.episodes):
            episode.restore(saved[row], None if seeds is None else seeds[row])

    def close(self) -> None:
        for episode in self.episodes:
            episode.close()

    def _episodes_of(self, rows: Rows) -> list[EpisodeType]:
        return self.episodes if rows is None else [self.episodes[row] for row in rows.tolist()]

    def _observation_buffer(self, group: str) -> Nest:
        return self.observation_buffers.get(group) if self._rows is None else None

    def _advance_rows(self, episodes: list[EpisodeType], actions: Iterable[Raw]) -> None:
        try:
            for episode, action in zip(episodes, actions):
                episode.advance(action)
        except Exception as error:
            error.add_note(f"Raised in row {episode.row} of the vector.")
            raise

    def _single_state(self) -> Nest:
        return read_one(self._state_reader, self.episodes[0].state(), "The global state")

    def _vector_step(
        self, episodes: list[EpisodeType], blocks: list[Block], agents: Array
    ) -> ArrayStep:
        state = None
        if self._has_state:
            states = [episode.state() for episode in episodes]
            state = read_all(
                self._state_reader,
                states,
                (len(states),),
                lambda place: episodes[place].describe("The global state"),
            )
        step_types = byte_array([episode.step_type for episode in episodes], np.int8)
        moves = np.array([episode.moves for episode in episodes])
        return ArrayStep(step_types, blocks, moves, agents, state, self._rows)

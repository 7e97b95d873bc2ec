"""The rows of a JAX game, which one compiled call moves and resets."""

import abc
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from marl_wrappers.adapters.jax_games import JaxGame, ParallelGame, SequentialGame
from marl_wrappers.adapters.refusals import refuse_options
from marl_wrappers.arrays.nests import Nest, map_leaves, put, take
from marl_wrappers.arrays.spaces import Space
from marl_wrappers.core.types import Agent, ResetOptions
from marl_wrappers.stepping.batched.adapter import (
    BatchedAdapter,
    BatchedParallelAdapter,
    BatchedSequentialAdapter,
    BatchedStep,
    BatchedTurn,
)

GameType = TypeVar("GameType", bound=JaxGame)
_ROWS_PER_EXTRA_VIEW = 8


def _key(seed: jax.Array, move: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.PRNGKey(seed), move)


class JaxRows(BatchedAdapter, Generic[GameType]):
    """Notes the moves and the resets of a step, and carries them out together in `_advance`.

    A row's reset gets the key `fold_in(PRNGKey(seed), 0)`, and its nth move `fold_in(..., n)`, so
    no row depends on another.
    """

    def __init__(self, game: GameType) -> None:
        super().__init__(game.observation_spaces, game.action_spaces, game.environment)
        self.game = game

    def allocate(self, num_envs: int) -> None:
        self._actions = map_leaves(
            lambda leaf: np.full((num_envs, *leaf.shape), leaf), self.game.blank_actions()
        )
        self._orders = np.zeros((3, num_envs), np.int32)
        """Who moves, who starts, and their seeds: one array, since each transfer takes time."""
        self._counts = jax.device_put(np.zeros((3, num_envs), np.int32))
        """Each row's seed, its number of moves, and for how many calls it has stood still."""
        likes, self._structure = jax.tree.flatten(self.game.frame_shapes)
        self._leaves = [jnp.zeros((num_envs, *like.shape), like.dtype) for like in likes]
        """The frames, kept flat, since taking a backend's classes apart on each call is slow."""
        self._compiled = jax.jit(jax.vmap(self._advanced, (0, 1, 0, 1), (0, 1, 0)))

    def reset(self, rows: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> None:
        refuse_options(options, f"{self.game.backend_name} takes none.")
        self._orders[1] = rows
        self._orders[2] = seeds

    def step(self, actions: Nest, rows: np.ndarray) -> None:
        self._actions = map_leaves(
            lambda like, given: np.array(given, like.dtype), self._actions, actions
        )
        self._orders[0] = rows

    def snapshot(self) -> Any:
        return self._leaves, self._counts  # JAX's arrays never change

    def restore(self, snapshot: Any, seeds: np.ndarray | None) -> None:
        self._leaves, self._counts = snapshot
        self._orders[:] = 0
        if seeds is not None:
            self._counts = jnp.asarray(np.vstack([seeds, np.asarray(self._counts)[1:]]), np.int32)
            self._leaves = self._reseeded(self._leaves, self._counts)

    def state_space(self) -> Space | None:
        return self.game.state_space

    def state(self) -> Any:
        return jax.device_get(self.game.state(self._frames()))

    @abc.abstractmethod
    def _shown(self, frame: Nest, rests: jax.Array) -> Nest:
        """What the host needs of a row after every step."""

    def _frames(self) -> Any:
        return self._structure.unflatten(self._leaves)

    def _advance(self) -> Any:
        """Gives what is `_shown` of the new frames, as NumPy arrays."""
        orders = self._orders
        self._orders = np.zeros(orders.shape, np.int32)
        self._leaves, self._counts, shown = self._compiled(
            self._leaves, self._counts, self._actions, orders
        )
        return jax.tree.map(np.asarray, shown)

    def _advanced(self, leaves: Nest, counts: jax.Array, actions: Nest, orders: jax.Array) -> Nest:
        moving, starting = orders[:2] != 0
        seed = jnp.where(starting, orders[2], counts[0])
        moves = jnp.where(starting, 0, counts[1] + moving)
        rests = jnp.where(starting | moving, 0, counts[2] + 1)
        frame = self._structure.unflatten(leaves)
        frame = self.game.next_frame(_key(seed, moves), frame, actions, moving, starting)
        return jax.tree.leaves(frame), jnp.stack([seed, moves, rests]), self._shown(frame, rests)

    @cached_property
    def _reseeded(self) -> Any:
        def one_row(leaves: Nest, counts: jax.Array) -> Nest:
            frame = self._structure.unflatten(leaves)
            return jax.tree.leaves(self.game.reseeded(_key(counts[0], counts[1]), frame))

        return jax.jit(jax.vmap(one_row, (0, 1)))


class ParallelRows(JaxRows[ParallelGame], BatchedParallelAdapter):
    """The rows of a game whose agents act together."""

    def report(self) -> BatchedStep:
        return BatchedStep(*self._advance())

    def infos(self) -> Mapping[Agent, Mapping[str, Any]]:
        return self.game.infos(jax.device_get(self._frames().infos), row_axes=1)

    def _shown(self, frame: Nest, rests: jax.Array) -> Nest:
        observations, masks = self.game.views(frame)
        return observations, frame.rewards, frame.terminations, frame.truncations, masks


class SequentialRows(JaxRows[SequentialGame], BatchedSequentialAdapter):
    """The rows of a turn-based game. Each step also makes the view that will be asked for."""

    def allocate(self, num_envs: int) -> None:
        super().allocate(num_envs)
        self._views_per_call = -(-num_envs // _ROWS_PER_EXTRA_VIEW)
        self._compiled_views = jax.jit(self._views)

    def report(self) -> BatchedTurn:
        turn, rewards, self._view = self._advance()
        self._viewers, movers, terminated, truncated = turn.T
        return BatchedTurn(movers, rewards, terminated != 0, truncated != 0)

    def snapshot(self) -> Any:
        return super().snapshot(), self._viewers, self._view

    def restore(self, snapshot: Any, seeds: np.ndarray | None) -> None:
        rows, self._viewers, self._view = snapshot
        super().restore(rows, seeds)

    def observe(self, agents: np.ndarray) -> tuple[Nest, Nest]:
        (unseen,) = (agents != self._viewers).nonzero()
        view = map_leaves(np.array, self._view) if len(unseen) else self._view
        # These are few, as under a time limit. They go in parts of one size, which compile once.
        for first in range(0, len(unseen), self._views_per_call):
            rows = unseen[first : first + self._views_per_call]
            wanted = np.zeros((2, self._views_per_call), np.int32)
            wanted[:, : len(rows)] = rows, agents[rows]
            made = jax.device_get(self._compiled_views(self._leaves, wanted))
            put(view, rows, take(made, slice(len(rows))))
        return view  # type: ignore[no-any-return]

    def _shown(self, frame: Nest, rests: jax.Array) -> Nest:
        """A finished game shows its players' views in turn, as its closing turns will want them."""
        rewards, terminated, truncated, _ = self.game.report(frame)
        mover = self.game.mover(frame)
        viewer = jnp.where(terminated | truncated, rests % len(self.action_spaces), mover)
        # One array, since each result of a compiled call takes time.
        turn = jnp.stack([viewer, mover, terminated, truncated])
        return turn, rewards, self.game.view(frame, viewer)

    def _views(self, leaves: Nest, wanted: jax.Array) -> Nest:
        rows, agents = wanted
        frames = self._structure.unflatten([leaf[rows] for leaf in leaves])
        return jax.vmap(self.game.view)(frames, agents)

"""The rows of a JAX game, which one compiled call moves and resets."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from marl_wrappers.adapters.jax_games import JaxGame, JointFrame, ParallelGame, part_size
from marl_wrappers.adapters.refusals import refuse_options
from marl_wrappers.arrays.nests import Nest, map_leaves
from marl_wrappers.arrays.spaces import Space
from marl_wrappers.core.types import Agent, ResetOptions
from marl_wrappers.stepping.batched.adapter import (
    BatchedAdapter,
    BatchedParallelAdapter,
    BatchedStep,
)

GameType = TypeVar("GameType", bound=JaxGame)


def _keys(seeds: jax.Array, moves: jax.Array) -> jax.Array:
    return jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.PRNGKey)(seeds), moves)


class JaxRows(BatchedAdapter, Generic[GameType]):
    """Notes the moves and the resets of a step, and carries them out together in one call.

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
        self._orders = np.zeros((4, num_envs), np.int32)
        """Who moves, who starts, their seeds, and the numbers of those who start.

        It is one array, since each transfer takes time.
        """
        self._counts = jax.device_put(np.zeros((2, num_envs), np.int32))
        """Each row's seed, and its number of moves."""
        likes, self._structure = jax.tree.flatten(self.game.frame_shapes)
        self._leaves = [jnp.zeros((num_envs, *like.shape), like.dtype) for like in likes]
        """The frames, kept flat, since taking a backend's classes apart on each call is slow."""

    def reset(self, rows: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> None:
        refuse_options(options, f"{self.game.backend_name} takes none.")
        self._orders[1] = rows
        self._orders[2] = seeds
        (numbers,) = rows.nonzero()
        self._orders[3] = rows.argmax()
        self._orders[3, : len(numbers)] = numbers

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

    def _frames(self) -> Any:
        return self._structure.unflatten(self._leaves)

    def _compile(self, show: Callable[..., Nest]) -> Callable[..., Any]:
        """A function that carries out the orders, and gives what `show` makes of the result.

        `show` gets the frames, who has moved, who has started, and the arguments of the call.
        """

        def advanced(leaves: Nest, counts: Nest, actions: Nest, orders: Nest, *more: Nest) -> Nest:
            moving, starting = orders[:2] != 0
            seeds = jnp.where(starting, orders[2], counts[0])
            moves = jnp.where(starting, 0, counts[1] + moving)
            # Every row is moved, whether the result is kept or not, so it must have started first.
            frames = self._started(
                self._structure.unflatten(leaves), seeds, orders[3], starting.sum()
            )
            frames = jax.vmap(self.game.moved)(_keys(seeds, moves), frames, actions, moving)
            shown = show(frames, moving, starting, *more)
            return jax.tree.leaves(frames), jnp.stack([seeds, moves]), shown

        compiled = jax.jit(advanced)

        def advance(*arguments: Nest) -> Any:
            orders = self._orders
            self._orders = np.zeros(orders.shape, np.int32)
            self._leaves, self._counts, shown = compiled(
                self._leaves, self._counts, self._actions, orders, *arguments
            )
            return shown

        return advance

    def _started(self, frames: Nest, seeds: jax.Array, rows: jax.Array, count: jax.Array) -> Nest:
        """Starts the first `count` of `rows`, part by part. On most steps, one part holds all."""
        size = part_size(len(rows))

        def next_part(number: jax.Array, frames: Nest) -> Nest:
            own = jax.lax.dynamic_slice_in_dim(rows, number * size, size)
            fresh = jax.vmap(self.game.first_frame)(_keys(seeds[own], jnp.zeros_like(own)))
            return jax.tree.map(lambda leaf, new: leaf.at[own].set(new), frames, fresh)

        return jax.lax.fori_loop(0, -(-count // size), next_part, frames)

    @cached_property
    def _reseeded(self) -> Callable[..., Nest]:
        def reseeded(leaves: Nest, counts: jax.Array) -> Nest:
            frames = self._structure.unflatten(leaves)
            return jax.tree.leaves(jax.vmap(self.game.reseeded)(_keys(*counts), frames))

        return jax.jit(reseeded)  # type: ignore[no-any-return]


class ParallelRows(JaxRows[ParallelGame], BatchedParallelAdapter):
    """The rows of a game whose agents act together."""

    def __init__(self, game: ParallelGame) -> None:
        super().__init__(game)
        self._advance = self._compile(self._shown)

    def report(self) -> BatchedStep:
        return BatchedStep(*jax.tree.map(np.asarray, self._advance()))

    def infos(self) -> Mapping[Agent, Mapping[str, Any]]:
        return self.game.infos(jax.device_get(self._frames().infos), row_axes=1)

    def _shown(self, frames: JointFrame, *_: jax.Array) -> Nest:
        observations, masks = jax.vmap(self.game.views)(frames)
        return observations, frames.rewards, frames.terminations, frames.truncations, masks

"""The rows of a JAX simulator, which one compiled call moves and resets."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from marl_wrappers.arrays.nests import Nest, map_leaves


def _keys(seeds: jax.Array, moves: jax.Array) -> jax.Array:
    return jax.vmap(lambda seed, move: jax.random.fold_in(jax.random.PRNGKey(seed), move))(
        seeds, moves
    )


def _replace_rows(rows: jax.Array, changed: Nest, frame: Nest) -> Nest:
    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        # A dtype that drifted from call to call would make JAX compile again.
        fitted = new if new.dtype == old.dtype else new.astype(old.dtype)
        return jnp.where(rows.reshape(-1, *[1] * (old.ndim - 1)), fitted.reshape(old.shape), old)

    return jax.tree.map(choose, changed, frame)


class JaxRows:
    """Notes the moves and the resets of a step, and carries them out together in `advance`.

    A row's reset gets the key `fold_in(PRNGKey(seed), 0)`, and its nth move `fold_in(..., n)`, so
    no row depends on another. A frame is any pytree with a first axis of rows.

    Args:
        start: `keys -> frame`.
        move: `(keys, frame, actions) -> frame`.
        show: `(frame, rests) -> arrays` that are needed on the host after every step. `rests`
            tells for how many calls each row has stood still.
        idle_actions: Actions for all rows, in the dtypes that `move` takes.
        rare_starts: Whether to skip `start` on steps that need none. Deciding that takes longer
            than starting a board game, and less time than starting a simulated world.
    """

    def __init__(
        self,
        start: Callable[..., Nest],
        move: Callable[..., Nest],
        show: Callable[..., Nest],
        idle_actions: Nest,
        rare_starts: bool,
    ) -> None:
        self._start = start
        self._move = move
        self._show = show
        self._rare_starts = rare_starts
        self._actions = idle_actions
        count = len(jax.tree.leaves(idle_actions)[0])
        self._orders = np.zeros((3, count), np.int32)
        """Who moves, who starts, and their seeds: one array, since each transfer takes time."""
        self._counts = jnp.zeros((3, count), np.int32)
        """Each row's seed, its number of moves, and its rests."""

        def after_one_move(seeds: jax.Array) -> Nest:
            keys = _keys(seeds, seeds)
            return move(keys, start(keys), idle_actions)

        shapes = jax.eval_shape(after_one_move, self._orders[2])
        likes, self._structure = jax.tree.flatten(shapes)
        self._leaves = [jnp.zeros(like.shape, like.dtype) for like in likes]
        """The frame, kept flat, since taking a backend's classes apart on each call is slow."""
        self._compiled = jax.jit(self._advanced)

    @property
    def frame(self) -> Any:
        return self._structure.unflatten(self._leaves)

    def query(self, function: Callable[[Nest, jax.Array], Nest]) -> Callable[[np.ndarray], Any]:
        """Compiles `(frame, argument) -> arrays` into a function of the latest frame."""
        compiled = jax.jit(lambda leaves, given: function(self._structure.unflatten(leaves), given))
        return lambda given: compiled(self._leaves, given)

    def snapshot(self) -> tuple[list[jax.Array], jax.Array]:
        return self._leaves, self._counts  # JAX's arrays never change

    def restore(
        self, snapshot: tuple[list[jax.Array], jax.Array], seeds: np.ndarray | None
    ) -> None:
        self._leaves, self._counts = snapshot
        self._orders[:] = 0
        if seeds is not None:
            self._counts = jnp.asarray(np.vstack([seeds, np.asarray(self._counts)[1:]]), np.int32)

    def step(self, actions: Nest, rows: np.ndarray) -> None:
        self._actions = map_leaves(
            lambda like, given: np.array(given, like.dtype), self._actions, actions
        )
        self._orders[0] = rows

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self._orders[1] = rows
        self._orders[2] = seeds

    def advance(self) -> Any:
        """Gives what `show` makes of the new frame, as NumPy arrays."""
        orders = self._orders
        self._orders = np.zeros(orders.shape, np.int32)
        self._leaves, self._counts, shown = self._compiled(
            self._leaves, self._counts, self._actions, orders
        )
        return jax.tree.map(np.asarray, shown)

    def _advanced(self, leaves: Nest, counts: jax.Array, actions: Nest, orders: jax.Array) -> Nest:
        frame = self._structure.unflatten(leaves)
        moving, starting = orders[:2] != 0
        seeds = jnp.where(starting, orders[2], counts[0])
        moves = jnp.where(starting, 0, counts[1] + moving)
        rests = jnp.where(starting | moving, 0, counts[2] + 1)

        def start() -> Nest:
            return _replace_rows(starting, self._start(_keys(seeds, moves)), frame)

        # Every row is moved, whether the result is kept or not, so it must have started first.
        begun = jax.lax.cond(starting.any(), start, lambda: frame) if self._rare_starts else start()
        moved = _replace_rows(moving, self._move(_keys(seeds, moves), begun, actions), begun)
        return jax.tree.leaves(moved), jnp.stack([seeds, moves, rests]), self._show(moved, rests)

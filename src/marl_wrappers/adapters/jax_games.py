"""One environment of a JAX backend as pure functions, which serve its vectors and `to_jax`."""

import abc
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.nests import Nest, Raw, map_leaves
from marl_wrappers.arrays.spaces import Space, blank, spec_of, unbounded_box
from marl_wrappers.core.attributes import mark_compiled
from marl_wrappers.core.types import Agent, Infos
from marl_wrappers.stepping.batched.books import Report


def part_size(rows: int) -> int:
    """On how many rows at a time to do work that only some of them need, such as a reset."""
    return -(-rows // 16)


def _fitted(value: jax.Array, like: Raw) -> jax.Array:
    """A dtype that drifted from step to step would break a scan, or make JAX compile again."""
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return value
    return jnp.asarray(value, like.dtype).reshape(like.shape)


def _chosen(condition: jax.Array, new: Nest, old: Nest) -> Nest:
    return jax.tree.map(lambda a, b: jnp.where(condition, _fitted(a, b), b), new, old)


def where_needed(
    needed: jax.Array, work: Callable[..., Nest], arguments: Nest, otherwise: Nest
) -> Nest:
    """`work(*arguments)` if it is `needed`, for costly work that few rows need at a time.

    A plain `vmap` would do it in all rows. This does it in those that need it, part by part.
    No gradient flows through it.
    """

    def one_row(needed: jax.Array, arguments: Nest, otherwise: Nest) -> Nest:
        return jax.lax.cond(needed, lambda: work(*arguments), lambda: otherwise)

    def all_rows(count: int, batched: list[Nest], *given: Nest) -> tuple[Nest, Nest]:
        needed, arguments, otherwise = jax.tree.map(
            lambda has_rows, leaf: (
                leaf if has_rows else jnp.broadcast_to(leaf, (count, *leaf.shape))
            ),
            tuple(batched),
            given,
        )

        def next_part(progress: Nest) -> Nest:
            waiting, results = progress
            (rows,) = jnp.nonzero(waiting, size=part_size(count), fill_value=waiting.argmax())
            found = jax.vmap(work)(*jax.tree.map(lambda leaf: leaf[rows], arguments))
            results = jax.tree.map(lambda leaf, new: leaf.at[rows].set(new), results, found)
            return waiting.at[rows].set(False), results

        _, results = jax.lax.while_loop(lambda each: each[0].any(), next_part, (needed, otherwise))
        return results, jax.tree.map(lambda _: True, results)

    by_rows = jax.custom_batching.custom_vmap(one_row)
    by_rows.def_vmap(all_rows)
    return by_rows(needed, *jax.lax.stop_gradient((arguments, otherwise)))


def fields_named(name: str, state: Nest) -> list[jax.Array]:
    """The arrays of this name in a backend's state, at any depth."""
    return [leaf for path, leaf in jax.tree.leaves_with_path(state) if _ends_in(name, path)]


def with_fields(name: str, state: Nest, change: Callable[[jax.Array], jax.Array]) -> Nest:
    """The state with those arrays changed."""
    return jax.tree.map_with_path(
        lambda path, leaf: change(leaf) if _ends_in(name, path) else leaf, state
    )


def _ends_in(name: str, path: Raw) -> bool:
    return bool(path) and getattr(path[-1], "name", None) == name


def blank_action(space: Space) -> Nest:
    """The blank action, in the dtypes that JAX computes in."""
    return map_leaves(
        lambda leaf: leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)), blank(spec_of(space))
    )


def real_space(real: Nest, declared: spaces.Box | None = None) -> Space:
    """The space of what `jax.eval_shape` has found. A declared box counts only if it fits that."""
    if isinstance(real, Mapping):
        return spaces.Dict({key: real_space(part) for key, part in real.items()})
    if isinstance(real, tuple):
        return spaces.Tuple(map(real_space, real))
    if declared is not None and (declared.shape, declared.dtype) == (real.shape, real.dtype):
        return declared
    return unbounded_box(real.shape, real.dtype)


class JaxGame(abc.ABC):
    """A backend's rules for one row. A *frame* is a pytree with all that a reset or a move gave.

    Attributes:
        state_space: That of the backend's global state, if it has one.
    """

    backend_name: str
    rare_starts = True
    """Whether `started` does its work only in the rows that start. Picking them takes longer
    than starting a board game, and less time than starting a simulated world."""
    observation_spaces: dict[Agent, Space]
    action_spaces: dict[Agent, Space]
    state_space: Space | None = None

    def __init__(self, environment: Any) -> None:
        mark_compiled(environment)
        self.environment = environment

    @abc.abstractmethod
    def start(self, key: jax.Array) -> Nest:
        """The first frame of an episode."""

    @abc.abstractmethod
    def move(self, key: jax.Array, frame: Nest, actions: Nest) -> Nest:
        """The frame after one move."""

    @abc.abstractmethod
    def report(self, frame: Nest) -> Report:
        """The rewards and the flags of the move that led to a frame."""

    @abc.abstractmethod
    def blank_actions(self) -> Nest:
        """Actions in the structure and the dtypes that `move` takes."""

    def state(self, frame: Nest) -> Nest:
        """The global state, of one frame or of a batch."""
        raise NotImplementedError(f"{type(self).__name__} has no global state.")

    def reseeded(self, key: jax.Array, frame: Nest) -> Nest:
        """The frame with new chance, for a backend that keeps its own key in its state."""
        return frame

    @cached_property
    def frame_shapes(self) -> Nest:
        """The shapes and dtypes of every frame. A backend's first state often has others."""

        def after_one_move() -> Nest:
            key = jax.random.PRNGKey(0)
            return self.move(key, self.start(key), self.blank_actions())

        return jax.eval_shape(after_one_move)

    def first_frame(self, key: jax.Array) -> Nest:
        return jax.tree.map(_fitted, self.start(key), self.frame_shapes)

    def moved(self, key: jax.Array, frame: Nest, actions: Nest, moving: jax.Array) -> Nest:
        """The frame after a move, or the same one."""
        return _chosen(moving, self.move(key, frame, actions), frame)

    def started(self, key: jax.Array, frame: Nest, starting: jax.Array) -> Nest:
        """The first frame of an episode, or the same one."""
        if not self.rare_starts:
            return _chosen(starting, self.start(key), frame)
        # Chosen again, so that a gradient flows through the rows that go on.
        return _chosen(starting, where_needed(starting, self.first_frame, (key,), frame), frame)


class JointFrame(NamedTuple):
    """The frame of a `ParallelGame`. Rewards and flags have an entry for each agent."""

    state: Nest
    observations: Nest
    rewards: jax.Array
    terminations: jax.Array
    truncations: jax.Array
    infos: Nest


class ParallelGame(JaxGame):
    """A game whose agents act together. Its actions are a dict by agent."""

    @abc.abstractmethod
    def views(self, frame: JointFrame) -> tuple[dict[Agent, Nest], dict[Agent, Nest]]:
        """The observations and the masks by agent. An agent without a mask may play anything."""

    @abc.abstractmethod
    def infos(self, infos: Nest, row_axes: int) -> Infos:
        """Splits the infos of a frame, or of a batch of frames, by agent."""

    def report(self, frame: JointFrame) -> Report:
        return Report(frame.rewards, frame.terminations, frame.truncations)

    def blank_actions(self) -> dict[Agent, Nest]:
        return {agent: blank_action(space) for agent, space in self.action_spaces.items()}

    def _opening(self, state: Nest, observations: Nest, infos: Nest) -> JointFrame:
        nobody = jnp.zeros(len(self.action_spaces), bool)
        return JointFrame(state, observations, jnp.zeros(nobody.shape), nobody, nobody, infos)


class SequentialGame(JaxGame):
    """A game whose agents take turns, have equal spaces, and all finish on the same move."""

    @abc.abstractmethod
    def mover(self, frame: Nest) -> jax.Array:
        """Who moves next, as an index into the agents."""

    @abc.abstractmethod
    def view(self, frame: Nest, agent: jax.Array) -> tuple[Nest, Nest]:
        """The observation and the mask of any agent."""

    def blank_actions(self) -> np.ndarray:
        return blank_action(next(iter(self.action_spaces.values())))  # type: ignore[no-any-return]

"""Jumanji's games, for several agents and for one."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import spaces
from jumanji import specs, wrappers

from marl_wrappers.adapters.jax_games import (
    JointFrame,
    ParallelGame,
    real_space,
    where_needed,
    with_fields,
)
from marl_wrappers.adapters.jax_rows import ParallelRows
from marl_wrappers.adapters.refusals import refuse_seed
from marl_wrappers.arrays.errors import suggest
from marl_wrappers.arrays.masks import with_a_choice
from marl_wrappers.arrays.nests import Nest, Raw, Shape, take
from marl_wrappers.arrays.spaces import Space, box
from marl_wrappers.core.types import Agent, EnvType

_MASK = "action_mask"
_OWN_VIEW = ("_view", "_views")
"""The endings of the fields that have an axis of agents. No shape can tell: a grid may have as
many rows as there are agents."""
_DOWNLOADS = {"Sokoban-v0"}
_UNFIT_WRAPPERS = (wrappers.AutoResetWrapper, wrappers.VmapAutoResetWrapper, wrappers.VmapWrapper)


def known_ids() -> list[str]:
    return sorted(jumanji.registered_environments() - _DOWNLOADS)


def resolve(name: str, env_type: EnvType | None) -> Callable[..., jumanji.Environment]:
    if name in _DOWNLOADS:
        raise ValueError(
            f"Jumanji downloads the levels of {name!r}, and no id starts a download. Make it with "
            "jumanji.make(), and pass that to wrap() or return it from a factory."
        )
    if name not in known_ids():
        raise ValueError(f"Jumanji has no environment {name!r}.{suggest(name, known_ids())}")
    return functools.partial(_make, name)


def _make(name: str, /, **options: Any) -> jumanji.Environment:
    refuse_seed(options)
    return jumanji.make(name, **options)


def adapt(env: jumanji.Environment) -> ParallelRows:
    return ParallelRows(JumanjiGame(env))


def _levels(env: jumanji.Environment) -> Iterator[jumanji.Environment]:
    yield env
    if isinstance(env, wrappers.Wrapper):
        yield from _levels(env._env)


def _with_more_time(env: jumanji.Environment) -> jumanji.Environment:
    twin = copy.copy(env)
    if isinstance(env, wrappers.Wrapper):
        twin._env = _with_more_time(env._env)
    else:
        twin.time_limit = 2 * env.time_limit
    return twin


def _plain(value: Raw) -> Nest:
    """Named tuples and dataclasses as dicts."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: _plain(part) for name, part in value.items()}
    return value


def _observation_space(
    real: Nest, spec: Raw, by_agent: Collection[str] = (), axes: int = 0
) -> Space:
    """With the bounds of the spec where that fits. The fields `by_agent` lose their first axis."""
    if isinstance(real, dict):
        parts = {
            name: _observation_space(part, getattr(spec, name, None), (), axes + (name in by_agent))
            for name, part in real.items()
        }
        return spaces.Dict(parts)
    declared = _box(spec, axes) if isinstance(spec, specs.BoundedArray) else None
    own = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[axes:], leaf.dtype), real)
    return real_space(own, declared)


def _box(spec: specs.BoundedArray, axes: int) -> spaces.Box:
    """It holds the values of all agents, if the first axis is theirs."""
    dropped = tuple(range(axes))
    low = np.broadcast_to(spec.minimum, spec.shape).min(dropped)
    high = np.broadcast_to(spec.maximum, spec.shape).max(dropped)
    return box(low, high, low.shape, spec.dtype)


class _Actions:
    """One agent's action space, and the way between its actions and masks and Jumanji's.

    Args:
        declared: The bounds of one agent's action.
        mask_shape: The shape of its mask, or None.
    """

    def __init__(self, declared: spaces.Box, mask_shape: Shape | None) -> None:
        self._dtype = declared.dtype
        self._combined: Shape = ()
        """The sizes of the branches, if the mask has an entry for each combination of them."""
        self.space: Space = declared
        if not np.issubdtype(declared.dtype, np.integer) or declared.low.any():
            fits = mask_shape is None
        elif not declared.shape:
            self.space = spaces.Discrete(int(declared.high) + 1)
            fits = mask_shape in (None, (int(declared.high) + 1,))
        elif mask_shape is None:
            self.space = spaces.MultiDiscrete(declared.high.astype(int) + 1)
            fits = True
        else:
            by_branch = mask_shape[:-1] == declared.shape and np.ptp(declared.high) == 0
            combined = mask_shape == tuple(declared.high + 1)
            fits = by_branch != combined
            if combined:  # which no mask for each branch can express
                self._combined = mask_shape
                self.space = spaces.Discrete(int(np.prod(mask_shape)))
            else:
                self.space = spaces.MultiDiscrete(np.full(declared.shape, mask_shape[-1]))
        if not fits:
            raise ValueError(
                f"It is not clear what an {_MASK} of the shape {mask_shape} says about actions "
                f"from {declared}. Write a BatchedParallelAdapter for this game."
            )

    def for_jumanji(self, action: jax.Array) -> jax.Array:
        if self._combined:
            action = jnp.stack(jnp.unravel_index(action, self._combined))
        return jnp.asarray(action, self._dtype)

    def mask(self, given: jax.Array) -> Nest:
        """An agent with nothing to do still has to act, so an empty mask allows every action."""
        flags = given.astype(bool)
        if isinstance(self.space, spaces.MultiDiscrete):
            return with_a_choice(self.space, tuple(flags.reshape(-1, flags.shape[-1])), np.True_)
        return with_a_choice(self.space, flags.ravel(), np.True_)


class JumanjiGame(ParallelGame):
    """A game has several agents if its action has a first axis of `num_agents`.

    The state of a frame is Jumanji's, and the number of moves.
    """

    backend_name = "Jumanji"
    environment: jumanji.Environment

    def __init__(self, env: jumanji.Environment) -> None:
        for level in _levels(env):
            if isinstance(level, _UNFIT_WRAPPERS):
                raise ValueError(
                    "This library makes the batches and the resets itself, and keeps the final "
                    f"observation. Leave {type(level).__name__} out, or pass its `unwrapped`."
                )
        super().__init__(env)
        count = getattr(env, "num_agents", 0)
        self._agent_axes = int(env.action_spec.shape[:1] == (count,))
        self._agents = [f"agent_{number}" for number in range(count if self._agent_axes else 1)]
        _, timestep = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
        seen = _plain(timestep.observation)
        mask = seen.pop(_MASK, None) if isinstance(seen, dict) else None
        self._actions = _Actions(
            _box(env.action_spec, self._agent_axes),
            None if mask is None else mask.shape[self._agent_axes :],
        )
        self._own_fields = {
            name
            for name in (seen if isinstance(seen, dict) and self._agent_axes else ())
            if name.endswith(_OWN_VIEW)
        }
        space = _observation_space(seen, env.observation_spec, self._own_fields)
        self.observation_spaces = dict.fromkeys(self._agents, space)
        self.action_spaces = dict.fromkeys(self._agents, self._actions.space)

    def start(self, key: jax.Array) -> JointFrame:
        state, timestep = self.environment.reset(key)
        extras = _plain(timestep.extras or {})
        return self._opening((state, jnp.int32(0)), _plain(timestep.observation), extras)

    def move(self, key: jax.Array, frame: JointFrame, actions: Nest) -> JointFrame:
        env = self.environment
        before, moves = frame.state
        own = [self._actions.for_jumanji(actions[agent]) for agent in self._agents]
        action = jnp.stack(own) if self._agent_axes else own[0]
        state, timestep = env.step(before, action)
        discount = self._by_agent(timestep.discount)
        terminated = discount == 0
        finished = terminated | timestep.last()
        if (limit := getattr(env.unwrapped, "time_limit", None)) is not None:
            # Most games terminate at their limit. Those who would play on after the same move with
            # time to spare are truncated.
            terminated &= where_needed(
                timestep.last() & (moves + 1 >= limit),
                self._terminated_with_time_left,
                (before, action),
                terminated,
            )
        # No timestep can carry another discount, and compiled code cannot raise.
        rewards = jnp.where((discount == 0) | (discount == 1), timestep.reward, jnp.nan)
        return JointFrame(
            state=(state, moves + 1),
            observations=_plain(timestep.observation),
            rewards=rewards,
            terminations=terminated,
            truncations=finished & ~terminated,
            infos=_plain(timestep.extras or {}),
        )

    def views(self, frame: JointFrame) -> tuple[dict[Agent, Nest], dict[Agent, Nest]]:
        seen = frame.observations
        if not isinstance(seen, dict):
            return dict.fromkeys(self._agents, seen), {}
        observations, masks = {}, {}
        for number, agent in enumerate(self._agents):
            observations[agent] = {
                name: take(part, number) if name in self._own_fields else part
                for name, part in seen.items()
                if name != _MASK
            }
            if _MASK in seen:
                masks[agent] = self._actions.mask(seen[_MASK][(number,) * self._agent_axes])
        return observations, masks

    def infos(self, infos: Nest, row_axes: int) -> dict[Agent, dict[str, Any]]:
        return {agent: dict(infos) for agent in self._agents}

    def reseeded(self, key: jax.Array, frame: JointFrame) -> JointFrame:
        return frame._replace(state=with_fields("key", frame.state, lambda _: key))

    def _terminated_with_time_left(self, state: Nest, action: jax.Array) -> jax.Array:
        _, timestep = _with_more_time(self.environment).step(state, action)
        return self._by_agent(timestep.discount) == 0

    def _by_agent(self, value: jax.Array) -> jax.Array:
        return jnp.broadcast_to(value, len(self._agents))

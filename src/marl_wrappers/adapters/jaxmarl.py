"""JaxMARL's environments."""

import contextlib
import copy
import functools
import io
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from marl_wrappers.adapters.conventions import EVERYONE
from marl_wrappers.adapters.inspection import redefines
from marl_wrappers.adapters.jax_games import (
    JointFrame,
    ParallelGame,
    fields_named,
    real_space,
    where_needed,
    with_fields,
)
from marl_wrappers.adapters.jax_rows import ParallelRows
from marl_wrappers.adapters.refusals import refuse_seed
from marl_wrappers.arrays.errors import suggest
from marl_wrappers.arrays.nests import Nest, Raw
from marl_wrappers.arrays.spaces import Space, class_names
from marl_wrappers.core.types import Agent, EnvType, Infos


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Drops what an import prints, and leaves the streams as they were."""
    # JaxMARL sets both streams back to Python's first ones, which would cut off a notebook's.
    names = ("stdout", "__stdout__", "stderr")
    streams = {name: getattr(sys, name) for name in names}
    sys.stdout = sys.__stdout__ = io.StringIO()  # type: ignore[misc, assignment]
    try:
        yield
    finally:
        for name, stream in streams.items():
            setattr(sys, name, stream)


with _silenced():
    import jaxmarl
    from jaxmarl.environments.multi_agent_env import MultiAgentEnv

_WORLD_STATE = "world_state"
_CLOCK = "step"
_BRAX_TRUNCATION = "truncation"


def known_ids() -> list[str]:
    return sorted(jaxmarl.registered_envs)


def resolve(name: str, env_type: EnvType | None) -> Callable[..., MultiAgentEnv]:
    if name not in known_ids():
        raise ValueError(f"JaxMARL has no environment {name!r}.{suggest(name, known_ids())}")
    return functools.partial(_make, name)


def _make(name: str, /, **options: Any) -> MultiAgentEnv:
    """A worker that unpickles this function imports JaxMARL through our module, so quietly."""
    refuse_seed(options)
    return jaxmarl.make(name, **options)


def adapt(env: MultiAgentEnv) -> ParallelRows:
    return ParallelRows(JaxMarlGame(env))


def _check_by_agent(env: MultiAgentEnv, what: str, given: object) -> None:
    if not (isinstance(given, Mapping) and all(agent in given for agent in env.agents)):
        raise ValueError(
            f"{type(env).__name__} is not supported: its {what} are not a dict with an entry for "
            "each of its agents, as JaxMARL's interface has them. Write a BatchedParallelAdapter "
            "for it."
        )


def _is_stub(get_masks: Callable[[Nest], Raw], sizes: Mapping[Agent, int]) -> bool:
    """Whether it gives ones of a wrong length without a look at the state, as JaxNav's does."""
    try:
        masks = get_masks(None)
        return all(np.all(masks[a]) and np.size(masks[a]) != size for a, size in sizes.items())
    except Exception:  # it needs the state
        return False


class JaxMarlGame(ParallelGame):
    """Uses `step_env`, because `step` resets at once and loses the final observation."""

    backend_name = "JaxMARL"
    environment: MultiAgentEnv

    def __init__(self, env: MultiAgentEnv) -> None:
        if getattr(env, "auto_reset", False):
            raise ValueError(
                f"{type(env).__name__} resets itself, which loses the final observation. Make it "
                "with auto_reset=False."
            )
        if redefines(env, MultiAgentEnv, "step"):
            raise ValueError(
                f"{type(env).__name__} overrides step(), which is never called, since it resets at "
                "once and loses the final observation. Override step_env() instead."
            )
        super().__init__(env)
        key = jax.random.PRNGKey(0)
        seen, state = jax.eval_shape(env.reset, key)
        _check_by_agent(env, "observations", seen)
        self._agents = list(env.agents)
        self.observation_spaces = {
            agent: _observation_space(seen[agent], env.observation_space(agent))
            for agent in self._agents
        }
        self.action_spaces = {a: _action_space(env.action_space(a)) for a in self._agents}
        actions = self.blank_actions()
        _, _, rewards, dones, self._info_shapes = jax.eval_shape(env.step_env, key, state, actions)
        _check_by_agent(env, "rewards", rewards)
        _check_by_agent(env, "done flags", dones)
        self.state_space = real_space(seen[_WORLD_STATE]) if _WORLD_STATE in seen else None
        self._mask_sizes = {
            agent: int(space.n)
            for agent, space in self.action_spaces.items()
            if isinstance(space, spaces.Discrete)
        }
        self._mask_methods = [
            getattr(env, name)
            for name in ("get_avail_actions", "get_legal_moves")
            if self._mask_sizes and hasattr(env, name)
            if not _is_stub(getattr(env, name), self._mask_sizes)
        ]

    def start(self, key: jax.Array) -> JointFrame:
        seen, state = self.environment.reset(key)
        infos = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self._info_shapes)
        return self._opening(state, seen, infos | self._battle_won(state))

    def move(self, key: jax.Array, frame: JointFrame, actions: Nest) -> JointFrame:
        env = self.environment
        seen, state, rewards, dones, infos = env.step_env(key, frame.state, actions)
        finished = terminated = self._finished(dones)
        if getattr(env, "max_steps", None) is not None:
            # JaxMARL has one flag for both kinds of end. Those who would play on after the same
            # move with time to spare are truncated.
            terminated = finished & where_needed(
                jnp.any(dones[EVERYONE]) & self._may_be_late(state),
                self._finished_with_time_left,
                (key, frame.state, actions),
                finished,
            )
        elif hasattr(env, "episode_length") and _BRAX_TRUNCATION in infos:
            terminated = finished & ~jnp.any(infos[_BRAX_TRUNCATION])
        return JointFrame(
            state=state,
            observations=seen,
            rewards=self._table(rewards),
            terminations=terminated,
            truncations=finished & ~terminated,
            infos=infos | self._battle_won(state),
        )

    def views(self, frame: JointFrame) -> tuple[dict[Agent, Nest], dict[Agent, Nest]]:
        seen = {agent: frame.observations[agent] for agent in self._agents}
        return seen, self._masks(frame.state)

    def state(self, frame: JointFrame) -> Nest:
        return frame.observations[_WORLD_STATE]

    def infos(self, infos: Nest, row_axes: int) -> Infos:
        return {
            agent: {name: self._part_of(agent, value, row_axes) for name, value in infos.items()}
            for agent in self._agents
        }

    def _part_of(self, agent: Agent, value: Raw, row_axes: int) -> Raw:
        """JaxMARL has entries by agent in a dict, or in an array with one value for each."""
        if isinstance(value, Mapping):
            if agent in value:
                return value[agent]
            return {name: self._part_of(agent, part, row_axes) for name, part in value.items()}
        if getattr(value, "shape", ())[row_axes:] == (len(self._agents),):
            return value[..., self._agents.index(agent)]
        return value

    def _battle_won(self, state: Nest) -> dict[str, jax.Array]:
        """For SMAX, whose info is empty: whether each agent's team alone has a unit alive."""
        battle: Raw = getattr(state, "state", state)  # against a scripted enemy, it is inside
        if not (hasattr(battle, "unit_alive") and hasattr(battle, "unit_teams")):
            return {}
        on_own_team = battle.unit_teams[: len(self._agents), None] == battle.unit_teams
        alive = battle.unit_alive.astype(bool)
        return {"battle_won": (alive & on_own_team).any(1) & ~(alive & ~on_own_team).any(1)}

    def _may_be_late(self, state: Nest) -> jax.Array:
        """Whether the clock is near the limit. Games differ by a step in where they read it."""
        limit = self.environment.max_steps
        near = [jnp.any(clock + 1 >= limit) for clock in fields_named(_CLOCK, state)]
        return jnp.array(near or [True]).any()

    def _finished_with_time_left(self, key: jax.Array, state: Nest, actions: Nest) -> jax.Array:
        env = self.environment
        if fields_named(_CLOCK, state):
            state = with_fields(_CLOCK, state, jnp.zeros_like)
        else:  # second best, since the limit may also be kept in an environment inside it
            env = copy.copy(env)
            env.max_steps = 2 * env.max_steps
        return self._finished(env.step_env(key, state, actions)[3])

    def _masks(self, state: Nest) -> dict[Agent, jax.Array]:
        for get_masks in self._mask_methods:
            with contextlib.suppress(NotImplementedError):
                masks = get_masks(state)
                return {agent: masks[agent].astype(bool) for agent in self._mask_sizes}
        return {}

    def _table(self, by_agent: Mapping[Agent, jax.Array]) -> jax.Array:
        return jnp.stack([jnp.reshape(by_agent[agent], ()) for agent in self._agents])

    def _finished(self, dones: Mapping[Agent, jax.Array]) -> jax.Array:
        return self._table(dones).astype(bool) | jnp.any(dones[EVERYONE])


def _box(declared: Raw) -> spaces.Box:
    dtype = np.dtype(declared.dtype)
    shape = np.empty(declared.shape, bool).shape  # it may be a bare number
    low, high = (np.full(shape, bound, dtype) for bound in (declared.low, declared.high))
    return spaces.Box(low, high, shape, dtype.type)


def _action_space(declared: Raw) -> Space:
    """JaxMARL's spaces have the names of Gymnasium's, but other attributes."""
    kinds = class_names(declared)  # some environments declare gymnax's spaces
    if "Discrete" in kinds:
        return spaces.Discrete(int(declared.n))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(np.asarray(declared.num_categories))
    if "Box" in kinds:
        return _box(declared)
    if "Dict" in kinds:
        return spaces.Dict({key: _action_space(part) for key, part in declared.spaces.items()})
    if "Tuple" in kinds:
        return spaces.Tuple(map(_action_space, declared.spaces))
    raise ValueError(
        f"The action space {declared!r} is not supported. Use JaxMARL's Discrete, MultiDiscrete, "
        "Box, Dict or Tuple."
    )


def _observation_space(real: Nest, declared: Raw) -> Space:
    is_box = "Box" in class_names(declared)
    may_fit = is_box and np.dtype(declared.dtype) == getattr(real, "dtype", None)
    return real_space(real, _box(declared) if may_fit else None)

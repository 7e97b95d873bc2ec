"""JaxMARL's environments."""

import contextlib
import copy
import functools
import io
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from marl_wrappers.adapters.conventions import EVERYONE
from marl_wrappers.adapters.inspection import redefines
from marl_wrappers.adapters.jax_rows import JaxRows
from marl_wrappers.adapters.refusals import refuse_options, refuse_seed
from marl_wrappers.arrays.errors import suggest
from marl_wrappers.arrays.nests import Nest, Raw, map_leaves
from marl_wrappers.arrays.spaces import Space, blank, class_names, spec_of, unbounded_box
from marl_wrappers.core.attributes import mark_compiled
from marl_wrappers.core.types import Agent, EnvType, ResetOptions
from marl_wrappers.stepping.batched.adapter import BatchedParallelAdapter, BatchedStep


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


def adapt(env: MultiAgentEnv) -> "JaxMarlAdapter":
    return JaxMarlAdapter(env)


class _Frame(NamedTuple):
    state: Nest
    observations: Nest
    rewards: jax.Array
    terminations: jax.Array
    truncations: jax.Array
    infos: Nest


def _check_by_agent(env: MultiAgentEnv, what: str, given: object) -> None:
    if not (isinstance(given, Mapping) and all(agent in given for agent in env.agents)):
        raise ValueError(
            f"{type(env).__name__} is not supported: its {what} are not a dict with an entry for "
            "each of its agents, as JaxMARL's interface has them. Write a BatchedParallelAdapter "
            "for it."
        )


def _is_clock(path: Raw) -> bool:
    return bool(path) and getattr(path[-1], "name", None) == "step"


def _with_clock_at_zero(state: Nest) -> Nest:
    def rewind(path: Raw, leaf: jax.Array) -> jax.Array:
        return jnp.zeros_like(leaf) if _is_clock(path) else leaf

    return jax.tree_util.tree_map_with_path(rewind, state)


def _idle_action(space: Space, *rows: int) -> Nest:
    def for_rows(leaf: np.ndarray) -> np.ndarray:
        return np.full((*rows, *leaf.shape), leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))

    return map_leaves(for_rows, blank(spec_of(space)))


def _is_stub(get_masks: Callable[[Nest], Raw], sizes: Mapping[Agent, int]) -> bool:
    """Whether it gives ones of a wrong length without a look at the state, as JaxNav's does."""
    try:
        masks = get_masks(None)
        return all(np.all(masks[a]) and np.size(masks[a]) != size for a, size in sizes.items())
    except Exception:  # it needs the state
        return False


class JaxMarlAdapter(BatchedParallelAdapter):
    """Uses `step_env`, because `step` resets at once and loses the final observation."""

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
        mark_compiled(env)
        key = jax.random.PRNGKey(0)
        seen, state = jax.eval_shape(env.reset, key)
        _check_by_agent(env, "observations", seen)
        self._agents = list(env.agents)
        super().__init__(
            {a: _observation_space(seen[a], env.observation_space(a)) for a in self._agents},
            {agent: _action_space(env.action_space(agent)) for agent in self._agents},
            env,
        )
        actions = {agent: _idle_action(space) for agent, space in self.action_spaces.items()}
        _, _, rewards, dones, self._info_shapes = jax.eval_shape(env.step_env, key, state, actions)
        _check_by_agent(env, "rewards", rewards)
        _check_by_agent(env, "done flags", dones)
        self._state_space = _observation_space(seen[_WORLD_STATE]) if _WORLD_STATE in seen else None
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

    def allocate(self, num_envs: int) -> None:
        idle = {agent: _idle_action(space, num_envs) for agent, space in self.action_spaces.items()}
        self._rows = JaxRows(jax.vmap(self._start), self._move, self._show, idle, rare_starts=True)

    def reset(self, rows: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> None:
        refuse_options(options, "JaxMARL takes none.")
        self._rows.reset(rows, seeds)

    def step(self, actions: dict[Agent, Any], rows: np.ndarray) -> None:
        self._rows.step(actions, rows)

    def report(self) -> BatchedStep:
        return BatchedStep(*self._rows.advance())

    def snapshot(self) -> Any:
        return self._rows.snapshot()

    def restore(self, snapshot: Any, seeds: np.ndarray | None) -> None:
        self._rows.restore(snapshot, seeds)

    def state_space(self) -> Space | None:
        return self._state_space

    def state(self) -> Any:
        return jax.device_get(self._rows.frame.observations[_WORLD_STATE])

    def infos(self) -> Mapping[Agent, Mapping[str, Any]]:
        infos = jax.device_get(self._rows.frame.infos)
        return {
            agent: {name: self._part_of(agent, value) for name, value in infos.items()}
            for agent in self._agents
        }

    def _part_of(self, agent: Agent, value: Raw) -> Raw:
        """JaxMARL has entries by agent in a dict, or in an array with one value for each."""
        if isinstance(value, Mapping):
            if agent in value:
                return value[agent]
            return {name: self._part_of(agent, part) for name, part in value.items()}
        if isinstance(value, np.ndarray) and value.shape[1:] == (len(self._agents),):
            return value[:, self._agents.index(agent)]
        return value

    def _start(self, key: jax.Array) -> _Frame:
        seen, state = self.environment.reset(key)
        nobody = jnp.zeros(len(self._agents), bool)
        infos = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self._info_shapes)
        return _Frame(
            state,
            seen,
            jnp.zeros(len(self._agents)),
            nobody,
            nobody,
            infos | self._battle_won(state),
        )

    def _move(self, keys: jax.Array, frame: _Frame, actions: Nest) -> _Frame:
        seen, state, rewards, dones, infos = jax.vmap(self.environment.step_env)(
            keys, frame.state, actions
        )
        finished = terminated = self._finished(dones)
        if getattr(self.environment, "max_steps", None) is not None:
            # JaxMARL has one flag for both kinds of end. Those who would play on after the same
            # move with time to spare are truncated.
            terminated = finished & jax.lax.cond(
                dones[EVERYONE].any(),
                lambda: self._finished(self._dones_with_time_left(keys, frame.state, actions)),
                lambda: finished,
            )
        elif hasattr(self.environment, "episode_length") and _BRAX_TRUNCATION in infos:
            terminated = finished & ~infos[_BRAX_TRUNCATION].reshape(-1, 1).astype(bool)
        infos = infos | jax.vmap(self._battle_won)(state)
        return _Frame(state, seen, self._table(rewards), terminated, finished & ~terminated, infos)

    def _battle_won(self, state: Nest) -> dict[str, jax.Array]:
        """For SMAX, whose info is empty: whether each agent's team alone has a unit alive."""
        battle: Raw = getattr(state, "state", state)  # against a scripted enemy, it is inside
        if not (hasattr(battle, "unit_alive") and hasattr(battle, "unit_teams")):
            return {}
        on_own_team = battle.unit_teams[: len(self._agents), None] == battle.unit_teams
        alive = battle.unit_alive.astype(bool)
        return {"battle_won": (alive & on_own_team).any(1) & ~(alive & ~on_own_team).any(1)}

    def _dones_with_time_left(self, keys: jax.Array, state: Nest, actions: Nest) -> Raw:
        env = self.environment
        if any(_is_clock(path) for path, _ in jax.tree_util.tree_leaves_with_path(state)):
            state = _with_clock_at_zero(state)
        else:  # second best, since the limit may also be kept in an environment inside it
            env = copy.copy(env)
            env.max_steps = 2 * env.max_steps
        return jax.vmap(env.step_env)(keys, state, actions)[3]

    def _show(self, frame: _Frame, rests: jax.Array) -> Nest:
        seen = {agent: frame.observations[agent] for agent in self._agents}
        masks = jax.vmap(self._masks)(frame.state)
        return seen, frame.rewards, frame.terminations, frame.truncations, masks

    def _masks(self, state: Nest) -> dict[Agent, jax.Array]:
        for get_masks in self._mask_methods:
            with contextlib.suppress(NotImplementedError):
                masks = get_masks(state)
                return {agent: masks[agent].astype(bool) for agent in self._mask_sizes}
        return {}

    def _table(self, by_agent: Mapping[Agent, jax.Array]) -> jax.Array:
        return jnp.stack([by_agent[agent].reshape(-1) for agent in self._agents], 1)

    def _finished(self, dones: Mapping[Agent, jax.Array]) -> jax.Array:
        return self._table(dones).astype(bool) | dones[EVERYONE].reshape(-1, 1).astype(bool)


def _box(declared: Raw) -> Space:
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


def _observation_space(real: Nest, declared: Raw = None) -> Space:
    """The space of what `jax.eval_shape` has found. A declared box counts only if it fits that."""
    if isinstance(real, Mapping):
        return spaces.Dict({key: _observation_space(part) for key, part in real.items()})
    if isinstance(real, tuple):
        return spaces.Tuple(map(_observation_space, real))
    if "Box" in class_names(declared) and np.dtype(declared.dtype) == real.dtype:
        box = _box(declared)
        if box.shape == real.shape:
            return box
    return unbounded_box(real.shape, real.dtype)

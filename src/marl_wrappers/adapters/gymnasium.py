"""Gymnasium and gym 0.26: one agent, or a tuple with an entry for each agent."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from marl_wrappers.adapters.conventions import MASK, MaskSplitter, find_state_space
from marl_wrappers.core.adapter import JointStep, ParallelAdapter
from marl_wrappers.core.errors import BackendError, WarnOnce, require, suggest
from marl_wrappers.core.spaces import Space
from marl_wrappers.core.types import Agent, EnvType

_FINAL_OBSERVATIONS = ("final_observation", "final_obs", "terminal_observation")


def known_ids() -> list[str]:
    return sorted(gymnasium.registry)


def resolve(library: str, name: str, env_type: EnvType | None) -> Callable[..., Any]:
    """A function that makes the environment, and that works in another process too."""
    require(library, "gym==0.26.2" if library == "gym" else library)
    registration = require(f"{library}.envs.registration", library)
    module, _, name = name.rpartition(":")
    if module:
        require(module, module.partition(".")[0])
    versions = {
        spec.version or 0: spec
        for spec in registration.registry.values()
        if name in (spec.id, spec.id.rpartition("-v")[0])
    }
    if not versions:
        raise ValueError(
            f"{library} has no environment {name!r}.{suggest(name, registration.registry)} "
            f"If a package registers it, write '{library}:package:{name}'."
        )
    return functools.partial(_make, library, versions[max(versions)])


def _make(library: str, spec: Any, /, **options: Any) -> Any:
    module = require(library, library)
    try:
        # The checker warns about per-agent rewards, and gym's fails under NumPy 2.
        return module.make(spec, **{"disable_env_checker": True, **options})
    except module.error.DependencyNotInstalled as error:
        raise ImportError(str(error)) from error


class GymAdapter(ParallelAdapter):
    def __init__(self, env: Any, multi_agent: bool | None = None) -> None:
        self._env = env
        count = _tuple_length(env.action_space)
        paired = count > 0 and count == _tuple_length(env.observation_space)
        declared = paired and getattr(env.unwrapped, "n_agents", None) == count
        if multi_agent and not paired:
            raise ValueError(
                "multi_agent=True needs Tuple spaces with an entry for each agent, but they are "
                f"{env.observation_space} and {env.action_space}."
            )
        self._tuples = declared or (paired and count > 1) if multi_agent is None else multi_agent
        self._presumed = self._tuples and multi_agent is None and not declared
        self._agents = [f"agent_{index}" for index in range(count if self._tuples else 1)]
        self.masks = MaskSplitter(self.by_agent(env.observation_space))
        self._infos: dict[Agent, Any] = {}
        super().__init__(self.masks.spaces, self.by_agent(env.action_space), env)
        self._latest: dict[Agent, Any] = {}
        self._warn_once = WarnOnce()
        _skip_broken_checker(env)

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> JointStep:
        result = self._env.reset(seed=seed, options=options)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise BackendError(f"reset() must return (observation, info), not {result!r:.200}.")
        observations, masks = self._observe(*result)
        return JointStep(observations, legal_actions=masks)

    def step(self, actions: dict[Agent, Any]) -> JointStep:
        if self._tuples:
            # The tuple needs an entry for an agent that has finished: it repeats its last action.
            self._latest.update(actions)
            action = tuple(self._latest.values())
        else:
            action = actions["agent_0"]
        observation, reward, terminated, truncated, info = self._env.step(action)
        if self._presumed and np.ndim(reward) == 0:
            raise BackendError(
                "This environment has Tuple spaces of equal length but a single reward, so it "
                "may be one agent or a team. Say which, with multi_agent=False or True."
            )
        rewards, terminations, truncations = map(self._shared, (reward, terminated, truncated))
        playing = [agent for agent in actions if not (terminations[agent] or truncations[agent])]
        if not playing:
            observation, info = self._final(observation, info)
        observations, masks = self._observe(observation, info)
        return JointStep(observations, rewards, terminations, truncations, masks, playing)

    def _final(self, observation: Any, info: Any) -> tuple[Any, Any]:
        """An environment that resets itself at once keeps its last step's values in `info`."""
        key = next((key for key in _FINAL_OBSERVATIONS if info.get(key) is not None), None)
        if key is None:
            return observation, info
        if _changes_observations_after_reset(self._env):
            self._warn_once(
                "final observation",
                "This environment resets itself beneath an observation wrapper, which therefore "
                "has not seen its final observation. Make it without autoreset.",
            )
        later = {name: value for name, value in info.items() if name != MASK}
        return info[key], later | dict(info.get("final_info") or {})

    def _observe(self, observation: Any, info: Any) -> tuple[Any, Any]:
        self._infos = dict.fromkeys(self._agents, info)
        if self._tuples and MASK in info:
            masks = self.by_agent(info[MASK])
            self._infos = {agent: {**info, MASK: mask} for agent, mask in masks.items()}
        return self.masks.split_all(self.by_agent(observation), self._infos)

    def by_agent(self, value: Any) -> dict[Agent, Any]:
        if not self._tuples:
            return {"agent_0": value}
        if len(value) != len(self._agents):
            raise BackendError(f"Expected an entry for each of {self._agents}: {value!r:.200}.")
        return dict(zip(self._agents, value, strict=True))

    def _shared(self, value: Any) -> dict[Agent, Any]:
        """A reward or a flag by agent, from one for all or one for each."""
        if self._tuples and (isinstance(value, (list, tuple)) or np.ndim(value)):
            return self.by_agent(value)
        return dict.fromkeys(self._agents, value)

    def state_space(self) -> Space | None:
        return find_state_space(self._env.unwrapped, self._env.reset)

    def state(self) -> Any:
        return self._env.unwrapped.state()

    def infos(self) -> Mapping[Agent, Any]:
        return self._infos

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()


def _tuple_length(space: Any) -> int:
    parts = getattr(space, "spaces", None)
    return len(parts) if isinstance(parts, tuple) else 0


def _wrappers(env: Any) -> Iterator[Any]:
    while env is not env.unwrapped:
        yield env
        env = env.env


def _changes_observations_after_reset(env: Any) -> bool:
    auto_reset = getattr(sys.modules.get("gym.wrappers"), "AutoResetWrapper", ())
    outer = itertools.takewhile(lambda each: not isinstance(each, auto_reset), _wrappers(env))
    return any(hasattr(type(wrapper), "observation") for wrapper in outer)


def _skip_broken_checker(env: Any) -> None:
    """gym 0.26 checks the first step with `np.bool8`, which NumPy 2 lacks."""
    for wrapper in () if isinstance(env, gymnasium.Env) else _wrappers(env):
        if "checked_step" in vars(wrapper):
            wrapper.checked_step = True

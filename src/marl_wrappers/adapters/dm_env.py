"""A native dm_env environment: one agent, or lists with an entry for each player."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from dm_env import specs
from gymnasium import spaces

from marl_wrappers.adapters.base import PythonAdapter, Resetter
from marl_wrappers.adapters.conventions import AgentLists, count_entries
from marl_wrappers.adapters.inspection import call_if_present
from marl_wrappers.adapters.masks import MaskSplitter
from marl_wrappers.adapters.refusals import NO_OPTION_SPLITS, refuse_stacked_agents
from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.arrays.spaces import AnyText, Space, box, unbounded_box
from marl_wrappers.core.types import Agent, ResetOptions
from marl_wrappers.stepping.adapter import JointStep, ParallelAdapter

_METHODS = ("observation_spec", "action_spec", "reset", "step")


def recognises(env: object) -> bool:
    return all(callable(getattr(env, name, None)) for name in _METHODS)


class DmEnvAdapter(PythonAdapter, ParallelAdapter):
    def __init__(self, env: Raw, multi_agent: bool | None = None) -> None:
        self._lists = _players(env, multi_agent)
        self._action_specs = self._lists.by_agent(env.action_spec())
        seen = self._lists.by_agent(env.observation_spec())
        declared = {agent: _space(spec, False) for agent, spec in seen.items()}
        action_spaces = {agent: _space(spec, True) for agent, spec in self._action_specs.items()}
        if multi_agent is None and not self._lists.listed:
            refuse_stacked_agents(env, self._action_specs["agent_0"])
        self._observation_specs = seen
        self._masks = MaskSplitter(declared, action_spaces)
        super().__init__(self._masks.spaces, action_spaces, env)
        self._reset = Resetter(env)

    def reset(self, seed: int | None, options: ResetOptions) -> JointStep:
        return self._observe(self._reset(seed, options))

    def step(self, actions: dict[Agent, Any]) -> JointStep:
        typed = {agent: _typed(actions[agent], self._action_specs[agent]) for agent in actions}
        timestep = self.environment.step(self._lists.joint(typed))
        last = timestep.last()
        discounts = self._lists.shared(timestep.discount)
        for discount in discounts.values():
            if discount != 1 and not (last and discount == 0):
                raise BackendError(
                    f"The environment gave a discount of {discount}, but a timestep's discount is "
                    "1 until the agent terminates. Make the environment with a discount of 1, and "
                    "give your learner a gamma instead."
                )
        return self._observe(timestep)._replace(
            rewards=self._lists.rewards(timestep.reward),
            terminations={agent: last and discounts[agent] == 0 for agent in discounts},
            truncations={agent: last and discounts[agent] != 0 for agent in discounts},
        )

    def _observe(self, timestep: Raw) -> JointStep:
        seen = self._lists.by_agent(timestep.observation)
        seen = {agent: _with_dicts(seen[agent], self._observation_specs[agent]) for agent in seen}
        observations, masks = self._masks.split_all(seen, {})
        return JointStep(observations, legal_actions=masks)


def _players(env: Raw, multi_agent: bool | None) -> AgentLists:
    count = count_entries(env.action_spec())
    paired = count > 0 and count == count_entries(env.observation_spec())
    if multi_agent and not paired:
        raise ValueError(
            "multi_agent=True needs lists of specs with an entry for each player, but they are "
            f"{env.observation_spec()!r:.200} and {env.action_spec()!r:.200}. {NO_OPTION_SPLITS}"
        )
    if not paired or multi_agent is False:
        return AgentLists(None)
    declared = count_entries(call_if_present(env, "reward_spec")) == count
    return AgentLists(count, presumed=not (multi_agent or declared) and count > 1)


def _space(spec: Raw, of_actions: bool) -> Space:
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _space(part, of_actions)) for key, part in spec.items()])
    if isinstance(spec, (list, tuple)):
        return spaces.Tuple(_space(part, of_actions) for part in spec)
    if isinstance(spec, specs.StringArray):
        return AnyText()
    if isinstance(spec, specs.DiscreteArray):
        return spaces.Discrete(spec.num_values)
    if not isinstance(spec, specs.BoundedArray):
        return unbounded_box(spec.shape, spec.dtype)
    bounded = box(spec.minimum, spec.maximum, spec.shape, spec.dtype)
    if not of_actions or spec.dtype.kind not in "iu":
        return bounded
    start = bounded.low.astype(np.int64)
    sizes = bounded.high - start + 1
    if spec.shape:
        return spaces.MultiDiscrete(sizes, start=start)
    return spaces.Discrete(int(sizes), start=int(start))


def _with_dicts(observation: Raw, spec: object) -> Raw:
    """Jumanji's wrapper declares a dict, and observes a named tuple."""
    if not (hasattr(observation, "_asdict") and isinstance(spec, Mapping)):
        return observation
    return {key: _with_dicts(part, spec.get(key)) for key, part in observation._asdict().items()}


def _typed(action: Raw, spec: Raw) -> Raw:
    """An action in the containers and the exact dtypes that `validate` wants."""
    if isinstance(spec, Mapping):
        return {key: _typed(action[key], part) for key, part in spec.items()}
    if isinstance(spec, (list, tuple)):
        parts = list(map(_typed, action, spec))
        return getattr(spec, "_make", type(spec))(parts)  # `_make` builds a named tuple
    return np.asarray(action, spec.dtype)[()]

"""Gymnasium and gym: one agent, or tuples or lists with an entry for each agent."""

import functools
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from marl_wrappers.adapters.base import PythonAdapter, Resetter, five_values
from marl_wrappers.adapters.conventions import (
    AgentLists,
    Flags,
    GlobalState,
    count_entries,
    has_entries,
    truncate_marked,
)
from marl_wrappers.adapters.inspection import can_call, owner_of, wrapper_chain
from marl_wrappers.adapters.masks import (
    MASK,
    FlatMasks,
    MaskSplitter,
    differ_in_size,
    widened_to_masks,
)
from marl_wrappers.adapters.refusals import NO_OPTION_SPLITS, refuse_stacked_agents
from marl_wrappers.adapters.undeclared import space_from_observation
from marl_wrappers.arrays.errors import CONVERSION_ERRORS, BackendError, require, suggest
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.arrays.reading import reader_for
from marl_wrappers.arrays.spaces import Space, spec_of, supported_space
from marl_wrappers.core.types import Agent, EnvType, ResetOptions
from marl_wrappers.stepping.adapter import JointStep, ParallelAdapter

_FINAL_OBSERVATIONS = ("final_observation", "final_obs", "terminal_observation")
_NAME_THEM = "multi_agent=True and possible_agents=[...] with the names of all"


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


def _make(library: str, spec: object, /, **options: Any) -> Any:
    module = require(library, library)
    try:
        # The checker warns about per-agent rewards, and gym's fails under NumPy 2.
        return module.make(spec, **{"disable_env_checker": True, **options})
    except module.error.DependencyNotInstalled as error:
        raise ImportError(str(error)) from error


class GymAdapter(PythonAdapter, ParallelAdapter):
    def __init__(self, env: Any, multi_agent: bool | None = None) -> None:
        self._env = env
        _skip_broken_checker(env)
        self._reset = Resetter(env)
        self.declared_space: Raw = getattr(env, "observation_space", None)
        if self.declared_space is None:
            self.has_inferred_spaces = True
            self.declared_space = self._space_from_reset(multi_agent)
        self._lists = self._agent_lists(multi_agent)
        self._tuple_action = self._lists.listed and hasattr(env.action_space, "spaces")
        self._undecided = multi_agent is None or self._lists.listed
        action_spaces = self.by_agent(env.action_space)
        self.masks = MaskSplitter(self.by_agent(self.declared_space), action_spaces)
        self._mask_owner = _mask_owner(env, "get_avail_actions")
        self._flat_mask_owner = _mask_owner(env, "action_masks")
        if self._flat_mask_owner is not None:
            parts = [supported_space(each, "The action space") for each in action_spaces.values()]
            self._flat_masks = FlatMasks(spaces.Tuple(parts) if self._lists.listed else parts[0])
        smac_like = self._mask_owner is not None and not can_call(owner_of(env, "state"), "state")
        self._state = GlobalState(env, self._reset, "get_state" if smac_like else "state")
        self._infos: dict[Agent, Any] = {}
        self._has_reset_itself = False
        if self._mask_owner is not None and differ_in_size(action_spaces):
            first = _observation_and_info(self._reset(None, None), listed=True)
            _, masks = self._observe(*first)
            action_spaces = widened_to_masks(action_spaces, masks)
        super().__init__(self.masks.spaces, action_spaces, env)

    def _space_from_reset(self, multi_agent: bool | None) -> Space:
        """A list of observations has an entry for each agent, if the actions have one too."""
        observation, _ = _observation_and_info(self._reset(None, None), listed=False)
        count = count_entries(self._env.action_space)
        if count and has_entries(observation) and len(observation) == count:
            observation = tuple(observation)
        elif multi_agent and has_entries(observation):  # one space is for all
            observation = observation[0]
        return space_from_observation(observation, "it")

    def _agent_lists(self, multi_agent: bool | None) -> AgentLists:
        env = self._env
        count = count_entries(env.action_space)
        paired = count > 0 and count == count_entries(self.declared_space)
        self._one_space_for_all = bool(multi_agent and not paired)
        if self._one_space_for_all:
            observation, _ = _observation_and_info(self._reset(None, None), listed=True)
            if not _lists_values_of(self.declared_space, observation):
                raise ValueError(
                    "multi_agent=True needs Tuple spaces with an entry for each agent, or a list "
                    f"of observations, but the spaces are {self.declared_space} and "
                    f"{env.action_space}, and it observes {observation!r:.200}. For dicts by "
                    f"agent, pass {_NAME_THEM}. {NO_OPTION_SPLITS}"
                )
            return AgentLists(len(observation))
        if not paired or multi_agent is False:
            return AgentLists(None)
        counted = getattr(getattr(env, "unwrapped", env), "n_agents", None) == count
        if multi_agent or counted or isinstance(env.action_space, (list, tuple)):
            return AgentLists(count)
        return AgentLists(count, presumed=True) if count > 1 else AgentLists(None)

    def by_agent(self, space: object) -> dict[Agent, Any]:
        """Each agent's part of a declared space."""
        if self._one_space_for_all:
            return dict.fromkeys(self._lists.agents, space)
        parts = getattr(space, "spaces", space) if self._lists.listed else space
        return self._lists.by_agent(parts)

    def reset(self, seed: int | None, options: ResetOptions) -> JointStep:
        self._has_reset_itself = False
        result = self._reset(seed, options)
        observation, info = _observation_and_info(result, self._lists.listed)
        if self._undecided:
            self._refuse_dicts_by_agent(_observation_and_info(result, listed=False)[0])
            if not self._lists.listed:
                self._refuse_several_agents(observation)
                refuse_stacked_agents(self._env, self._env.action_space)
            self._undecided = False
        observations, masks = self._observe(observation, info)
        return JointStep(observations, legal_actions=masks)

    def _refuse_several_agents(self, observation: object) -> None:
        space = self.observation_spaces["agent_0"]
        if _fits(self.declared_space, observation) or _fits(space, observation):
            return
        if _lists_values_of(self.declared_space, observation):
            raise _suspected("a list of observations under one agent's space, as in POGEMA")
        if isinstance(observation, Mapping) and MASK not in observation:
            parts = getattr(self._env.action_space, "spaces", ())
            some_of_the_keys = isinstance(parts, Mapping) and observation.keys() < parts.keys()
            # The space may be that of only one of them, as in sumo-rl.
            if some_of_the_keys or any(_fits(space, each) for each in observation.values()):
                raise _suspected_dicts("observations")

    def _refuse_dicts_by_agent(self, observation: object) -> None:
        """The whole space may be each agent's, even if it is a `Tuple` or holds a mask."""
        space = self.declared_space
        if not isinstance(observation, Mapping) or _fits(space, observation):
            return
        if _lists_values_of(space, list(observation.values())):
            raise _suspected_dicts("observations")

    def step(self, actions: dict[Agent, Any]) -> JointStep:
        lists = self._lists
        action = lists.joint(actions)
        result = self._env.step(tuple(action) if self._tuple_action else action)
        observation, reward, terminated, truncated, info = five_values(result)
        if isinstance(reward, dict):
            raise _suspected_dicts("rewards")
        rewards = lists.rewards(reward)
        terminations: Flags = lists.shared(terminated)
        truncations: Flags = lists.shared(truncated)
        playing = [agent for agent in actions if not (terminations[agent] or truncations[agent])]
        had_mask = False
        if not playing and isinstance(info, Mapping):
            had_mask = info.get(MASK) is not None
            observation, info = self._final(observation, info)
        observations, masks = self._observe(observation, info)
        if len(playing) < len(actions):
            terminations, truncations = truncate_marked(terminations, truncations, self._infos)
        if self._has_reset_itself and not masks and not all(terminations.values()):
            self._check_no_masks_are_lost(had_mask)
        return JointStep(observations, rewards, terminations, truncations, masks, playing)

    def _final(self, observation: Any, info: Any) -> tuple[Any, Any]:
        """An environment that resets itself at once keeps its last step's values in `info`."""
        key = next((key for key in _FINAL_OBSERVATIONS if info.get(key) is not None), None)
        if key is None:
            return observation, info
        if _changes_observations_after_reset(self._env):
            raise _lost_to_autoreset("the final observation as its observation wrapper shows it")
        self._has_reset_itself = True
        later = {name: value for name, value in info.items() if name != MASK}
        return info[key], later | dict(info.get("final_info") or {})

    def _check_no_masks_are_lost(self, in_info: bool) -> None:
        if in_info or self._mask_owner is not None or self._flat_mask_owner is not None:
            raise _lost_to_autoreset("the final masks, which a truncated agent needs")

    def _observe(self, observation: object, info: object) -> tuple[Any, Any]:
        lists = self._lists
        self._infos = lists.shared(info)
        if lists.listed and isinstance(info, Mapping) and MASK in info:
            masks = lists.by_agent(info[MASK])
            self._infos = {agent: {**info, MASK: mask} for agent, mask in masks.items()}
        observations, found = self.masks.split_all(lists.by_agent(observation), self._infos)
        if self._has_reset_itself:  # so its methods describe the next episode
            return observations, found
        if self._flat_mask_owner is not None:
            offered = self._flat_masks.split(self._flat_mask_owner.action_masks())
            return observations, found if offered is None else lists.by_agent(offered)
        if self._mask_owner is None or found:
            return observations, found
        offered = self._mask_owner.get_avail_actions()
        if not lists.listed and len(offered) == 1 and has_entries(offered[0]):
            (offered,) = offered
        return observations, lists.by_agent(offered)

    def state_space(self) -> Space | None:
        return self._state.space()

    def state(self) -> Any:
        if self._has_reset_itself:
            raise _lost_to_autoreset("the final state")
        return self._state.read()

    def infos(self) -> Mapping[Agent, Any]:
        return self._infos


def _observation_and_info(result: object, listed: bool) -> tuple[Raw, Raw]:
    """An old `reset` gives the observation alone, which may be a pair of agents' dicts."""
    if not (isinstance(result, tuple) and len(result) == 2):
        return result, {}
    observation, info = result
    infos = info if isinstance(info, (list, tuple)) and info else [info]
    has_info = all(isinstance(each, Mapping) for each in infos)
    return result if has_info and (has_entries(observation) or not listed) else (result, {})


def _fits(space: object, value: object) -> bool:
    try:
        reader_for(spec_of(supported_space(space, "The observation space"))).one(value)
    except CONVERSION_ERRORS:
        return False
    return True


def _lists_values_of(space: Any, values: Raw) -> bool:
    listed = isinstance(values, (list, tuple)) or np.ndim(values) > 1
    return listed and len(values) > 0 and all(_fits(space, value) for value in values)


def _suspected(found: str) -> BackendError:
    return BackendError(
        f"This environment was taken for one agent, but it gives {found}. If it has several "
        "agents, pass multi_agent=True."
    )


def _suspected_dicts(what: str) -> BackendError:
    return BackendError(
        f"This environment was taken for one in Gym's style, but it gives a dict of {what} that "
        f"may be by agent, as in RLlib. If it has several agents, pass {_NAME_THEM}."
    )


def _lost_to_autoreset(what: str) -> BackendError:
    return BackendError(
        f"This environment resets itself as soon as it ends, and so it loses {what}. Make it "
        "without autoreset: a step after LAST starts the next episode."
    )


def _mask_owner(env: Raw, method: str) -> Raw:
    """Whoever has this method for masks, unless a wrapper has changed the actions."""
    owner = owner_of(env, method)
    usable = can_call(owner, method) and owner.action_space == env.action_space
    return owner if usable else None


def _changes_observations_after_reset(env: object) -> bool:
    auto_reset = getattr(sys.modules.get("gym.wrappers"), "AutoResetWrapper", ())
    *wrappers, _ = wrapper_chain(env)
    outer = itertools.takewhile(lambda each: not isinstance(each, auto_reset), wrappers)
    return any(map(_changes_observations, outer))


def _changes_observations(wrapper: Raw) -> bool:
    """gym's `NormalizeObservation` is no `ObservationWrapper`, and keeps the space."""
    by_method = hasattr(type(wrapper), "observation") or "obs_rms" in vars(wrapper)
    return by_method or wrapper.observation_space != wrapper.env.observation_space


def _skip_broken_checker(env: object) -> None:
    """gym 0.26 checks the first step with `np.bool8`, which NumPy 2 lacks."""
    for wrapper in () if isinstance(env, gymnasium.Env) else wrapper_chain(env):
        if "checked_step" in getattr(wrapper, "__dict__", ()):
            wrapper.checked_step = True

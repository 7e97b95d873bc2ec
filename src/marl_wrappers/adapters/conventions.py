"""What several conventions share: where masks, the global state and the episode's end are kept."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from marl_wrappers.adapters.calling import Resetter, owner_of
from marl_wrappers.adapters.mask_forms import find_mirror
from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.arrays.spaces import Space, space_like
from marl_wrappers.core.types import Agent

MASK = "action_mask"
EVERYONE = "__all__"
NO_MASKS: Mapping[Agent, Any] = {}
COMMON_INFO = "__common__"  # RLlib's info for all agents
_TIME_LIMIT_MARKS = ("TimeLimit.truncated", "episode_limit", "bad_transition")
"""The entries of `info` by which old gym, SMAC and MAPPO's environments mark a time limit."""


def checked_agents(agents: Sequence[Agent]) -> Sequence[Agent]:
    if isinstance(agents, str) or len(set(agents)) != len(agents):
        raise ValueError(f"possible_agents must list each agent once, not {agents!r}.")
    return agents


def flags_for_all(
    agents: Collection[Agent], terminations: Raw, truncations: Raw
) -> tuple[Mapping[Agent, Any], Mapping[Agent, Any]]:
    """Gives the flag of `"__all__"`, or one that is no dict, to the agents that have none set."""
    terminations, truncations = (
        dict(flags) if isinstance(flags, Mapping) else {EVERYONE: flags}
        for flags in (terminations, truncations)
    )
    terminated = terminations.pop(EVERYONE, False)
    truncated = truncations.pop(EVERYONE, False)
    for agent in agents if terminated or truncated else ():
        if not (terminations.get(agent) or truncations.get(agent)):
            (terminations if terminated else truncations)[agent] = True
    return terminations, truncations


def marks_time_limit(info: Raw) -> bool:
    if not isinstance(info, Mapping):
        return False
    # Only a flag counts, since "episode_limit" may also hold the limit itself.
    marks = (info.get(name) for name in _TIME_LIMIT_MARKS)
    return any(isinstance(mark, (int, np.generic)) and mark == 1 for mark in marks)


def truncate_marked(
    terminations: Mapping[Agent, Any], truncations: Mapping[Agent, Any], infos: Raw
) -> tuple[Mapping[Agent, Any], Mapping[Agent, Any]]:
    """Turns a termination into a truncation where `infos` marks it as a time limit.

    An agent that has both flags keeps them, since its backend tells the two apart.
    """
    if not (any(terminations.values()) and isinstance(infos, Mapping)):
        return terminations, truncations
    for_all = any(map(marks_time_limit, (infos, infos.get(COMMON_INFO), infos.get(EVERYONE))))
    marked = [
        agent
        for agent, ended in terminations.items()
        if ended and not truncations.get(agent) and (for_all or marks_time_limit(infos.get(agent)))
    ]
    return (
        {**terminations, **dict.fromkeys(marked, False)},
        {**truncations, **dict.fromkeys(marked, True)},
    )


class MaskSplitter:
    """Takes the masks out of observations and infos, and out of the observation spaces."""

    def __init__(
        self, declared: Mapping[Agent, Any], action_spaces: Mapping[Agent, Any] | None = None
    ) -> None:
        self.spaces = dict(declared)
        self.kept_entries: dict[Agent, list[Any]] = {}
        """For each agent that observes a dict, its keys but the mask's."""
        self.mask_entries: dict[Agent, Any] = {}
        """For each agent that observes a dict, the key under which it may hold a mask."""
        for agent, space in declared.items():
            parts = getattr(space, "spaces", None)
            if isinstance(parts, Mapping):  # its values may hold a mask that it does not declare
                kept = self.kept_entries[agent] = [key for key in parts if key != MASK]
                self.mask_entries[agent] = MASK
                if action_spaces and MASK not in parts:
                    self.mask_entries[agent] = find_mirror(parts, action_spaces[agent]) or MASK
                self.spaces[agent] = (
                    parts["observation"]
                    if kept == ["observation"]
                    else type(space)([(key, parts[key]) for key in kept])
                )

    def has_undeclared_mask(self, agent: Agent, observation: Any) -> bool:
        """Whether the space declares only what is in the entry "observation", beside a mask."""
        return (
            isinstance(observation, dict)
            and MASK in observation
            and "observation" in observation
            and "observation" not in self.kept_entries.get(agent, ())
        )

    def split(self, agent: Agent, observation: Any, info: Any) -> tuple[Any, Any]:
        kept = self.kept_entries.get(agent)
        mask = None
        if self.has_undeclared_mask(agent, observation):
            mask = observation[MASK]
            observation = observation["observation"]
        elif kept is not None and observation is not None:
            if not isinstance(observation, Mapping) or any(k not in observation for k in kept):
                raise BackendError(
                    f"The observation of agent {agent!r} must be a dict with the entries {kept}, "
                    f"as its space declares, but was {observation!r:.200}."
                )
            mask = observation.get(MASK, observation.get(self.mask_entries[agent]))
            if kept == ["observation"]:
                observation = observation["observation"]
        if mask is None and isinstance(info, Mapping):
            mask = info.get(MASK)
        return observation, mask

    def split_all(
        self, observations: Mapping[Agent, Any], infos: Mapping[Agent, Any]
    ) -> tuple[Mapping[Agent, Any], Mapping[Agent, Any]]:
        plain = {}
        masks = {}
        for agent, observation in observations.items():
            plain[agent], mask = self.split(agent, observation, infos and infos.get(agent))
            if mask is not None:
                masks[agent] = mask
        return plain, masks


class GlobalState:
    """The state method of the outermost of Gym's wrappers that has one."""

    def __init__(self, env: Raw, reset: Resetter, method: str = "state") -> None:
        self._owner = owner_of(env, method)
        self._reset = reset
        self._method = method

    def space(self) -> Space | None:
        return find_state_space(self._owner, self._reset, self._method)

    def read(self) -> Raw:
        return getattr(self._owner, self._method)()


def find_state_space(owner: Any, reset: Resetter, method: str = "state") -> Space | None:
    """The declared space of `owner.state()`, or one made from a first state, or None."""
    if not callable(getattr(owner, method, None)):
        return None
    declared = getattr(owner, "state_space", None)
    if declared is not None:
        return declared  # type: ignore[no-any-return]
    if not reset.has_reset:  # an export may ask in the middle of an episode
        reset(None, None)
    try:
        state = getattr(owner, method)()
    except NotImplementedError:
        return None
    except AttributeError as error:
        if error.name != "metadata":  # which PettingZoo reads to word its NotImplementedError
            raise
        return None
    except TypeError:
        # Wrappers have the method even if the environment hides it behind an attribute.
        if callable(getattr(getattr(owner, "unwrapped", owner), method)):
            raise
        return None
    return space_like(state)

"""Observation spaces for a backend that declares none: the widest that fit a first reset."""

import warnings
from collections.abc import Mapping, Sequence

from marl_wrappers.arrays.errors import CONVERSION_ERRORS
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.arrays.spaces import Space, same_space, space_like, supported_space
from marl_wrappers.core.types import Agent


def declares_observations(env: Raw, agent: Agent) -> bool:
    """Whether PettingZoo's `observation_space(agent)` is more than the base class's stub."""
    if getattr(env, "observation_space", None) is None:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):  # the stub asks to be overridden
            return env.observation_space(agent) is not None
    except NotImplementedError:
        return False
    except (AttributeError, LookupError, TypeError) as error:  # reported when the spaces are read
        return getattr(error, "name", None) != "observation_spaces"


def space_from_observation(observation: Raw, owner: str) -> Space:
    try:
        return supported_space(space_like(observation), owner)
    except CONVERSION_ERRORS:
        raise ValueError(
            f"The environment declares no observation space, and none fits what {owner} observes "
            f"after a reset: {observation!r:.200}. Give it numbers or text of a fixed shape, or "
            "dicts and tuples of those."
        ) from None


def spaces_from_reset(observations: Raw, agents: Sequence[Agent]) -> dict[Agent, Space]:
    """An agent that the reset has not observed gets the space of the others, if they have one."""
    seen = observations if isinstance(observations, Mapping) else {}
    found = {
        agent: space_from_observation(seen[agent], f"agent {agent!r}")
        for agent in agents
        if seen.get(agent) is not None
    }
    usual = next(iter(found.values()), None)
    if len(found) == len(agents):
        return found
    if usual is None or not all(same_space(usual, space) for space in found.values()):
        unknown = [agent for agent in agents if agent not in found]
        raise ValueError(
            "The environment declares no observation spaces, and a first reset does not tell those "
            f"of {unknown}. Declare a space for each agent."
        )
    return dict.fromkeys(agents, usual)

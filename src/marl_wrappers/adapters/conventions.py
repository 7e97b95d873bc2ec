"""Where PettingZoo and Gym environments keep their action masks and their global state."""

from collections.abc import Callable, Mapping
from typing import Any

from marl_wrappers.core.errors import BackendError
from marl_wrappers.core.spaces import Space, space_like
from marl_wrappers.core.types import Agent

MASK = "action_mask"
NO_MASKS: Mapping[Agent, Any] = {}


class MaskSplitter:
    """Takes the masks out of observations and infos, and out of the observation spaces."""

    def __init__(self, declared: Mapping[Agent, Any]) -> None:
        self.spaces = dict(declared)
        self.kept_entries: dict[Agent, list[Any]] = {}
        """For each agent that observes a dict, its keys but the mask's."""
        for agent, space in declared.items():
            parts = getattr(space, "spaces", None)
            if isinstance(parts, Mapping):  # its values may hold a mask that it does not declare
                kept = self.kept_entries[agent] = [key for key in parts if key != MASK]
                self.spaces[agent] = (
                    parts["observation"]
                    if kept == ["observation"]
                    else type(space)([(key, parts[key]) for key in kept])
                )

    def split(self, agent: Agent, observation: Any, info: Any) -> tuple[Any, Any]:
        kept = self.kept_entries.get(agent)
        mask = None
        if kept is not None and observation is not None:
            if not isinstance(observation, Mapping) or any(k not in observation for k in kept):
                raise BackendError(
                    f"The observation of agent {agent!r} must be a dict with the entries {kept}, "
                    f"as its space declares, but was {observation!r:.200}."
                )
            mask = observation.get(MASK)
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


def find_state_space(owner: Any, reset: Callable[[], object]) -> Space | None:
    """The declared space of `owner.state()`, or one made from a first state, or None."""
    if not callable(getattr(owner, "state", None)):
        return None
    declared = getattr(owner, "state_space", None)
    if declared is not None:
        return declared  # type: ignore[no-any-return]
    reset()
    try:
        state = owner.state()
    except NotImplementedError:
        return None
    except AttributeError as error:
        if error.name != "metadata":  # which PettingZoo reads to word its NotImplementedError
            raise
        return None
    except TypeError:
        # Wrappers have the method even if the environment hides it behind an attribute.
        if callable(getattr(owner, "unwrapped", owner).state):
            raise
        return None
    return space_like(state)

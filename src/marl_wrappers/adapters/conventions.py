"""What several conventions share: the episode's end, the global state, and lists by agent."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from marl_wrappers.adapters.base import Resetter
from marl_wrappers.adapters.inspection import owner_of
from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.arrays.spaces import Space, space_like
from marl_wrappers.core.types import Agent

Flags = Mapping[Agent, bool]
EVERYONE = "__all__"
COMMON_INFO = "__common__"  # RLlib's info for all agents
_TIME_LIMIT_MARKS = ("TimeLimit.truncated", "episode_limit", "bad_transition")
"""The entries of `info` by which old gym, SMAC and MAPPO's environments mark a time limit."""


def checked_agents(agents: Sequence[Agent]) -> Sequence[Agent]:
    if isinstance(agents, str) or len(set(agents)) != len(agents):
        raise ValueError(f"possible_agents must list each agent once, not {agents!r}.")
    return agents


def flags_for_all(
    agents: Collection[Agent], terminations: Raw, truncations: Raw
) -> tuple[Flags, Flags]:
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


def marks_time_limit(info: object) -> bool:
    if not isinstance(info, Mapping):
        return False
    # Only a flag counts, since "episode_limit" may also hold the limit itself.
    marks = (info.get(name) for name in _TIME_LIMIT_MARKS)
    return any(isinstance(mark, (int, np.generic)) and mark == 1 for mark in marks)


def truncate_marked(terminations: Flags, truncations: Flags, infos: object) -> tuple[Flags, Flags]:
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


class GlobalState:
    """The state method of the outermost of Gym's wrappers that has one."""

    def __init__(self, env: object, reset: Resetter, method: str = "state") -> None:
        self._owner = owner_of(env, method)
        self._reset = reset
        self._method = method

    def space(self) -> Space | None:
        return find_state_space(self._owner, self._reset, self._method)

    def read(self) -> Raw:
        return getattr(self._owner, self._method)()


def find_state_space(owner: object, reset: Resetter, method: str = "state") -> Space | None:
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


class AgentLists:
    """Names the agents `agent_0`, `agent_1`, and so on.

    Args:
        count: The number of entries. None is a single agent, whose values are in no list.
        presumed: Only the spaces suggest several agents, so a single reward leaves it open.
    """

    def __init__(self, count: int | None, presumed: bool = False) -> None:
        self.listed = count is not None
        self.agents = [f"agent_{index}" for index in range(1 if count is None else count)]
        self._presumed = presumed
        self._latest: dict[Agent, Raw] = dict.fromkeys(self.agents)

    def by_agent(self, value: Raw) -> dict[Agent, Any]:
        if not self.listed:
            return {"agent_0": value}
        if not has_entries(value) or len(value) != len(self.agents):
            raise BackendError(f"Expected an entry for each of {self.agents}: {value!r:.200}.")
        return dict(zip(self.agents, value, strict=True))

    def shared(self, value: object) -> dict[Agent, Any]:
        """A reward, a flag or an info by agent, from one for all or one for each."""
        if self.listed and has_entries(value):
            return self.by_agent(value)
        return dict.fromkeys(self.agents, value)

    def rewards(self, reward: object) -> dict[Agent, Any]:
        if self._presumed and not has_entries(reward):
            raise BackendError(
                "This environment has tuples or lists of spaces of equal length but a single "
                "reward, so it may be one agent or a team. Say which, with multi_agent=False or "
                "True."
            )
        return self.shared(reward)

    def joint(self, actions: Mapping[Agent, Raw]) -> Raw:
        """A list needs an entry for an agent that has finished: it repeats its last action."""
        if not self.listed:
            return actions["agent_0"]
        self._latest.update(actions)
        return list(self._latest.values())


def has_entries(value: Raw) -> bool:
    if isinstance(value, (list, tuple)):
        return True
    return not isinstance(value, (float, int, Mapping)) and np.ndim(value) > 0


def count_entries(space: object) -> int:
    """The length of a Tuple space, or of a list of spaces or specs. For any other it is 0."""
    parts = getattr(space, "spaces", space)
    return len(parts) if isinstance(parts, (tuple, list)) else 0

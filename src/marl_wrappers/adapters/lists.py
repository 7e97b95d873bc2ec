"""Values that have an entry for each agent, in a list or a tuple."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.types import Agent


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

    def shared(self, value: Raw) -> dict[Agent, Any]:
        """A reward, a flag or an info by agent, from one for all or one for each."""
        if self.listed and has_entries(value):
            return self.by_agent(value)
        return dict.fromkeys(self.agents, value)

    def rewards(self, reward: Raw) -> dict[Agent, Any]:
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

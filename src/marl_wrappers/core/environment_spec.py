"""An environment's specs in one bundle."""

from typing import Any, NamedTuple

from marl_wrappers.arrays.nests import Nest
from marl_wrappers.arrays.spaces import spec_of
from marl_wrappers.core.environment import (
    DISCOUNT_SPEC,
    REWARD_SPEC,
    Environment,
    olt_spec,
    stack_of,
)
from marl_wrappers.core.types import OLT, Agent


class AgentSpec(NamedTuple):
    """The specs of one agent's timesteps and actions. `observations` is an `OLT` of specs."""

    observations: OLT
    actions: Nest
    rewards: Any
    discounts: Any


class EnvironmentSpec(NamedTuple):
    """An environment's specs, without any leading axes.

    Attributes:
        agents: An `AgentSpec` by agent.
        groups: An `AgentSpec` by group. It describes one member of the group.
        members: The agents of each group.
        extras: The specs of `extras`.
    """

    agents: dict[Agent, AgentSpec]
    groups: dict[str, AgentSpec]
    members: dict[str, list[Agent]]
    extras: dict[str, Any]


def make_environment_spec(env: Environment) -> EnvironmentSpec:
    """Returns the specs by agent and by group. For a vector, they describe a single row."""
    layout = stack_of(env).layout
    groups = {
        name: AgentSpec(olt_spec(group), group.action_spec, REWARD_SPEC, DISCOUNT_SPEC)
        for name, group in layout.groups.items()
    }
    agents = {agent: groups[seat.group] for agent, seat in layout.seats.items()}
    extras = {} if layout.state_space is None else {"state": spec_of(layout.state_space)}
    return EnvironmentSpec(agents, groups, env.groups, extras)

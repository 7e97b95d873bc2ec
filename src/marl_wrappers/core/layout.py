"""Who the agents are, how they are grouped, and what their spaces are."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import NamedTuple

import numpy as np

from marl_wrappers.core.spaces import Space, blank, legal_spec_of, same_space, spec_of
from marl_wrappers.core.types import Agent, EnvType, Nest


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Agents with equal spaces, whose data travels in one array."""

    agents: tuple[Agent, ...]
    observation_space: Space
    action_space: Space

    @cached_property
    def observation_spec(self) -> Nest:
        return spec_of(self.observation_space)

    @cached_property
    def action_spec(self) -> Nest:
        return spec_of(self.action_space)

    @cached_property
    def legal_spec(self) -> Nest:
        return legal_spec_of(self.action_space)

    @cached_property
    def blank_observation(self) -> Nest:
        return blank(self.observation_spec)

    def has_spaces_of(self, other: "Group") -> bool:
        return same_space(self.observation_space, other.observation_space) and same_space(
            self.action_space, other.action_space
        )


class Seat(NamedTuple):
    """An agent's place: in `possible_agents`, and within its group."""

    number: int
    group: str
    slot: int


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """All that is fixed about an environment. Each wrapper derives its own from the one below."""

    env_type: EnvType
    agents: tuple[Agent, ...]
    groups: Mapping[str, Group]
    state_space: Space | None = None
    num_envs: int | None = None

    def __post_init__(self) -> None:
        if self.sequential and self.num_envs is not None:
            first, *others = self.groups.values()
            for other in others:
                if not other.has_spaces_of(first):
                    raise ValueError(
                        "A sequential vector holds every agent's turns in one array, but "
                        + _unequal(first, other)
                        + " Put PadObservations and PadActions inside the factory."
                    )

    @property
    def sequential(self) -> bool:
        return self.env_type is EnvType.SEQUENTIAL

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return () if self.num_envs is None else (self.num_envs,)

    def members_shape(self, group: str) -> tuple[int, ...]:
        """The shape of an array with an entry for each member of a group in each environment."""
        return (*self.batch_shape, len(self.groups[group].agents))

    def leading_shape(self, group: str) -> tuple[int, ...]:
        """The leading axes of what the environment returns for a group."""
        return self.batch_shape if self.sequential else self.members_shape(group)

    @cached_property
    def seats(self) -> dict[Agent, Seat]:
        """Each agent's seat, in `possible_agents` order."""
        places = {
            agent: (name, slot)
            for name, group in self.groups.items()
            for slot, agent in enumerate(group.agents)
        }
        return {agent: Seat(number, *places[agent]) for number, agent in enumerate(self.agents)}

    @cached_property
    def numbers(self) -> dict[str, np.ndarray]:
        """For each group, its members' indices into `agents`."""
        return {
            name: np.array([self.seats[agent].number for agent in group.agents])
            for name, group in self.groups.items()
        }

    @cached_property
    def seat_table(self) -> np.ndarray:
        """Two rows by agent number: the position of its group, and its slot there."""
        position = {name: index for index, name in enumerate(self.groups)}
        return np.array([(position[seat.group], seat.slot) for seat in self.seats.values()]).T

    def group_of(self, agent: Agent) -> Group:
        return self.groups[self.seats[agent].group]

    def with_spaces(self, field: str, spaces: Mapping[str, Space]) -> "Layout":
        """A copy in which each group has a new `observation_space` or `action_space`."""
        groups = {
            name: dataclasses.replace(group, **{field: spaces[name]})  # type: ignore[arg-type]
            for name, group in self.groups.items()
        }
        return dataclasses.replace(self, groups=groups)

    def difference(self, other: "Layout") -> str | None:
        """Says how another environment's specs differ from these, or None if they do not."""
        if self.env_type is not other.env_type:
            return f"one is {self.env_type} and the other {other.env_type}"
        if self.agents != other.agents:
            return f"the agents are {list(self.agents)} and {list(other.agents)}"
        if self.seats != other.seats:
            return f"the groups {list(self.groups)} and {list(other.groups)} have other members"
        for name, group in self.groups.items():
            if not group.has_spaces_of(other.groups[name]):
                return _unequal(group, other.groups[name]).rstrip(".")
        if self.state_space != other.state_space:
            return f"the global states are {self.state_space} and {other.state_space}"
        return None


def make_groups(
    loners: Sequence[Group], names: Mapping[str, Sequence[Agent]] | None
) -> dict[str, Group]:
    """Joins groups of one agent into the named groups, or by name and spaces if None."""
    by_agent = {loner.agents[0]: loner for loner in loners}
    if names is None:
        names = _default_names(loners)
    else:
        check_partition(names, list(by_agent))
        for name, agents in names.items():
            for agent in agents:
                if not by_agent[agent].has_spaces_of(by_agent[agents[0]]):
                    raise ValueError(
                        f"Group {name!r} needs equal spaces, but "
                        + _unequal(by_agent[agents[0]], by_agent[agent])
                        + " Apply PadObservations and PadActions, and give `groups` to the outer."
                    )
    return {
        name: dataclasses.replace(by_agent[agents[0]], agents=tuple(agents))
        for name, agents in names.items()
    }


def check_partition(names: Mapping[str, Sequence[Agent]], agents: Sequence[Agent]) -> None:
    """Checks that a user's `groups` names every agent exactly once."""
    if not isinstance(names, Mapping) or not all(
        isinstance(name, str) and isinstance(members, (list, tuple)) and members
        for name, members in names.items()
    ):
        raise ValueError(f"groups must map each name to a non-empty list of agents, not {names!r}.")
    counts = Counter(agent for members in names.values() for agent in members)
    known = set(agents)
    problems = {
        "unknown": [agent for agent in counts if agent not in known],
        "repeated": [agent for agent, count in counts.items() if count > 1],
        "missing": [agent for agent in agents if agent not in counts],
    }
    found = "; ".join(f"{kind}: {culprits}" for kind, culprits in problems.items() if culprits)
    if found:
        raise ValueError(f"groups must name each of {list(agents)} exactly once ({found}).")


def _default_names(loners: Sequence[Group]) -> dict[str, list[Agent]]:
    kinds: dict[str, list[list[Group]]] = {}
    ordered: list[tuple[str, list[Group]]] = []
    for loner in loners:
        stem = _stem(loner.agents[0])
        for members in kinds.setdefault(stem, []):
            if loner.has_spaces_of(members[0]):
                members.append(loner)
                break
        else:
            kinds[stem].append([loner])
            ordered.append((stem, kinds[stem][-1]))
    names: dict[str, list[Agent]] = {}
    for stem, members in ordered:
        name = stem if len(kinds[stem]) == 1 else str(members[0].agents[0])
        while name in names:  # "a_0_1" has the stem "a_0", which may be a name already
            name += "_"
        names[name] = [member.agents[0] for member in members]
    return names


def _stem(agent: Agent) -> str:
    if isinstance(agent, Integral):
        return "agent"
    if isinstance(agent, tuple) and len(agent) == 2 and isinstance(agent[1], Integral):
        return str(agent[0])
    return re.sub(r"(?<=.)_\d+$", "", str(agent))


def _unequal(first: Group, second: Group) -> str:
    equal_observations = same_space(first.observation_space, second.observation_space)
    field = "action_space" if equal_observations else "observation_space"
    return (
        f"{first.agents[0]!r} has the {field.replace('_', ' ')} {getattr(first, field)} "
        f"and {second.agents[0]!r} has {getattr(second, field)}."
    )

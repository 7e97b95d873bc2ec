"""Who the agents are, how they are grouped, and what their spaces are."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.actions import ActionChecker, checker_for
from marl_wrappers.arrays.nests import Nest, Shape, leaves
from marl_wrappers.arrays.reading import MaskReader, Reader, reader_for
from marl_wrappers.arrays.sizes import SPACE_COPIES, bytes_of, check_size
from marl_wrappers.arrays.spaces import (
    Space,
    blank,
    holds_text,
    legal_spec_of,
    same_space,
    spec_of,
    supported_space,
)
from marl_wrappers.core.types import Agent, EnvType

GroupNames = Mapping[str, Sequence[Agent]]


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Agents with equal spaces, whose data travels in one array."""

    agents: tuple[Agent, ...]
    observation_space: Space
    action_space: Space
    padded_bits: bool = False
    """Whether padding has added `MultiBinary` bits, which are masked but may be set."""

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

    @cached_property
    def observation_reader(self) -> Reader:
        return reader_for(self.observation_spec)

    @cached_property
    def mask_reader(self) -> MaskReader:
        return MaskReader(self.action_space)

    @cached_property
    def checker(self) -> ActionChecker:
        return checker_for(self.action_space, self.padded_bits)

    def __getstate__(self) -> dict[str, object]:
        # A checkpoint may hold a group, and must not depend on the private classes above.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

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
    check_masks: bool = True
    widened_bounds: bool = False
    """Whether padding has made some agent's continuous action bounds wider than its own."""
    batched: bool = False
    """Whether one backend object steps many environments."""
    holds_rows_still: bool = True
    """Whether some environments can step while the others wait."""
    origin: str = ""
    """The backend and the options that it was made with."""
    random_layers: int = 0
    """How many layers draw random numbers, those inside a vector's rows included."""
    refuses_late_reward: bool = False
    """Whether reward for an agent that has gone is an error."""
    reseeds: bool = True
    """Whether backends get seeds that are derived from the user's."""
    frame_axes: tuple[int, ...] = ()
    """The lengths of the first axes that `FrameStack` has added to the observations."""

    def __post_init__(self) -> None:
        if self.sequential and self.num_envs is not None and (unequal := self.unequal_spaces()):
            raise ValueError(
                f"A sequential vector holds every agent's turns in one array, but {unequal} "
                "Put PadObservations and PadActions inside the factory."
            )

    def unequal_spaces(self) -> str | None:
        """Names two agents whose spaces differ, or gives None if all have the same."""
        first, *others = self.groups.values()
        unequal = (other for other in others if not other.has_spaces_of(first))
        return next((_unequal(first, other) for other in unequal), None)

    @cached_property
    def sequential(self) -> bool:
        return self.env_type is EnvType.SEQUENTIAL

    @cached_property
    def has_text_actions(self) -> bool:
        return any(holds_text(group.action_space) for group in self.groups.values())

    @property
    def batch_shape(self) -> Shape:
        return () if self.num_envs is None else (self.num_envs,)

    def members_shape(self, group: str) -> Shape:
        """The shape of an array with an entry for each member of a group in each environment."""
        return (*self.batch_shape, len(self.groups[group].agents))

    def leading_shape(self, group: str) -> Shape:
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
    def slots(self) -> np.ndarray:
        """Each agent's place within its group, by its index into `agents`."""
        return np.array([seat.slot for seat in self.seats.values()])

    @cached_property
    def mixed(self) -> bool:
        """Whether one block holds the agents of several groups, as a sequential vector's may."""
        return self.sequential and self.num_envs is not None and len(self.groups) > 1

    @cached_property
    def block_groups(self) -> Mapping[str, Group]:
        """The groups that name a step's blocks. If `mixed`, that is one group of all agents."""
        if not self.mixed:
            return self.groups
        first = next(iter(self.groups.values()))
        return {"+".join(self.groups): dataclasses.replace(first, agents=self.agents)}

    def group_named(self, name: str) -> Group:
        return self.groups[name] if name in self.groups else self.block_groups[name]

    def group_of(self, agent: Agent) -> Group:
        return self.groups[self.seats[agent].group]

    def with_spaces(self, field: str, spaces: Mapping[str, Space]) -> "Layout":
        """A copy in which each group has a new `observation_space` or `action_space`."""
        groups = {
            name: dataclasses.replace(group, **{field: spaces[name]})  # type: ignore[arg-type]
            for name, group in self.groups.items()
        }
        return dataclasses.replace(self, groups=groups)

    def with_padded_bits(self) -> "Layout":
        groups = self.groups.items()
        padded = {name: dataclasses.replace(group, padded_bits=True) for name, group in groups}
        return dataclasses.replace(self, groups=padded)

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
    observation_spaces: Mapping[Agent, object],
    action_spaces: Mapping[Agent, object],
    names: GroupNames | None,
) -> dict[str, Group]:
    """Puts the agents into the named groups, or groups them by name and spaces if None."""
    alone = {
        agent: Group(
            (agent,),
            supported_space(space, f"The observation space of agent {agent!r}"),
            supported_space(action_spaces[agent], f"The action space of agent {agent!r}"),
        )
        for agent, space in observation_spaces.items()
    }
    if names is None:
        names = _default_names(alone)
    else:
        check_partition(names, list(alone))
        for name, agents in names.items():
            for agent in agents:
                if not alone[agent].has_spaces_of(alone[agents[0]]):
                    raise ValueError(
                        f"Group {name!r} needs equal spaces, but "
                        + _unequal(alone[agents[0]], alone[agent])
                        + " Apply PadObservations and PadActions, and give `groups` to the outer."
                    )
    return {
        name: dataclasses.replace(alone[agents[0]], agents=tuple(agents))
        for name, agents in names.items()
    }


def check_partition(names: GroupNames, agents: Sequence[Agent]) -> None:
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


def _default_names(alone: Mapping[Agent, Group]) -> dict[str, list[Agent]]:
    candidates: dict[Hashable, list[list[Agent]]] = {}
    groups: list[list[Agent]] = []
    for agent, own in alone.items():
        similar = candidates.setdefault((_stem(agent), _outline(own)), [])
        members = next((each for each in similar if own.has_spaces_of(alone[each[0]])), [])
        if not members:
            similar.append(members)
            groups.append(members)
        members.append(agent)
    namesakes = Counter(_stem(members[0]) for members in groups)
    names: dict[str, list[Agent]] = {}
    for members in groups:
        stem = _stem(members[0])
        name = stem if namesakes[stem] == 1 else str(members[0])
        while name in names:  # "a_0_1" has the stem "a_0", which may be a name already
            name += "_"
        names[name] = members
    return names


def _outline(group: Group) -> Hashable:
    """Equal for equal spaces, so that an agent need not be compared with every other."""
    specs = leaves((group.observation_spec, group.action_spec))
    return tuple((leaf.shape, np.max(getattr(leaf, "maximum", 0), initial=0)) for leaf in specs)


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


def step_bytes(layout: Layout) -> int:
    """The observations, masks, actions and states of one step, with their spaces."""
    size = 0
    for name, group in layout.block_groups.items():
        entry = bytes_of((group.observation_spec, group.legal_spec, group.action_spec))
        size += (math.prod(layout.leading_shape(name)) + SPACE_COPIES) * entry
    if layout.state_space is not None:
        size += ((layout.num_envs or 1) + SPACE_COPIES) * bytes_of(spec_of(layout.state_space))
    return size


def check_rows(layout: Layout) -> None:
    """Refuses a vector whose steps would be too large, before it is made."""
    check_size(
        f"One step with num_envs={layout.num_envs}",
        step_bytes(layout),
        "Use fewer environments, or shrink the observations inside the factory.",
    )

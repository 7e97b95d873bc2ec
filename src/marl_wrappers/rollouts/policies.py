"""Assigns agents to named policies, and calls a policy on a batch of rows."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from marl_wrappers.core.errors import IllegalActionError, suggest, whole_number
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import map_leaves
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.core.types import OLT, Agent, Nest, Raw
from marl_wrappers.loops.random import random_actions

Policy: TypeAlias = Callable[[OLT], Any]
Policies: TypeAlias = Mapping[str, Policy | None] | Policy | None
PolicyMapping: TypeAlias = Callable[[Agent], str] | None

DEFAULT = "default"


class Decisions(NamedTuple):
    """Checked actions, and the columns that came with them (None if they are random or logged)."""

    action: Nest
    columns: dict[str, Nest] | None


class PolicyCaller:
    """Calls one policy, and checks and copies its answer.

    Attributes:
        policy: None plays at random.
        group: The spaces that its agents share.
        numbers: Its agents, as indices into `possible_agents`.
    """

    def __init__(self, name: str, layout: Layout, agents: list[Agent], seed: int | None) -> None:
        self.name = name
        self.group = layout.group_of(agents[0])
        self.policy: Policy | None = None
        self.numbers = [layout.seats[agent].number for agent in agents]
        self._agents = layout.agents
        self._check_masks = layout.check_masks
        self._rng = np.random.default_rng(seed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if gate := state.pop("_gate", None):  # from a checkpoint of the first release
            state.update(_agents=vars(gate)["_layout"].agents, _check_masks=gate.check_masks)
            del state["checker"]
        vars(self).update(state)

    def __call__(self, observation: Nest, legal: Nest, agents: np.ndarray) -> Decisions:
        idle = np.zeros(len(agents), bool)
        columns: dict[str, Nest] | None = None if self.policy is None else {}
        if self.policy is None:
            answer = random_actions(self.group.action_space, legal, self._rng)
        else:
            # Copies, since a policy may work in place and these arrays go into the batch.
            seen = OLT(map_leaves(np.array, observation), map_leaves(np.array, legal), idle.copy())
            answer = self.policy(seen)
        if self._has_columns(answer):
            columns = self._copied(answer[1], len(agents))
            answer = answer[0]

        def whose(place: tuple[int, ...]) -> str:
            if not place:
                return f"group {self.name!r}"
            return f"agent {self._agents[agents[place]]!r} in row {place[0]}"

        masks = legal if self._check_masks else None
        try:
            return Decisions(self.group.checker.check(answer, masks, idle, whose), columns)
        except IllegalActionError as error:
            raise IllegalActionError(f"Policy {self.name!r} gave a bad answer. {error}") from None

    def _has_columns(self, answer: Raw) -> bool:
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
            return False
        spec = self.group.action_spec  # an action itself can be a pair that ends in a dict
        alike = isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[1], dict)
        return not (alike and spec[1].keys() == answer[1].keys())

    def _copied(self, columns: Mapping[str, Nest], count: int) -> dict[str, Nest]:
        def copy(value: Raw) -> np.ndarray:
            array = np.asarray(value).copy()
            if array.shape[:1] != (count,):
                raise ValueError(
                    f"Policy {self.name!r} was given {count} rows, but one of its columns "
                    f"{list(columns)} has the shape {array.shape}. Give an entry for each row."
                )
            return array

        return {name: map_leaves(copy, column) for name, column in columns.items()}


def by_name(policies: Policies) -> dict[str, Policy | None]:
    """Checks what a user gave as policies, and names one that comes alone."""
    named = dict(policies) if isinstance(policies, Mapping) else {DEFAULT: policies}
    for name, policy in named.items():
        if not isinstance(name, str) or not (policy is None or callable(policy)):
            raise TypeError(
                "policies must be a function from a batched OLT to actions, None for random play, "
                f"or a dict of those by name, but {name!r} is {policy!r:.100}."
            )
    return named


def check_known(names: Mapping[str, Any], known: Any) -> None:
    for name in names:
        if name not in known:
            raise ValueError(
                f"No agent plays a policy {name!r}, only {list(known)}.{suggest(name, known)}"
            )


def assign(
    layout: Layout, policies: Policies, mapping: PolicyMapping, seed: int | None
) -> dict[str, PolicyCaller]:
    """A caller for each policy that has agents."""
    named = None if policies is None else by_name(policies)
    if mapping is None:
        mapping = _default_mapping(layout, named)
    elif not callable(mapping):
        raise TypeError(f"policy_mapping_fn must be a function of an agent, not {mapping!r:.100}.")
    members: dict[str, list[Agent]] = {}
    for agent in layout.agents:
        name = mapping(agent)
        if not isinstance(name, str) or (named is not None and name not in named):
            raise ValueError(
                f"Agent {agent!r} maps to {name!r}, which is not the name of a policy"
                f"{f' in {list(named)}' if named else ''}.{suggest(str(name), named or ())} "
                "Give a policy_mapping_fn that returns one for every agent."
            )
        members.setdefault(name, []).append(agent)
    callers = {}
    for position, (name, agents) in enumerate(members.items()):
        _check_alike(name, agents, layout)
        own_seed = None if seed is None else derive_seed(whole_number("seed", seed, 0), 3, position)
        callers[name] = PolicyCaller(name, layout, agents, own_seed)
        callers[name].policy = None if named is None else named[name]
    return callers


def policy_names(layout: Layout, callers: Mapping[str, PolicyCaller]) -> dict[Agent, str]:
    return {layout.agents[n]: name for name, caller in callers.items() for n in caller.numbers}


def _default_mapping(layout: Layout, named: Mapping[str, Any] | None) -> Callable[[Agent], str]:
    if named is None:
        named = {} if layout.unequal_spaces() else {DEFAULT: None}
    if len(named) == 1:
        return lambda _: next(iter(named))
    return lambda agent: str(agent) if str(agent) in named else layout.seats[agent].group


def _check_alike(name: str, agents: list[Agent], layout: Layout) -> None:
    first = layout.group_of(agents[0])
    for group, agent in {layout.group_of(agent): agent for agent in agents}.items():
        if not group.has_spaces_of(first):
            raise ValueError(
                f"Policy {name!r} gets all its rows in one batch, but its agents {agents[0]!r} and "
                f"{agent!r} have unequal spaces. Give each group of {list(layout.groups)} a "
                "policy, or apply PadObservations and PadActions."
            )

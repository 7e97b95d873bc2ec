"""Assigns agents to named policies, and calls a policy on a batch of rows."""

import functools
import pprint
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from marl_wrappers.arrays.errors import IllegalActionError, suggest, whole_number
from marl_wrappers.arrays.nests import Nest, Raw, Shape, map_leaves
from marl_wrappers.batches.columns import plain_array
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.loops.random import random_actions
from marl_wrappers.rollouts.policy import Decision, Policy, PolicyContext

AnyPolicy: TypeAlias = Policy | Callable[[OLT], Any] | None
Policies: TypeAlias = Mapping[str, AnyPolicy] | AnyPolicy
PolicyMapping: TypeAlias = Callable[[Agent], str] | None

DEFAULT = "default"
MEMORY = "memory"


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
        memory_model: An initial memory, which shows the shapes and dtypes of all.
        memory_form: Those as text, or None if the policy has no memory.
    """

    # A checkpoint may hold a caller that lacks these.
    takes_context = False
    memory_model: Nest = None
    memory_form: str | None = None

    def __init__(
        self,
        name: str,
        layout: Layout,
        agents: Sequence[Agent],
        seed: int | None,
        policy: AnyPolicy,
    ) -> None:
        self.name = name
        self.group = layout.group_of(agents[0])
        self.set_policy(policy)
        self.numbers = [layout.seats[agent].number for agent in agents]
        self._agents = layout.agents
        self._check_masks = layout.check_masks
        self._rng = np.random.default_rng(seed)

    def set_policy(self, policy: AnyPolicy) -> None:
        self.memory_model = model = initial_memory_of(policy)
        self.memory_form = None if model is None else _form(model)
        self.takes_context = isinstance(policy, Policy)
        self.policy: Any = policy

    def check_successor(self, policy: AnyPolicy) -> None:
        """Refuses a policy that could not go on from this one's memory."""
        model = initial_memory_of(policy)
        if model is not None and self.memory_form not in (None, _form(model)):
            raise ValueError(
                f"Policy {self.name!r} keeps its memory of {self.memory_form} when it is replaced, "
                f"but the new one has {_form(model)}. Add that under another name, with a "
                "matchmaker, or make a new worker."
            )

    def initial_memory(self) -> Nest:
        """It is asked for anew, since a policy may learn it."""
        return self._checked_memory(self.policy.initial_memory(), ())

    def answer(
        self, seen: OLT, context: PolicyContext | None
    ) -> tuple[Raw, dict[str, Nest] | None, Nest]:
        """Actions that are yet to be checked, the columns, and the next memory or None."""
        if self.policy is None:
            return random_actions(self.group.action_space, seen[1], self._rng), None, None
        count = len(seen.terminal)
        used = None
        if context is None:
            answer = self.policy(seen)
        else:
            used = None if context.memory is None else map_leaves(np.array, context.memory)
            answer = self.policy.act(seen, context)
        columns = {}
        memory = None
        if isinstance(answer, Decision):
            memory = answer.memory
            if answer.columns is not None:
                columns = self._copied(answer.columns, count)
            answer = answer.actions
        elif self._has_columns(answer):
            columns = self._copied(answer[1], count)
            answer = answer[0]
        if used is None and memory is None:
            return answer, columns, None
        memory = self._checked_memory(memory, (count,))
        if MEMORY in columns:
            raise ValueError(
                f"Policy {self.name!r} has memory, which the worker records as {MEMORY!r}. "
                "Give its own column another name."
            )
        columns[MEMORY] = used
        return answer, columns, memory

    def check(self, actions: Raw, legal: Nest, agents: np.ndarray) -> Nest:
        def whose(place: tuple[int, ...]) -> str:
            if not place:
                return f"group {self.name!r}"
            return f"agent {self._agents[agents[place]]!r} in row {place[0]}"

        masks = legal if self._check_masks else None
        try:
            return self.group.checker.check(actions, masks, np.zeros(len(agents), bool), whose)
        except IllegalActionError as error:
            raise IllegalActionError(f"Policy {self.name!r} gave a bad answer. {error}") from None

    def _checked_memory(self, memory: Raw, leading: Shape) -> Nest:
        model = self.memory_model
        arrays = type(memory) is type(model) is np.ndarray
        if arrays and memory.dtype == model.dtype and memory.shape == leading + model.shape:
            return memory  # the usual case, without a walk over the nest
        if model is None:
            raise ValueError(
                f"Policy {self.name!r} returned memory, but has none to start from. Subclass "
                "Policy, and give it an initial_memory()."
            )
        try:
            return map_leaves(functools.partial(_like, leading), model, memory)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"Policy {self.name!r} must return Decision(actions, memory=...), with a memory of "
                f"{self.memory_form} for each row, but {error}."
            ) from None

    def _has_columns(self, answer: Raw) -> bool:
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
            return False
        spec = self.group.action_spec  # an action itself can be a pair that ends in a dict
        alike = isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[1], dict)
        return not (alike and spec[1].keys() == answer[1].keys())

    def _copied(self, columns: Mapping[str, Nest], count: int) -> dict[str, Nest]:
        if not isinstance(columns, Mapping):
            raise TypeError(f"Policy {self.name!r} must give a dict of columns: {columns!r:.100}.")

        def copy(value: Raw) -> np.ndarray:
            array = plain_array(value).copy()
            if array.shape[:1] != (count,):
                raise ValueError(
                    f"Policy {self.name!r} was given {count} rows, but one of its columns "
                    f"{list(columns)} has the shape {array.shape}. Give an entry for each row."
                )
            return array

        return {name: map_leaves(copy, column) for name, column in columns.items()}


def initial_memory_of(policy: AnyPolicy) -> Nest:
    memory = policy.initial_memory() if isinstance(policy, Policy) else None
    return None if memory is None else map_leaves(lambda leaf: np.asarray(leaf).copy(), memory)


def _like(leading: Shape, model: np.ndarray, value: Raw) -> np.ndarray:
    """A copy with the model's dtype."""
    array = np.asarray(value)
    if value is None or array.shape != leading + model.shape:
        found = "none" if value is None else f"the shape {array.shape}"
        raise ValueError(f"it gave {found} for the shape {leading + model.shape}")
    kept = array.astype(model.dtype)
    if array.dtype != model.dtype and model.dtype.kind != "f" and not np.array_equal(kept, array):
        raise ValueError(f"its values do not fit {model.dtype}")
    return kept


def _form(memory: Nest) -> str:
    """Equal for memories with the same nesting, dtypes and shapes, in any order of their keys."""
    return pprint.pformat(map_leaves(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", memory))


def by_name(policies: Policies) -> dict[str, AnyPolicy]:
    """Checks what a user gave as policies, and names one that comes alone."""
    named = dict(policies) if isinstance(policies, Mapping) else {DEFAULT: policies}
    for name, policy in named.items():
        plays = policy is None or isinstance(policy, Policy) or callable(policy)
        uncalled = isinstance(policy, type) and issubclass(policy, Policy)
        if not isinstance(name, str) or not plays or uncalled:
            raise TypeError(
                "policies must be a function from a batched OLT to actions, an instance of Policy, "
                f"None for random play, or a dict of those by name, but {name!r} is "
                f"{policy!r:.100}."
            )
    return named


def check_known(names: Iterable[str], known: Any) -> None:
    for name in names:
        if name not in known:
            raise ValueError(
                f"No agent plays a policy {name!r}, only {list(known)}.{suggest(str(name), known)}"
            )


def assign(
    layout: Layout, policies: Policies, mapping: PolicyMapping, seed: int | None
) -> dict[str, PolicyCaller]:
    """A caller for each policy that has agents."""
    named = None if policies is None else by_name(policies)
    callers = {}
    for position, (name, agents) in enumerate(seating(layout, named, mapping).items()):
        check_alike(name, agents, layout)
        policy = None if named is None else named[name]
        callers[name] = PolicyCaller(name, layout, agents, random_play_seed(seed, position), policy)
    return callers


def random_play_seed(seed: int | None, position: int) -> int | None:
    return None if seed is None else derive_seed(whole_number("seed", seed, 0), 3, position)


def seating(
    layout: Layout, named: Mapping[str, Any] | None, mapping: PolicyMapping
) -> dict[str, list[Agent]]:
    """The agents of each name that has any."""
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
    return members


def policy_names(layout: Layout, callers: Mapping[str, PolicyCaller]) -> dict[Agent, str]:
    return {layout.agents[n]: name for name, caller in callers.items() for n in caller.numbers}


def _default_mapping(layout: Layout, named: Mapping[str, Any] | None) -> Callable[[Agent], str]:
    if named is None:
        named = {} if layout.unequal_spaces() else {DEFAULT: None}
    if len(named) == 1:
        return lambda _: next(iter(named))
    return lambda agent: str(agent) if str(agent) in named else layout.seats[agent].group


def check_alike(name: str, agents: list[Agent], layout: Layout) -> None:
    first = layout.group_of(agents[0])
    for group, agent in {layout.group_of(agent): agent for agent in agents}.items():
        if not group.has_spaces_of(first):
            raise ValueError(
                f"Policy {name!r} gets all its rows in one batch, but its agents {agents[0]!r} and "
                f"{agent!r} have unequal spaces. Give each group of {list(layout.groups)} a "
                "policy, or apply PadObservations and PadActions."
            )

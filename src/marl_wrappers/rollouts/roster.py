"""A worker's policies: which of them plays each agent in each episode, and which give rows."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from marl_wrappers.arrays.errors import suggest, whole_number
from marl_wrappers.arrays.nests import leaves
from marl_wrappers.batches.description import Description
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.types import Agent
from marl_wrappers.loops.seating import by_agent
from marl_wrappers.rollouts.policies import (
    Policies,
    PolicyCaller,
    PolicyMapping,
    assign,
    by_name,
    check_alike,
    check_known,
    random_play_seed,
)

Matchmaker: TypeAlias = Callable[[int, np.random.Generator, list[str]], Mapping[Any, str]]

_LINE_UPS = 5
"""Sets the matchmaker's seed apart from the others that follow from a worker's."""
_MOST_UNRECORDED_EPISODES = 1000


def kinds_of(layout: Layout) -> list[list[str]]:
    """The groups, in lists of those with equal spaces. A policy plays within one such kind."""
    kinds: list[list[str]] = []
    by_shapes: dict[object, list[list[str]]] = {}
    for name, group in layout.groups.items():
        specs = leaves((group.observation_spec, group.legal_spec))
        similar = by_shapes.setdefault(tuple(spec.shape for spec in specs), [])
        kind = next((each for each in similar if group.has_spaces_of(layout.groups[each[0]])), [])
        if not kind:
            similar.append(kind)
            kinds.append(kind)
        kind.append(name)
    return kinds


class Roster:
    """Numbers the policies. A line-up is an array with a policy's number for each agent.

    Attributes:
        callers: By number.
        recorded: By number, whether a policy gives rows.
        record: Their names, or None if all do.
        takes_context: Whether any policy does.
        fixed: The line-up of every episode, or None with a matchmaker.
    """

    def __init__(
        self,
        layout: Layout,
        policies: Policies,
        mapping: PolicyMapping,
        matchmaker: Matchmaker | None,
        record: Collection[str] | None,
        seed: int | None,
    ) -> None:
        self.layout = layout
        self.callers: list[PolicyCaller] = []
        self.recorded = np.zeros(0, bool)
        self.takes_context = False
        self.fixed: np.ndarray | None = None
        self._numbers: dict[str, int] = {}
        self._matchmaker = matchmaker
        self.record = record if record is None else set(record)
        self._seed = seed if seed is None else whole_number("seed", seed, 0)
        self._unrecorded_episodes = 0
        kinds = {group: n for n, groups in enumerate(kinds_of(layout)) for group in groups}
        self._kinds = [kinds[seat.group] for seat in layout.seats.values()]
        self._first_seats: dict[int, int] = {}
        """For each policy that the matchmaker has seated, the agent that fixed its spaces."""
        if matchmaker is None:
            self._add(list(assign(layout, policies, mapping, seed).values()))
            self.fixed = np.zeros(len(layout.agents), np.int64)
            for number, caller in enumerate(self.callers):
                self.fixed[caller.numbers] = number
        elif not callable(matchmaker):
            raise TypeError(
                f"matchmaker must be a function of (episode_id, rng, names): {matchmaker!r:.100}."
            )
        elif mapping is not None:
            raise ValueError("A matchmaker replaces the policy_mapping_fn. Give one of the two.")
        else:
            self.set_policies(policies)
        check_known(record or (), self._numbers)

    @property
    def names(self) -> list[str]:
        return list(self._numbers)

    def description(self) -> Description:
        layout = self.layout
        groups = [layout.group_of(agent) for agent in layout.agents]
        recorded = np.flatnonzero(self.recorded).tolist()
        return Description(
            layout.env_type,
            list(layout.agents),
            [group.observation_space for group in groups],
            [group.action_space for group in groups],
            layout.state_space,
            {self.callers[number].name: self._seats_of(number) for number in recorded},
        )

    def set_policies(self, policies: Policies) -> list[int]:
        """Replaces or adds all that are named, or raises and changes nothing.

        Returns:
            The numbers of the policies that had memory and now have none.
        """
        named = by_name(policies)
        if self._matchmaker is None:
            check_known(named, self._numbers)
        added: list[PolicyCaller] = []
        for name, policy in named.items():
            if name in self._numbers:
                self.callers[self._numbers[name]].check_successor(policy)
            else:
                seed = random_play_seed(self._seed, len(self.callers) + len(added))
                added.append(PolicyCaller(name, self.layout, self.layout.agents[:1], seed, policy))
        had_memory = [number for number, each in enumerate(self.callers) if each.memory_form]
        for name in named.keys() & self._numbers.keys():
            self.callers[self._numbers[name]].set_policy(named[name])
        self._add(added)
        return [number for number in had_memory if not self.callers[number].memory_form]

    def line_up(self, episode_id: int) -> np.ndarray:
        """Asks the matchmaker, with a generator that follows from the seed and the id alone."""
        if self._matchmaker is None:
            return self.fixed  # type: ignore[return-value]
        seed = np.random.SeedSequence(self._seed, spawn_key=(_LINE_UPS, episode_id))
        answer = self._matchmaker(episode_id, np.random.default_rng(seed), self.names)
        if not isinstance(answer, Mapping):
            raise TypeError(
                f"The matchmaker must return a dict of policy names by agent, not {answer!r:.100}."
            )
        names = by_agent(self.layout, answer, "The matchmaker's line-up")
        numbers = [self._number_of(name, agent) for agent, name in names.items()]
        self._fix_spaces(numbers)
        self._watch_for_rows(numbers)
        return np.array(numbers, np.int64)

    def _seats_of(self, number: int) -> list[int]:
        """The agents that a policy plays or, with a matchmaker, that have its spaces."""
        if self.fixed is not None:
            return self.callers[number].numbers
        if number not in self._first_seats:
            return []
        own = self._kinds[self._first_seats[number]]
        return [seat for seat, kind in enumerate(self._kinds) if kind == own]

    def _add(self, callers: list[PolicyCaller]) -> None:
        for caller in callers:
            self._numbers[caller.name] = len(self.callers)
            self.callers.append(caller)
        record = self._numbers if self.record is None else self.record
        self.takes_context = any(caller.takes_context for caller in self.callers)
        self.recorded = np.array([name in record for name in self._numbers], bool)

    def _number_of(self, name: object, agent: Agent) -> int:
        if not isinstance(name, str) or name not in self._numbers:
            raise ValueError(
                f"The matchmaker gives agent {agent!r} {name!r:.100}, which is not the name of a "
                f"policy in {self.names[:30]}.{suggest(str(name), self._numbers)} Return one of "
                "`names`, or add it with set_policies(). Then sample() goes on."
            )
        return self._numbers[name]

    def _fix_spaces(self, numbers: list[int]) -> None:
        agents = self.layout.agents
        new: dict[int, int] = {}
        for seat, number in enumerate(numbers):
            known = self._first_seats.get(number)
            first = new.setdefault(number, seat) if known is None else known
            if self._kinds[first] != self._kinds[seat]:
                check_alike(self.callers[number].name, [agents[first], agents[seat]], self.layout)
        for number, seat in new.items():
            self.callers[number].group = self.layout.group_of(agents[seat])
            self._first_seats[number] = seat

    def _watch_for_rows(self, numbers: list[int]) -> None:
        if not self.record or self.recorded[numbers].any():
            self._unrecorded_episodes = 0
            return
        self._unrecorded_episodes += 1
        if self._unrecorded_episodes == _MOST_UNRECORDED_EPISODES:
            warnings.warn(
                f"The matchmaker has seated none of {sorted(self.record)} in "
                f"{_MOST_UNRECORDED_EPISODES} episodes in a row, and only they give rows.",
                stacklevel=1,
            )

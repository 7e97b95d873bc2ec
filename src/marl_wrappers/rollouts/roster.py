"""Seats the policies: which of them plays each agent in each episode, and which give rows."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from marl_wrappers.arrays.errors import suggest, whole_number
from marl_wrappers.arrays.nests import leaves
from marl_wrappers.batches.description import Description
from marl_wrappers.core.layout import Group, Layout
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.core.types import Agent
from marl_wrappers.loops.seating import by_agent
from marl_wrappers.rollouts.caller import PolicyCaller
from marl_wrappers.rollouts.fixed_shape import FixedRows
from marl_wrappers.rollouts.policy import DEFAULT, AnyPolicy, Policies, PolicyMapping, by_name

Matchmaker: TypeAlias = Callable[[int, np.random.Generator, list[str]], Mapping[Agent, str]]

# These set two seeds apart from the others that follow from a worker's.
_RANDOM_PLAY = 3
_LINE_UPS = 5
_MOST_UNRECORDED_EPISODES = 1000


class UnseatedAgentError(ValueError):
    """The mapping, or the rule that stands in for it, gives an agent no policy."""


class Roster:
    """The policies of a worker, an executor or an evaluation, and the agents that they play.

    Policies are numbered. A *line-up* is an array with a policy's number for each agent. It is
    fixed by a mapping, or it rotates, or a matchmaker draws it for each episode.

    Agents with equal spaces are of one *kind*, for which the first of their groups stands. A policy
    gets all its agents in one array, so it plays within one kind.

    Args:
        rotate: Seats the policies in their order, and moves each up one seat in every episode.
        record: The names of the policies that give rows, or None if all do.
        any_kind: Tells by its name whether a player is asked agent by agent, as an executor is.

    Attributes:
        callers: By a policy's number, what calls it.
        recorded: By a policy's number, whether it gives rows.
        takes_context: Whether any policy does, or has done.
        fixed: The line-up of every episode, or None if it changes.
        kinds: By the name of a group, its kind.
        env_id: The environment's id, for the batches' description. Whoever knows it sets it.
    """

    env_id: str | None = None

    def __init__(
        self,
        layout: Layout,
        policies: Policies,
        mapping: PolicyMapping = None,
        seed: int | None = None,
        *,
        matchmaker: Matchmaker | None = None,
        rotate: bool = False,
        record: Collection[str] | None = None,
        any_kind: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self.layout = layout
        self.kinds = _kinds(layout)
        self.callers: list[PolicyCaller] = []
        self.recorded = np.zeros(0, bool)
        self.takes_context = False
        self.record = None if record is None else set(record)
        self.fixed: np.ndarray | None = None
        self._seed = None if seed is None else whole_number("seed", seed, 0)
        self._matchmaker = matchmaker
        self._any_kind = any_kind
        self._numbers: dict[str, int] = {}
        self._kind_of_seat = [self.kinds[seat.group] for seat in layout.seats.values()]
        self._first_seats: dict[int, int] = {}
        """For each policy that has been seated, the agent that fixed its kind."""
        self._unrecorded_episodes = 0
        if rotate:
            self._seat_rotating(by_name(policies), mapping)
        elif matchmaker is None:
            self._seat_fixed(None if policies is None else by_name(policies), mapping)
        elif not callable(matchmaker):
            raise TypeError(
                f"matchmaker must be a function of (episode_id, rng, names): {matchmaker!r:.100}."
            )
        elif mapping is not None:
            raise ValueError("A matchmaker replaces the policy_mapping_fn. Give one of the two.")
        else:
            self._add(by_name(policies))
        check_known(record or (), self._numbers)

    @property
    def names(self) -> list[str]:
        """The policies' names, by their number."""
        return list(self._numbers)

    def line_up(self, episode_id: int) -> np.ndarray:
        """Who plays in this episode. A matchmaker's generator follows from the seed and the id."""
        if self.fixed is not None:
            return self.fixed
        if self._matchmaker is None:
            return np.roll(np.arange(len(self.callers)), episode_id)
        seed = np.random.SeedSequence(self._seed, spawn_key=(_LINE_UPS, episode_id))
        answer = self._matchmaker(episode_id, np.random.default_rng(seed), self.names)
        if not isinstance(answer, Mapping):
            raise TypeError(
                f"The matchmaker must return a dict of policy names by agent, not {answer!r:.100}."
            )
        names = by_agent(self.layout, answer, "The matchmaker's line-up")
        numbers = [self._number_of(name, agent) for agent, name in names.items()]
        self._fix_kinds(enumerate(numbers))
        self._watch_for_rows(numbers)
        return np.array(numbers, np.int64)

    def set_policies(self, policies: Policies) -> list[int]:
        """Replaces or adds all that are named, or raises and changes nothing.

        Returns:
            The numbers of the policies that had memory and now have none.
        """
        named = by_name(policies)
        if self._matchmaker is None:
            check_known(named, self._numbers)
        replaced = [self._numbers[name] for name in named if name in self._numbers]
        for number in replaced:
            self.callers[number].check_successor(named[self.callers[number].name])
        self._add({name: policy for name, policy in named.items() if name not in self._numbers})
        had_memory = [number for number in replaced if self.callers[number].memory_form]
        for number in replaced:
            caller = self.callers[number]
            caller.set_policy(named[caller.name])
            self.takes_context |= caller.takes_context
            self._fix_rows(number)
        return [number for number in had_memory if not self.callers[number].memory_form]

    def description(self) -> Description:
        """What a batch knows about the environment and the recorded policies."""
        layout = self.layout
        groups = [layout.group_of(agent) for agent in layout.agents]
        owners = self._owners()
        by_owner: dict[Group | int, list[int]] = {}
        for seat, owner in enumerate(owners):
            by_owner.setdefault(owner, []).append(seat)
        seats = {}
        for number in np.flatnonzero(self.recorded).tolist():
            first = self._first_seats.get(number)
            seats[self.callers[number].name] = [] if first is None else by_owner[owners[first]]
        return Description(
            env_type=layout.env_type,
            agents=list(layout.agents),
            observation_spaces=[group.observation_space for group in groups],
            action_spaces=[group.action_space for group in groups],
            state_space=layout.state_space,
            seats=seats,
            env_id=self.env_id,
        )

    def _seat_fixed(self, named: dict[str, AnyPolicy] | None, mapping: PolicyMapping) -> None:
        """Without `named`, every name that the mapping gives plays at random."""
        if mapping is None:
            mapping = _default_mapping(self.layout, named)
        elif not callable(mapping):
            raise TypeError(
                f"policy_mapping_fn must be a function of an agent, not {mapping!r:.100}."
            )
        names = [mapping(agent) for agent in self.layout.agents]
        for agent, name in zip(self.layout.agents, names, strict=True):
            if not isinstance(name, str) or (named is not None and name not in named):
                raise UnseatedAgentError(
                    f"Agent {agent!r} maps to {name!r}, which is not the name of a policy"
                    f"{f' in {list(named)}' if named else ''}.{suggest(str(name), named or ())} "
                    "Give a policy_mapping_fn that returns one for every agent."
                )
        self._add({name: None if named is None else named[name] for name in names})
        numbers = [self._numbers[name] for name in names]
        self.fixed = np.array(numbers, np.int64)
        self._fix_kinds(enumerate(numbers))

    def _seat_rotating(self, named: dict[str, AnyPolicy], mapping: PolicyMapping) -> None:
        if mapping is not None:
            raise ValueError(
                "rotate_seats seats the players itself, so leave out policy_mapping_fn."
            )
        if len(named) != len(self.layout.agents):
            raise ValueError(
                f"rotate_seats needs one player for each of the {len(self.layout.agents)} agents, "
                f"but got {list(named)}. To have a player in several seats, give it under several "
                "names."
            )
        self._add(named)
        one_of_each_kind = {kind: seat for seat, kind in enumerate(self._kind_of_seat)}.values()
        self._fix_kinds((seat, number) for number in range(len(named)) for seat in one_of_each_kind)

    def _add(self, named: Mapping[str, AnyPolicy]) -> None:
        """Until it is seated, a policy has the kind of the first agent."""
        kind = self._kind_of_seat[0]
        callers = [
            PolicyCaller(name, self.layout, kind, random_play_seed(self._seed, number), policy)
            for number, (name, policy) in enumerate(named.items(), len(self.callers))
        ]
        for caller in callers:
            self._numbers[caller.name] = len(self.callers)
            self.callers.append(caller)
        self.takes_context |= any(caller.takes_context for caller in callers)
        record = self._numbers if self.record is None else self.record
        self.recorded = np.array([name in record for name in self._numbers], bool)

    def _number_of(self, name: object, agent: Agent) -> int:
        if not isinstance(name, str) or name not in self._numbers:
            raise ValueError(
                f"The matchmaker gives agent {agent!r} {name!r:.100}, which is not the name of a "
                f"policy in {self.names[:30]}.{suggest(str(name), self._numbers)} Return one of "
                "`names`, or add it with set_policies(). Then sample() goes on."
            )
        return self._numbers[name]

    def _fix_kinds(self, seated: Iterable[tuple[int, int]]) -> None:
        """Takes pairs of a seat and a policy. A policy keeps the kind of its first seat."""
        kinds = self._kind_of_seat
        new: dict[int, int] = {}
        for seat, number in seated:
            known = self._first_seats.get(number)
            first = new.setdefault(number, seat) if known is None else known
            if kinds[first] is not kinds[seat] and not self._any_kind(self.callers[number].name):
                raise ValueError(
                    f"Policy {self.callers[number].name!r} gets all its rows in one batch, but its "
                    f"agents {self.layout.agents[first]!r} and {self.layout.agents[seat]!r} have "
                    f"unequal spaces. Give each group of {list(self.layout.groups)} a policy, or "
                    "apply PadObservations and PadActions."
                )
        for number, seat in new.items():
            self.callers[number].group = kinds[seat]
            self._first_seats[number] = seat
            self._fix_rows(number)

    def _fix_rows(self, number: int) -> None:
        """Tells a seated policy with `fixed_shape` which agents it could play."""
        caller = self.callers[number]
        if caller.takes_context and caller.policy.fixed_shape and number in self._first_seats:
            owners = self._owners()
            own = owners[self._first_seats[number]]
            seats = [seat for seat, owner in enumerate(owners) if owner == own]
            caller.fixed_rows = FixedRows(self.layout, caller.group, seats)

    def _owners(self) -> Sequence[Group | int]:
        """Equal for the agents that one policy could play: its own, or else all of a kind."""
        return self._kind_of_seat if self.fixed is None else self.fixed.tolist()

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


def check_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(
                f"No agent plays a policy {name!r}, only {list(known)}.{suggest(str(name), known)}"
            )


def random_play_seed(seed: int | None, position: int) -> int | None:
    return None if seed is None else derive_seed(seed, _RANDOM_PLAY, position)


def _default_mapping(layout: Layout, names: Collection[str] | None) -> Callable[[Agent], str]:
    if names is None:
        names = [] if layout.unequal_spaces() else [DEFAULT]
    if len(names) == 1:
        return lambda _: next(iter(names))
    return lambda agent: str(agent) if str(agent) in names else layout.seats[agent].group


def _kinds(layout: Layout) -> dict[str, Group]:
    kinds = {}
    by_shapes: dict[object, list[Group]] = {}  # so that a group is not compared with every other
    for name, group in layout.groups.items():
        specs = leaves((group.observation_spec, group.legal_spec))
        similar = by_shapes.setdefault(tuple(spec.shape for spec in specs), [])
        kinds[name] = next((each for each in similar if group.has_spaces_of(each)), group)
        if kinds[name] is group:
            similar.append(group)
    return kinds

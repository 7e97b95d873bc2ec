"""Tells a time limit from a real end, in a backend that reports both as termination.

Before the step that one of its attributes names, the backend is copied. If that step ends the
episode, the copy plays it again with a higher limit.
"""

import contextlib
import functools
import math
import re
import types
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.reading import reward_amount
from marl_wrappers.core.attributes import levels_of
from marl_wrappers.core.copying import SeparateCopy
from marl_wrappers.core.global_generators import GlobalGenerators
from marl_wrappers.core.types import Agent, EnvType
from marl_wrappers.stepping.adapter import Adapter, JointStep, Turn

_LIMIT_NAME = re.compile(
    r"(max|limit).*(step|cycle|frame|time)|(step|time|episode).*(max|limit)|horizon"
    r"|max.*(episode|ep_|path).*len|episode_?len|^_?max_?(turn|move|round|iter|iteration)s$",
    re.IGNORECASE,
)
_OTHER_LIMIT = re.compile(r"without|since|(^|_)(no|idle|last|prev|avg|mean)_|size", re.IGNORECASE)
"""As in `max_steps_without_food`, which is a rule of the game, and in `max_step_size`."""
_DEEPEST_SETTING = 3
_NUMBERS = int, float, np.integer
_Number: TypeAlias = int | float | np.integer


class Limit(NamedTuple):
    """An attribute of a backend, or of one of its wrappers, that may be its time limit."""

    owner: object
    name: str
    value: int


def _names_a_limit(name: object) -> bool:
    return (
        isinstance(name, str) and bool(_LIMIT_NAME.search(name)) and not _OTHER_LIMIT.search(name)
    )


def named_limits(backend: object) -> Iterator[tuple[int, str]]:
    """The level and the name of each attribute that may be a time limit, now or once it is set."""
    for level, owner in enumerate(levels_of(backend)):
        for name in filter(_names_a_limit, dir(owner)):
            with contextlib.suppress(Exception):  # a property may raise
                value = getattr(owner, name)
                # One that starts at 0 counts steps, and does not limit them.
                if value is None or (
                    isinstance(value, _NUMBERS) and value is not True and value != 0
                ):
                    yield level, name


class Round(NamedTuple):
    """Counts an episode's rounds. A new one begins when an agent moves again."""

    number: int = 0
    moved: frozenset[Agent] = frozenset()

    def after(self, movers: Collection[Agent]) -> "Round":
        if self.number and self.moved.isdisjoint(movers):
            return Round(self.number, self.moved.union(movers))
        return Round(self.number + 1, frozenset(movers))


class TimeLimitTest:
    """Follows one backend, and copies it before each step that may reach its time limit.

    Attributes:
        needed: Whether `before_step` must be called.
        resting_at: The values of the limits when the backend reported a truncation by itself.
    """

    def __init__(self, adapter: Adapter, generators: GlobalGenerators, needed: bool) -> None:
        self.needed = needed
        self.resting_at: list[_Number | None] | None = None
        self._adapter = adapter
        self._generators = generators
        self._names: list[tuple[int, str]] | None = None
        self._attributes: list[tuple[object, str]] | None = None
        self._latest: dict[int, _Number] = {}
        self._passed: dict[int, _Number] = {}
        """By attribute, a value that play has gone beyond, so it limits something else."""

    def rest(self) -> None:
        """For a backend that has reported a truncation. That holds until a limit is changed."""
        self.needed = False
        self.resting_at = self._values()

    def look_again(self) -> None:
        """At a reset or a restore, which may replace the objects inside the backend."""
        self._attributes = None
        if self.resting_at is not None and self._values() != self.resting_at:
            self.needed = True
            self.resting_at = None

    def before_step(
        self, action: object, step: int, round_number: int, ends_round: bool = True
    ) -> "Trial | None":
        """`step` and `round_number` count from 1. They differ only if agents take turns."""
        if self._attributes is None:
            self._attributes = self._find()
        due = []
        expected = False
        for place, (owner, name) in enumerate(self._attributes):
            value = getattr(owner, name, None)
            if not isinstance(value, _NUMBERS) or self._passed.get(place) == value:
                continue
            just_lowered = value < min(step, self._latest.get(place, value))
            self._latest[place] = value
            # Some backends end one step late, and a turn-based one may count moves or rounds.
            counts_rounds = "cycle" in name.lower()
            by_steps = not counts_rounds and step - value in (0, 1)
            by_rounds = round_number - value in (0, 1)
            if by_steps or by_rounds or just_lowered:
                due.append(Limit(owner, name, int(value)))
                expected |= by_steps or ends_round
            elif round_number - value == 2:
                self._passed[place] = value
        if not due:
            return None
        return Trial(self._adapter, self._generators, action, due, step, expected)

    def _values(self) -> list[_Number | None]:
        values = (getattr(owner, name, None) for owner, name in self._find())
        return [value if isinstance(value, _NUMBERS) else None for value in values]

    def _find(self) -> list[tuple[object, str]]:
        backend = self._adapter.environment
        if self._names is None:
            self._names = list(named_limits(backend))
            self.needed = bool(self._names)
        levels = list(levels_of(backend))
        return [(levels[level], name) for level, name in self._names if level < len(levels)]


class Trial:
    """A copy of a backend from before a step, with that step's action.

    Attributes:
        expected: Whether the limit most likely falls on this step. If not, the end of a backend
            that cannot be copied is taken as it is reported.
        limits: The attributes that name this step.
    """

    def __init__(
        self,
        adapter: Adapter,
        generators: GlobalGenerators,
        action: object,
        limits: list[Limit],
        step: int,
        expected: bool,
    ) -> None:
        self.limits = limits
        self._step = step
        self.expected = expected
        self._with_same_chance = generators.as_they_are()
        self._copy: SeparateCopy | TypeError
        try:
            self._copy = SeparateCopy((adapter, action, limits))
        except TypeError as refusal:
            self._copy = refusal

    def is_on_two_levels(self) -> bool:
        return len({id(limit.owner) for limit in self.limits}) > 1

    def cut_short(self, rewards: Mapping[Agent, float]) -> Collection[Agent]:
        """Those whom only the limit has stopped, if the step has ended the episode.

        Args:
            rewards: What the step has paid. A copy that pays otherwise shows that the end is a
                rule of the game.

        Raises:
            BackendError: There is no way to tell.
        """
        try:
            survivors, paid = self._with_same_chance(self._play)
            if not survivors or _equal(paid, rewards):
                return survivors
            _, paid = self._with_same_chance(functools.partial(self._play, raised=False))
            if not _equal(paid, rewards):
                raise TypeError("its copy does not repeat its rewards")
        except Exception as error:
            if self.expected:
                raise self._unknown(error) from error
        return ()

    def _unknown(self, cause: Exception) -> BackendError:
        _, name, value = self.limits[0]
        return BackendError(
            f"The episode ended on step {self._step} with termination, and the environment's "
            f"{name} is {value}. That may be its time limit or a real end, and no copy of it "
            f"could be played on to tell ({cause}). Pass backend_time_limit={self._step} if "
            "an end on this step is a truncation, or backend_time_limit=False to take its "
            "flags as they are."
        )

    def _play(self, raised: bool = True) -> tuple[Collection[Agent], Mapping[Agent, float]]:
        if isinstance(self._copy, TypeError):
            raise self._copy
        adapter, action, limits = self._copy.build()
        if raised:
            _raise_beyond(self._step, limits)
        report = adapter.step(action)
        if adapter.env_type is EnvType.PARALLEL:
            joint = JointStep(*report)
            return _not_terminated(joint), joint_rewards(joint)
        turn = Turn(*report)
        if turn.agent is None:
            return (), {}
        turns = (turn, adapter.interrupt())  # which reports what the others are owed
        ended = {each.agent for turn in turns for each in turn.exits or () if not each.truncated}
        return adapter.action_spaces.keys() - ended, turn_rewards(*turns)


def _raise_beyond(step: int, limits: list[Limit]) -> None:
    for owner, name, _ in limits:
        with contextlib.suppress(AttributeError):  # a property may follow another of them
            setattr(owner, name, step + 1)
    for owner, name, value in limits:
        if getattr(owner, name) == value:
            raise TypeError(f"its {name} cannot be raised")
        _raise_inside(owner, value, step + 1, _DEEPEST_SETTING)


def _raise_inside(holder: object, value: int, higher: int, depth: int) -> None:
    """The attribute may only mirror the limit of a configuration, or of a game inside."""
    entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    if isinstance(holder, (type, types.ModuleType, types.FunctionType)):  # shared with the original
        return
    for name, part in list(entries.items()):
        if isinstance(part, _NUMBERS):
            if part == value and _names_a_limit(name):
                entries[name] = higher
        elif depth:
            _raise_inside(part, value, higher, depth - 1)


def _equal(first: Mapping[Agent, float], second: Mapping[Agent, float]) -> bool:
    return all(
        math.isclose(first.get(agent, 0), second.get(agent, 0), rel_tol=1e-6, abs_tol=1e-9)
        for agent in {*first, *second}
    )


def _not_terminated(step: JointStep) -> list[Agent]:
    listed = step.observations if step.agents is None else step.agents
    named = dict.fromkeys([*listed, *(agent for agent, flag in step.truncations.items() if flag)])
    return [agent for agent in named if not step.terminations.get(agent)]


def joint_rewards(step: JointStep) -> dict[Agent, float]:
    """By agent. An entry for the whole team, such as `"__all__"`, counts as one more."""
    return {agent: reward_amount(agent, reward) for agent, reward in step.rewards.items()}


def turn_rewards(*turns: Turn) -> dict[Agent, float]:
    """All that these turns pay, by agent."""
    paid: dict[Agent, float] = {}
    for turn in turns:
        exits = [(each.agent, each.reward) for each in turn.exits or ()]
        for agent, reward in [*(turn.rewards or {}).items(), *exits]:
            paid[agent] = paid.get(agent, 0.0) + reward_amount(agent, reward)
    return paid

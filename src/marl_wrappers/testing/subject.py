"""The environment under test: its instances, random play on them, and one shared recording."""

import contextlib
import copy
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from marl_wrappers.arrays.errors import CONVERSION_ERRORS
from marl_wrappers.arrays.masks import offers_a_choice
from marl_wrappers.arrays.nests import Nest
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.seeding import SeedStream, derive_seed, note_derived_seed
from marl_wrappers.core.types import Agent
from marl_wrappers.factory import Recipe
from marl_wrappers.loops.random import random_actions
from marl_wrappers.stepping.building import books_of
from marl_wrappers.testing.check import Check, Fault, Skip
from marl_wrappers.testing.differences import first_difference
from marl_wrappers.testing.probes import probe_for
from marl_wrappers.testing.probes.probe import Probe
from marl_wrappers.testing.steps import JointAction, Place, RawStep

Chooser = Callable[[RawStep, Agent, Nest], Nest]
"""From a step, a mover and its legal actions to an action."""
RecordedEpisode = list[RawStep]

_STEPS_HELD = 8
_SHORT_RUN = 100
_BYTES_KEPT = 2**27
"""So much of the recorded values is kept, to show how a repetition differs."""


@dataclasses.dataclass
class Recording:
    """One run of random play on one instance, and what the checks of every step made of it."""

    episodes: list[RecordedEpisode] = dataclasses.field(default_factory=list)
    crash: Fault | None = None
    faults: dict[Check, Fault] = dataclasses.field(default_factory=dict)
    exercised: set[Check] = dataclasses.field(default_factory=set)
    size: int = 0
    """The bytes of the arrays that it has seen."""

    @property
    def finished(self) -> list[RecordedEpisode]:
        return [steps for steps in self.episodes if len(steps) > 1 and steps[-1].is_last]

    def examine(self, step: RawStep, checks: Iterable[Check]) -> None:
        for check in checks:
            try:
                if check not in self.faults and check.function(step):
                    self.exercised.add(check)
            except Exception as error:
                self.faults[check] = Fault.of(error, step.place)
        if step.place.number == 0:
            self.episodes.append([])
        self.size += _size([step.observations, step.masks])
        kept = step.with_copied_values() if self.size <= _BYTES_KEPT else step.without_values()
        self.episodes[-1].append(kept)


def _size(value: object) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return sum(map(_size, value))
    return getattr(value, "nbytes", 8)


class Subject:
    """Makes instances of an environment and plays on them, within a budget of steps.

    Args:
        announce: Gets each new `place`, before the backend is called.

    Attributes:
        short_run: The budget of checks that gain little from long play.
        reseeds: False if the instances may get no seed but `seed` itself.
    """

    def __init__(
        self,
        recipe: Recipe,
        seed: int,
        max_steps: int,
        checks: Sequence[Check],
        announce: Callable[[Place | None], None] = lambda place: None,
    ) -> None:
        self.seed = seed
        self.max_steps = max_steps
        self.short_run = min(max_steps, _SHORT_RUN)
        self.reseeds = True
        self._place: Place | None = None
        self._announce = announce
        self._recipe = recipe
        self._step_checks = [check for check in checks if check.unexercised]
        self._open: list[Environment] = []

    @property
    def place(self) -> Place | None:
        """Where play has got to, for the report of an exception, a hang or a crash."""
        return self._place

    @place.setter
    def place(self, place: Place | None) -> None:
        self._place = place
        self._announce(place)

    def make(self) -> Environment:
        """A new instance with all wrappers and options, which is closed after the check."""
        self.place = None
        self._open.append(env := self._recipe())
        if env.num_envs is not None:
            raise ValueError(f"{env} is a vector. Check the factory of one of its rows.")
        self.reseeds = stack_of(env).layout.reseeds
        return env

    def make_rows(self, num_envs: int) -> Environment:
        """Like `make`, but a batched backend gets so many rows."""
        self.place = None
        self._open.append(env := self._recipe(num_envs))
        return env

    def probe(self) -> Probe:
        """The raw backend of a new instance."""
        return probe_for(books_of(stack_of(self.make())))

    def clean_up(self) -> None:
        self.place = None
        while self._open:
            with contextlib.suppress(Exception):  # closing has a check of its own
                self._open.pop().close()

    def seeds(self, variant: int = 0) -> Iterator[int]:
        """A seed for each episode. Each variant gives others, if the environment allows any."""
        if not self.reseeds:
            return itertools.repeat(self.seed)
        stream = SeedStream(backend_continues=False)
        stream.seed(derive_seed(self.seed, 2, variant) if variant else self.seed)
        return iter(stream.next, None)

    def rng(self, variant: int = 0) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, 3, variant))

    def random_policy(self, variant: int = 0) -> Chooser:
        rng = self.rng(variant)
        return lambda step, agent, legal: random_actions(step.probe.action_space(agent), legal, rng)

    def reset(self, probe: Probe, seed: int) -> RawStep:
        self.place = Place(seed, [])
        try:
            return probe.reset(self.place)
        except Exception as error:
            if seed != self.seed and not probe.layout.batched:
                note_derived_seed(error, seed)
            raise

    def step(self, previous: RawStep, actions: JointAction) -> RawStep:
        """Gives the backend these very objects, and keeps a copy of them."""
        self.place = previous.place.after(copy.deepcopy(actions))
        return previous.probe.step(previous, self.place, actions)

    def play(
        self, probe: Probe, policy: Chooser | None = None, seeds: Iterable[int] | None = None
    ) -> Iterator[RawStep]:
        """Plays episode after episode, for `max_steps` moves. By default it is the recorded run."""
        policy = policy or self.random_policy()
        moves = 0
        for seed in seeds or self.seeds():
            yield (step := self.reset(probe, seed))
            while actions := choose(step, policy):
                yield (step := self.step(step, actions))
                moves += 1
                if moves == self.max_steps:
                    return
            if step.place.number == 0:
                return

    def replay(
        self, probe: Probe, episodes: Iterable[RecordedEpisode], seeds: Iterator[int] | None = None
    ) -> Iterator[tuple[RawStep, RawStep]]:
        """Yields each recorded step and its repetition. Stop as soon as the two differ."""
        for episode in episodes:
            start = episode[0].place
            step = self.reset(probe, next(seeds) if seeds else start.seed)
            yield episode[0], step
            for recorded, actions in zip(episode[1:], start.actions, strict=False):
                yield recorded, (step := self.step(step, copy.deepcopy(actions)))

    @cached_property
    def load_failure(self) -> Fault | None:
        try:
            self.probe()
        except Exception as error:
            return Fault.of(error, None)
        return None

    @cached_property
    def recording(self) -> Recording:
        recording = Recording()
        held: deque[RawStep] = deque(maxlen=_STEPS_HELD)
        try:
            for step in self.play(self.probe()):
                recording.examine(dataclasses.replace(step, earlier=tuple(held)), self._step_checks)
                held.append(step)
        except Exception as error:
            recording.crash = Fault.of(error, self.place)
        self.place = None
        return recording

    @property
    def episodes(self) -> list[RecordedEpisode]:
        """The recorded episodes. The check is skipped if there is none."""
        if not self.recording.episodes:
            raise Skip("the backend could not be reset", "plays_without_error")
        return self.recording.episodes

    def stopped_by_crash(self) -> Skip | None:
        """The skip of a check that has seen too little, if an exception cut the recording short."""
        if self.recording.crash is None or self.recording.finished:
            return None
        return Skip("an exception stopped play", "plays_without_error")

    @cached_property
    def unrepeatable(self) -> Fault | None:
        """How a new instance departs from the recording, or None if it repeats all of it."""
        if not self.episodes[0][0].probe.takes_seed:
            raise Skip("the backend is seeded when it is made, so no episode can be repeated")
        return first_difference(self.replay(self.probe(), self.episodes), "on a new instance")

    def repeatable_episodes(self) -> list[RecordedEpisode]:
        """The recorded episodes, for a check that means nothing unless they can be repeated."""
        if self.unrepeatable:
            reason = "episodes do not repeat under one seed, so runs cannot be compared"
            raise Skip(reason, "seed_repeats_when_fresh")
        return self.episodes


def choose(step: RawStep, policy: Chooser) -> JointAction:
    """An action for each mover, or none if the episode is over or a fault blocks it."""
    probe = step.probe
    actions = {}
    for agent in step.movers:
        if step.flagged(agent) or agent not in step.agents:
            return {}
        try:
            legal = probe.legal_actions(agent, step.masks.get(agent))
        except CONVERSION_ERRORS:
            return {}
        if not offers_a_choice(probe.action_space(agent), legal):
            return {}
        actions[agent] = probe.native(agent, policy(step, agent, legal))
    return actions

"""Batched simulators, driven with several rows as their interface prescribes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.nests import leaves
from marl_wrappers.core.environment import stack_of
from marl_wrappers.core.types import Agent
from marl_wrappers.stepping.building import books_of
from marl_wrappers.testing.check import Fault, Skip, check
from marl_wrappers.testing.differences import first_difference
from marl_wrappers.testing.probes.adapters import BatchedProbe
from marl_wrappers.testing.steps import Place, RawStep
from marl_wrappers.testing.subject import Subject, choose

_NUM_ROWS = 4
_WATCHED = 1
"""The row whose place is reported. It has a neighbour on each side."""


class _RowPlan(NamedTuple):
    """Which variants of the subject's seeds and of its random policy a row plays with."""

    seeds: int
    policy: int
    restless: bool = False
    """Whether it is reset after every move."""
    pauses: bool = False
    """Whether it stands still in every second round. It keeps its step then."""


class _Batch:
    """A new instance with `_NUM_ROWS` rows. The check is skipped if there can be none."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        if not subject.episodes[0][0].probe.layout.batched:
            raise Skip("the backend is not batched")
        try:
            env = subject.make_rows(_NUM_ROWS)
        except ValueError as error:
            raise Skip(f"it cannot be made with {_NUM_ROWS} rows: {error}") from error
        if env.num_envs is None:
            raise Skip("the factory makes one row. Give the id, or a factory of the adapter")
        self._probe = BatchedProbe(books_of(stack_of(env)))
        self.holds_rows_still: bool = self._probe.adapter.holds_rows_still

    def play(self, plans: Sequence[_RowPlan], rounds: int) -> Iterator[list[RawStep]]:
        """Resets all rows, and yields each row's step after that and after each round of calls."""
        subject, probe = self._subject, self._probe
        seeds = [subject.seeds(plan.seeds) for plan in plans]
        policies = [subject.random_policy(plan.policy) for plan in plans]
        steps = [RawStep(probe, Place(0, []))] * _NUM_ROWS
        for round_number in range(rounds + 1):
            resting = np.array([plan.pauses and round_number % 2 == 1 for plan in plans])
            actions = [
                {} if rests or (plan.restless and step.place.number) else choose(step, policy)
                for plan, rests, step, policy in zip(plans, resting, steps, policies, strict=True)
            ]
            moving = np.array([bool(each) for each in actions])
            starting = ~(moving | resting)
            shown = [
                step.following(step.place.after(moves) if moves else step.place)
                for step, moves in zip(steps, actions, strict=True)
            ]
            for row in np.flatnonzero(starting):
                shown[row] = RawStep(probe, Place(next(seeds[row]), []))
            subject.place = shown[_WATCHED].place
            if moving.any():
                probe.adapter.step(probe.joint(actions), moving.copy())
            if starting.any():
                row_seeds = np.array([step.place.seed for step in shown])
                probe.adapter.reset(starting.copy(), row_seeds, None)
            probe.note(shown, moving, starting)
            for step in shown:
                probe.heed_options(step)
            steps = [steps[row] if resting[row] else shown[row] for row in range(_NUM_ROWS)]
            yield steps


_USUAL = [_RowPlan(row, row) for row in range(_NUM_ROWS)]
_SAMPLED_RESETS = 16
_FEWEST_ENDS = 4
_ENOUGH_ENDS = 20
_FEWEST_MOVES = 50
_MARGIN = 0.25
"""The sampled resets may have missed the extremes, so a range is widened by this share."""


@check(
    "Work out each row from its own state, actions and seed. Leave a row alone where `rows` is "
    "False, in step() and in reset(). If the rows can only move together and share their chance, "
    "set holds_rows_still = False."
)
def rows_are_independent(subject: Subject) -> None:
    rows = _Batch(subject)
    subject.repeatable_episodes()
    others = [_RowPlan(row, row + _NUM_ROWS) for row in range(_NUM_ROWS)]
    if rows.holds_rows_still:
        others = [_RowPlan(row + _NUM_ROWS, row + _NUM_ROWS, row == 0) for row in range(_NUM_ROWS)]
    others[_WATCHED] = _USUAL[_WATCHED]._replace(pauses=rows.holds_rows_still)

    def watched(plans: list[_RowPlan]) -> list[RawStep]:
        stride = 2 if plans[_WATCHED].pauses else 1
        rounds = islice(rows.play(plans, stride * subject.short_run), None, None, stride)
        first = next(rounds)
        # Rows that move together may share a generator, from which any reset draws.
        later = takewhile(
            lambda steps: rows.holds_rows_still or all(step.place.number for step in steps), rounds
        )
        return [first[_WATCHED], *(steps[_WATCHED] for steps in later)]

    usual = watched(_USUAL)
    if first_difference(zip(usual, watched(_USUAL), strict=False), ""):
        raise Skip("the rows do not repeat under their seeds, so runs cannot be compared")
    when = f"in row {_WATCHED} of {_NUM_ROWS}, whatever the other rows do and however long it waits"
    if fault := first_difference(zip(usual, watched(others), strict=False), when):
        raise fault


@check(
    "Do not reset a finished row in step(): report() must show its last position, and the library "
    "calls reset() later. Use the simulator's step that has no automatic reset."
)
def final_observation_survives(subject: Subject) -> None:
    """It suspects an end that looks like a start, if no move is likely to have led there."""
    rows = _Batch(subject)
    starts = _Starts(rows)
    usual_changes = []
    ends = []
    for earlier, later in pairwise(rows.play(_USUAL, subject.max_steps)):
        for before, step in zip(earlier, later, strict=True):
            if not step.place.number:
                continue
            if step.agents:
                usual_changes.append(_change(before, step))
            elif starts.could_be(step):
                ends.append((before, step))
            else:
                return
        if len(ends) >= _ENOUGH_ENDS and len(usual_changes) >= _FEWEST_MOVES:
            break
    largest = max(usual_changes) if len(usual_changes) >= _FEWEST_MOVES else np.inf
    suspects = [
        step
        for before, step in ends
        if not starts.is_blanked(step)
        and (not starts.could_be(before) or _change(before, step) > largest)
    ]
    if len(suspects) < _FEWEST_ENDS:
        raise Skip("too few episodes ended in a position that can be told from a first one")
    found = f"what a reset gives, at the end of all {len(ends)} episodes"
    raise Fault("the last position as the final observation", found, place=suspects[0].place)


class _Starts:
    """The range in which each entry of each agent's first observation lies."""

    def __init__(self, rows: _Batch) -> None:
        seen: dict[Agent, list[np.ndarray]] = defaultdict(list)
        for sample in range(_SAMPLED_RESETS):
            plans = [_RowPlan(sample * _NUM_ROWS + row, 0) for row in range(_NUM_ROWS)]
            for step in next(rows.play(plans, 0)):
                for agent, observation in step.observations.items():
                    seen[agent].append(_entries(observation))
        self._all_zeros = not any(map(np.any, seen.values()))
        self._ranges = {}
        for agent, samples in seen.items():
            margin = _MARGIN * np.ptp(samples, 0)
            self._ranges[agent] = np.min(samples, 0) - margin, np.max(samples, 0) + margin

    def could_be(self, step: RawStep) -> bool:
        for agent in step.observations.keys() & self._ranges.keys():
            low, high = self._ranges[agent]
            entries = _entries(step.observations[agent])
            if not ((low <= entries) & (entries <= high)).all():
                return False
        return True

    def is_blanked(self, step: RawStep) -> bool:
        """Some games show only zeros to an agent that has finished."""
        shows_something = any(_entries(seen).any() for seen in step.observations.values())
        return not (shows_something or self._all_zeros)


def _change(before: RawStep, step: RawStep) -> float:
    """How far the observations have moved in one step."""
    return sum(
        np.abs(_entries(step.observations[agent]) - _entries(before.observations[agent])).sum()
        for agent in step.observations.keys() & before.observations.keys()
    )


def _entries(observation: object) -> np.ndarray:
    parts = map(np.ravel, leaves(observation))
    return np.concatenate([[], *(part for part in parts if part.dtype.kind in "biuf")])

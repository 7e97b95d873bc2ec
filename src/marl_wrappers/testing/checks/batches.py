"""Batched simulators, with several rows."""

from collections import defaultdict
from itertools import islice, pairwise, takewhile

import numpy as np

from marl_wrappers.arrays.nests import Raw, leaves
from marl_wrappers.core.types import Agent
from marl_wrappers.testing.check import Fault, Skip, check
from marl_wrappers.testing.differences import first_difference
from marl_wrappers.testing.rows import NUM_ROWS, WATCHED, RowPlan, Rows
from marl_wrappers.testing.steps import RawStep
from marl_wrappers.testing.subject import Subject

_USUAL = [RowPlan(row, row) for row in range(NUM_ROWS)]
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
    rows = Rows(subject)
    subject.repeatable_episodes()
    others = [RowPlan(row, row + NUM_ROWS) for row in range(NUM_ROWS)]
    if rows.holds_rows_still:
        others = [RowPlan(row + NUM_ROWS, row + NUM_ROWS, row == 0) for row in range(NUM_ROWS)]
    others[WATCHED] = _USUAL[WATCHED]._replace(pauses=rows.holds_rows_still)

    def watched(plans: list[RowPlan]) -> list[RawStep]:
        stride = 2 if plans[WATCHED].pauses else 1
        rounds = islice(rows.play(plans, stride * subject.short_run), None, None, stride)
        first = next(rounds)
        # Rows that move together may share a generator, from which any reset draws.
        later = takewhile(
            lambda steps: rows.holds_rows_still or all(step.place.number for step in steps), rounds
        )
        return [first[WATCHED], *(steps[WATCHED] for steps in later)]

    usual = watched(_USUAL)
    if first_difference(zip(usual, watched(_USUAL), strict=False), ""):
        raise Skip("the rows do not repeat under their seeds, so runs cannot be compared")
    when = f"in row {WATCHED} of {NUM_ROWS}, whatever the other rows do and however long it waits"
    if fault := first_difference(zip(usual, watched(others), strict=False), when):
        raise fault


@check(
    "Do not reset a finished row in step(): report() must show its last position, and the library "
    "calls reset() later. Use the simulator's step that has no automatic reset."
)
def final_observation_survives(subject: Subject) -> None:
    """It suspects an end that looks like a start, if no move is likely to have led there."""
    rows = Rows(subject)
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

    def __init__(self, rows: Rows) -> None:
        seen: dict[Agent, list[np.ndarray]] = defaultdict(list)
        for sample in range(_SAMPLED_RESETS):
            plans = [RowPlan(sample * NUM_ROWS + row, 0) for row in range(NUM_ROWS)]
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


def _entries(observation: Raw) -> np.ndarray:
    parts = map(np.ravel, leaves(observation))
    return np.concatenate([[], *(part for part in parts if part.dtype.kind in "biuf")])

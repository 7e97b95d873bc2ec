"""Batched simulators, with several rows."""

from collections import defaultdict
from itertools import pairwise, takewhile

import numpy as np

from marl_wrappers.core.nests import leaves
from marl_wrappers.core.types import Agent, Raw
from marl_wrappers.testing.check import Fault, Skip, check
from marl_wrappers.testing.differences import first_difference
from marl_wrappers.testing.rows import NUM_ROWS, WATCHED, RowPlan, Rows
from marl_wrappers.testing.steps import RawStep
from marl_wrappers.testing.subject import Subject

_USUAL = [RowPlan(row, row) for row in range(NUM_ROWS)]
_SAMPLED_RESETS = 16
_FEWEST_ENDS = 4
_ENOUGH_ENDS = 20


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
    others[WATCHED] = _USUAL[WATCHED]

    def watched(plans: list[RowPlan]) -> list[RawStep]:
        rounds = rows.play(plans, subject.short_run)
        first = next(rounds)
        # Rows that move together may share a generator, from which any reset draws.
        later = takewhile(
            lambda steps: rows.holds_rows_still or all(step.place.number for step in steps), rounds
        )
        return [first[WATCHED], *(steps[WATCHED] for steps in later)]

    usual = watched(_USUAL)
    if first_difference(zip(usual, watched(_USUAL), strict=False), ""):
        raise Skip("the rows do not repeat under their seeds, so runs cannot be compared")
    when = f"in row {WATCHED} of {NUM_ROWS}, whatever the other rows do"
    if fault := first_difference(zip(usual, watched(others), strict=False), when):
        raise fault


@check(
    "Do not reset a finished row in step(): report() must show its last position, and the library "
    "calls reset() later. Use the simulator's step that has no automatic reset."
)
def final_observation_survives(subject: Subject) -> None:
    """A first observation is known by the entries that are the same after every reset."""
    rows = Rows(subject)
    starts: dict[Agent, list[np.ndarray]] = defaultdict(list)
    for sample in range(_SAMPLED_RESETS):
        plans = [RowPlan(sample * NUM_ROWS + row, 0) for row in range(NUM_ROWS)]
        for step in next(rows.play(plans, 0)):
            for agent, observation in step.observations.items():
                starts[agent].append(_entries(observation))
    fixed = {agent: (np.array(seen) == seen[0]).all(0) for agent, seen in starts.items()}

    def looks_new(step: RawStep) -> bool:
        return all(
            (_entries(observation) == starts[agent][0])[fixed[agent]].all()
            for agent, observation in step.observations.items()
            if agent in starts
        )

    suspects = []
    for earlier, later in pairwise(rows.play(_USUAL, subject.max_steps)):
        for before, step in zip(earlier, later, strict=True):
            if step.agents or not step.place.number or looks_new(before):
                continue
            if not looks_new(step):
                return
            if any(_entries(seen).any() for seen in step.observations.values()) or not any(
                np.any(seen) for seen in starts.values()
            ):  # some games blank the view of an agent that has finished
                suspects.append(step)
        if len(suspects) >= _ENOUGH_ENDS:
            break
    if len(suspects) < _FEWEST_ENDS:
        raise Skip("too few episodes ended in a position that can be told from a first one")
    found = f"what a reset gives, at the end of all {len(suspects)} episodes"
    raise Fault("the last position as the final observation", found, place=suspects[0].place)


def _entries(observation: Raw) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in leaves(observation)])

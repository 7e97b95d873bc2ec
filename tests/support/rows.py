"""Plays a vector beside single environments, one for each row."""

import copy

import numpy as np

from marl_wrappers.arrays.nests import take
from tests.support.playing import assert_fits_specs, assert_same, random_action


def row_of(vector, by_group, row):
    """A row of a vector's field, in the form that a single environment has."""
    if vector.env_type == "sequential":
        return take(by_group, row)
    return {
        agent: take(by_group[name], (row, slot))
        for name, agents in vector.groups.items()
        for slot, agent in enumerate(agents)
    }


def assert_rows_match(vector, singles, steps):
    rng, seeds = np.random.default_rng(0), [11 * row for row in range(len(singles))]
    timestep = vector.reset(seed=seeds)
    expected = [single.reset(seed=seed) for single, seed in zip(singles, seeds, strict=True)]
    kept, ends = [], 0
    for _ in range(steps):
        assert_fits_specs(vector, timestep)
        kept.append((timestep, copy.deepcopy(timestep)))
        for row, (single, alone) in enumerate(zip(singles, expected, strict=True)):
            assert timestep.step_type[row] == alone.step_type
            assert_same([row_of(vector, field, row) for field in timestep[1:]], list(alone[1:]))
            assert_same(take(vector.extras, row), single.extras)
            if vector.env_type == "sequential":
                assert vector.possible_agents[vector.current_agent[row]] == single.current_agent
        ends += timestep.last().sum()
        action = random_action(vector, timestep, rng)
        timestep = vector.step(action)
        expected = [single.step(row_of(vector, action, row)) for row, single in enumerate(singles)]
    assert ends > 0
    for timestep, snapshot in kept:
        assert_same(timestep, snapshot)

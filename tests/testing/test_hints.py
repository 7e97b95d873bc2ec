"""Where the warnings draw the line between a mistake and a rule of the game."""

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.testing import reproduce
from tests.testing import broken
from tests.testing.games import Sticks
from tests.testing.results import results_of


def test_time_limit_is_seen_although_agents_never_leave():
    result = results_of(broken.StaysAndTerminatesOnTime)["time_limit_is_truncation"]
    assert result.status == "warning"
    assert "max_cycles is 4" in result.found


class DrawsAfterTwelveMoves(Sticks):
    """Nobody takes the last stick, and no attribute names the length."""

    def take(self, count):
        self.pile = max(self.pile - count, 0) or self.new_pile()

    def step(self, action):
        super().step(action)
        if action is not None and self.moves == getattr(self, "max_steps", 12):
            self.terminations = dict.fromkeys(self.agents, True)


class SometimesWinsOnTwelfthMove(DrawsAfterTwelveMoves):
    def take(self, count):
        super().take(count)
        if self.moves == 11 and count == 2:
            self.rewards = self.payments(self.agents[0], self.agents[1:])


class DrawsAtNamedLimit(DrawsAfterTwelveMoves):
    max_steps = 12


class AllowsAllForTwelveMoves(DrawsAfterTwelveMoves):
    def mask(self, agent):
        return np.ones(3, np.int8)


class PaysForTwelveMoves(DrawsAfterTwelveMoves):
    def take(self, count):
        super().take(count)
        self.rewards[self.agent_selection] = 1.0


@pytest.mark.parametrize(
    ("game", "status"),
    [
        (DrawsAfterTwelveMoves, "passed"),
        (SometimesWinsOnTwelfthMove, "passed"),
        (DrawsAtNamedLimit, "warning"),
        (AllowsAllForTwelveMoves, "warning"),
        (PaysForTwelveMoves, "warning"),
    ],
)
def test_a_draw_by_the_rules_is_no_time_limit(game, status):
    assert results_of(game, max_steps=240)["time_limit_is_truncation"].status == status


def test_a_seed_that_only_picks_one_of_two_starts_has_an_effect():
    class Endless(mw.ParallelAdapter):
        def __init__(self):
            super().__init__({"a": spaces.Discrete(2)}, {"a": spaces.Discrete(2)})

        def reset(self, seed, options):
            self.side = np.random.default_rng(seed).integers(2)
            return self.step({})

        def step(self, actions):
            return mw.JointStep({"a": self.side})

    for seed in range(8):
        assert reproduce(Endless, "seed_has_effect", seed=seed, max_steps=100).status == "passed"

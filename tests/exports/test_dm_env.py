import unittest

import numpy as np
import pytest
from dm_env import StepType, test_utils

import marl_wrappers as mw
from tests.adapters.unity_scene import respawning
from tests.exports.scripted import Generations, Plays, Turns, hybrid


class TestParallel(test_utils.EnvironmentTestMixin, unittest.TestCase):
    factory, agent = staticmethod(Generations), None

    def make_object_under_test(self):
        return mw.to_dm_env(mw.make(self.factory), self.agent, replace_masked=True)


class TestSimultaneousWithMasks(TestParallel):
    factory = "openspiel:goofspiel"


class TestNestedSpaces(TestParallel):
    factory = staticmethod(hybrid)


class TestWrapped(TestParallel):
    @staticmethod
    def factory():
        env = mw.make("pettingzoo:mpe/simple_tag-v4", max_cycles=5, continuous_actions=True)
        return mw.StandardizeReward(mw.FrameStack(env, 2))


class TestEveryTurn(TestParallel):
    factory = "openspiel:tic_tac_toe"


class TestOneSide(TestParallel):
    factory, agent = "pettingzoo:classic/tictactoe-v3", "player_2"


class TestOneSideOfText(TestParallel):
    factory, agent = "openspiel:tarok", "player_1"


class TestOneSideOfParallel(TestParallel):
    agent = "late_0"


class TestOneSideThatNeverMoves(TestParallel):
    factory, agent = staticmethod(lambda: Turns(mw.Turn("a"), mw.Turn(None))), "b"


class TestUnity(TestParallel):
    factory = staticmethod(lambda: mw.make(respawning, max_steps=5))


def test_only_first_differs_from_the_environment():
    name = "pettingzoo:mpe/simple_spread-v4"
    direct, strict = mw.make(name, max_cycles=2), mw.to_dm_env(mw.make(name, max_cycles=2))
    expected, found = direct.reset(seed=4), strict.reset(seed=4)
    for _ in range(7):
        if expected.first():
            expected = expected._replace(reward=None, discount=None)
        np.testing.assert_equal(found, expected)
        action = dict.fromkeys(direct.possible_agents, 2)
        expected, found = direct.step(action), strict.step(action)


def test_one_side_of_tic_tac_toe():
    env = mw.to_dm_env(mw.make("openspiel:tic_tac_toe"), "player_1", Plays(0, 1, 2, 8))
    assert [env.step(move)[:3] for move in (None, 3, 4, None)] == [
        (StepType.FIRST, None, None),
        (StepType.MID, 0, 1),
        (StepType.LAST, -1, 0),
        (StepType.FIRST, None, None),
    ]


def test_truncation_keeps_the_discount():
    env = mw.to_dm_env(mw.make(Generations), "late_0")
    assert [env.step(0)[:3] for _ in range(3)][1:] == [(StepType.MID, 2, 1), (StepType.LAST, 1, 1)]


def test_the_caller_can_play_every_turn():
    env = mw.to_dm_env(mw.make("openspiel:tic_tac_toe"))
    env.reset()
    env.step(4)
    assert env.current_agent == "player_1"


def test_turns_with_unequal_specs_need_an_agent():
    env = mw.make("pettingzoo:mpe/simple_tag-v4", env_type="sequential")
    with pytest.raises(ValueError, match="agent=, or apply PadObservations"):
        mw.to_dm_env(env)
    with pytest.raises(ValueError, match="Choose agent="):
        mw.to_dm_env(env, opponents=Plays())

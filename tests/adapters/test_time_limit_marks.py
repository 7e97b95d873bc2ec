"""A time limit that a backend reports as termination, and marks in its `info`."""

import numpy as np
import pytest
from pettingzoo.utils import parallel_to_aec

import marl_wrappers as mw
from marl_wrappers.adapters.pettingzoo import PettingZooAECAdapter
from tests.adapters.test_dicts_by_agent import Rounds
from tests.adapters.test_gymnasium import Pairs
from tests.support.playing import by_agent, episode
from tests.support.scripted import Fixed

pytestmark = pytest.mark.filterwarnings("error")


def like_gym(info, truncated):
    class Marked(Pairs):
        n_agents = 2

        def step(self, action):
            seen, reward, over, _, _ = super().step(action)
            return seen, reward, over, over and truncated, info if over else {}

    return Marked(1)


def like_rllib(info, truncated):
    class Marked(Rounds):
        def step(self, actions):
            seen, rewards, over, _, _ = super().step(actions)
            return seen, rewards, over, over if truncated else {}, dict.fromkeys(seen, info)

    return Marked()


def parallel(info, truncated):
    class Marked(Fixed):
        def step(self, actions):
            seen, rewards, never, over, _ = super().step(actions)
            return seen, rewards, over, over if truncated else never, dict.fromkeys(seen, info)

    return Marked()


def in_turns(info, truncated):
    return parallel_to_aec(parallel(info, truncated))


def final_discounts(raw):
    env = mw.wrap(raw)
    return {
        float(discount)
        for timestep, _ in episode(env)
        for seen, _, discount in by_agent(env, timestep).values()
        if seen.terminal
    }


@pytest.mark.parametrize("game", [like_gym, like_rllib, parallel, in_turns])
@pytest.mark.parametrize(
    ("info", "discount"),
    [
        ({"TimeLimit.truncated": True}, 1),
        ({"episode_limit": np.True_}, 1),
        ({"bad_transition": True}, 1),
        ({"TimeLimit.truncated": False}, 0),
        ({"episode_limit": 200}, 0),
        ({}, 0),
    ],
)
def test_a_marked_end_is_a_truncation(game, info, discount):
    assert final_discounts(game(info, truncated=False)) == {discount}


@pytest.mark.parametrize("key", ["__all__", "__common__"])
def test_a_mark_for_all_agents_beside_four_values(key):
    class Old(Rounds):
        def step(self, actions):
            seen, rewards, over, _, _ = super().step(actions)
            return seen, rewards, over, {key: {"TimeLimit.truncated": True}}

    assert final_discounts(Old()) == {1}


@pytest.mark.parametrize("game", [like_gym, parallel, in_turns])
def test_both_flags_stay_a_termination(game):
    assert final_discounts(game({"episode_limit": True}, truncated=True)) == {0}


@pytest.mark.parametrize("truncated", [False, True])
def test_the_last_turn_tells_whether_the_game_set_a_truncation_flag(truncated):
    adapter = PettingZooAECAdapter(in_turns({}, truncated))
    turn = adapter.reset(0, None)
    while turn.agent is not None:
        assert not turn.truncated
        turn = adapter.step(0)
    assert turn.truncated is truncated
    assert [each.truncated for each in turn.exits] == [False, False]

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from examples.custom_adapter import NimAdapter
from examples.demo import loss_rates
from tests.support.scripted import Fixed


@pytest.mark.parametrize("batched", [False, True])
def test_random_play_is_uniform_over_legal_actions(batched):
    space, mask, rng = (
        spaces.Discrete(5, start=10),
        np.bool_([0, 1, 0, 1, 1]),
        np.random.default_rng(0),
    )
    if batched:
        actions = mw.random_actions(space, np.tile(mask, (3000, 1)), rng)
    else:
        actions = [mw.random_actions(space, mask, rng) for _ in range(3000)]
    values, counts = np.unique(actions, return_counts=True)
    assert values.tolist() == [11, 13, 14]
    assert counts == pytest.approx([1000] * 3, abs=90)


def test_a_seed_fixes_random_play():
    def actions(seed):
        env = mw.wrap(Fixed())
        mw.make_loop(env, mw.RandomExecutor(env, seed)).run_episode()
        return env.environment.received

    assert actions(1) == actions(1) != actions(2)


def test_q_learning_finds_the_winning_strategy_of_nim():
    env = mw.wrap(NimAdapter())
    env.seed(0)
    learner = mw.QLearningExecutor(env, seed=0)
    mw.make_loop(env, learner).run(num_episodes=2500)
    learner.epsilon = 0
    for stones in (3, 5, 6, 7, 9, 10, 11):
        seen = mw.OLT(np.int64(stones), np.ones(3, bool), np.False_)
        assert learner.select_action("player_0", seen) == stones % 4


@pytest.mark.sweep
def test_self_play_on_tic_tac_toe_beats_random_play():
    rates = loss_rates(mw.make("openspiel:tic_tac_toe"), episodes=8000, games=300)
    assert rates["player_0"] < 0.05  # random play loses 29% and 58%
    assert rates["player_1"] < 0.12


def test_q_learning_needs_discrete_actions():
    with pytest.raises(ValueError, match="'agent_0' has Box"):
        mw.QLearningExecutor(mw.make("gymnasium:Pendulum-v1"))

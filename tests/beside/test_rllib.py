"""RLlib's own class and example games, with the Gymnasium that it pins. Ray is never started."""

import random

import pytest
import ray
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.examples.envs.classes.multi_agent.double_row_corridor_env import DoubleRowCorridorEnv
from ray.rllib.examples.envs.classes.multi_agent.guess_the_number_game import GuessTheNumberGame
from ray.rllib.examples.envs.classes.multi_agent.rock_paper_scissors import RockPaperScissors
from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe
from ray.rllib.examples.envs.classes.multi_agent.two_step_game import TwoStepGame

import marl_wrappers as mw
from marl_wrappers.testing import check_environment
from tests.support.playing import returns
from tests.support.replays import replay_rllib

pytestmark = pytest.mark.filterwarnings("ignore:.*without a final observation")


class SeededTicTacToe(TicTacToe):
    """The example draws its first mover from Python's own generator."""

    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset()


GAMES = [
    (SeededTicTacToe, {}, "sequential", ["player1", "player2"]),
    (GuessTheNumberGame, {}, "sequential", [0, 1]),
    (RockPaperScissors, {}, "parallel", ["player1", "player2"]),
    (TwoStepGame, {}, "parallel", [0, 1]),
    (TwoStepGame, {"one_hot_state_encoding": 1, "separate_state_space": 1}, "parallel", [0, 1]),
    (DoubleRowCorridorEnv, {}, "parallel", ["agent_0", "agent_1"]),
    (make_multi_agent("CartPole-v1"), {"num_agents": 3}, "parallel", [0, 1, 2]),
    (make_multi_agent("Pendulum-v1"), {"num_agents": 2}, "parallel", [0, 1]),
]


@pytest.mark.parametrize("asked", [None, "sequential"])
@pytest.mark.parametrize(("game", "config", "form", "agents"), GAMES)
def test_the_examples_match_their_raw_selves(game, config, form, agents, asked):
    env = mw.wrap(game(config), env_type=asked)
    assert (env.env_type, env.possible_agents) == (asked or form, agents)
    for seed in range(5):
        replay_rllib(env, game(config), seed)
    assert not ray.is_initialized()


def test_workers_and_checks():
    with mw.RolloutWorker(SeededTicTacToe, num_envs=2, num_workers=1, seed=0) as worker:
        assert set(worker.sample()["default"]["reward"].tolist()) >= {-0.5, 0}
    assert check_environment(SeededTicTacToe, max_steps=200).passed


def test_our_other_backends_run_beside_it():
    assert sum(returns(mw.make("openspiel:kuhn_poker")).values()) == 0
    assert returns(mw.make("gymnasium:CartPole-v1"))["agent_0"] > 7

import gym
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import assert_fits_specs, assert_same, episode, returns

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


@pytest.mark.parametrize(
    "name",
    [
        *[f"gymnasium:{each}" for each in ("CartPole-v1", "Pendulum-v1", "Taxi", "Blackjack-v1")],
        *[f"gym:{each}" for each in ("CartPole-v1", "Pendulum-v1", "Taxi-v3", "Blackjack-v1")],
        "gymnasium:lbforaging:Foraging-8x8-2p-2f-v3",
        "gymnasium:rware:rware-tiny-2ag-v2",
    ],
)
def test_replay(name):
    library, _, rest = name.partition(":")
    env = mw.make(name)
    raw = {"gym": gym, "gymnasium": gymnasium}[library].make(rest, disable_env_checker=True)
    many = len(env.possible_agents) > 1
    assert env.possible_agents == (["agent_0", "agent_1"] if ":" in rest else ["agent_0"])
    assert isinstance(env.action_spaces["agent_0"], gymnasium.Space)
    for timestep, actions in episode(env, seed=2):
        if actions is None:
            (observation, info), reward, terminated, truncated = raw.reset(seed=2), 0, False, False
        else:
            plain = [a if np.ndim(a) else int(a) for a in actions.values()]
            observation, reward, terminated, truncated, info = raw.step(plain if many else plain[0])
        assert_fits_specs(env, timestep)
        assert timestep.last() == (terminated or truncated)
        terminated = terminated and not many  # both games for several agents run out of time here
        assert (np.float32(reward) == list(timestep.reward.values())).all()
        for index, (agent, seen) in enumerate(timestep.observation.items()):
            assert_same(seen.observation, observation[index] if many else observation)
            assert (seen.legal_actions == (not terminated and info.get("action_mask", 1))).all()
            assert timestep.discount[agent] == (not terminated)


def test_mountain_car_at_its_limit_can_be_bootstrapped():
    env = mw.make("gymnasium:MountainCar-v0")
    *earlier, (last, _) = episode(env)
    assert (len(earlier), last.discount["agent_0"]) == (200, 1)
    assert_same(
        last.observation["agent_0"].observation, np.float32(env.environment.unwrapped.state)
    )


def test_gym_made_with_its_broken_checker_still_steps():
    assert returns(mw.wrap(gym.make("CartPole-v1")))["agent_0"] > 7


class Pairs(gymnasium.Env):
    observation_space = action_space = spaces.Tuple([spaces.Discrete(3)] * 2)

    def __init__(self, reward):
        self.reward = reward

    def reset(self, seed=None, options=None):
        self.time = 0
        return (0, 0), {}

    def step(self, action):
        self.time += 1
        first_done = [self.time == 1, self.time == 2] if np.ndim(self.reward) else self.time == 2
        return action, self.reward, first_done, False, {}


def test_tuples_with_a_reward_each_are_agents():
    assert returns(mw.wrap(Pairs([1, 10]))) == {"agent_0": 2, "agent_1": 20}
    assert returns(mw.wrap(Pairs([1, 10]), keep_all_agents=False)) == {"agent_0": 1, "agent_1": 20}


def test_tuples_with_one_reward_need_the_option():
    with pytest.raises(mw.BackendError, match="multi_agent=False or True"):
        returns(mw.wrap(Pairs(1)))
    assert returns(mw.wrap(Pairs(1), multi_agent=False)) == {"agent_0": 2}
    assert returns(mw.wrap(Pairs(1), multi_agent=True)) == {"agent_0": 2, "agent_1": 2}
    with pytest.raises(ValueError, match="needs Tuple spaces"):
        mw.make("gymnasium:CartPole-v1", multi_agent=True)

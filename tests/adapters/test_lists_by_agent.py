"""Lists by agent in the styles of Gym, SMAC and dm_env."""

import threading

import dm_env
import gym
import gymnasium
import numpy as np
import pytest
from dm_env import specs
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.core.errors import UnknownOptionsError
from marl_wrappers.testing import check_environment
from tests.support.playing import assert_fits_specs, assert_same, episode, returns

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
SEEN = spaces.Box(0, 9, (2,))


def finish(env):
    """The last timestep of an episode of zeros, without a seed."""
    timestep = env.reset()
    while not timestep.last():
        timestep = env.step(dict.fromkeys(env.agents, 0))
        assert_fits_specs(env, timestep)
    return timestep


class Old:
    """Two agents and three steps, with no base class, no seed and four values."""

    def __init__(self, info=None):
        self.observation_space, self.action_space = [SEEN] * 2, [spaces.Discrete(3)] * 2
        self.info = info or {}

    def observe(self):
        return [np.float32([self.time, index]) for index in range(2)]

    def reset(self):
        self.time = 0
        return self.observe()

    def close(self):
        pass

    def step(self, actions):
        assert type(actions) is list
        self.time += 1
        return self.observe(), [1, 10], [self.time == 3] * 2, self.info


@pytest.mark.parametrize(
    ("info", "discounts"),
    [
        ({}, [0, 0]),
        ({"TimeLimit.truncated": False}, [0, 0]),
        ({"TimeLimit.truncated": True}, [1, 1]),
        ([{}, {"TimeLimit.truncated": True}], [0, 1]),
    ],
)
def test_four_values(info, discounts):
    last = finish(mw.wrap(Old(info)))
    assert last.reward == {"agent_0": 1, "agent_1": 10}
    assert list(last.discount.values()) == discounts
    assert_same(last.observation["agent_1"].observation, np.float32([3, 1]))


class OldGym(Old, gym.Env):
    pass


def test_a_seed_that_cannot_be_passed_on_warns_once():
    env = mw.wrap(gym.Wrapper(OldGym()))
    with pytest.warns(UserWarning, match="seed does not reach") as caught:
        env.reset(seed=1), env.reset(seed=1)
    assert len(caught) == 1


@pytest.mark.parametrize("wrapper", [gym.Wrapper, lambda raw: raw])
def test_options_that_cannot_be_passed_on_are_refused_before_any_seeding(wrapper):
    raw, seeds = OldGym(), []
    raw.seed = seeds.append
    env = mw.wrap(wrapper(raw))
    for _ in range(2):
        with pytest.raises(UnknownOptionsError, match=r"\['level'\].*takes none"):
            env.reset(seed=1, options={"level": 2})
    assert not seeds and not hasattr(raw, "time")
    assert env.reset(seed=1, options={}).first()
    assert seeds == [1]


def test_a_seed_method_gets_the_seed_and_other_errors_pass():
    raw, seeds = Old(), []
    raw.seed = seeds.append
    assert mw.wrap(raw).reset(seed=5).first()
    assert seeds == [5]
    raw.observe = lambda: int(seed=1)
    with pytest.raises(TypeError, match="int"):
        mw.wrap(raw).reset()


def test_an_old_reset_that_gives_a_pair_of_dicts():
    raw = Old()
    raw.observation_space = [spaces.Dict(time=spaces.Discrete(9))] * 2
    raw.observe = lambda: ({"time": raw.time}, {"time": raw.time + 1})
    assert mw.wrap(raw).reset().observation["agent_1"].observation == {"time": 1}


class Swarm(Old, gymnasium.Env):
    """One agent's spaces, and lists of five values."""

    def __init__(self):
        self.observation_space, self.action_space = SEEN, spaces.Discrete(3)
        self.info = [{"rank": 0}, {"rank": 1}]

    def reset(self, seed=None, options=None):
        return super().reset(), self.info

    def step(self, actions):
        seen, rewards, done, info = super().step(actions)
        return seen, rewards, [False] * 2, done, info


def test_lists_under_one_agents_spaces_need_the_option():
    with pytest.raises(mw.BackendError, match=r"list of observations.*multi_agent=True"):
        mw.wrap(Swarm()).reset()
    env = mw.wrap(Swarm(), multi_agent=True)
    assert returns(env) == {"agent_0": 3, "agent_1": 30}
    assert env.infos["agent_1"] == {"rank": 1}


class Skirmish(gymnasium.Env):
    n_agents = 2
    observation_space = action_space = spaces.Tuple([spaces.Discrete(3)] * 2)

    def reset(self, seed=None, options=None):
        return (0, 0), {}

    def get_avail_actions(self):
        return [np.array([1.0, 0, 0]), np.array([0.0, 1, 1])]

    def get_state(self):
        return np.float32([7])


def test_masks_and_state_come_from_the_layer_that_has_them():
    class Stateful(gymnasium.Wrapper):
        def state(self):
            return np.float32([1, 2])

    env = mw.wrap(gymnasium.Wrapper(Skirmish()), with_state=True)
    assert env.reset().observation["agent_1"].legal_actions.tolist() == [False, True, True]
    assert env.extras["state"].tolist() == [7]
    for raw in (Skirmish(), gymnasium.make("CartPole-v1")):
        env = mw.wrap(gymnasium.Wrapper(Stateful(raw)), with_state=True)
        env.reset()
        assert env.extras["state"].tolist() == [1, 2]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("library", [gymnasium, gym])
def test_a_batch_is_refused_with_the_way_out(library, count):
    batch = library.vector.SyncVectorEnv([lambda: library.make("CartPole-v1")] * count)
    with pytest.raises(TypeError, match=r"batch of environments.*make_vector"):
        mw.wrap(batch)


class Battle:
    """SMAC's interface. The second unit dies on the first step."""

    def __init__(self, length=3, info=None):
        self.length, self.info = length, info or {}

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": 2, "state_shape": 1, "episode_limit": 3}

    def seed(self):
        return 0

    def reset(self):
        self.time = 0

    def get_obs(self):
        return [np.float32([self.time, index]) for index in range(2)]

    def get_state(self):
        return np.float32([self.time])

    def get_avail_actions(self):
        return [[1, 1, 0], [1, 0, 0] if self.time else [1, 0, 1]]

    def step(self, actions):
        assert all(mask[a] for mask, a in zip(self.get_avail_actions(), actions, strict=True))
        self.time += 1
        return 2.0, self.time == self.length, self.info if self.time == self.length else {}


@pytest.mark.parametrize(
    ("length", "info", "discount"),
    [
        (2, {}, 0),
        (3, {}, 1),
        (3, {"battle_won": True}, 0),
        (3, {"battle_won": False, "dead_allies": 2}, 0),
        (3, {"episode_limit": False}, 0),
        (2, {"episode_limit": True}, 1),
    ],
)
def test_smac_tells_the_time_limit_from_the_end_of_a_battle(length, info, discount):
    last = finish(mw.wrap(Battle(length, info)))
    assert last.discount == {"agent_0": discount, "agent_1": discount}


@pytest.mark.parametrize("by_limit", [False, True])
def test_a_game_of_pymarl_that_is_no_battle_may_really_end_on_its_limit(by_limit):
    class Game(Battle):
        episode_limit = 3

        def step(self, actions):
            reward, done, info = super().step(actions)
            return reward, self.time == self.episode_limit if by_limit else done, info

    assert set(finish(mw.wrap(Game())).discount.values()) == {by_limit}
    assert set(finish(mw.wrap(Game(), backend_time_limit=False)).discount.values()) == {0}


def test_a_battle_that_is_won_on_its_limit_needs_no_copy():
    raw = Battle(info={"battle_won": True})
    raw.episode_limit, raw.process = 3, threading.Lock()
    assert set(finish(mw.wrap(raw)).discount.values()) == {0}


class LaterBattle(Battle):
    """As EPyMARL wraps it: five values, of which `truncated` is always False."""

    def step(self, actions):
        reward, done, info = super().step(actions)
        return self.get_obs(), reward, done, False, info


@pytest.mark.parametrize(
    ("length", "info", "discount"),
    [
        (3, {"episode_limit": True}, 1),
        (3, {"battle_won": False, "dead_allies": 1}, 1),
        (3, {"battle_won": False, "dead_allies": 2}, 0),
        (3, {"battle_won": True}, 0),
        (3, {"episode_limit": False}, 0),
        (2, {"battle_won": False}, 0),
    ],
)
def test_smac_with_five_values_tells_its_time_limit_too(length, info, discount):
    last = finish(mw.wrap(LaterBattle(length, info)))
    assert last.discount == {"agent_0": discount, "agent_1": discount}


def test_smac_gives_masks_state_and_the_teams_reward():
    env = mw.wrap(raw := Battle(), with_state=True)
    with pytest.warns(UserWarning, match="seed does not reach"):
        for timestep, _ in episode(env):
            seen = timestep.observation["agent_1"]
            assert_same(seen[:2], (raw.get_obs()[1], np.array(raw.get_avail_actions()[1])))
            assert env.extras["state"] == raw.time
    assert returns(env) == {"agent_0": 6, "agent_1": 6}


class Lone(dm_env.Environment):
    def __init__(self, discount=0.0):
        self.discount = discount

    def observation_spec(self):
        return {"time": specs.Array((), np.int32), "name": specs.StringArray(())}

    def action_spec(self):
        return {
            "move": specs.DiscreteArray(3),
            "turn": specs.BoundedArray((), np.int32, -1, 1),
            "keys": specs.BoundedArray((2,), np.int8, 1, [2, 4]),
            "push": specs.BoundedArray((1,), np.float64, -1, 1),
        }

    def observe(self):
        return {"time": self.time, "name": "lone"}

    def reset(self):
        self.time = 0
        return dm_env.restart(self.observe())

    def pay(self, action):
        for key, spec in Lone.action_spec(self).items():
            spec.validate(action[key])
        return 1.0

    def step(self, action):
        self.time += 1
        if self.time < 3:
            return dm_env.transition(self.pay(action), self.observe())
        return dm_env.truncation(self.pay(action), self.observe(), self.discount)


class Players(Lone):
    def observation_spec(self):
        return [super().observation_spec()] * 2

    def action_spec(self):
        return [super().action_spec()] * 2

    def observe(self):
        return [super().observe()] * 2

    def pay(self, action):
        return [Lone.pay(self, action[0]), -Lone.pay(self, action[1])]


class TestDmEnv:
    @pytest.fixture(autouse=True)
    def seeded_when_made(self):
        with pytest.warns(UserWarning, match="seed does not reach"):
            yield

    @pytest.mark.parametrize("discount", [0.0, 1.0])
    @pytest.mark.parametrize(("game", "totals"), [(Lone, [3]), (Players, [3, -3])])
    def test_one_agent_or_lists_by_player(self, game, totals, discount):
        env = mw.wrap(game(discount))
        *_, (last, _) = episode(env)
        assert_fits_specs(env, last)
        assert last.observation["agent_0"].observation == {"time": 3, "name": "lone"}
        assert set(last.discount.values()) == {discount}
        assert list(returns(env).values()) == totals
        assert env.action_spaces["agent_0"]["turn"] == spaces.Discrete(3, start=-1)

    def test_lists_with_one_reward_need_the_option(self):
        raw = Players()
        raw.pay = lambda action: 1.0
        with pytest.raises(mw.BackendError, match="multi_agent=False or True"):
            returns(mw.wrap(raw))
        assert returns(mw.wrap(raw, multi_agent=True)) == {"agent_0": 3, "agent_1": 3}
        assert returns(mw.wrap(raw, multi_agent=False)) == {"agent_0": 3}

    def test_another_discount_is_refused(self):
        with pytest.raises(mw.BackendError, match=r"discount of 0\.5.*with a discount of 1"):
            returns(mw.wrap(Lone(0.5)))
        assert returns(mw.wrap(Lone(1.0))) == {"agent_0": 3}


@pytest.mark.parametrize("game", [Old, Battle, Lone, Players])
def test_the_checks_pass(game):
    report = check_environment(game, max_steps=20)
    assert report.passed, report

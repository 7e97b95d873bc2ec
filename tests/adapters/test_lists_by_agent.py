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
from marl_wrappers.arrays.errors import UnknownOptionsError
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


class Lite(gymnasium.Env):
    """SMAClite's spaces and masks. A healer declares one target too few for its last ally."""

    def __init__(self, allies, enemies, healer=None, pads_masks=True):
        self.n_agents, self.enemies, self.healer = allies, enemies, healer
        sizes = [6 + (allies - 1 if unit == healer else enemies) for unit in range(allies)]
        self.lengths = [max(sizes)] * allies if pads_masks else sizes
        self.action_space = spaces.Tuple(map(spaces.Discrete, sizes))
        self.observation_space = spaces.Tuple([SEEN] * allies)

    def get_avail_actions(self):
        masks = [np.zeros(length) for length in self.lengths]
        for unit, mask in enumerate(masks):
            mask[1 : 6 + (self.n_agents if unit == self.healer else self.enemies)] = 1
            if unit == self.healer:
                mask[6 + unit : 7 + unit] = 0
        return masks

    def reset(self, seed=None, options=None):
        return (np.zeros(2, np.float32),) * self.n_agents, {}

    def step(self, actions):
        assert all(mask[a] for mask, a in zip(self.get_avail_actions(), actions, strict=True))
        assert all(type(action) is int for action in actions)
        self.played = actions
        return self.reset()[0], 1.0, True, False, {}


LITE_MAPS = {
    "10m_vs_11m": (10, 11),
    "27m_vs_30m": (27, 30),
    "2c_vs_64zg": (2, 64),
    "2s3z": (5, 5),
    "2s_vs_1sc": (2, 1),
    "3s5z": (8, 8),
    "3s5z_vs_3s6z": (8, 9),
    "3s_vs_5z": (3, 5),
    "bane_vs_bane": (24, 24),
    "corridor": (6, 24),
    "MMM": (10, 10, 9),
    "MMM2": (10, 12, 0),
}


@pytest.mark.parametrize("name", LITE_MAPS)
def test_no_legal_action_is_lost_on_smaclites_maps(name):
    raw = Lite(*LITE_MAPS[name])
    env = mw.wrap(gymnasium.Wrapper(raw))
    seen = env.reset().observation
    masks = raw.get_avail_actions()
    assert [each.legal_actions.tolist() for each in seen.values()] == np.array(masks).tolist()
    last_legal = tuple(mask.nonzero()[0][-1] for mask in masks)
    assert env.step(dict(zip(seen, last_legal, strict=True))).last()
    assert raw.played == last_legal


def test_spaces_widen_only_where_the_masks_are_padded():
    for pads_masks, size in [(True, 18), (False, 15)]:
        env = mw.wrap(Lite(*LITE_MAPS["MMM2"], pads_masks))
        assert env.action_spaces["agent_0"] == spaces.Discrete(size)
        assert len(env.reset().observation["agent_0"].legal_actions) == size
    report = check_environment(lambda: Lite(*LITE_MAPS["MMM2"]), max_steps=20)
    assert report.passed, report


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


class EPyMARLWrapper:
    """It takes a seed, and hands it to SMAC's `seed()`, which takes none."""

    def __init__(self):
        self.env = LaterBattle()
        for name in ("get_env_info", "get_obs", "get_state", "get_avail_actions", "step"):
            setattr(self, name, getattr(self.env, name))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.env.seed(seed)
        self.env.reset()
        return self.get_obs(), {}

    def seed(self, seed=None):
        self.env.seed(seed)


class InheritsSeed(Battle):
    def seed(self, seed=None):
        raise NotImplementedError


@pytest.mark.parametrize("game", [EPyMARLWrapper, InheritsSeed])
def test_a_seed_that_is_taken_and_cannot_be_used_warns_once(game):
    env = mw.wrap(game())
    with pytest.warns(UserWarning, match="seed does not reach") as caught:
        assert [returns(env)["agent_0"] for _ in range(2)] == [6, 6]
    assert len(caught) == 1
    statuses = {each.check: each.status for each in check_environment(game, max_steps=20).results}
    assert statuses["seed_repeats_when_fresh"] == "skipped"
    assert "failed" not in statuses.values()


def test_a_fault_inside_a_seed_method_passes():
    raw = Battle()
    raw.seed = len
    with pytest.raises(TypeError, match="has no len"):
        mw.wrap(raw).reset(seed=1)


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

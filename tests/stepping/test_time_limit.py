"""A time limit that the backend names in an attribute, and reports as termination."""

import functools
import random
import socket
import threading
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv

import marl_wrappers as mw
from marl_wrappers.testing import check_environment
from tests.support.playing import by_agent, play

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")


class Race(gymnasium.Env):
    """It really ends on the step `goal`, and terminates at its limit too."""

    observation_space = spaces.Discrete(100)
    action_space = spaces.Discrete(2)
    copies = 0

    def __init__(self, goal=None, name="max_steps", late=0, holds=None, bonus=0):
        setattr(self, name, 4)
        self.goal, self.name, self.late, self.holds, self.bonus = goal, name, late, holds, bonus

    def __getstate__(self):
        Race.copies += 1
        return vars(self)

    def reset(self, seed=None, options=None):
        self.clock = 0
        return 0, {}

    def out_of_time(self):
        return self.clock == getattr(self, self.name) + self.late

    def step(self, action):
        self.clock += 1
        over = self.out_of_time() or self.clock == self.goal
        return self.clock, 1 + self.bonus * self.out_of_time(), over, False, {}


class Relay(AECEnv):
    """Two agents alternate. Its limit counts rounds if it is `max_cycles`, and otherwise moves."""

    def __init__(self, name, moves, goal=None):
        self.possible_agents = ["a", "b"]
        self.name, self.goal, self.per_unit = name, goal, moves // 3
        setattr(self, name, 3)

    def observation_space(self, agent):
        return spaces.Discrete(100)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return self.clock

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.clock = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.clock += 1
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = {"a": 1, "b": 2}
        self._accumulate_rewards()
        over = self.clock in (getattr(self, self.name) * self.per_unit, self.goal)
        self.terminations = {"a": over, "b": over}
        self.agent_selection = "ab"[self.clock % 2]


def last_discounts(env, steps=24):
    """Those of all closing timesteps in several episodes."""
    return {
        float(discount)
        for timestep, _ in play(env, steps)
        for seen, _, discount in by_agent(env, timestep).values()
        if seen.terminal
    }


@pytest.mark.parametrize("form", ["parallel", "sequential"])
@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize(
    "name", ["max_steps", "_max_episode_steps", "time_limit", "max_cycles", "horizon", "maxSteps"]
)
def test_the_limit_is_a_truncation_and_a_real_end_on_its_step_is_not(name, late, form):
    make = functools.partial(mw.make, Race, name=name, late=late, env_type=form)
    assert last_discounts(make()) == {1}
    assert last_discounts(make(goal=4 + late)) == {0}
    assert last_discounts(make(goal=3)) == {0}
    assert last_discounts(make(backend_time_limit=False)) == {0}


@pytest.mark.parametrize(("name", "moves"), [("max_cycles", 6), ("max_steps", 6), ("max_steps", 3)])
def test_a_turn_based_limit_counts_rounds_or_moves(name, moves):
    assert last_discounts(mw.wrap(Relay(name, moves))) == {1}
    assert last_discounts(mw.wrap(Relay(name, moves, goal=moves))) == {0}


def test_an_end_that_pays_something_of_its_own_is_a_rule_of_the_game():
    assert last_discounts(mw.make(Race, bonus=5)) == {0}


def test_a_limit_beneath_wrappers_and_one_that_changes():
    env = mw.wrap(gymnasium.wrappers.TransformReward(Race(), lambda reward: 2 * reward))
    assert last_discounts(env) == {1}
    env.set_attr("max_steps", 9)
    assert last_discounts(env) == {1}
    assert env.environment.unwrapped.max_steps == 9


def test_a_limit_that_is_lowered_below_the_clock():
    class Reaching(Race):
        def out_of_time(self):
            return self.clock >= self.max_steps

    env = mw.make(Reaching)
    env.set_attr("max_steps", 20)
    list(play(env, 10))
    env.set_attr("max_steps", 3)
    last = env.step({"agent_0": 0})
    assert (last.last(), last.discount) == (True, {"agent_0": 1})
    assert last_discounts(env) == {1}


def test_a_limit_that_a_shorter_one_has_hidden_so_far():
    env = mw.wrap(gymnasium.wrappers.TimeLimit(Race(), 2))
    assert last_discounts(env) == {1}
    env.set_attr("_max_episode_steps", 9)
    assert last_discounts(env) == {1}


def test_a_restore_to_just_before_the_limit():
    env = mw.make(Race)
    env.reset()
    for _ in range(3):
        env.step({"agent_0": 0})
    snapshot = env.snapshot()
    for _ in range(2):
        assert env.step({"agent_0": 0}).discount == {"agent_0": 1}
        env.restore(snapshot)


@pytest.mark.parametrize("draw", [random.random, np.random.random])
def test_the_copy_meets_the_same_chance_and_leaves_that_of_the_original_alone(draw):
    class Lottery(Race):
        def step(self, action):
            seen, _, *rest = super().step(action)
            return seen, draw(), *rest

    def rewards(**options):
        return [timestep.reward for timestep, _ in play(mw.make(Lottery, **options), 24)]

    assert last_discounts(mw.make(Lottery)) == {1}
    assert rewards(reseed=False) == rewards(reseed=False, backend_time_limit=False)


def test_no_copy_is_made_once_the_backend_has_reported_a_truncation():
    class Honest(Race):
        def step(self, action):
            seen, reward, over, _, info = super().step(action)
            return seen, reward, False, over, info

    before = Race.copies
    assert last_discounts(mw.make(Honest), 50) == {1}
    assert Race.copies == before + 1


class Owner:
    dropped = 0

    def __del__(self):
        Owner.dropped += 1


@pytest.mark.parametrize("resource", [socket.socket, threading.Lock, Owner])
def test_a_backend_that_cannot_be_copied_names_both_ways_out(resource):
    held = resource()
    dropped = Owner.dropped
    with pytest.raises(mw.BackendError, match=r"max_steps is 4.*limit=4.*backend_time_limit=False"):
        last_discounts(mw.make(Race, holds=held))
    assert last_discounts(mw.make(Race, holds=held, backend_time_limit=4)) == {1}
    assert last_discounts(mw.make(Race, holds=held, backend_time_limit=False)) == {0}
    assert last_discounts(mw.make(Race, holds=held, goal=3)) == {0}
    assert Owner.dropped == dropped
    getattr(held, "close", int)()


def test_a_limit_that_cannot_be_raised_is_no_real_end():
    class Fixed(Race):
        max_steps = property(lambda self: 4)

    with pytest.raises(mw.BackendError, match="max_steps cannot be raised"):
        last_discounts(mw.make(lambda: Fixed(name="other")))


class Configured(Race):
    def __init__(self):
        super().__init__()
        self.settings = {"task": types.SimpleNamespace(time_limit=4)}

    def out_of_time(self):
        return self.clock == self.settings["task"].time_limit


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


FALLEN = object()


class Falls(Race):
    def reset(self, seed=None, options=None):
        self.fate = FALLEN
        return super().reset()

    def out_of_time(self):
        return super().out_of_time() or (self.clock == 4 and self.fate is FALLEN)


@pytest.mark.parametrize(
    ("factory", "discount"),
    [
        (Configured, 1),
        (lambda: Race(holds=Forwarding(Race())), 1),
        (lambda: gymnasium.wrappers.TimeLimit(Race(), 4), 1),
        (lambda: gymnasium.wrappers.TimeLimit(Race(goal=4), 4), 0),
        (lambda: gymnasium.wrappers.TimeLimit(Race(goal=4, holds=Owner()), 4), 0),
        (lambda: Race(name="max_steps_without_food"), 0),
        (lambda: Race(name="max_step_size", holds=Owner()), 0),
        (Falls, 0),
    ],
)
def test_limits_in_other_places_and_what_is_no_limit(factory, discount):
    assert last_discounts(mw.make(factory)) == {discount}


class Alternating:
    """In RLlib's style, two agents take turns for `max_steps` rounds."""

    possible_agents = agents = ("a", "b")
    max_steps = 3

    def get_observation_space(self, agent):
        return spaces.Discrete(9)

    get_action_space = get_observation_space

    def reset(self, seed=None, options=None):
        self.clock = 0
        return {"a": 0}, {}

    def step(self, actions):
        self.clock += 1
        over = {"__all__": self.clock == 2 * self.max_steps}
        return {"ab"[self.clock % 2]: self.clock}, {}, over, {}, {}


def test_a_limit_in_rounds_is_found_or_refused_whatever_its_name():
    def locked():
        game = Relay("max_steps", 6)
        game.lock = threading.Lock()
        return game

    assert last_discounts(mw.make(Alternating)) == {1}
    with pytest.raises(mw.BackendError, match="backend_time_limit=6"):
        last_discounts(mw.make(locked))
    assert last_discounts(mw.make(locked, backend_time_limit=6)) == {1}


def test_a_copy_that_is_not_true_to_the_original_tells_nothing():
    class Noisy(Race):
        def step(self, action):
            seen, _, *rest = super().step(action)
            return seen, np.random.default_rng().random(), *rest

    with pytest.raises(mw.BackendError, match="does not repeat its rewards"):
        last_discounts(mw.make(Noisy))
    with pytest.raises(mw.BackendError, match="may own something"):
        last_discounts(mw.make(Race, holds=types.ModuleType("simulator")))


def test_a_truncated_agent_of_a_finished_game_has_something_to_bootstrap_from():
    env = mw.make("openspiel:laser_tag(horizon=3)", backend_time_limit=3)
    *_, (last, _) = play(env, 3)
    assert last.discount == {"player_0": 1, "player_1": 1}
    assert all(seen.legal_actions.all() for seen in last.observation.values())


class RarelyLasts(Race):
    def reset(self, seed=None, options=None):
        self.goal = [2, 2, 3, 3, 4][seed % 5]
        return super().reset()


class Countdown(Race):
    """It reads its limit only at the reset, so no copy plays on."""

    def reset(self, seed=None, options=None):
        self.goal = self.max_steps
        return super().reset()


@pytest.mark.parametrize(
    ("factory", "status"),
    [
        (Race, "warning"),
        (functools.partial(Race, late=1), "warning"),
        (RarelyLasts, "passed"),
        (Countdown, "warning"),
        (functools.partial(Race, holds=Owner()), "warning"),
        (functools.partial(Relay, "max_cycles", 6), "warning"),
    ],
)
def test_the_conformance_check_uses_the_same_test(factory, status):
    results = check_environment(factory, max_steps=60).results
    assert {each.check: each.status for each in results}["time_limit_is_truncation"] == status

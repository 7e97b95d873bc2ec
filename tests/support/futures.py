"""The property that every snapshot must have."""

import copy

import gymnasium
import numpy as np

import marl_wrappers as mw
from tests.support.playing import assert_same, random_action


def look(env, timestep):
    """All that a caller can learn after a step."""
    sequential = env.env_type == "sequential"
    finished = [tuple(each) for each in env.finished_episodes] if env.num_envs else []
    seen = timestep, env.extras, env.env_done(), env.current_agent if sequential else 0
    return copy.deepcopy(seen), repr((env.agents, finished))


def future(env, timestep, steps, seed=1):
    """What random play shows from here on, through automatic resets."""
    rng = np.random.default_rng(seed)
    seen = [look(env, timestep)]
    for _ in range(steps):
        timestep = env.step(random_action(env, timestep, rng))
        seen.append(look(env, timestep))
    return seen


def assert_restores(make, positions=12, steps=12):
    """At each position the future repeats, here and in a new environment. Play is unchanged."""
    with make() as env, make() as other, make() as untouched:
        for each in (env, other, untouched):
            each.freeze()
        timestep = env.reset(seed=3)
        untouched.reset(seed=3)
        rng = np.random.default_rng(0)
        for _ in range(positions):
            snapshot = env.snapshot()
            expected = future(env, timestep, steps)
            assert_same(future(other, other.restore(snapshot), steps), expected)
            future(env, env.restore(snapshot, seed=5), 3, seed=2)
            assert_same(future(env, env.restore(snapshot), steps), expected)
            action = random_action(env, env.restore(snapshot), rng)
            timestep = env.step(action)
            assert_same(timestep, untouched.step(action))


class Die(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (), np.float64)
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, generator, draw):
        self.generator, self.draw = generator, draw

    def reset(self, seed=None, options=None):
        return self.draw(self.generator), {}

    def step(self, action):
        return self.draw(self.generator), 0.0, False, False, {}


def assert_a_restore_reseeds(generator, draw):
    env = mw.wrap(Die(generator, draw))
    env.reset()
    snapshot = env.snapshot()

    def next_draw(seed):
        env.restore(snapshot, seed=seed)
        return float(env.step({"agent_0": 0}).observation["agent_0"].observation)

    draws = [next_draw(seed) for seed in (None, 1, 2)]
    assert len(set(draws)) == 3
    assert [next_draw(seed) for seed in (None, 1, 2)] == draws

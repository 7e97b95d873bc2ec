"""The property that every snapshot must have."""

import copy

import numpy as np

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

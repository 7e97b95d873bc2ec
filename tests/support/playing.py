"""Random legal play, and assertions about whole timesteps."""

import copy

import numpy as np
import optree

import marl_wrappers as mw


def random_action(env, timestep, rng):
    """For single and vector environments of both forms."""
    seen, spaces = timestep.observation, env.action_spaces
    if env.env_type == "sequential":
        agent = env.possible_agents[0] if env.num_envs else env.current_agent
        return mw.random_actions(spaces[agent], seen.legal_actions, rng)
    if env.num_envs:
        spaces = {name: spaces[agents[0]] for name, agents in env.groups.items()}
    return {key: mw.random_actions(spaces[key], seen[key].legal_actions, rng) for key in seen}


def by_agent(env, timestep):
    """A single environment's timestep as `{agent: (OLT, reward, discount)}`."""
    _, reward, discount, seen = timestep
    if env.env_type == "sequential":
        return {env.current_agent: (seen, reward, discount)}
    return {agent: (seen[agent], reward[agent], discount[agent]) for agent in seen}


def play(env, steps, seed=0):
    """Yields each timestep with the action that led to it, through automatic resets."""
    rng = np.random.default_rng(seed)
    timestep = env.reset(seed=seed)
    yield timestep, None
    for _ in range(steps):
        action = random_action(env, timestep, rng)
        timestep = env.step(action)
        yield timestep, action


def episode(env, seed=0):
    for timestep, action in play(env, 10**6, seed):
        yield timestep, action
        if timestep.last():
            return


def returns(env, seed=0):
    totals = dict.fromkeys(env.possible_agents, 0.0)
    for timestep, _ in episode(env, seed):
        for agent, (_, reward, _) in by_agent(env, timestep).items():
            totals[agent] += float(reward)
    return totals


def history(env, steps, seed=0):
    return [copy.deepcopy(timestep) for timestep, _ in play(env, steps, seed)]


def assert_same(actual, expected, tolerance=0.0):
    def compare(first, second):
        if tolerance and np.asarray(first).dtype.kind == "f":
            np.testing.assert_allclose(first, second, rtol=tolerance, atol=tolerance)
        else:
            assert np.array_equal(first, second), f"{first} != {second}"

    optree.tree_map(compare, actual, expected)


def differ(first, second):
    try:
        assert_same(first, second)
    except (AssertionError, ValueError):
        return True
    return False


def assert_fits_specs(env, timestep, specs=None):
    specs = specs or (env.reward_spec(), env.discount_spec(), env.observation_spec())
    if env.env_type == "sequential" and not env.num_envs:
        specs = tuple(spec[env.current_agent] for spec in specs)
    optree.tree_map(lambda spec, value: spec.validate(value), specs, tuple(timestep[1:]))
    optree.tree_map(lambda spec, value: spec.validate(value), env.extra_spec(), env.extras)

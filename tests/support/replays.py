"""Plays one of our environments beside its raw self, which is driven as its own manual says."""

import numpy as np
import optree

from tests.support.playing import assert_fits_specs, by_agent, episode


def plain(action):
    return int(action) if np.ndim(action) == 0 else np.array(action)


def assert_observes(seen, raw):
    """`raw` may have other containers and dtypes, and a 0-d array for one number."""
    if isinstance(seen, dict):
        for key in seen:
            assert_observes(seen[key], raw[key])
    else:
        optree.tree_map(
            lambda ours, theirs: np.testing.assert_array_equal(
                ours, np.asarray(theirs, ours.dtype)
            ),
            seen,
            raw,
        )


def replay_joint(env, reset, step, seed=0, most=10**6):
    """`reset(seed)` gives observations by agent, and `step(actions)` also rewards and flags.

    Returns the number of steps.
    """
    playing = []
    for count, (timestep, actions) in enumerate(episode(env, seed)):
        if actions is None:
            observations, rewards, terminated, truncated = reset(seed), {}, {}, {}
            playing = list(observations)
        else:
            joint = {agent: plain(action) for agent, action in actions.items()}
            observations, rewards, terminated, truncated = step(joint, playing)
        for agent in playing:
            seen = timestep.observation[agent]
            assert_observes(seen.observation, observations[agent])
            assert timestep.reward[agent] == np.float32(rewards.get(agent, 0))
            assert seen.terminal == bool(terminated.get(agent) or truncated.get(agent))
            assert timestep.discount[agent] == (not terminated.get(agent))
        playing = [each for each in playing if not timestep.observation[each].terminal]
        assert timestep.last() == (not playing)
        if count == most:
            break
    return count


def replay_pettingzoo(env, raw, seed=0, most=10**6):
    def step(actions, playing):
        return raw.step({agent: actions[agent] for agent in playing})[:4]

    return replay_joint(env, lambda seed: raw.reset(seed=seed)[0], step, seed, most)


def replay_lists(env, reset, step, seed=0, most=10**6):
    """For a `step` that takes a list. A finished agent repeats its last action."""
    agents, latest = env.possible_agents, {}

    def named(values):
        listed = isinstance(values, (list, tuple)) or np.ndim(values)
        return dict(zip(agents, values, strict=True)) if listed else dict.fromkeys(agents, values)

    def joint_step(actions, playing):
        latest.update({agent: actions[agent] for agent in playing})
        return map(named, step(list(latest.values()))[:4])

    return replay_joint(env, lambda seed: named(reset(seed)), joint_step, seed, most)


def replay_rllib(env, raw, seed=0):
    """For either form. Returns the raw returns, after comparing ours with them."""
    ours, theirs = (dict.fromkeys(env.possible_agents, 0.0) for _ in range(2))
    observations, _ = raw.reset(seed=seed)
    terminated, truncated, chosen, movers, gone = {}, {}, {}, [], set()

    def finished(agent):
        return any(
            flags.get(key) for flags in (terminated, truncated) for key in (agent, "__all__")
        )

    for timestep, action in episode(env, seed):
        for agent in movers:
            chosen[agent] = plain(action if env.env_type == "sequential" else action[agent])
        if movers and chosen.keys() == {each for each in observations if not finished(each)}:
            observations, rewards, terminated, truncated, _ = raw.step(chosen)
            chosen = {}
            for agent, reward in rewards.items():
                theirs[agent] += reward
        assert_fits_specs(env, timestep)
        movers = []
        for agent, (seen, reward, discount) in by_agent(env, timestep).items():
            ours[agent] += float(reward)
            if agent in gone:
                continue
            assert seen.terminal == finished(agent)
            if agent in observations or not seen.terminal:
                assert_observes(seen.observation, observations[agent])
            if seen.terminal:
                gone.add(agent)
                own = terminated.get(agent) or truncated.get(agent)
                assert discount == (not terminated.get(agent if own else "__all__"))
            else:
                movers.append(agent)
    assert terminated.get("__all__") or truncated.get("__all__")
    assert gone == set(env.possible_agents)
    np.testing.assert_allclose(list(ours.values()), list(theirs.values()), atol=1e-3)
    return theirs

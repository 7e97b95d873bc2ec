"""Random play on a vector, and what its timesteps hold for one agent."""

import numpy as np
import optree
import pytest

import marl_wrappers as mw


def random_actions(venv, timestep, rng):
    if venv.env_type == "sequential":
        space = venv.action_spaces[venv.possible_agents[0]]
        return mw.random_actions(space, timestep.observation.legal_actions, rng)
    return {
        group: mw.random_actions(
            venv.action_spaces[agents[0]], timestep.observation[group].legal_actions, rng
        )
        for group, agents in venv.groups.items()
    }


def of_agent(venv, by_group, agent):
    """One agent's part, for all rows, of something that is by group."""
    group = next(name for name, agents in venv.groups.items() if agent in agents)
    slot = venv.groups[group].index(agent)
    return optree.tree_map(lambda leaf: leaf[:, slot], by_group[group])


def of_row(nest, row):
    return optree.tree_map(lambda leaf: leaf[row], nest)


def assert_close(ours, theirs, tolerance=1e-4):
    for mine, other in zip(optree.tree_leaves(ours), optree.tree_leaves(theirs), strict=True):
        assert np.shape(mine) == np.shape(other)
        np.testing.assert_allclose(
            np.asarray(mine, float), np.asarray(other, float), rtol=tolerance, atol=tolerance
        )


def play(venv, seed, steps):
    """The timesteps of random play, and the actions between them."""
    rng = np.random.default_rng(0)
    timesteps, actions = [venv.reset(seed=seed)], []
    for _ in range(steps):
        actions.append(random_actions(venv, timesteps[-1], rng))
        timesteps.append(venv.step(actions[-1]))
    return timesteps, actions


def assert_refuses_reset_options(env):
    expected = env.reset(seed=3)
    with pytest.raises(ValueError, match=r"\['level'\].*takes none") as caught:
        env.reset(seed=3, options={"level": 2})
    assert caught.value.unknown == ["level"]
    assert_close(env.reset(seed=3), expected, 0)


def assert_same_future(venv, seed, refused_step):
    """A step that is refused must change nothing that follows."""
    expected, actions = play(venv, seed, 3)
    venv.reset(seed=seed)
    refused_step(actions[0])
    for action, timestep in zip(actions, expected[1:], strict=True):
        assert_close(venv.step(action), timestep, 0)

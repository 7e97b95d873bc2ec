"""A backend that declares no observation space gets one from a first reset."""

from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
from cogrid.envs import registry
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import marl_wrappers as mw
from marl_wrappers.testing import check_environment

kitchen = partial(registry.make, "Overcooked-CrampedRoom-V0")
MOVES = spaces.Discrete(2)
VECTOR = spaces.Box(-np.inf, np.inf, (2,), np.float32)


def test_cogrid_equals_its_raw_self():
    raw = kitchen()
    env = mw.make("cogrid.envs.registry:make", environment_id="Overcooked-CrampedRoom-V0")
    seen, _ = raw.reset(seed=3)
    timestep = env.reset(seed=3)
    space = env.observation_spaces[0]
    assert (space.shape, space.dtype) == (seen[0].shape, seen[0].dtype)
    assert not space.is_bounded("below") and not space.is_bounded("above")
    rng = np.random.default_rng(0)
    for _ in range(30):
        actions = {agent: int(rng.integers(raw.action_space(agent).n)) for agent in raw.agents}
        seen, rewards, *_ = raw.step(actions)
        timestep = env.step(actions)
        assert timestep.reward == pytest.approx(rewards)
        for agent in actions:
            assert np.array_equal(timestep.observation[agent].observation, seen[agent])


def test_cogrid_in_a_vector_and_in_the_checks():
    seen = mw.make_vector(kitchen, 2).reset([3, 4]).observation["agent"].observation
    assert np.array_equal(seen[1], list(kitchen().reset(seed=4)[0].values()))
    report = check_environment(kitchen, max_steps=4)
    assert report.passed, str(report)


def view(time):
    """From the second step on, it has another shape."""
    return np.full(2 if time < 2 else 3, time, np.float32)


class Unbased:
    """In PettingZoo's style, without the base class."""

    render_mode = None

    def __init__(self, observe=lambda agent, time: view(time), agents="ab"):
        self.metadata = {}
        self.possible_agents = list(agents)
        self.observe = observe

    def action_space(self, agent):
        return MOVES

    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = ["a", "b"]
        return self.views(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        nothing = dict.fromkeys(self.agents, 0)
        return self.views(), nothing, nothing, nothing, {agent: {} for agent in self.agents}

    def views(self):
        return {agent: self.observe(agent, self.time) for agent in self.agents}


class Zoo(Unbased, pettingzoo.ParallelEnv):
    pass


class ByAgent(Unbased):
    """In RLlib's style."""

    action_space = None

    def __init__(self):
        super().__init__()
        self.action_spaces = dict.fromkeys("ab", MOVES)


class Gym(gymnasium.Env):
    def __init__(self, count=None):
        self.n_agents = count
        self.action_space = MOVES if count is None else spaces.Tuple([MOVES] * count)

    def reset(self, seed=None, options=None):
        self.time = -1
        return self.step(None)[0], {}

    def step(self, action):
        self.time += 1
        seen = view(self.time)
        return seen if self.n_agents is None else [seen] * self.n_agents, 0, False, False, {}


@pytest.mark.parametrize(
    ("factory", "agents"),
    [(Zoo, 2), (Unbased, 2), (ByAgent, 2), (Gym, 1), (partial(Gym, 3), 3)],
)
def test_each_convention_and_a_later_observation_of_another_shape(factory, agents):
    env = mw.make(factory)
    assert list(env.observation_spaces.values()) == [VECTOR] * agents
    actions = dict.fromkeys(env.possible_agents, 0)
    env.reset()
    assert all(
        each.observation.tolist() == [1, 1] for each in env.step(actions).observation.values()
    )
    with pytest.raises(mw.BackendError, match=r"from a first reset.*shape \(2,\), found \(3,\)"):
        env.step(actions)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PettingZoo's converter asks for the spaces
def test_a_turn_based_one_with_a_mask_and_text():
    def observe(agent, time):
        return {"board": (0, view(0)), "note": agent, "action_mask": np.array([0, 1], np.int8)}

    env = mw.wrap(parallel_to_aec(Zoo(observe)))
    seen, mask, _ = env.reset().observation
    assert list(seen) == ["board", "note"] and seen["note"] == "a"
    assert seen["board"][0].dtype == np.float32 and mask.tolist() == [False, True]


def test_an_agent_that_enters_later_gets_the_space_that_the_others_share():
    assert mw.wrap(Zoo(agents="abc")).observation_spaces["c"] == VECTOR
    with pytest.raises(ValueError, match=r"does not tell those of \['c'\]"):
        mw.wrap(Zoo(lambda agent, time: view(2 * (agent == "a")), agents="abc"))


@pytest.mark.parametrize("observation", [[[1], [1, 2]], {1, 2}, {}])
def test_an_observation_without_a_space_is_refused(observation):
    with pytest.raises(ValueError, match="none fits what agent 'a' observes"):
        mw.wrap(Zoo(lambda agent, time: observation))


def test_a_broken_declaration_is_not_taken_for_none():
    class Misspelt(Zoo):
        def observation_space(self, agent):
            return self.spacse[agent]

    with pytest.raises(ValueError, match="spacse"):
        mw.wrap(Misspelt())

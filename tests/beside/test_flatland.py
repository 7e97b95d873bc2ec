"""Flatland's PettingZoo form, with the NumPy 1 that it needs."""

import numpy as np
from flatland.core.env_observation_builder import ObservationBuilder
from flatland.env_generation.env_generator import env_generator
from flatland.ml.pettingzoo.wrappers import PettingzooFlatland
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.replays import replay_pettingzoo


class TrainStates(ObservationBuilder):
    """Flatland's own builders with spaces would need Ray."""

    def reset(self, env):
        self.env = env

    def get(self, handle=0):
        return np.float32([train.state.value for train in self.env.agents] + [handle])

    def get_observation_space(self, handle=0):
        return spaces.Box(0, 10, (4,))


def railway():
    rail_env, *_ = env_generator(n_agents=3, seed=1, obs_builder_object=TrainStates())
    return PettingzooFlatland(rail_env).parallel_env()


def test_it_matches_its_raw_self():
    assert replay_pettingzoo(mw.wrap(railway()), railway(), seed=2) > 20

"""A PettingZoo environment that does no work, so that all the time measured is overhead."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class NullEnv(ParallelEnv):
    """32 floats (or an image) and `Discrete(5)` for each agent, and 100 steps an episode."""

    render_mode = None

    def __init__(self, agents: int = 8, image: bool = False, scores: bool = False) -> None:
        self._scores = scores
        self.metadata = {"name": "null", "render_modes": []}
        self.possible_agents = [f"agent_{index}" for index in range(agents)]
        self._observation_space = (
            spaces.Box(0, 255, (84, 84, 3), np.uint8) if image else spaces.Box(-1, 1, (32,), seed=0)
        )
        self._action_space = spaces.Discrete(5)
        self._observations = {a: self._observation_space.sample() for a in self.possible_agents}

    def observation_space(self, agent):
        return self._observation_space

    def action_space(self, agent):
        return self._action_space

    def reset(self, seed=None, options=None):
        self.agents, self._steps = list(self.possible_agents), 0
        return dict(self._observations), {agent: {} for agent in self.agents}

    def step(self, actions):
        agents = self.agents
        self._steps += 1
        over = self._steps == 100
        if over:
            self.agents = []
        return (
            dict(self._observations),
            dict.fromkeys(agents, 1.0),
            dict.fromkeys(agents, False),
            dict.fromkeys(agents, over),
            {a: {"score": 1.0} for a in agents} if self._scores else {a: {} for a in agents},
        )

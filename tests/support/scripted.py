"""PettingZoo environments that act out a random script of turns, births, deaths and truncation.

Like real ones they reuse their arrays and dicts, and draw fresh entropy when reset without a seed.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

AGENTS = ["red_0", "blue_0", "red_1", "blue_1", "red_2"]


class Script:
    render_mode = "rgb_array"

    def __init__(self, masks="observation", nested=False, unequal=False, lives=None):
        """`lives` is `{agent: (birth, end, truncated)}`; by default each episode draws its own."""
        self.metadata = {"name": "scripted", "render_modes": ["rgb_array"]}
        self.possible_agents = list(lives or AGENTS)
        self.masks, self.nested, self.unequal, self.fixed_lives = masks, nested, unequal, lives
        self.state_space = spaces.Box(0, 1000, (2,), np.float32)
        self.buffers = {a: np.zeros(self.width(a), np.float32) for a in self.possible_agents}
        self.steps_taken = self.closes = 0

    def width(self, agent):
        return 2 if self.unequal and str(agent).startswith("blue") else 4

    def observation_space(self, agent):
        space = spaces.Box(1, 9, (self.width(agent),), np.float32)
        if self.nested:
            parts = spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)])
            space = spaces.Dict({"vector": space, "parts": parts})
        if self.masks == "observation":
            mask = spaces.MultiBinary(self.width(agent))
            space = spaces.Dict({"observation": space, "action_mask": mask})
        return space

    def action_space(self, agent):
        return spaces.Discrete(self.width(agent))

    def begin(self, seed, options):
        self.rng, self.time, self.options = np.random.default_rng(seed), 0, options
        self.lives = self.fixed_lives
        if self.lives is None:
            # The first agent lives through every birth, so the game never runs empty too early.
            births = [0, *self.rng.choice([0, 0, 1, 2, 3], len(AGENTS) - 1)]
            ends = [birth + self.rng.integers(1, 7) for birth in births]
            ends[0] += 3
            truncated = self.rng.random(len(AGENTS)) < 0.5
            self.lives = dict(zip(AGENTS, zip(births, ends, truncated, strict=True), strict=True))
        self.agents = [agent for agent, life in self.lives.items() if life[0] == 0]
        self.returns = dict.fromkeys(self.possible_agents, 0.0)
        self.seen, self.legal, self.infos = {}, {}, {}
        for agent in self.agents:
            self.redraw(agent, 0)

    def redraw(self, agent, action):
        vector = self.buffers[agent]
        vector[:] = self.rng.uniform(1, 9, len(vector))
        vector[0] = 1 + action
        self.legal[agent] = (self.rng.random(len(vector)) < 0.5).astype(np.int8)
        self.legal[agent][self.rng.integers(len(vector))] = 1
        parts = (int(self.rng.integers(1, 4)), self.rng.integers(0, 2, 2))
        self.seen[agent] = {"vector": vector, "parts": parts} if self.nested else vector
        info = self.infos.setdefault(agent, {})
        info["time"] = self.time
        if self.masks == "info":
            info["action_mask"] = self.legal[agent]

    def observe(self, agent):
        if self.masks == "observation":
            return {"observation": self.seen[agent], "action_mask": self.legal[agent]}
        return self.seen[agent]

    def advance(self, actions):
        """Moves time on. Returns rewards, terminations and truncations of everyone concerned."""
        for agent, action in actions.items():
            assert type(action) is int
            assert not self.masks or self.legal[agent][action], "a masked move reached the backend"
        self.time += 1
        self.steps_taken += 1
        self.agents += [agent for agent, life in self.lives.items() if life[0] == self.time]
        rewards, terminations, truncations = {}, {}, {}
        for agent in self.agents:
            self.redraw(agent, actions.get(agent, 0))
            rewards[agent] = int(self.rng.integers(-2, 3)) / 2
            self.returns[agent] += rewards[agent]
            _, end, truncated = self.lives[agent]
            terminations[agent] = bool(self.time == end and not truncated)
            truncations[agent] = bool(self.time == end and truncated)
        return rewards, terminations, truncations

    def state(self):
        return np.array([self.time, len(self.seen)])

    def render(self):
        return np.full((4, 4, 3), self.time, np.uint8)

    def close(self):
        self.closes += 1


class ScriptedParallel(Script, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed, options)
        return {agent: self.observe(agent) for agent in self.agents}, self.infos

    def step(self, actions):
        assert set(actions) == set(self.agents)
        rewards, terminations, truncations = self.advance(actions)
        observations = {agent: self.observe(agent) for agent in self.agents}
        self.agents[:] = [a for a in self.agents if not (terminations[a] or truncations[a])]
        return observations, rewards, terminations, truncations, self.infos


class ScriptedAEC(Script, AECEnv):
    """Any agent may move next, even the same one again, and every move may pay everyone."""

    def reset(self, seed=None, options=None):
        self.begin(seed, options)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict(self.rewards)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict(self.terminations)
        self.select()

    def select(self):
        done = [a for a in self.agents if self.terminations[a] or self.truncations[a]]
        choices = done or self.agents
        if choices:
            self.agent_selection = choices[self.rng.integers(len(choices))]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
        else:
            self._cumulative_rewards[agent] = 0.0
            self.rewards, self.terminations, self.truncations = self.advance({agent: action})
            for each, reward in self.rewards.items():
                self._cumulative_rewards[each] = self._cumulative_rewards.get(each, 0.0) + reward
        self.select()


FORMS = {"parallel": ScriptedParallel, "sequential": ScriptedAEC}


class Fixed(ParallelEnv):
    """Two agents with the given spaces, who see samples. It records the actions that it gets."""

    render_mode = None

    def __init__(self, observation_space=None, action_space=None, mask=None, length=5):
        self.metadata = {"name": "fixed"}
        self.possible_agents = ["agent_0", "agent_1"]
        self.spaces = (
            observation_space or spaces.Box(0, 1, (2,)),
            action_space or spaces.Discrete(5),
        )
        self.mask, self.length, self.received = mask, length, []

    def _space(self, which, agent):
        space = self.spaces[which]
        return space[self.possible_agents.index(agent)] if isinstance(space, list) else space

    def observation_space(self, agent):
        return self._space(0, agent)

    def action_space(self, agent):
        return self._space(1, agent)

    def observe(self, agent):
        return self.observation_space(agent).sample()

    def reward(self, agent):
        return 1

    def _report(self):
        info = {} if self.mask is None else {"action_mask": self.mask}
        return {a: self.observe(a) for a in self.agents}, dict.fromkeys(self.agents, info)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        for agent in self.agents:
            self.observation_space(agent).seed(seed)
        return self._report()

    def step(self, actions):
        self.received.append(actions)
        self.time += 1
        observations, infos = self._report()
        agents, over = self.agents, self.time == self.length
        self.agents = [] if over else agents
        flags = dict.fromkeys(agents, False), dict.fromkeys(agents, over)
        return observations, {agent: self.reward(agent) for agent in agents}, *flags, infos

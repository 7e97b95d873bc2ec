"""Sound environments of every kind, which `broken.py` breaks in one way each."""

import copy

import dm_env
import gymnasium
import numpy as np
from dm_env import specs
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import marl_wrappers as mw


def unit_box(size):
    return spaces.Box(0, 1, (size,), np.float32)


class Spaces:
    """Three agents with three actions, and a mask in the observation."""

    render_mode = None

    def __init__(self):
        self.possible_agents = ["player_0", "player_1", "player_2"]
        parts = {"observation": unit_box(3), "action_mask": spaces.Box(0, 1, (3,), np.int8)}
        self.seen_spaces = {agent: spaces.Dict(parts) for agent in self.possible_agents}
        self.move_spaces = {agent: spaces.Discrete(3) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.seen_spaces[agent]

    def action_space(self, agent):
        return self.move_spaces[agent]

    def observe(self, agent):
        return {"observation": self.view(agent), "action_mask": self.mask(agent)}

    def render(self):
        return None

    def close(self):
        pass


class Race(Spaces, ParallelEnv):
    """Each runs 0, 1 or 2 places a step, never 2 in a strong wind, until the goal or time's up."""

    metadata = {"name": "race"}  # noqa: RUF012
    state_space = unit_box(3)
    goal, max_cycles = 8, 12

    def reset(self, seed=None, options=None):
        self.seed_generator(seed)
        self.agents = list(self.possible_agents)
        self.places, self.time, self.wind = dict.fromkeys(self.agents, 0), 0, self.rng.random()
        return {a: self.observe(a) for a in self.agents}, {a: {} for a in self.agents}

    def seed_generator(self, seed):
        self.rng = np.random.default_rng(seed)

    def view(self, agent):
        return np.array([self.places[agent] / 10, self.time / 12, self.wind], np.float32)

    def mask(self, agent):
        return np.array([1, 1, self.wind < 0.7], np.int8)

    def state(self):
        return np.array(list(self.places.values()), np.float32) / 10

    def run(self, agent, action):
        self.places[agent] += int(action)
        return float(action)

    def step(self, actions):
        acted = list(self.agents)
        rewards = {agent: self.run(agent, actions[agent]) for agent in acted}
        self.time, self.wind = self.time + 1, self.rng.random()
        home = {agent: self.places[agent] >= self.goal for agent in acted}
        late = {agent: self.time >= self.max_cycles and not home[agent] for agent in acted}
        self.agents = [agent for agent in acted if not (home[agent] or late[agent])]
        observations = {agent: self.observe(agent) for agent in acted}
        self.amend(observations, rewards, home, late)
        return observations, rewards, home, late, {agent: {} for agent in observations}

    def amend(self, observations, rewards, terminations, truncations):
        pass


class Sticks(Spaces, AECEnv):
    """Players take 1 to 3 sticks in turn. Who takes a pile's last one pays the rest and is out."""

    metadata = {"name": "sticks", "constant_sum": 0}  # noqa: RUF012

    def reset(self, seed=None, options=None):
        self.seed_generator(seed)
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection, self._skip_agent_selection = self.agents[0], None
        self.pile, self.moves = self.new_pile(), 0

    def seed_generator(self, seed):
        self.rng = np.random.default_rng(seed)

    def new_pile(self):
        return int(self.rng.integers(5, 11))

    def view(self, agent):
        return np.array([self.pile / 10, len(self.agents) / 3, self.moves / 20], np.float32)

    def mask(self, agent):
        return (np.arange(3) < self.pile).astype(np.int8)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self.retire(action)
            return
        self.collect(mover)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self.take(int(action) + 1)
        self.moves += 1
        others = [agent for agent in self.agents if agent != mover]
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
        if self.pile == 0:
            self.rewards = self.payments(mover, others)
            self.terminations |= dict.fromkeys([mover] if others[1:] else self.agents, True)
            self.pile = self.new_pile()
        self._accumulate_rewards()
        self._deads_step_first()

    def retire(self, action):
        self._was_dead_step(action)

    def collect(self, mover):
        self._cumulative_rewards[mover] = 0.0

    def take(self, count):
        if count > self.pile:
            raise ValueError(f"cannot take {count} of {self.pile}")
        self.pile -= count

    def payments(self, loser, others):
        return {loser: -1.0} | dict.fromkeys(others, 1 / len(others))


class Drift(gymnasium.Env):
    """Two boats with a rudder each, as tuples with an entry per agent."""

    def __init__(self):
        self.observation_space = spaces.Tuple([unit_box(1), unit_box(1)])
        self.action_space = spaces.Tuple([unit_box(1), unit_box(1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.places, self.time = self.np_random.random((2, 1), np.float32), 0
        return tuple(self.places), {}

    def step(self, action):
        self.places, self.time = (self.places + np.array(action)) / 2, self.time + 1
        return tuple(self.places), self.places[:, 0].tolist(), False, self.time == 10, {}


class Auction(mw.ParallelAdapter):
    """Two bid for five lots. Like many adapters, it reuses its array."""

    def __init__(self):
        bidders = ["left", "right"]
        super().__init__(
            dict.fromkeys(bidders, unit_box(1)), dict.fromkeys(bidders, spaces.Discrete(3))
        )
        self.worth = np.zeros(1, np.float32)

    def reset(self, seed, options):
        self.rng, self.lots = np.random.default_rng(seed), 5
        return mw.JointStep(self.show())

    def show(self):
        self.worth[0] = self.rng.random()
        return dict.fromkeys(self.observation_spaces, self.worth)

    def step(self, actions):
        self.lots -= 1
        rewards = {max(actions, key=actions.get): float(self.worth[0])}
        return mw.JointStep(self.show(), rewards, dict.fromkeys(actions, self.lots == 0))


class Countdown(mw.SequentialAdapter):
    """Two count down by 1 or 2, and who reaches zero wins. A third leaves after one move."""

    metadata = {"constant_sum": 1}  # noqa: RUF012

    def __init__(self):
        players = ["guest", "first", "second"]
        super().__init__(
            dict.fromkeys(players, spaces.Discrete(12)), dict.fromkeys(players, spaces.Discrete(2))
        )

    def reset(self, seed, options):
        self.count, self.mover = int(np.random.default_rng(seed).integers(8, 12)), "guest"
        return mw.Turn("guest")

    def step(self, action):
        self.count -= action + 1
        mover, self.mover = self.mover, "second" if self.mover == "first" else "first"
        if self.count == 0:
            return mw.Turn(None, {mover: 1})
        return mw.Turn(self.mover, exits=[mw.Exit(mover, self.count)] if mover == "guest" else [])

    def observe(self, agent):
        return self.count, [True, self.count > 1]


class SavedAuction(Auction):
    def snapshot(self):
        return copy.deepcopy((self.rng, self.lots, self.worth))

    def restore(self, snapshot, seed):
        self.rng, self.lots, self.worth = copy.deepcopy(snapshot)


class Relay(gymnasium.Env):
    """RLlib's convention. Two carry a load in turn, and nobody acts on every third step."""

    def __init__(self):
        self.agents = self.possible_agents = ["first", "second"]
        self.observation_spaces = dict.fromkeys(self.agents, unit_box(1))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.load, self.time = self.np_random.random() / 2, 0
        return {"first": self.view()}, {}

    def view(self):
        return np.float32([self.load])

    def step(self, actions):
        self.load, self.time = self.load + sum(actions.values()) / 20, self.time + 1
        over = self.time == 7
        observed = self.agents if over else self.agents[self.time % 3 :][:1]
        seen = {agent: self.view() for agent in observed}
        return seen, dict.fromkeys(actions, 1.0), {"__all__": False}, {"__all__": over}, {}


class Siege:
    """SMAC's convention, which is seeded when it is made and declares no dtype."""

    def __init__(self):
        self.rng = np.random.default_rng()

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 2, "obs_shape": 1, "state_shape": 1, "episode_limit": 6}

    def reset(self):
        self.wall, self.time = self.rng.random(), 0

    def get_obs(self):
        return [self.get_state(), self.get_state()]

    def get_state(self):
        return np.array([self.wall])

    def get_avail_actions(self):
        return [[1, 1], [1, 1]]

    def step(self, actions):
        self.wall, self.time = self.wall - sum(actions) / 10, self.time + 1
        return 1.0, self.time == 6, {}

    def close(self):
        raise NotImplementedError


class Slope(dm_env.Environment):
    """dm_env's convention, which is seeded when it is made."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def observation_spec(self):
        return specs.Array((1,), np.float64)

    def action_spec(self):
        return specs.DiscreteArray(2)

    def reset(self):
        self.height, self.time = self.rng.random(1), 0
        return dm_env.restart(self.height)

    def climb(self, action):
        self.height = self.height + action

    def step(self, action):
        self.climb(action)
        self.time += 1
        return (dm_env.truncation if self.time == 5 else dm_env.transition)(1.0, self.height)


class Climb(mw.BatchedParallelAdapter):
    """In each row two climb from the ground, in a wind that the seed sets, until one is up."""

    def __init__(self):
        self.agents = ["left", "right"]
        seen = spaces.Box(0, 9, (2,), np.float32)
        super().__init__(
            dict.fromkeys(self.agents, seen), dict.fromkeys(self.agents, spaces.Discrete(2))
        )

    def allocate(self, num_envs):
        self.heights, self.winds = np.zeros((num_envs, 2)), np.zeros(num_envs)
        self.over = np.zeros(num_envs, bool)

    def reset(self, rows, seeds, options):
        self.heights[rows], self.winds[rows] = 0, seeds[rows] % 97 / 97

    def step(self, actions, rows):
        self.heights[rows] += np.stack(list(actions.values()), 1)[rows]
        self.over = self.heights.max(1) >= 3

    def report(self):
        views = (np.float32([height, self.winds]).T for height in self.heights.T)
        return mw.BatchedStep(dict(zip(self.agents, views, strict=True)), 1.0, self.over)

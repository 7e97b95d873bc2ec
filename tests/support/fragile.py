"""One small game in three forms, whose worker can be told to fail."""

import copy
import os
import signal

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marl_wrappers as mw

AGENTS = ["agent_0", "agent_1"]
SALTS = 2**22
SEEN = spaces.Box(0, SALTS, (3,), np.float32)
CHOICES = spaces.Discrete(3)
_FAULT = "FRAGILE_FAULT"


class Rules:
    """An episode shows its seed as a `salt`, which also gives it a length of 1 to 6 moves."""

    def __init__(self, seed):
        self.salt = int(seed or 0) % SALTS
        self.length = 1 + self.salt % 6
        self.time = self.total = 0

    def move(self, amount):
        self.time += 1
        self.total += int(amount)

    def seen(self):
        return self.salt, self.time, self.total

    @property
    def over(self):
        return self.time >= self.length


class Fragile:
    """A move pays `level + bonus`. Only the first reset creates `bonus`."""

    level = 1

    def pid(self):
        return os.getpid()

    def arm(self, methods):
        """The next of these calls in this process raises. No snapshot holds that."""
        os.environ[_FAULT] = methods

    def enter(self, method):
        if method in os.environ.get(_FAULT, ""):
            raise OSError(f"{method} failed")
        vars(self).setdefault("bonus", 0)


class Copied(Fragile, ParallelEnv):
    """A snapshot copies it whole, so a restore takes back `set_attr`."""

    possible_agents = AGENTS
    render_mode = "rgb_array"

    def __init__(self):
        self.metadata = {"name": "copied"}

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return CHOICES

    def reset(self, seed=None, options=None):
        self.enter("reset")
        self.rules, self.agents = Rules(seed), list(AGENTS)
        return self._report()

    def step(self, actions):
        self.enter("step")
        self.rules.move(sum(actions.values()))
        self.agents = [] if self.rules.over else self.agents
        seen, infos = self._report()
        values = self.level + self.bonus, self.rules.over, False
        return seen, *(dict.fromkeys(AGENTS, value) for value in values), infos

    def render(self):
        return np.full((2, 2, 3), 1 + self.rules.time, np.uint8)

    def _report(self):
        seen = np.array(self.rules.seen(), np.float32)
        return dict.fromkeys(AGENTS, seen), {a: {"salt": self.rules.salt} for a in AGENTS}


class OwnSnapshots(Fragile):
    """A snapshot holds only the position, so a restore leaves what `set_attr` has set."""

    def __init__(self):
        super().__init__(dict.fromkeys(AGENTS, SEEN), dict.fromkeys(AGENTS, CHOICES))

    def snapshot(self):
        return copy.deepcopy(self.rules)

    def restore(self, snapshot, seed):
        self.rules = copy.deepcopy(snapshot)


class Turns(OwnSnapshots, mw.SequentialAdapter):
    def reset(self, seed, options):
        self.enter("reset")
        self.rules = Rules(seed)
        return mw.Turn(AGENTS[0], entries=AGENTS)

    def step(self, action):
        self.enter("step")
        self.rules.move(action)
        pay = self.level + self.bonus
        if self.rules.over:
            exits = [mw.Exit(agent, self.observe(agent)[0], pay, False) for agent in AGENTS]
            return mw.Turn(None, exits=exits)
        return mw.Turn(AGENTS[self.rules.time % 2], dict.fromkeys(AGENTS, pay))

    def observe(self, agent):
        return np.array(self.rules.seen(), np.float32), None

    def infos(self):
        return {agent: {"salt": self.rules.salt} for agent in AGENTS}


class Restless(OwnSnapshots, mw.BatchedParallelAdapter):
    """Every step moves every row."""

    holds_rows_still = False

    def allocate(self, num_envs):
        self.rules = [None] * num_envs

    def reset(self, rows, seeds, options):
        self.enter("reset")
        for row in np.flatnonzero(rows):
            self.rules[row] = Rules(seeds[row])

    def step(self, actions, rows):
        self.enter("step")
        for rules, amount in zip(self.rules, sum(actions.values()), strict=True):
            rules.move(amount)

    def report(self):
        seen = np.array([rules.seen() for rules in self.rules], np.float32)
        over = [rules.over for rules in self.rules]
        pay = np.full(len(over), self.level + self.bonus)
        return mw.BatchedStep(dict.fromkeys(AGENTS, seen), pay, over)

    def infos(self):
        return {agent: {"salt": np.array([each.salt for each in self.rules])} for agent in AGENTS}


def kill(pid):
    """Returns when the worker is dead, and leaves it to the vector to find that out."""
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

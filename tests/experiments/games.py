"""A small game and some executors, as a user would write them. Runs name them by module."""

import collections
import functools
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import marl_wrappers as mw

MOVES = [0]
Moment = collections.namedtuple("Moment", ["total", "phase"])


class Guess(ParallelEnv):
    """Each agent earns `prize` for repeating the digit that it sees.

    `SIGNAL_AT="SIGKILL 7"` sends that signal on the process's seventh move. `HANG_AT` likewise
    touches the file `hanging` and then waits.
    """

    def __init__(self, prize=1.0, length=3, digits=2, name="walker", render_mode=None, extra=None):
        self.possible_agents = [f"{name}_0", f"{name}_1"]
        self.metadata, self.render_mode = {}, render_mode
        self.prize, self.length, self.digits, self.extra = prize, length, digits, extra

    def observation_space(self, agent):
        return spaces.Box(0, self.digits, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(self.digits)

    def reset(self, seed=None, options=None):
        self.rng, self.time = np.random.default_rng(seed), 0
        self.agents = list(self.possible_agents)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        MOVES[0] += 1
        name, _, move = os.environ.get("SIGNAL_AT", "").partition(" ")
        if move == str(MOVES[0]):
            os.kill(os.getpid(), getattr(signal, name))
        if os.environ.get("HANG_AT") == str(MOVES[0]):
            Path("hanging").touch()
            time.sleep(200)
        self.time += 1
        rewards = {agent: self.prize * (actions[agent] == self.shown) for agent in self.agents}
        done = dict.fromkeys(self.agents, self.time >= self.length)
        result = self._observe(), rewards, done, dict.fromkeys(done, False), {a: {} for a in done}
        self.agents = [] if self.time >= self.length else self.agents
        return result

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((15, 21, 3), (self.time * 60 % 256, 100, 200), np.uint8)
        return None

    def _observe(self):
        self.shown = self.rng.integers(self.digits)
        return {agent: np.array([self.shown], np.float32) for agent in self.agents}


class Blind(Guess):
    def render(self):
        return None


class Cinema(Guess):
    def render(self):
        return np.full((300, 400, 3), self.time % 256, np.uint8)


class Grey(Guess):
    def render(self):
        return np.full((4, 6, self.extra), 50 * self.time, np.uint8)


class Named(Guess):
    def __init__(self, names):
        super().__init__()
        self.possible_agents = list(names)


def hyphenated(**config):
    return Guess(length=config.get("episode-length", 3))


class Balanced(Guess):
    def __init__(self):
        super().__init__(prize=0)
        self.metadata = {"constant_sum": 0}


class Unseeded(Guess):
    def reset(self, seed=None, options=None):
        print("noise on standard output")
        self.digits = 1000
        return super().reset()


class Perfect(mw.Executor):
    """Always right. It reports the calls that it gets, and what it knows of its environment."""

    def __init__(self, env, note="", fail=False):
        self.env, self.note, self.fail = env, note, fail
        self.calls = dict.fromkeys(("selected", "observed", "updated"), 0)

    def select_action(self, agent, observation):
        if self.fail:
            raise RuntimeError("out of ideas")
        self.calls["selected"] += 1
        return self.env.environment.shown

    def observe(self, actions, next_timestep, next_extras):
        self.calls["observed"] += 1

    def update(self):
        self.calls["updated"] += 1

    def get_metrics(self):
        seen = sum(float(v) for k, v in self.env.state_dict().items() if k.endswith("count"))
        extra = repr(self.env.environment.extra)
        return {**self.calls, "seen": seen, "note": self.note, "extra": extra, "steps": -1}


class Tensor:
    shape = ()

    def item(self):
        return 0.25


class Reporter(Perfect):
    def get_metrics(self):
        return {"-loss": Tensor(), "\ud800": 1}


class Habit:
    """Its play depends on all that went before, and on both global generators."""

    def __init__(self, seed):
        self.rng, self.total = random.Random(seed), 0

    def select_action(self, agent, observation):
        self.total += self.rng.randrange(5) + random.randrange(5) + np.random.randint(5)  # noqa: NPY002
        return self.total % 2

    def get_metrics(self):
        return {"total": self.total}


class Locked(Habit):
    def __init__(self, seed):
        super().__init__(seed)
        self.lock = threading.Lock()


class Nested(Locked):
    def state_dict(self):
        return {"rng": self.rng.getstate(), "totals": {"all": self.total}}

    def load_state_dict(self, state):
        self.rng.setstate(state["rng"])
        self.total = state["totals"]["all"]


def random_policies(env, seed):
    """It has no `state_dict`, so a checkpoint pickles all of it."""
    return mw.PolicyExecutor(env, seed=seed)


class Counting(mw.Policy):
    """Bets on every third of its calls, and on an agent's second decision of an episode."""

    def __init__(self):
        self.calls = 0

    def initial_memory(self):
        return np.int64(0)

    def act(self, seen, context):
        self.calls += 1
        bets = (context.memory == 1) | (self.calls % 3 == 0)
        return mw.Decision(bets.astype(np.int64), memory=context.memory + 1)


def remembering_policies(env, seed):
    """The first agent has memory, and the second plays at random."""
    first, second = env.possible_agents
    names = {first: "counting", second: "random"}
    return mw.PolicyExecutor(env, {"counting": Counting(), "random": None}, names.get, seed)


class PaidByLength(mw.RewardWrapper):
    @functools.cached_property
    def length(self):
        return self.environment.length

    def transform(self, reward, block):
        return reward * self.length


class Keeper:
    """Has a state with every kind of value that is stored without pickle, and plays by it."""

    def __init__(self, seed):
        self.state = {
            "generators": (random.Random(seed), np.random.default_rng(seed)),
            "legacy": np.random.RandomState(seed),
            "recent": collections.deque([b"\0"], maxlen=3),
            "visits": collections.defaultdict(int),
            "layers": collections.OrderedDict(weight=np.ones((2, 3), order="F")),
            "moment": Moment(np.float32(0), 1j),
            7: [None, True, "text", {1}, frozenset([2]), mw.OLT(0, 1, 2)],
        }

    def select_action(self, agent, observation):
        state = self.state
        first, second = state["generators"]
        drawn = first.randrange(9) + int(second.integers(9)) + state["legacy"].randint(9)
        state["recent"].append(bytes([drawn]))
        state["visits"][agent, drawn % 2] += 1
        state["layers"]["weight"][1] += drawn
        state["moment"] = Moment(state["moment"].total + np.float32(drawn), state["moment"].phase)
        return (drawn + int(observation.observation[0] > 0)) % 2

    def get_metrics(self):
        state = self.state
        return {
            "recent": b"".join(state["recent"]).hex(),
            "visits": max(state["visits"].values(), default=0),
            "weight": state["layers"]["weight"][1, 2],
            "total": state["moment"].total,
            "phase of the moment": state["moment"].phase.imag,
            "kinds": " ".join(type(each).__name__ for each in state[7]),
        }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Threshold:
    """Its play depends on how its observations are scaled. It has no `state_dict`."""

    def __init__(self):
        self.levels = [-0.9, 0.9, 1.1, -1.1]

    def select_action(self, agent, observation):
        self.levels.append(self.levels.pop(0))
        return int(observation.observation[0] > self.levels[0])


class Scored(Guess):
    """Each agent's info has its total so far. Only the first agent has `first`."""

    def step(self, actions):
        *outcome, _ = super().step(actions)
        earlier = self.totals if self.time > 1 else dict.fromkeys(actions, 0)
        self.totals = {agent: earlier[agent] + outcome[1][agent] for agent in actions}
        infos = {agent: {"total": total} for agent, total in self.totals.items()}
        infos[self.possible_agents[0]]["first"] = True
        return *outcome, infos


class Student(mw.Policy):
    """A learner that guesses at random for `slow` batches, and is right from then on.

    It adds up its batches, and notes the calls that it gets.
    """

    worker_options = {"rollout_fragment_length": 12}  # noqa: RUF012

    def __init__(self, env, seed, slow: int = 2):
        self.slow, self.rng = slow, np.random.default_rng(seed)
        self.batches, self.phase, self.calls = 0, None, collections.Counter()

    def set_phase(self, phase):
        self.phase = phase

    def act(self, seen, context):
        self.calls[f"acted in {self.phase}"] += 1
        if self.batches < self.slow:
            return self.rng.integers(2, size=len(seen.terminal))
        return (seen.observation[:, 0] > 0).astype(np.int64)

    def learn(self, batch):
        self.calls[f"learned in {self.phase}"] += 1
        self.batches += 1
        return {"batches": self.batches, "paid": batch["default"]["reward"].sum(), "steps": -1}

    def state_dict(self):
        return {"batches": self.batches, "rng": self.rng}

    def load_state_dict(self, state):
        self.batches, self.rng = state["batches"], state["rng"]

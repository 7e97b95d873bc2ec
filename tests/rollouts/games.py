"""Small environments whose every value can be worked out by hand."""

import numpy as np
from gymnasium import spaces

import marl_wrappers as mw

SPREAD = "pettingzoo:mpe/simple_spread-v4"
TIC_TAC_TOE = "openspiel:tic_tac_toe"
BOX = spaces.Box(0, 1e6, (2,))
FIVE = spaces.Discrete(5)


def first_legal(seen):
    return seen.legal_actions.argmax(-1)


def always(action):
    return lambda seen: np.full(len(seen.terminal), action)


class Clock(mw.ParallelAdapter):
    """Agent n sees (time, n), and earns the new time plus a tenth of its action.

    `lives` gives some agents a (birth, death). `on_step` is called before each step.
    """

    def __init__(self, agents=4, length=10, lives=None, truncate=False, on_step=None):
        self.names = [f"agent_{n}" for n in range(agents)]
        super().__init__(dict.fromkeys(self.names, BOX), dict.fromkeys(self.names, FIVE))
        self.lives = [(lives or {}).get(n, (0, length)) for n in range(agents)]
        self.truncate, self.on_step, self.closed = truncate, on_step, False

    def reset(self, seed, options):
        self.time = 0
        return self._report({})

    def step(self, actions):
        if self.on_step:
            self.on_step()
        self.time += 1
        return self._report(actions)

    def _report(self, actions):
        time, lives = self.time, list(zip(self.names, self.lives, strict=True))
        seen = {a: [time, n] for n, (a, life) in enumerate(lives) if life[0] <= time <= life[1]}
        rewards = {agent: time + action / 10 for agent, action in actions.items()}
        ended = {agent: life[1] == time for agent, life in lives}
        return mw.JointStep(seen, rewards, *(({}, ended) if self.truncate else (ended, {})))

    def close(self):
        self.closed = True


class Phoenix(mw.SequentialAdapter):
    """One agent, which earns 1 a move, is truncated after two and plays three more anew."""

    def __init__(self):
        super().__init__({"bird": BOX}, {"bird": FIVE})

    def reset(self, seed, options):
        self.time = 0
        return mw.Turn("bird")

    def step(self, action):
        self.time += 1
        if self.time == 2:
            return mw.Turn("bird", {"bird": 10}, exits=[mw.Exit("bird", [99, 0], 1, True)])
        return mw.Turn("bird" if self.time < 5 else None, {"bird": 1})

    def observe(self, agent):
        return [self.time, 0], None


class Nested(mw.ParallelAdapter):
    """Nested observations with text, and actions that are a pair ending in a dict."""

    TEXT = 'naïve\x00, "quoted"\n\U0001f600\x00'

    def __init__(self):
        seen = spaces.Dict({"say": spaces.Text(99), "pair": spaces.Tuple([FIVE, BOX])})
        parts = {"aim": spaces.Box(-1, 1, (2,)), "keys": spaces.MultiDiscrete([2, 3])}
        act = spaces.Tuple([FIVE, spaces.Dict(parts)])
        super().__init__(dict.fromkeys("ab", seen), dict.fromkeys("ab", act))

    def reset(self, seed, options):
        self.time = 0
        return mw.JointStep(self._seen("ab"))

    def step(self, actions):
        self.time += 1
        rewards = {agent: action[0] for agent, action in actions.items()}
        return mw.JointStep(self._seen(actions), rewards, {"a": self.time > 1, "b": self.time > 2})

    def _seen(self, agents):
        return {a: {"say": self.TEXT * self.time, "pair": (self.time, [1, 2])} for a in agents}


class Simulator(mw.ExternalMultiAgentEnv):
    """Runs a function of itself."""

    def __init__(self, script, agents="abcd", observation_space=BOX, **options):
        super().__init__(observation_space, FIVE, list(agents), **options)
        self.script = script

    def run(self):
        self.script(self)


def play_clock(env, length=10):
    """The episodes of `Clock`, without end."""
    while True:
        episode = env.start_episode()
        for time in range(length):
            actions = env.get_action(episode, clock_faces(env, time))
            env.log_returns(episode, {a: time + 1 + action / 10 for a, action in actions.items()})
        env.end_episode(episode, clock_faces(env, length))


def clock_faces(env, time):
    return {agent: [time, n] for n, agent in enumerate(env.possible_agents)}

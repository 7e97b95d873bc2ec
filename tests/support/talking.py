"""Games whose actions are text, and texts that are easy to damage."""

import numpy as np
from gymnasium import spaces

import marl_wrappers as mw

AGENTS = ["a_0", "a_1"]
TEXT = spaces.Text(2**21, min_length=0)
MEGABYTE = "x" * 2**20
AWKWARD = ["", "two\r\nlines\n", "ends in NUL\0\0", "\0", "🎲 ünï", "\ud83d", " =1+1 ", MEGABYTE]


class Echo(mw.ParallelAdapter):
    """Each agent observes what it has just said, and earns its length. An episode has 3 steps."""

    def __init__(self, space=TEXT):
        super().__init__(dict.fromkeys(AGENTS, TEXT), dict.fromkeys(AGENTS, space))
        self.heard = []

    def reset(self, seed, options):
        self.time = 0
        return mw.JointStep(dict.fromkeys(AGENTS, "start"))

    def step(self, actions):
        self.time += 1
        self.heard.append(actions)
        said = {a: act["say"] if isinstance(act, dict) else act for a, act in actions.items()}
        assert all(type(text) is str for text in said.values())
        lengths = {agent: len(text) for agent, text in said.items()}
        return mw.JointStep(said, lengths, dict.fromkeys(AGENTS, self.time == 3))

    def snapshot(self):
        return self.time

    def restore(self, snapshot, seed):
        self.time = snapshot


def texts(*shape, start=0):
    """Nested lists of this shape, which go through `AWKWARD`."""
    places = (start + np.arange(np.prod(shape))) % len(AWKWARD)
    return np.array(AWKWARD, object)[places].reshape(shape).tolist()

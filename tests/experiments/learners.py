"""Learners of other shapes than `games.Student`, some of them faulty."""

import gc
import sys

import numpy as np

import marl_wrappers as mw
from tests.experiments.games import Student

MADE = []
"""The `Watched` learners, oldest first."""


class Watched(Student):
    """Keeps its environment, what it sees in each phase, and its batches."""

    def __init__(self, env, seed, slow=2, options=None, fixed=False):
        super().__init__(env, seed, slow)
        self.worker_options = self.worker_options | (options or {})
        self.env, self.fixed_shape, self.seen, self.kept, self.statistics = env, fixed, [], [], []
        MADE.append(self)

    def act(self, seen, context):
        self.seen.append((self.phase, self.batches, seen.observation.copy()))
        return super().act(seen, context)

    def learn(self, batch):
        self.kept.append(batch)
        self.statistics.append(self.env.state_dict())
        return super().learn(batch)


class FirstLegal(Watched):
    def act(self, seen, context):
        super().act(seen, context)
        return seen.legal_actions.argmax(1)

    def learn(self, batch):
        self.kept.append(batch)


class Scaled(Student):
    worker_options = {"vector_wrappers": [(mw.StandardizeObservation, None)]}  # noqa: RUF012


def always(action):
    return lambda seen: np.full(len(seen.terminal), action)


class Pair:
    """No `Policy`. After each batch it has other policies: one is right, and one always says 1."""

    def __init__(self, league=False):
        self.batches = 0
        self.worker_options = {"rollout_fragment_length": 6}
        if league:
            self.worker_options["record"] = ["walker_0"]
            self.worker_options["matchmaker"] = lambda _, rng, names: {
                "walker_0": "walker_0",
                "walker_1": "walker_1",
            }

    @property
    def policies(self):
        right = self.batches > 0
        return {
            "walker_0": lambda seen: (seen.observation[:, 0] == right).astype(np.int64),
            "walker_1": always(1),
            "reserve": always(0),  # which no agent plays
        }

    def learn(self, batch):
        self.batches += 1

    def state_dict(self):
        return {"batches": np.array(self.batches)}

    def load_state_dict(self, state):
        self.batches = int(state["batches"])


class Measuring(Student):
    def learn(self, batch):
        super().learn(batch)
        if self.batches in (100, 400):
            gc.collect()
            return {"blocks": sys.getallocatedblocks()}
        return None


class Forgetful(mw.Policy):
    def act(self, seen, context):
        return seen.legal_actions.argmax(1)

    def learn(self, batch):
        pass


class Watching:
    policies = None

    def learn(self, batch):
        return {"policies": len(batch)}


class Idle(Student):
    learn = None


class Unreturned(Student):
    def state_dict(self):
        super().state_dict()


class Mute:
    def learn(self, batch):
        pass


class Returning(Student):
    def __init__(self, env, seed, value):
        super().__init__(env, seed)
        self.value = value

    def learn(self, batch):
        return self.value

"""Small games with known answers."""

import numpy as np
from gymnasium import spaces

import marl_wrappers as mw

CLOCK = spaces.Box(0, 99, (1,), np.float32)


class Turns(mw.SequentialAdapter):
    """Plays back `Turn`s. Everyone sees how many moves have been made."""

    def __init__(self, *script):
        super().__init__(dict.fromkeys("ab", CLOCK), dict.fromkeys("ab", spaces.Discrete(2)))
        self.script = script

    def reset(self, seed, options):
        self.time = 0
        return self.script[0]

    def step(self, action):
        self.time += 1
        return self.script[self.time]

    def observe(self, agent):
        return [self.time], None


class Generations(mw.ParallelAdapter):
    """`early_0` dies at step 2, `late_0` is born then, and step 4 truncates. Each step pays 1."""

    def __init__(self):
        names = ["early_0", "steady_0", "late_0"]
        super().__init__(dict.fromkeys(names, CLOCK), dict.fromkeys(names, spaces.Discrete(2)))

    def reset(self, seed, options):
        self.time = 0
        return mw.JointStep({"early_0": [0], "steady_0": [0]})

    def step(self, actions):
        t = self.time = self.time + 1
        names = ["steady_0"] + ["early_0"] * (t <= 2) + ["late_0"] * (t >= 2)
        return mw.JointStep(
            {name: [t] for name in names},
            dict.fromkeys(names, 1),
            {"early_0": t == 2},
            dict.fromkeys(names, t == 4),
        )


class Echo(mw.ParallelAdapter):
    """Two agents with any spaces and one fixed mask, for three steps. It keeps their actions."""

    def __init__(self, action_space, observation_space=CLOCK, mask=None):
        names = ["echo_0", "echo_1"]
        super().__init__(
            dict.fromkeys(names, observation_space), dict.fromkeys(names, action_space)
        )
        observation_space.seed(0)
        self.seen = dict.fromkeys(names, observation_space.sample())
        self.masks = {} if mask is None else dict.fromkeys(names, mask)

    def reset(self, seed, options):
        self.received = []
        return mw.JointStep(self.seen, legal_actions=self.masks)

    def step(self, actions):
        self.received.append(actions)
        over = dict.fromkeys(self.seen, len(self.received) == 3)
        return mw.JointStep(self.seen, truncations=over, legal_actions=self.masks)


class Informs(Echo):
    """Each of the two agents always has the same info."""

    def __init__(self, *infos):
        super().__init__(spaces.Discrete(2))
        self.given = dict(zip(self.seen, infos, strict=True))

    def infos(self):
        return self.given


def hybrid():
    space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), press=spaces.MultiDiscrete([3, 2]))
    sensors = spaces.Dict(level=spaces.Box(0, 1, ()), room=spaces.Discrete(4))
    return Echo(space, sensors, {"press": ([0, 1, 1], [1, 0])})


class Plays(mw.Executor):
    """Plays a list of moves and keeps what it is shown."""

    def __init__(self, *moves):
        self.moves, self.entered, self.outcomes, self.updates = list(moves), [], [], 0

    def select_action(self, agent, observation):
        return self.moves.pop(0)

    def observe_first(self, timestep, extras):
        self.entered += timestep.observation

    def observe(self, actions, timestep, extras):
        self.outcomes += [
            (a, actions[a], timestep.reward[a], timestep.discount[a]) for a in actions
        ]

    def update(self):
        self.updates += 1

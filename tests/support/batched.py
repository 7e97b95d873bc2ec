"""The random scripted games behind the batched interfaces, with a script for each row."""

import numpy as np
import optree
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.scripted import Script


def stacked(values):
    return optree.tree_map(lambda *leaves: np.array(leaves), *values)


class Play(Script):
    """A script with the outcome of its latest move. Its seed starts a stream of episodes."""

    def __init__(self, stream, **options):
        super().__init__(masks="info", **options)
        self.stream = np.random.default_rng(stream)

    def start(self):
        self.begin(int(self.stream.integers(2**31)), None)
        self.rewards, self.terminations, self.truncations = {}, {}, {}
        self.choose()

    def move(self, actions):
        self.rewards, self.terminations, self.truncations = self.advance(actions)
        self.agents = [a for a in self.agents if not (self.terminations[a] or self.truncations[a])]
        self.choose()

    def choose(self):
        self.mover = self.agents[self.rng.integers(len(self.agents))] if self.agents else None

    def view(self, agent):
        """Any agent's observation and mask. One that is yet to come has meaningless ones."""
        if agent not in self.seen:
            return self.observation_space(agent).sample(), np.ones(self.width(agent), np.int8)
        return self.seen[agent], self.legal[agent]


class Spaces:
    def describe(self, options):
        self.options, model = options, Play(0, **options)
        self.agents = model.possible_agents
        seen = {agent: model.observation_space(agent) for agent in self.agents}
        super().__init__(seen, {agent: model.action_space(agent) for agent in self.agents})

    def state_space(self):
        return spaces.Box(0, 1000, (2,), np.float32)


class Batch(Spaces):
    """Row i plays the stream i. It ignores its seeds, whose derivation is not compared here."""

    def __init__(self, **options):
        self.describe(options)

    def allocate(self, num_envs):
        self.plays = [Play(row, **self.options) for row in range(num_envs)]

    def reset(self, rows, seeds, options):
        for row in np.flatnonzero(rows):
            self.plays[row].start()

    def tables(self):
        return {
            field: [
                [getattr(play, field).get(agent, 0) for agent in self.agents] for play in self.plays
            ]
            for field in ("rewards", "terminations", "truncations")
        } | {"in_play": [[agent in play.agents for agent in self.agents] for play in self.plays]}

    def state(self):
        return [play.state() for play in self.plays]

    def infos(self):
        return {agent: {"time": np.array([p.time for p in self.plays])} for agent in self.agents}

    def render(self):
        return [play.render() for play in self.plays]


class BatchedParallel(Batch, mw.BatchedParallelAdapter):
    def step(self, actions, rows):
        for row in np.flatnonzero(rows):
            play = self.plays[row]
            play.move({agent: int(actions[agent][row]) for agent in play.agents})
        for values in actions.values():
            values[...] = -1

    def report(self):
        views = {agent: stacked([play.view(agent) for play in self.plays]) for agent in self.agents}
        masks = {agent: view[1] for agent, view in views.items()}
        seen = {agent: view[0] for agent, view in views.items()}
        return mw.BatchedStep(seen, legal_actions=masks, **self.tables())


class BatchedSequential(Batch, mw.BatchedSequentialAdapter):
    def step(self, actions, rows):
        for row in np.flatnonzero(rows):
            self.plays[row].move({self.plays[row].mover: int(actions[row])})
        actions[...] = -1

    def report(self):
        movers = [self.agents.index(play.mover) if play.mover else -4 for play in self.plays]
        return mw.BatchedTurn(movers, **self.tables())

    def observe(self, agents):
        return stacked([p.view(self.agents[n]) for p, n in zip(self.plays, agents, strict=True)])


class Alone(Spaces):
    """The same game through the ordinary interfaces."""

    def __init__(self, stream, **options):
        self.describe(options)
        self.play = Play(stream, **options)

    def state(self):
        return self.play.state()


class AloneParallel(Alone, mw.ParallelAdapter):
    def reset(self, seed, options):
        self.play.start()
        return self.report(self.play.agents)

    def step(self, actions):
        self.play.move(actions)
        return self.report(self.play.rewards)

    def report(self, agents):
        play = self.play
        seen = {agent: play.seen[agent] for agent in agents}
        return mw.JointStep(seen, play.rewards, play.terminations, play.truncations, play.legal)


class AloneSequential(Alone, mw.SequentialAdapter):
    def reset(self, seed, options):
        self.play.start()
        return mw.Turn(self.play.mover, entries=self.play.agents)

    def step(self, action):
        play = self.play
        play.move({play.mover: action})
        exits = [
            mw.Exit(
                agent,
                play.seen[agent],
                play.rewards.pop(agent),
                play.truncations[agent],
                play.legal[agent],
            )
            for agent in self.agents
            if agent in play.rewards and agent not in play.agents
        ]
        return mw.Turn(play.mover, play.rewards, exits=exits, entries=play.agents)

    def observe(self, agent):
        return self.play.view(agent)


BATCHED = {"parallel": BatchedParallel, "sequential": BatchedSequential}
ALONE = {"parallel": AloneParallel, "sequential": AloneSequential}

"""One row of a vector of `fragile` games in plain Python, written from the manual.

Each part has `reset(seed)` and `step(actions, last, shown)`. `last` makes the move truncate.
`shown` is the agent whose turn the vector shows, since the order of closing turns is free.
"""

import dataclasses

import marl_wrappers as mw
from tests.support.fragile import Rules

FIRST, MID, LAST = range(3)
BOTH = (0, 1)
PADDING = 0


@dataclasses.dataclass
class Entry:
    seen: tuple
    reward: float = 0
    terminal: bool = False
    discount: int = 1
    first: bool = False


@dataclasses.dataclass
class Step:
    kind: int
    moves: int
    entries: dict


class Together:
    def __init__(self, attributes):
        self.attributes = attributes

    def reset(self, seed):
        self.rules = Rules(seed)
        return Step(FIRST, 0, {agent: Entry(self.rules.seen(), first=True) for agent in BOTH})

    def step(self, actions, last, shown):
        rules = self.rules
        rules.move(sum(actions.values()))
        ends = rules.over or last
        entry = rules.seen(), sum(self.attributes.values()), ends, int(not rules.over)
        return Step(LAST if ends else MID, rules.time, {agent: Entry(*entry) for agent in BOTH})


class InTurns(Together):
    def reset(self, seed):
        self.rules, self.owed, self.met, self.ends = Rules(seed), {0: 0, 1: 0}, set(), False
        return self._turn(FIRST, 0)

    def step(self, actions, last, shown):
        if actions:
            self.rules.move(sum(actions.values()))
            self.owed = {a: owed + sum(self.attributes.values()) for a, owed in self.owed.items()}
            self.ends = self.rules.over or last
        if self.ends:
            return self._turn(MID if len(self.owed) > 1 else LAST, shown)
        return self._turn(MID, self.rules.time % 2)

    def _turn(self, kind, agent):
        discount, first = int(not self.rules.over), agent not in self.met
        entry = Entry(self.rules.seen(), self.owed.pop(agent), self.ends, discount, first)
        self.met.add(agent)
        if not self.ends:
            self.owed[agent] = 0
        return Step(kind, self.rules.time, {agent: entry})


class Part:
    def __init__(self, inner):
        self.inner, self.memory = inner, {}

    def reset(self, seed):
        return self.up(self.inner.reset(seed))

    def step(self, actions, last, shown):
        return self.up(self.inner.step(self.down(actions), last, shown))

    def down(self, actions):
        return actions

    def up(self, step):
        for agent, entry in step.entries.items():
            if entry.seen is not PADDING:
                self.change(agent, entry)
        return step

    def change(self, agent, entry):
        pass


class Stack(Part):
    wrapper = mw.FrameStack, {"n": 2, "concatenate": True}

    def change(self, agent, entry):
        before = entry.seen if entry.first else self.memory[agent]
        self.memory[agent], entry.seen = entry.seen, before + entry.seen


class Delay(Part):
    wrapper = mw.DelayObservation, {"n": 1}

    def change(self, agent, entry):
        before = entry.seen if entry.first else self.memory[agent]
        self.memory[agent], entry.seen = entry.seen, before


class Double(Part):
    wrapper = mw.RewardLambda, {"function": lambda reward: 2 * reward}

    def change(self, agent, entry):
        entry.reward *= 2


class Flip(Part):
    wrapper = mw.ActionLambda, {"function": lambda action: 2 - action}

    def down(self, actions):
        return {agent: 2 - action for agent, action in actions.items()}


class Sticky(Part):
    wrapper = mw.StickyActions, {"probability": 1}

    def down(self, actions):
        return {agent: self.memory.setdefault(agent, action) for agent, action in actions.items()}

    def change(self, agent, entry):
        if entry.first:
            self.memory.pop(agent, None)


class Limit(Part):
    wrapper = mw.TimeLimit, {"max_steps": 2}

    def step(self, actions, last, shown):
        return super().step(actions, last or self.moves == 1, shown)

    def up(self, step):
        self.moves = step.moves
        return step


class Skip(Part):
    wrapper = mw.FrameSkip, {"n": 2}

    def reset(self, seed):
        self.moves = 0
        return self.inner.reset(seed)

    def step(self, actions, last, shown):
        step = self.inner.step(actions, False, shown)
        if step.kind != LAST:
            earlier, step = step, self.inner.step(actions, last, shown)
            for agent, entry in step.entries.items():
                entry.reward += earlier.entries[agent].reward
        self.moves = step.moves = self.moves + 1
        return step


class Boundary(Part):
    """Where the worker ends. It remembers the latest view of each agent still in play."""

    lost = False

    def reset(self, seed):
        self.lost, self.memory = False, {}
        return super().reset(seed)

    def step(self, actions, last, shown):
        if not self.lost:
            return super().step(actions, last, shown)
        closing = BOTH if shown is None else [shown]
        if self.memory:
            entries = {agent: Entry(self.memory.pop(agent), terminal=True) for agent in closing}
        else:
            entries = {shown: Entry(PADDING, terminal=True, discount=0)}
        return Step(MID if self.memory else LAST, self.moves, entries)

    def up(self, step):
        self.moves = step.moves
        for agent, entry in step.entries.items():
            self.memory[agent] = entry.seen
            if entry.terminal:
                del self.memory[agent]
        return step


class Row:
    def __init__(self, sequential, inside, around):
        self.attributes = {"level": 1, "bonus": 0}
        self.game = part = (InTurns if sequential else Together)(self.attributes)
        for kind in inside:
            part = kind(part)
        self.boundary = part = Boundary(part)
        for kind in around:
            part = kind(part)
        self.top = part

    def reset(self, seed):
        self.latest = self.top.reset(seed)

    def step(self, action, shown):
        acting = [agent for agent, entry in self.latest.entries.items() if not entry.terminal]
        self.latest = self.top.step(dict.fromkeys(acting, action), False, shown)

    def agents(self):
        if self.latest.kind == LAST:
            return []
        return sorted(
            self.boundary.memory if self.boundary.lost else getattr(self.game, "owed", BOTH)
        )

    def info(self):
        return {} if self.boundary.lost else {"salt": self.game.rules.salt}

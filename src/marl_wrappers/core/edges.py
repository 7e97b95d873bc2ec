"""The top of a stack: the caller's actions into arrays, and arrays into timesteps."""

import abc
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from dm_env import StepType, TimeStep

from marl_wrappers.core.errors import IllegalActionError, suggest
from marl_wrappers.core.gate import ActionGate
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import unstack
from marl_wrappers.core.parallel import tuple_getter
from marl_wrappers.core.reading import MISFIT
from marl_wrappers.core.source import Actions
from marl_wrappers.core.step import Block, Step, join_turns, split_rows
from marl_wrappers.core.types import OLT, Agent

# Builds a named tuple without the Python-level call of its constructor.
_new = tuple.__new__


class Edge(abc.ABC):
    def __init__(self, layout: Layout, check_masks: bool) -> None:
        self._layout = layout
        self._gate = ActionGate(layout, check_masks)

    @abc.abstractmethod
    def collect(self, action: Any, step: Step) -> Actions | None:
        """Checks the caller's answer to a step. None means that nobody acts."""

    @abc.abstractmethod
    def present(self, step: Step) -> TimeStep: ...


def edge_for(layout: Layout, check_masks: bool) -> Edge:
    if layout.num_envs is None:
        return (_TurnEdge if layout.sequential else _AgentsEdge)(layout, check_masks)
    return (_TurnsEdge if layout.sequential else _GroupsEdge)(layout, check_masks)


class _TurnEdge(Edge):
    """One turn-based environment."""

    def collect(self, action: Any, step: Step) -> Actions | None:
        block = step.blocks[0]
        if block.terminal:
            return None
        gate = self._gate
        legal = block.legal_actions if gate.check_masks else None
        try:
            return [gate.checkers[block.group].one(action, legal)]
        except MISFIT:
            return [gate.check(action, block)]

    def present(self, step: Step) -> TimeStep:
        block = step.blocks[0]
        seen = _new(OLT, (block.observation, block.legal_actions, block.terminal))
        return _new(TimeStep, (step.step_type, block.reward, block.discount, seen))


class _Members:
    """Splits one group's block by agent. Constant arrays are split only once."""

    def __init__(self, agents: tuple[Agent, ...]) -> None:
        self.agents = agents
        self.get = tuple_getter(agents)
        self._legal = self._terminal = self._discount = None

    def split(self, block: Block) -> tuple[dict[Agent, Any], dict[Agent, Any], dict[Agent, Any]]:
        agents = self.agents
        if block.legal_actions is not self._legal:
            self._legal = block.legal_actions
            self._legal_rows = list(unstack(self._legal))
        if block.terminal is not self._terminal or block.discount is not self._discount:
            self._terminal, self._discount = block.terminal, block.discount
            self._terminal_rows = list(block.terminal)
            self._discounts = dict(zip(agents, block.discount, strict=True))
        # With a list first, zip stops before an array does, which costs NumPy an exception.
        rows = zip(self._terminal_rows, unstack(block.observation), self._legal_rows, strict=False)
        seen = [_new(OLT, (observation, legal, terminal)) for terminal, observation, legal in rows]
        return (
            dict(zip(agents, block.reward, strict=False)),
            self._discounts.copy(),
            dict(zip(agents, seen, strict=False)),
        )


class _AgentsEdge(Edge):
    """One parallel environment."""

    def __init__(self, layout: Layout, check_masks: bool) -> None:
        super().__init__(layout, check_masks)
        self._members = {name: _Members(group.agents) for name, group in layout.groups.items()}
        self._seat_order = dict.fromkeys(layout.agents)
        self._one_ordered_group = next(iter(layout.groups.values())).agents == layout.agents

    def collect(self, action: Any, step: Step) -> Actions | None:
        if step.step_type is StepType.LAST:
            return None
        if type(action) is not dict and not isinstance(action, Mapping):
            raise IllegalActionError(
                f"A parallel step takes a dict of actions by agent, not {reprlib.repr(action)}. "
                f"The agents are {reprlib.repr(self._layout.agents)}."
            )
        gate, checked = self._gate, []
        for block in step.blocks:
            members, checker = self._members[block.group], gate.checkers[block.group]
            legal = block.legal_actions if gate.check_masks else None
            idle = block.terminal if np.count_nonzero(block.terminal) else None
            try:
                if idle is None:
                    values = list(members.get(action))
                else:
                    pairs = zip(members.agents, idle.tolist(), strict=True)
                    values = [checker.filler if skip else action[agent] for agent, skip in pairs]
                checked.append(checker.many(values, block.terminal.shape, legal, idle))
            except MISFIT:
                checked.append(gate.check_rows([action.get(a) for a in members.agents], block))
        return checked

    def present(self, step: Step) -> TimeStep:
        if self._one_ordered_group:
            fields = self._members[step.blocks[0].group].split(step.blocks[0])
        else:
            fields = (self._seat_order.copy(), self._seat_order.copy(), self._seat_order.copy())
            for block in step.blocks:
                for field, part in zip(
                    fields, self._members[block.group].split(block), strict=True
                ):
                    field.update(part)
        return _new(TimeStep, (step.step_type, *fields))


class _TurnsEdge(Edge):
    """A vector of turn-based environments."""

    def collect(self, action: Any, step: Step) -> Actions | None:
        blocks = step.blocks
        if len(blocks) == 1:
            return [self._gate.check(action, blocks[0])]
        try:
            return split_rows(blocks, self._gate.check_many(action, join_turns(blocks)))
        except MISFIT:
            rows = self._gate.split(action, blocks[0].group, self._layout.batch_shape)
            return [
                self._gate.check_rows([rows[row] for row in block.index[0]], block)
                for block in blocks
            ]

    def present(self, step: Step) -> TimeStep:
        turns = join_turns(step.blocks)
        seen = OLT(turns.observation, turns.legal_actions, turns.terminal)
        return TimeStep(step.step_type, turns.reward, turns.discount, seen)


class _GroupsEdge(Edge):
    """A vector of parallel environments."""

    def collect(self, action: Any, step: Step) -> Actions | None:
        groups = self._layout.groups
        if action is None:
            action = {}
        if not isinstance(action, Mapping):
            raise IllegalActionError(
                f"A parallel vector takes a dict of actions by group ({list(groups)}), each of "
                f"shape [envs, agents, ...], not {reprlib.repr(action)}."
            )
        for name in action:
            if name not in groups:
                raise IllegalActionError(
                    f"A parallel vector takes actions by group, and {name!r} is none of "
                    f"{list(groups)}.{suggest(str(name), groups)}"
                )
        return [self._gate.check(action.get(block.group), block) for block in step.blocks]

    def present(self, step: Step) -> TimeStep:
        reward, discount, observation = {}, {}, {}
        for block in step.blocks:
            reward[block.group], discount[block.group] = block.reward, block.discount
            observation[block.group] = OLT(block.observation, block.legal_actions, block.terminal)
        return TimeStep(step.step_type, reward, discount, observation)

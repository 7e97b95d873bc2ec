"""The top of a stack: the caller's actions into arrays, and arrays into timesteps."""

import abc
import reprlib
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np
from dm_env import TimeStep

from marl_wrappers.core.actions import Checker
from marl_wrappers.core.errors import IllegalActionError, suggest
from marl_wrappers.core.gate import ActionGate
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import tuple_getter, unstack
from marl_wrappers.core.reading import MISFIT
from marl_wrappers.core.source import Actions
from marl_wrappers.core.step import LAST, Block, Step, join_turns, split_rows
from marl_wrappers.core.types import OLT, Agent, Nest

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
    """One group's agents, between dicts and arrays. Constant arrays are split only once."""

    def __init__(self, agents: tuple[Agent, ...], checker: Checker) -> None:
        self.agents, self._checker = agents, checker
        self._by_name, self._by_slot = tuple_getter(agents), tuple_getter(range(len(agents)))
        self._legal = self._terminal = self._discount = None
        self._unmasked = False

    def split(self, block: Block) -> tuple[dict[Agent, Any], dict[Agent, Any], dict[Agent, Any]]:
        agents, observation, legal = self.agents, block.observation, block.legal_actions
        if legal is not self._legal:
            self._legal, self._legal_rows = legal, self._rows(legal)
            constant = type(legal) is np.ndarray and not legal.flags.writeable
            self._unmasked = constant and bool(legal.all())
        if block.terminal is not self._terminal or block.discount is not self._discount:
            self._terminal, self._discount = block.terminal, block.discount
            self._terminal_rows = self._by_slot(block.terminal)
            self._all_act = not any(self._terminal_rows)
            self._discounts = dict(zip(agents, self._by_slot(block.discount)))
        rows = zip(self._rows(observation), self._legal_rows, self._terminal_rows)
        return (
            dict(zip(agents, self._by_slot(block.reward))),
            self._discounts.copy(),
            dict(zip(agents, map(_new, repeat(OLT), rows))),
        )

    def _rows(self, nest: Nest) -> Any:
        return self._by_slot(nest) if type(nest) is np.ndarray else unstack(nest)

    def gather(self, action: Mapping[Agent, Any], block: Block, check_masks: bool) -> Nest:
        """Checks the actions that answer a block all at once, or raises one of `MISFIT`."""
        checker, terminal = self._checker, block.terminal
        unmasked = self._unmasked and block.legal_actions is self._legal
        legal = block.legal_actions if check_masks and not unmasked else None
        if terminal is self._terminal and self._all_act:
            return checker.listed(self._by_name(action), legal)
        pairs = zip(self.agents, terminal.tolist())
        values = [checker.filler if idle else action[agent] for agent, idle in pairs]
        return checker.many(values, terminal.shape, legal, terminal)


class _AgentsEdge(Edge):
    """One parallel environment."""

    def __init__(self, layout: Layout, check_masks: bool) -> None:
        super().__init__(layout, check_masks)
        self._members = {
            name: _Members(group.agents, self._gate.checkers[name])
            for name, group in layout.groups.items()
        }
        self._seat_order = dict.fromkeys(layout.agents)
        self._one_ordered_group = next(iter(layout.groups.values())).agents == layout.agents

    def collect(self, action: Any, step: Step) -> Actions | None:
        if step.step_type is LAST:
            return None
        if type(action) is not dict and not isinstance(action, Mapping):
            raise IllegalActionError(
                f"A parallel step takes a dict of actions by agent, not {reprlib.repr(action)}. "
                f"The agents are {reprlib.repr(self._layout.agents)}."
            )
        gate, checked = self._gate, []
        for block in step.blocks:
            members = self._members[block.group]
            try:
                checked.append(members.gather(action, block, gate.check_masks))
            except MISFIT:
                checked.append(gate.check_rows([action.get(a) for a in members.agents], block))
        return checked

    def present(self, step: Step) -> TimeStep:
        if self._one_ordered_group:
            fields = self._members[step.blocks[0].group].split(step.blocks[0])
        else:
            fields = (self._seat_order.copy(), self._seat_order.copy(), self._seat_order.copy())
            for block in step.blocks:
                for field, part in zip(fields, self._members[block.group].split(block)):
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
        if type(action) is not dict and not isinstance(action, Mapping):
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

"""Between the caller and the arrays: actions into arrays, and steps into dm_env's timesteps."""

import abc
import functools
import reprlib
from collections.abc import Iterable, Mapping

import numpy as np
from dm_env import TimeStep

from marl_wrappers.core.errors import CONVERSION_ERRORS, IllegalActionError, suggest
from marl_wrappers.core.kernels import new_tuple, olts, tuple_getter
from marl_wrappers.core.layout import Group, Layout
from marl_wrappers.core.nests import map_leaves, unstack
from marl_wrappers.core.step import LAST, Actions, ArrayStep, Block, check_actions, whose
from marl_wrappers.core.types import OLT, Agent, Array, Nest, Raw


class TimestepFormat(abc.ABC):
    """The form in which a caller gives actions and gets timesteps."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @abc.abstractmethod
    def actions(self, action: Raw, answered: ArrayStep) -> Actions | None:
        """Checks the caller's answer to a step. None means that nobody acts."""

    @abc.abstractmethod
    def timestep(self, step: ArrayStep) -> TimeStep: ...


def format_for(layout: Layout) -> TimestepFormat:
    if layout.num_envs is None:
        return _OneTurn(layout) if layout.sequential else _ByAgent(layout)
    return _TurnByRow(layout) if layout.sequential else _ByGroup(layout)


class _OneTurn(TimestepFormat):
    """One turn-based environment."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._checkers = {name: group.checker for name, group in layout.groups.items()}
        self._check_masks = layout.check_masks

    def actions(self, action: Raw, answered: ArrayStep) -> Actions | None:
        block = answered.blocks[0]
        if block.terminal:
            return None
        legal = block.legal_actions if self._check_masks else None
        try:
            return [self._checkers[block.group].one(action, legal)]
        except CONVERSION_ERRORS:
            return [check_actions(self._layout, block, action)]

    def timestep(self, step: ArrayStep) -> TimeStep:
        block = step.blocks[0]
        seen = new_tuple(OLT, (block.observation, block.legal_actions, block.terminal))
        return new_tuple(TimeStep, (step.step_type, block.reward, block.discount, seen))


class _Members:
    """One group's agents, between dicts and arrays. A constant array is split only once."""

    def __init__(self, group: Group) -> None:
        self.agents = group.agents
        self.checker = group.checker
        self._by_name = tuple_getter(group.agents)
        self._by_slot = tuple_getter(range(len(group.agents)))
        self._legal = self._terminal = self._discount = None
        self._unmasked = False

    def timestep(self, step_type: Array, block: Block) -> TimeStep:
        legal = block.legal_actions
        if legal is not self._legal:
            self._legal = legal
            self._masks = self._split(legal)
            constant = type(legal) is np.ndarray and not legal.flags.writeable
            self._unmasked = constant and bool(legal.all())
        if block.terminal is not self._terminal or block.discount is not self._discount:
            self._terminal = block.terminal
            self._discount = block.discount
            self._ends = self._by_slot(block.terminal)
            self._all_act = not any(self._ends)
            self._discounts = dict(zip(self.agents, self._by_slot(block.discount)))
        rewards = dict(zip(self.agents, self._by_slot(block.reward)))
        seen = dict(zip(self.agents, olts(self._split(block.observation), self._masks, self._ends)))
        return new_tuple(TimeStep, (step_type, rewards, self._discounts.copy(), seen))

    def _split(self, nest: Nest) -> Iterable[Nest]:
        return self._by_slot(nest) if type(nest) is np.ndarray else unstack(nest)

    def actions(self, action: Mapping[Agent, Raw], block: Block, legal: Nest) -> Nest:
        """Checks the group's actions all at once, or raises one of `CONVERSION_ERRORS`."""
        if self._unmasked and legal is self._legal:
            legal = None
        if block.terminal is self._terminal and self._all_act:
            return self.checker.listed(self._by_name(action), legal)
        pairs = zip(self.agents, block.terminal.tolist())
        given = [self.checker.filler if idle else action[agent] for agent, idle in pairs]
        return self.checker.many(given, block.terminal.shape, legal, block.terminal)


class _ByAgent(TimestepFormat):
    """One parallel environment."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._members = {name: _Members(group) for name, group in layout.groups.items()}
        self._one_ordered_group = next(iter(layout.groups.values())).agents == layout.agents

    def actions(self, action: Raw, answered: ArrayStep) -> Actions | None:
        if answered.step_type is LAST:
            return None
        if type(action) is not dict and not isinstance(action, Mapping):
            raise IllegalActionError(
                f"A parallel step takes a dict of actions by agent, not {reprlib.repr(action)}. "
                f"The agents are {reprlib.repr(self._layout.agents)}."
            )
        checked = []
        for block in answered.blocks:
            members = self._members[block.group]
            legal = block.legal_actions if self._layout.check_masks else None
            try:
                checked.append(members.actions(action, block, legal))
            except CONVERSION_ERRORS:
                given = list(map(action.get, members.agents))
                owner = functools.partial(whose, self._layout, block)
                checked.append(members.checker.check_each(given, legal, block.terminal, owner))
        return checked

    def timestep(self, step: ArrayStep) -> TimeStep:
        if self._one_ordered_group:
            block = step.blocks[0]
            return self._members[block.group].timestep(step.step_type, block)
        fields = [dict.fromkeys(self._layout.agents) for _ in range(3)]
        for block in step.blocks:
            _, *parts = self._members[block.group].timestep(step.step_type, block)
            for field, part in zip(fields, parts):
                field.update(part)
        return TimeStep(step.step_type, *fields)


def _handed_out(block: Block) -> OLT:
    """A vector's caller may write into what it gets, so it gets nothing that we go on to read."""
    observation = map_leaves(writable, block.observation)
    return OLT(observation, map_leaves(np.array, block.legal_actions), block.terminal.copy())


def writable(array: np.ndarray) -> np.ndarray:
    """The array, or a copy of it if it is a shared constant."""
    return array if array.flags.writeable else array.copy()


class _TurnByRow(TimestepFormat):
    """A vector of turn-based environments."""

    def actions(self, action: Raw, answered: ArrayStep) -> Actions | None:
        return [check_actions(self._layout, answered.blocks[0], action)]

    def timestep(self, step: ArrayStep) -> TimeStep:
        block = step.blocks[0]
        seen = _handed_out(block)
        return TimeStep(step.step_type.copy(), block.reward.copy(), block.discount.copy(), seen)


class _ByGroup(TimestepFormat):
    """A vector of parallel environments."""

    def actions(self, action: Raw, answered: ArrayStep) -> Actions | None:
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
        return [
            check_actions(self._layout, each, action.get(each.group)) for each in answered.blocks
        ]

    def timestep(self, step: ArrayStep) -> TimeStep:
        rewards = {block.group: block.reward.copy() for block in step.blocks}
        discounts = {block.group: block.discount.copy() for block in step.blocks}
        seen = {block.group: _handed_out(block) for block in step.blocks}
        return TimeStep(step.step_type.copy(), rewards, discounts, seen)

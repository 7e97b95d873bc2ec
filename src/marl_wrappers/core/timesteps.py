"""Between the caller and the arrays: actions into arrays, and steps into dm_env's timesteps."""

import abc
import functools
import reprlib
from collections.abc import Mapping
from itertools import repeat

import numpy as np
from dm_env import specs

from marl_wrappers.arrays.errors import CONVERSION_ERRORS, IllegalActionError, suggest
from marl_wrappers.arrays.kernels import all_equal, chained, new_tuple, tuple_getter
from marl_wrappers.arrays.nests import Raw, map_leaves, unstack
from marl_wrappers.core.layout import Group, Layout
from marl_wrappers.core.step import LAST, Actions, ArrayStep, Block, check_actions, whose
from marl_wrappers.core.types import OLT, TimeStep


class TimestepFormat(abc.ABC):
    """The form in which a caller gives actions and gets timesteps."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @abc.abstractmethod
    def actions(self, action: Raw, answered: ArrayStep) -> Actions | None:
        """Checks the caller's answer to a step. None means that nobody acts."""

    @abc.abstractmethod
    def timestep(self, step: ArrayStep) -> TimeStep:
        """The step as the caller gets it."""


def format_for(layout: Layout) -> TimestepFormat:
    """Chooses the format by the environment's form, and by whether it is a vector."""
    if layout.num_envs is not None:
        return _TurnByRow(layout) if layout.sequential else _ByGroup(layout)
    if layout.sequential:
        return _OneTurn(layout)
    first = next(iter(layout.groups.values()))
    return _GroupByAgent(layout, 0, first) if first.agents == layout.agents else _ByAgent(layout)


class _OneTurn(TimestepFormat):
    """One turn-based environment."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._checkers = {name: group.checker for name, group in layout.groups.items()}
        self._check_masks = layout.check_masks
        self._numbered = all(
            isinstance(g.action_spec, specs.DiscreteArray) for g in layout.groups.values()
        )

    def actions(self, action: Raw, answered: ArrayStep) -> Actions | None:
        block = answered.blocks[0]
        if block.terminal:
            return None
        legal = block.legal_actions
        if self._numbered and type(action) is int and 0 <= action < len(legal) and legal[action]:
            return [action]  # as the checker would say, without the call
        try:
            return [self._checkers[block.group].one(action, legal if self._check_masks else None)]
        except CONVERSION_ERRORS:
            return [check_actions(self._layout, block, action)]

    def timestep(self, step: ArrayStep) -> TimeStep:
        block = step.blocks[0]
        seen = new_tuple(OLT, (block.observation, block.legal_actions, block.terminal))
        return new_tuple(TimeStep, (step.step_type, block.reward, block.discount, seen))


class _GroupByAgent(TimestepFormat):
    """One group of one parallel environment. A constant array is split by agent only once."""

    def __init__(self, layout: Layout, position: int, group: Group) -> None:
        super().__init__(layout)
        self._position = position
        self._agents = group.agents
        self._checker = group.checker
        self._by_name = tuple_getter(group.agents)
        self._by_slot = tuple_getter(range(len(group.agents)))
        plain = isinstance(group.observation_spec, specs.Array)
        self._split_observations = self._by_slot if plain else unstack
        self._legal = self._terminal = self._discount = None
        self._unmasked = self._all_act = False

    def actions(self, action: Raw, answered: ArrayStep) -> Actions | None:
        if answered.step_type is LAST:
            return None
        if type(action) is not dict and not isinstance(action, Mapping):
            raise IllegalActionError(
                f"A parallel step takes a dict of actions by agent, not {reprlib.repr(action)}. "
                f"The agents are {reprlib.repr(self._layout.agents)}."
            )
        block = answered.blocks[self._position]
        legal = block.legal_actions
        if (self._unmasked and legal is self._legal) or not self._layout.check_masks:
            legal = None
        try:
            if self._all_act and block.terminal is self._terminal:
                return [self._checker.listed(self._by_name(action), legal)]
            pairs = zip(self._agents, block.terminal.tolist())
            given = [self._checker.filler if idle else action[agent] for agent, idle in pairs]
            return [self._checker.many(given, block.terminal.shape, legal, block.terminal)]
        except CONVERSION_ERRORS:
            given = list(map(action.get, self._agents))
            owner = functools.partial(whose, self._layout, block)
            return [self._checker.check_each(given, legal, block.terminal, owner)]

    def timestep(self, step: ArrayStep) -> TimeStep:
        block = step.blocks[self._position]
        agents = self._agents
        legal = block.legal_actions
        if legal is not self._legal:
            plain = type(legal) is np.ndarray
            self._legal = None  # until the rest is done, in case of an interrupt
            self._masks = self._by_slot(legal) if plain else unstack(legal)
            self._unmasked = plain and not legal.flags.writeable and all_equal(legal, True)
            self._legal = legal
        if block.terminal is not self._terminal or block.discount is not self._discount:
            self._terminal = None
            self._discount = block.discount
            self._ends = self._by_slot(block.terminal)
            self._all_act = not any(self._ends)
            self._discounts = dict(zip(agents, self._by_slot(block.discount)))
            self._terminal = block.terminal
        fields = zip(self._split_observations(block.observation), self._masks, self._ends)
        seen = dict(zip(agents, map(new_tuple, repeat(OLT), fields)))
        rewards = dict(zip(agents, self._by_slot(block.reward)))
        return new_tuple(TimeStep, (step.step_type, rewards, self._discounts.copy(), seen))


class _ByAgent(TimestepFormat):
    """One parallel environment with any groups."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._groups = [_GroupByAgent(layout, *each) for each in enumerate(layout.groups.values())]

    def actions(self, action: Raw, answered: ArrayStep) -> Actions | None:
        return chained(group.actions(action, answered) or () for group in self._groups) or None

    def timestep(self, step: ArrayStep) -> TimeStep:
        fields = [dict.fromkeys(self._layout.agents) for _ in range(3)]
        for group in self._groups:
            for field, part in zip(fields, group.timestep(step)[1:]):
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

"""Moves agents into new groups, once padding has made their spaces equal."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from marl_wrappers.arrays.nests import map_leaves
from marl_wrappers.core.array_env import ArrayEnv, Layer
from marl_wrappers.core.layout import GroupNames, Layout, make_groups
from marl_wrappers.core.rows import block_index, map_blocks
from marl_wrappers.core.step import Actions, ArrayStep
from marl_wrappers.core.types import Agent, Rows


class _Gatherer:
    """Builds the arrays of some agents from those of the groups in another layout.

    Attributes:
        sources: The groups whose arrays it takes, in that order.
    """

    def __init__(self, other: Layout, agents: Sequence[Agent]) -> None:
        members: dict[str, list[Agent]] = {}
        for agent in agents:
            members.setdefault(other.seats[agent].group, []).append(agent)
        self.sources = list(members)
        self._slots = [[other.seats[agent].slot for agent in each] for each in members.values()]
        taken = [agent for each in members.values() for agent in each]
        places = {agent: place for place, agent in enumerate(taken)}
        self._order = np.array([places[agent] for agent in agents])
        self._axis = len(other.batch_shape)

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        parts = [array.take(slots, self._axis) for array, slots in zip(arrays, self._slots)]
        return np.concatenate(parts, self._axis).take(self._order, self._axis)


class Regrouping(Layer):
    def __init__(self, inner: ArrayEnv, names: GroupNames) -> None:
        old = inner.layout
        observation_spaces = {agent: old.group_of(agent).observation_space for agent in old.agents}
        action_spaces = {agent: old.group_of(agent).action_space for agent in old.agents}
        new = dataclasses.replace(old, groups=make_groups(observation_spaces, action_spaces, names))
        if any(group.padded_bits for group in old.groups.values()):
            new = new.with_padded_bits()
        super().__init__(inner, new)
        self._up = {name: _Gatherer(old, group.agents) for name, group in new.groups.items()}
        self._down = [_Gatherer(new, group.agents) for group in old.groups.values()]

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        if actions is not None and not self.layout.sequential:
            by_group = dict(zip(self.layout.groups, actions))
            actions = [map_leaves(each, *map(by_group.get, each.sources)) for each in self._down]
        self.inner.send(actions, rows)

    def on_step(self, step: ArrayStep) -> ArrayStep:
        layout = self.layout
        block = step.blocks[0]
        if not layout.sequential:
            by_group = {each.group: each for each in step.blocks}
            step.blocks = [
                map_blocks(gather, name, block.index, *(by_group[key] for key in gather.sources))
                for name, gather in self._up.items()
            ]
        elif layout.num_envs is None:
            _, block.group, block.index = layout.seats[layout.agents[step.agent]]
        else:
            (block.group,) = layout.block_groups
            block.index = block_index(layout, step.rows, step.agent)
        return step

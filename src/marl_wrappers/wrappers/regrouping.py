"""Moves agents into new groups, once padding has made their spaces equal."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from marl_wrappers.core.layout import Layout, make_groups
from marl_wrappers.core.nests import map_leaves
from marl_wrappers.core.source import Actions
from marl_wrappers.core.step import (
    ROW_FIELDS,
    Block,
    Step,
    flags,
    join_rows,
    join_turns,
    snapshot,
    split_rows,
    split_turns,
)
from marl_wrappers.core.types import Agent, Nest
from marl_wrappers.wrappers.base import Wrapper


def regroup(wrapper: Wrapper, groups: Mapping[str, Sequence[Agent]]) -> None:
    old = wrapper._layout
    loners = [dataclasses.replace(old.group_of(agent), agents=(agent,)) for agent in old.agents]
    new = dataclasses.replace(old, groups=make_groups(loners, groups))
    mover = (_TurnMover if old.sequential else _AgentMover)(old, new)
    wrapper._attach(mover.on_step, new, mover.on_actions)


class _TurnMover:
    def __init__(self, old: Layout, new: Layout) -> None:
        self._new = new
        self._seats = list(new.seats.values())
        self._before: list[Block] = []
        self._after: list[Block] = []

    def on_step(self, step: Step) -> None:
        if self._new.num_envs is None:
            _, step.blocks[0].group, step.blocks[0].index = self._seats[step.agent]
            return
        self._before = [snapshot(block) for block in step.blocks]
        step.blocks = split_turns(join_turns(step.blocks), step.agent, self._new)
        self._after = [snapshot(block) for block in step.blocks]

    def on_actions(self, actions: Actions) -> Actions:
        if self._new.num_envs is None:
            return actions
        return split_rows(self._before, join_rows(self._after, actions))


class _Shuffle:
    """Builds one group's arrays from the agent axes of the groups of another layout."""

    def __init__(self, source: Layout, agents: Sequence[Agent]) -> None:
        names = list(source.groups)
        used = list(dict.fromkeys(source.seats[agent].group for agent in agents))
        joined = [agent for name in used for agent in source.groups[name].agents]
        places = {agent: place for place, agent in enumerate(joined)}
        self._parts = [names.index(name) for name in used]
        self._order = np.array([places[agent] for agent in agents])
        self._axis = len(source.batch_shape)

    def __call__(self, values: Sequence[Nest]) -> Nest:
        return map_leaves(
            lambda *parts: np.concatenate(parts, self._axis).take(self._order, self._axis),
            *(values[part] for part in self._parts),
        )


class _AgentMover:
    def __init__(self, old: Layout, new: Layout) -> None:
        self._up = {name: _Shuffle(old, group.agents) for name, group in new.groups.items()}
        self._down = [_Shuffle(new, group.agents) for group in old.groups.values()]

    def on_step(self, step: Step) -> None:
        columns = {name: [getattr(block, name) for block in step.blocks] for name in ROW_FIELDS}
        presents, firsts = ([flags(b, name) for b in step.blocks] for name in ("present", "first"))
        step.blocks = []
        for group, shuffle in self._up.items():
            present, first = shuffle(presents), shuffle(firsts)
            step.blocks.append(
                Block(
                    group,
                    ...,
                    **{name: shuffle(column) for name, column in columns.items()},
                    present=None if present.all() else present,
                    first=first if first.any() else None,
                )
            )

    def on_actions(self, actions: Actions) -> Actions:
        return [shuffle(actions) for shuffle in self._down]

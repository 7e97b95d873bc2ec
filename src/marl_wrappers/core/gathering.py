"""Gathers parallel episodes' reports into a block for each group, with one call per field."""

import functools
import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from marl_wrappers.core.actions import checker_for
from marl_wrappers.core.adapter import ParallelAdapter
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import constant, map_leaves, select, tuple_getter
from marl_wrappers.core.parallel import Changes, ParallelEpisode
from marl_wrappers.core.reading import MISFIT, MaskReader, read_all, reader_for, reward_amount
from marl_wrappers.core.source import Actions, AdapterSource
from marl_wrappers.core.step import ABSENT, DISCOUNT, TERMINAL, TERMINATED, Block, Step
from marl_wrappers.core.types import Agent

_FLOAT32 = np.dtype(np.float32)


def _joined(rows: Sequence[Sequence[Any]]) -> list[Any]:
    return functools.reduce(operator.iadd, rows, [])


class _GroupGatherer:
    def __init__(self, layout: Layout, name: str, start: int) -> None:
        group, everyone = layout.groups[name], len(layout.agents)
        self._name, self._agents = name, group.agents
        self._leading = leading = layout.members_shape(name)
        rows = np.arange(layout.num_envs or 1)[:, None]
        places = rows * everyone + start + np.arange(len(group.agents))
        self._own = tuple_getter(places.ravel().tolist()) if len(layout.groups) > 1 else None
        self._unchanged = Changes([0] * everyone, [False] * everyone)
        self.checker = checker_for(group.action_space)
        self._observations = reader_for(group.observation_spec)
        # Faster than NumPy on Python numbers, and it refuses None instead of making it NaN.
        self._pack_rewards = struct.Struct(f"{math.prod(leading)}f").pack_into
        self._masks = MaskReader(group, leading)
        all_act, undiscounted = constant(leading, False, bool), constant(leading, 1, np.float32)
        self._steady = all_act, undiscounted, None, None, None

    def block(
        self,
        source: "ParallelSource",
        observations: Sequence[Any],
        rewards: Sequence[Any],
        masks: Sequence[Mapping[Agent, Any]],
        changes: Sequence[Changes | None],
    ) -> Block:
        """Takes all agents' observations and rewards, row after row, and each row's other parts."""
        if self._own is not None:
            observations, rewards = self._own(observations), self._own(rewards)
        leading, out = self._leading, source.observation_buffers.get(self._name)
        try:
            observation = self._observations.many(observations, leading, out)
        except MISFIT:
            describe = self._describe(source, "observation")
            observation = read_all(self._observations, observations, leading, describe)
        reward: Any = np.empty(leading, _FLOAT32)
        try:
            self._pack_rewards(reward, 0, *rewards)
        except (struct.error, *MISFIT):
            reward.flat = list(map(reward_amount, cycle(self._agents), rewards))
        status = self._status(changes) if any(changes) else self._steady
        terminal, discount, present, first, maskless = status
        legal = self._masks.unmasked
        if maskless is not None or type(legal) is not np.ndarray or any(masks):
            legal = self._legal(source, masks, maskless)
        return Block(
            self._name, ..., observation, legal, terminal, reward, reward, discount, present, first
        )

    def _status(self, changes: Sequence[Changes | None]) -> tuple[Any, Any, Any, Any, Any]:
        terminal, discount, present, first, maskless = self._steady
        columns = zip(*[change or self._unchanged for change in changes])
        fates, entered = (bytes(_joined(column)) for column in columns)
        if self._own is not None:
            fates, entered = bytes(self._own(fates)), bytes(self._own(entered))
        if any(entered):
            first = np.frombuffer(entered, bool).reshape(self._leading)
        if any(fates):
            fate = np.frombuffer(fates, np.uint8).reshape(self._leading)
            terminal, discount = TERMINAL.take(fate), DISCOUNT.take(fate)
            present = fate != ABSENT if ABSENT in fates else None
            maskless = discount == 0 if ABSENT in fates or TERMINATED in fates else None
        return terminal, discount, present, first, maskless

    def _legal(self, source: "ParallelSource", masks: Sequence[Any], maskless: Any) -> Any:
        if not any(masks):
            if maskless is None:
                return map_leaves(lambda leaf: leaf, self._masks.unmasked)  # dicts can be changed
            return select(~maskless, self._masks.unmasked, self._masks.nothing)
        source.masked = True
        values = [row.get(agent) for row in masks for agent in self._agents]
        if maskless is not None:
            for position in np.flatnonzero(maskless):
                values[position] = self._masks.nothing
        return read_all(self._masks, values, self._leading, self._describe(source, "action mask"))

    def _describe(self, source: "ParallelSource", what: str) -> Callable[[int], str]:
        def describe(position: int) -> str:
            row, slot = divmod(position, len(self._agents))
            return f"The {what} of agent {self._agents[slot]!r}{source._in_row(row)}"

        return describe


class ParallelSource(AdapterSource[ParallelEpisode]):
    """One parallel environment."""

    def __init__(
        self, adapters: Sequence[ParallelAdapter], layout: Layout, check_masks: bool, name: str
    ) -> None:
        episodes = [ParallelEpisode(adapter, layout) for adapter in adapters]
        super().__init__(episodes, layout, check_masks, name)
        self._gatherers, start = [], 0
        for group_name, group in layout.groups.items():
            self._gatherers.append(_GroupGatherer(layout, group_name, start))
            start += len(group.agents)

    def step(self, actions: Actions | None) -> Step:
        episode, joint, blocks = self.episodes[0], [], []
        for position, values in enumerate(actions or ()):
            joint += self._gatherers[position].checker.rows(values, 1)
        step_type, observations, rewards, masks, changes = episode.advance(joint)
        for gatherer in self._gatherers:  # a comprehension would cost a call
            blocks.append(gatherer.block(self, observations, rewards, (masks,), (changes,)))
        state = None if self.layout.state_space is None else self._state()
        return Step(step_type, blocks, episode.moves, None, state)


class ParallelBatchSource(ParallelSource):
    """Many parallel environments."""

    def step(self, actions: Actions | None) -> Step:
        rows: list[Any] = [()] * len(self.episodes)
        if actions is not None:
            rows, *others = (g.checker.rows(a, 2) for g, a in zip(self._gatherers, actions))
            for group in others:
                rows = list(map(operator.add, rows, group))
        step_types, observations, rewards, masks, changes = zip(*self._advance_all(rows))
        flat = _joined(observations), _joined(rewards)
        return Step(
            np.frombuffer(bytearray(step_types), np.int8),
            [gatherer.block(self, *flat, masks, changes) for gatherer in self._gatherers],
            np.array([episode.moves for episode in self.episodes]),
            None,
            None if self.layout.state_space is None else self._state(),
        )

"""The contract for agents that act together: births, deaths, truncation and padding."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, cycle
from typing import Any, NamedTuple

import numpy as np
from dm_env import StepType

from marl_wrappers.core.actions import checker_for
from marl_wrappers.core.adapter import JointStep, ParallelAdapter
from marl_wrappers.core.errors import BackendError
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import constant, map_leaves, tuple_getter
from marl_wrappers.core.reading import MISFIT, MaskReader, read_all, reader_for, reward_amount
from marl_wrappers.core.source import Actions, AdapterSource, Episode
from marl_wrappers.core.step import (
    ABSENT,
    DISCOUNT,
    FIRST,
    LAST,
    MID,
    PLAYING,
    TERMINAL,
    TERMINATED,
    TRUNCATED,
    Block,
    Step,
)
from marl_wrappers.core.types import Agent

_FLOAT32 = np.dtype(np.float32)


class _Changes(NamedTuple):
    """In group order: what became of each, and whether it has just entered."""

    fates: list[int]
    entered: list[bool]


# Observations and rewards in group order, masks by agent, and None if all agents just play on.
_Report = tuple[StepType, Sequence[Any], Sequence[Any], Mapping[Agent, Any], _Changes | None]


class ParallelEpisode(Episode[ParallelAdapter]):
    def __init__(self, adapter: ParallelAdapter, layout: Layout) -> None:
        super().__init__(adapter, layout)
        self._order = [agent for group in layout.groups.values() for agent in group.agents]
        self._everyone = tuple_getter(self._order)
        self._blanks = [layout.group_of(agent).blank_observation for agent in self._order]
        self._in_seat_order = tuple(self._order) == layout.agents
        self._playing: set[Agent] = set()
        self._seen: set[Agent] = set()
        self._owed: dict[Agent, float] = {}

    def agents(self) -> list[Agent]:
        return [agent for agent in self.layout.agents if agent in self._playing]

    def advance(self, actions: Sequence[Any]) -> _Report:
        """Takes an action for every possible agent, in group order."""
        if self.over:
            return self._start()
        count = len(self._order)
        joint = dict(zip(self._order, actions))
        all_playing = len(self._playing) == count
        if not (all_playing and self._in_seat_order):
            joint = {agent: joint[agent] for agent in self.agents()}
        outcome = self.adapter.step(joint)
        self.moves += 1
        observations, rewards, terminations, truncations, masks, agents = outcome
        if (
            all_playing
            and len(observations if agents is None else agents) == count
            and not (self.last_move or self._owed)
            and not (any(terminations.values()) or any(truncations.values()))
        ):
            try:
                return MID, self._everyone(observations), self._everyone(rewards), masks, None
            except KeyError:
                pass
        return self._account(JointStep(*outcome), starting=False)

    def _start(self) -> _Report:
        self._playing, self._seen, self._owed = set(), set(), {}
        report = self._account(self.adapter.reset(*self._begin()), starting=True)
        if self.over:
            raise self._over_at_once()
        return report

    def _account(self, outcome: JointStep, starting: bool) -> _Report:
        """Works out each agent's fate, for a step on which something may have changed."""
        listed = set(outcome.observations if outcome.agents is None else outcome.agents)
        for agent in listed - self.layout.seats.keys():
            raise self._unknown(agent)
        observations, rewards, fates, entered = [], [], [], []
        for agent, padding in zip(self._order, self._blanks, strict=True):
            reward = reward_amount(agent, outcome.rewards.get(agent, 0))
            fate = self._fate(agent, outcome, agent in listed, paid=reward != 0 and not starting)
            if fate == ABSENT and agent in self._seen:
                if reward:
                    self._drop_reward(agent, reward)
                reward = 0.0
            elif fate == ABSENT or starting:  # it has no timestep that could carry this yet
                if reward:
                    self._owed[agent] = self._owed.get(agent, 0.0) + reward
                reward = 0.0
            else:
                reward += self._owed.pop(agent, 0.0)
            present = fate != ABSENT
            observations.append(self._observation(agent, outcome, fate, padding))
            rewards.append(reward)
            fates.append(fate)
            entered.append(present and agent not in self._playing)
            if present:
                self._seen.add(agent)
        self._playing = {a for a, fate in zip(self._order, fates, strict=True) if fate == PLAYING}
        self.someone_left = len(self._playing) < len(self._seen)
        self.over = not self._playing
        if self.over:
            for agent, reward in self._owed.items():
                self._drop_reward(agent, reward)
        step_type = FIRST if starting else LAST if self.over else MID
        return step_type, observations, rewards, outcome.legal_actions, _Changes(fates, entered)

    def _fate(self, agent: Agent, outcome: JointStep, listed: bool, paid: bool) -> int:
        terminated, truncated = outcome.terminations.get(agent), outcome.truncations.get(agent)
        if terminated or truncated:
            born_and_gone = paid and agent not in self._seen
            if agent in self._playing or born_and_gone:
                return TERMINATED if terminated else TRUNCATED
            return ABSENT
        if listed:
            return TRUNCATED if self.last_move else PLAYING
        if agent not in self._playing:
            return ABSENT
        self.warn_once(
            "flag",
            f"Agent {agent!r} left the environment with neither flag set, and counts as "
            "terminated. Set its termination or its truncation on that step.",
        )
        return TERMINATED

    def _observation(self, agent: Agent, outcome: JointStep, fate: int, padding: Any) -> Any:
        if fate == ABSENT:
            return padding
        observation = outcome.observations.get(agent)
        if observation is not None:
            return observation
        if fate == PLAYING:
            raise BackendError(f"Agent {agent!r} is in play, but was given no observation.")
        return self._no_final_observation(agent)


class _GroupGatherer:
    """Builds one group's block from the reports of all environments."""

    def __init__(self, source: "ParallelSource", name: str, start: int) -> None:
        layout = source.layout
        group = layout.groups[name]
        self.name, self._agents = name, group.agents
        self._whole = len(layout.groups) == 1
        self._span = slice(start, start + len(group.agents))
        self._leading = leading = layout.members_shape(name)
        self.checker = checker_for(group.action_space)
        self._observations = reader_for(group.observation_spec)
        # Faster than NumPy on Python numbers, and it refuses None instead of making it NaN.
        self._pack_rewards = struct.Struct(f"{math.prod(leading)}f").pack_into
        self._masks = MaskReader(group, leading)
        self._all_act = constant(leading, False, bool)
        self._undiscounted = constant(leading, 1, np.float32)

    def _column(self, rows: Sequence[Sequence[Any]]) -> Sequence[Any]:
        if not self._whole:
            rows = [row[self._span] for row in rows]
        return rows[0] if len(rows) == 1 else list(chain.from_iterable(rows))

    def block(self, source: "ParallelSource", columns: Sequence[Sequence[Any]]) -> Block:
        _, observations, rewards, masks, changes = columns
        leading = self._leading
        if self._whole and len(observations) == 1:
            observations, rewards = observations[0], rewards[0]
        else:
            observations, rewards = self._column(observations), self._column(rewards)
        out = source.observation_buffers.get(self.name)
        try:
            observation = self._observations.many(observations, leading, out)
        except MISFIT:
            describe = self._describe(source, "observation")
            observation = read_all(self._observations, observations, leading, describe)
        reward = np.empty(leading, _FLOAT32)
        try:
            self._pack_rewards(reward, 0, *rewards)
        except (struct.error, *MISFIT):
            reward.flat = list(map(reward_amount, cycle(self._agents), rewards))
        terminal, discount, present, first = self._all_act, self._undiscounted, None, None
        fates = None
        if any(changes):
            unchanged = _Changes([PLAYING] * self._span.stop, [False] * self._span.stop)
            fate_rows, entered_rows = zip(*(change or unchanged for change in changes), strict=True)
            fates = np.array(self._column(fate_rows)).reshape(leading)
            entered = np.array(self._column(entered_rows)).reshape(leading)
            terminal, discount, real = TERMINAL[fates], DISCOUNT[fates], fates != ABSENT
            present = None if real.all() else real
            first = entered if entered.any() else None
        legal = self._masks.unmasked
        if fates is not None or any(masks):
            legal = self._legal(source, masks, fates)
        elif type(legal) is not np.ndarray:
            legal = map_leaves(lambda leaf: leaf, legal)  # a dict is not read-only
        return Block(
            self.name, ..., observation, legal, terminal, reward, reward, discount, present, first
        )

    def _legal(self, source: "ParallelSource", masks: Sequence[Any], fates: Any) -> Any:
        keeps_mask = None if fates is None else (fates == PLAYING) | (fates == TRUNCATED)
        if not any(masks):
            return map_leaves(
                lambda leaf: (leaf.T & keeps_mask.T).T.copy(),  # type: ignore[union-attr]
                self._masks.unmasked,
            )
        source.masked = True
        values = [row.get(agent) for row in masks for agent in self._agents]
        if keeps_mask is not None:
            for position in np.flatnonzero(~keeps_mask):
                values[position] = self._masks.nothing
        return read_all(self._masks, values, self._leading, self._describe(source, "action mask"))

    def _describe(self, source: "ParallelSource", what: str) -> Callable[[int], str]:
        def describe(position: int) -> str:
            row, slot = divmod(position, len(self._agents))
            return f"The {what} of agent {self._agents[slot]!r}{source._in_row(row)}"

        return describe


class ParallelSource(AdapterSource[ParallelEpisode]):
    def __init__(
        self, adapters: Sequence[ParallelAdapter], layout: Layout, check_masks: bool, name: str
    ) -> None:
        episodes = [ParallelEpisode(adapter, layout) for adapter in adapters]
        super().__init__(episodes, layout, check_masks, name)
        self._gatherers, start = [], 0
        for group_name, group in layout.groups.items():
            self._gatherers.append(_GroupGatherer(self, group_name, start))
            start += len(group.agents)

    def step(self, actions: Actions | None) -> Step:
        vector = self.layout.num_envs is not None
        if actions is None:
            rows: Sequence[Any] = [()] * len(self.episodes)
        elif len(actions) == 1:
            rows = self._gatherers[0].checker.rows(actions[0], 1 + vector)
            rows = rows if vector else [rows]
        else:
            parts = [
                gatherer.checker.rows(values, 1 + vector)
                for gatherer, values in zip(self._gatherers, actions, strict=True)
            ]
            by_row = zip(*parts, strict=True) if vector else [parts]
            rows = [list(chain.from_iterable(row)) for row in by_row]
        columns = list(zip(*self._advance_all(rows)))
        blocks = [gatherer.block(self, columns) for gatherer in self._gatherers]
        state = None if self.layout.state_space is None else self._state()
        if not vector:
            return Step(columns[0][0], blocks, self.episodes[0].moves, None, state)
        moves = np.array([episode.moves for episode in self.episodes])
        return Step(np.frombuffer(bytearray(columns[0]), np.int8), blocks, moves, None, state)

"""The contract for agents that take turns: reward between turns, and closing turns."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from dm_env import StepType

from marl_wrappers.core.actions import checker_for
from marl_wrappers.core.adapter import SequentialAdapter, Turn
from marl_wrappers.core.layout import Layout, Seat
from marl_wrappers.core.nests import leaves
from marl_wrappers.core.reading import (
    MISFIT,
    MaskReader,
    read_all,
    read_one,
    reader_for,
    reward_amount,
)
from marl_wrappers.core.source import Actions, AdapterSource, Episode
from marl_wrappers.core.step import (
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
    join_rows,
    split_turns,
)
from marl_wrappers.core.types import Agent

_LATER = object()
_NO_REWARD = np.float32(0)
_TERMINAL, _DISCOUNT = tuple(TERMINAL), tuple(DISCOUNT)

# Step type, seat, observation, mask, reward, fate, and whether it is the agent's first timestep.
_Report = tuple[StepType, Seat, Any, Any, float, int, bool]


class SequentialEpisode(Episode[SequentialAdapter]):
    def __init__(self, adapter: SequentialAdapter, layout: Layout) -> None:
        super().__init__(adapter, layout)
        self._seats = layout.seats
        self._owed: dict[Agent, float] = {}
        """The agents in play, and what each has earned since its previous timestep."""
        self._shown: set[Agent] = set()
        self._closing: deque[tuple[Agent, Any, Any, float, bool, bool]] = deque()
        """Agent, observation, mask, reward, whether truncated, whether never shown before."""
        self._mover: Agent | None = None
        self._awaiting_move = False

    def agents(self) -> list[Agent]:
        waiting = {closing[0] for closing in self._closing}
        return [agent for agent in self._seats if agent in self._owed or agent in waiting]

    def advance(self, action: Any) -> _Report:
        if self.over:
            return self._start()
        if self._awaiting_move:
            turn = self.adapter.step(action)
            self.moves += 1
            self._mover, rewards, _, exits, entries = turn
            if rewards or exits or entries or self._mover is None:
                self._record(turn)
            if self.last_move and self._mover is not None:
                self._record(self.adapter.interrupt())
        if self._closing:
            return self._close_one()
        agent = self._mover
        try:
            seat = self._seats[agent]
        except KeyError:
            raise self._unknown(agent) from None
        first = agent not in self._shown
        if first:
            self._shown.add(agent)
        reward, self._owed[agent] = self._owed.get(agent, 0.0), 0.0
        self._awaiting_move = True
        observation, mask = self.adapter.observe(agent)
        return MID, seat, observation, mask, reward, PLAYING, first

    def _start(self) -> _Report:
        turn = self.adapter.reset(*self._begin())
        agent = self._mover = turn.agent
        if agent is None:
            self.over = True
            raise self._over_at_once()
        if agent not in self._seats:
            raise self._unknown(agent)
        self._owed = dict.fromkeys(self._seats if turn.entries is None else (), 0.0)
        self._shown = {agent}
        self._closing.clear()
        if turn.rewards or turn.exits or turn.entries is not None:
            self._record(turn)
        self._awaiting_move = True
        observation, mask = self.adapter.observe(agent)
        return FIRST, self._seats[agent], observation, mask, 0.0, PLAYING, True

    def _record(self, turn: Turn) -> None:
        owed = self._owed
        for leaving in turn.exits:
            # Its closing turn may come after the backend has reused these arrays.
            kept = copy.deepcopy((leaving.observation, leaving.legal_actions))
            reward = reward_amount(leaving.agent, leaving.reward)
            self._leave(leaving.agent, *kept, reward, leaving.truncated)
        for agent in turn.entries or ():
            if agent not in self._seats:
                raise self._unknown(agent)
            owed.setdefault(agent, 0.0)
        if turn.agent is not None:
            owed.setdefault(turn.agent, 0.0)
        for agent, reward in turn.rewards.items():
            amount = reward if type(reward) is float else reward_amount(agent, reward)
            if agent in owed:
                owed[agent] += amount
            elif amount:
                self._drop_reward(agent, reward)
        self._mover = turn.agent
        if turn.agent is None:
            # The backend moves no more, so these are observed when their closing turns come.
            for agent in list(owed):
                self._leave(agent, _LATER, None, 0.0, turn.truncated)

    def _leave(self, agent: Agent, seen: Any, mask: Any, reward: float, truncated: bool) -> None:
        if agent not in self._seats:
            raise self._unknown(agent)
        total = reward + self._owed.pop(agent, 0.0)
        first = agent not in self._shown
        self._closing.append((agent, seen, mask, total, truncated, first))
        self._shown.discard(agent)
        self.someone_left = True

    def _close_one(self) -> _Report:
        agent, observation, mask, reward, truncated, first = self._closing.popleft()
        if observation is _LATER:
            observation, mask = self.adapter.observe(agent)
            # Games give no moves to an agent out of turn, but a learner must bootstrap from some.
            if self.last_move and not any(np.any(part) for part in leaves(mask)):
                mask = None
        elif observation is None:
            observation = self._no_final_observation(agent)
        self._awaiting_move = False
        self.over = self._mover is None and not self._closing
        fate = TRUNCATED if truncated else TERMINATED
        return (
            LAST if self.over else MID,
            self._seats[agent],
            observation,
            mask,
            reward,
            fate,
            first,
        )


class SequentialSource(AdapterSource[SequentialEpisode]):
    """One turn-based environment. Its arrays have no leading axis, which would only cost time."""

    def __init__(
        self, adapters: Sequence[SequentialAdapter], layout: Layout, check_masks: bool, name: str
    ) -> None:
        episodes = [SequentialEpisode(adapter, layout) for adapter in adapters]
        super().__init__(episodes, layout, check_masks, name)
        self._trusted = adapters[0]._observes_to_spec
        self._readers = {
            name: (reader_for(group.observation_spec), MaskReader(group, layout.batch_shape))
            for name, group in layout.groups.items()
        }

    def step(self, actions: Actions | None) -> Step:
        episode = self.episodes[0]
        step_type, seat, seen, mask, reward, fate, first = episode.advance(actions and actions[0])
        number, group, slot = seat
        if fate == TERMINATED:
            mask = self._readers[group][1].nothing
        elif mask is not None:
            self.masked = True
        if self._trusted and mask is not None:
            observation, legal = seen.copy(), mask.copy()
        else:
            observation, legal = self._read(seat, seen, mask)
        paid = np.float32(reward) if reward else _NO_REWARD
        entered = np.True_ if first else None
        block = Block(
            group,
            slot,
            observation,
            legal,
            _TERMINAL[fate],
            paid,
            paid,
            _DISCOUNT[fate],
            None,
            entered,
        )
        state = None if self.layout.state_space is None else self._state()
        return Step(step_type, [block], episode.moves, number, state)

    def _read(self, seat: Seat, seen: Any, mask: Any) -> tuple[Any, Any]:
        observations, masks = self._readers[seat.group]
        try:
            return observations.one(seen), masks.one(mask)
        except MISFIT:
            whose = f"of agent {self.layout.agents[seat.number]!r}"
            return (
                read_one(observations, seen, f"The observation {whose}"),
                read_one(masks, mask, f"The action mask {whose}"),
            )


class SequentialBatchSource(SequentialSource):
    """Many turn-based environments whose agents have equal spaces."""

    def __init__(
        self, adapters: Sequence[SequentialAdapter], layout: Layout, check_masks: bool, name: str
    ) -> None:
        super().__init__(adapters, layout, check_masks, name)
        self._group = next(iter(layout.groups))
        self._checker = checker_for(layout.groups[self._group].action_space)
        self._blocks: list[Block] = []

    def step(self, actions: Actions | None) -> Step:
        layout, leading = self.layout, self.layout.batch_shape
        if actions is None:
            moves: list[Any] = [None] * len(self.episodes)
        else:
            moves = self._checker.rows(join_rows(self._blocks, actions), 1)
        step_types, seats, seen, masks, rewards, fates, entered = zip(*self._advance_all(moves))
        agents = np.array([seat[0] for seat in seats])

        def describe(what: str) -> Callable[[int], str]:
            return lambda row: (
                f"The {what} of agent {layout.agents[agents[row]]!r}{self._in_row(row)}"
            )

        observations, mask_reader = self._readers[self._group]
        out = self.observation_buffers.get(self._group)
        observation = read_all(observations, seen, leading, describe("observation"), out)
        nothing = mask_reader.nothing
        kept = [nothing if fate == TERMINATED else m for m, fate in zip(masks, fates)]
        legal = read_all(mask_reader, kept, leading, describe("action mask"))
        reward, fate = np.array(rewards, np.float32), np.frombuffer(bytes(fates), np.uint8)
        first = np.frombuffer(bytearray(entered), bool) if any(entered) else None
        turns = Block(
            "",
            None,
            observation,
            legal,
            TERMINAL[fate],
            reward,
            reward,
            DISCOUNT[fate],
            None,
            first,
        )
        self._blocks = split_turns(turns, agents, layout)
        return Step(
            np.frombuffer(bytearray(step_types), np.int8),
            list(self._blocks),
            np.array([episode.moves for episode in self.episodes]),
            agents,
            None if layout.state_space is None else self._state(),
        )

"""What a restart does to a vector. "What a restart does" in docs/vector.md is the full account.

A row is *lost* from the moment its worker fails until the first timestep of its next episode.
Three things stay true, whichever call meets the failure:

1. For a lost row, only `Recovery` answers, from what the row last showed. It ends the episode as
   truncated, so the layers above see nothing but an ordinary end.
2. The new worker starts from a `Handover`, which the pool keeps up to date in this process.
   Nothing else of the old worker survives.
3. The new worker waits in episodes that nobody plays or sees. It writes a row into shared memory
   only when a step or a reset asks for that row.
"""

from collections.abc import Sequence

import numpy as np

from marl_wrappers.arrays.nests import Array, Raw, put, select, take, zeros
from marl_wrappers.arrays.spaces import spec_of
from marl_wrappers.core.array_env import Layer
from marl_wrappers.core.rows import block_index, merge_rows, row_numbers
from marl_wrappers.core.step import FIRST, LAST, MID, Actions, ArrayStep, Block
from marl_wrappers.core.types import Agent, Infos, ResetOptions, Rows
from marl_wrappers.vector.pool import WorkerPool


class Recovery(Layer):
    """Holds lost rows still while it makes up their closing steps, and then resets them."""

    def __init__(self, pool: WorkerPool) -> None:
        super().__init__(pool)
        self._pool = pool
        self._lost = pool.lost_rows
        self._asked = row_numbers(self.layout, None)
        rows = self.layout.batch_shape
        groups = {}
        for name, group in self.layout.block_groups.items():
            members = (*rows, len(group.agents))
            seen = zeros((group.observation_spec, group.legal_spec), members)
            groups[name] = {"seen": seen, "playing": np.zeros(members, bool)}
        space = self.layout.state_space
        self.memory = {
            "lost": self._lost,
            "groups": groups,
            "ended": np.ones(rows, bool),
            "cut_short": np.zeros(rows, bool),
            "moves": np.zeros(rows, np.int64),
            "agent": np.zeros(rows, np.int64),
            "state": () if space is None else zeros(spec_of(space), rows),
        }

    @property
    def cut_short(self) -> np.ndarray:
        """For each row, whether its latest episode was ended here, and not by its game."""
        return self.memory["cut_short"]  # type: ignore[no-any-return]

    def reset(self, reset_options: ResetOptions, rows: Rows = None) -> ArrayStep:
        step = self.inner.reset(reset_options, rows)
        self._lost[row_numbers(self.layout, rows)] = False
        return self.on_step(step)

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        self._asked = row_numbers(self.layout, rows)
        sound = ~self._lost[self._asked]
        if not sound.all():
            actions = actions and [take(values, sound) for values in actions]
            rows = self._asked[sound]
        self.inner.send(actions, rows)

    def recv(self) -> ArrayStep:
        parts = [self.inner.recv()]
        lost = self._asked[self._lost[self._asked]]
        ended = self.memory["ended"][lost]
        if not ended.all():
            parts.append(self._closing_step(lost[~ended]))
            self.cut_short[lost[~ended]] = True
        if ended.any():
            parts.append(self._pool.reset_as_before(lost[ended]))
            self._lost[lost[ended]] = False
        return self.on_step(merge_rows(self.layout, *parts) if len(lost) else parts[0])

    def on_step(self, step: ArrayStep) -> ArrayStep:
        rows = row_numbers(self.layout, step.rows)
        for block in step.blocks:
            kept = self.memory["groups"][block.group]
            put(kept["seen"], block.index, (block.observation, block.legal_actions))
            kept["playing"][rows[step.has_type(FIRST)]] = False
            kept["playing"][block.index] = ~block.terminal
        self.cut_short[rows[step.has_type(FIRST)]] = False
        self.memory["ended"][rows] = step.has_type(LAST)
        self.memory["moves"][rows] = step.moves
        if step.agent is not None:
            self.memory["agent"][rows] = step.agent
        if step.state is not None:
            put(self.memory["state"], rows, step.state)
        return step

    def agents(self) -> list[list[Agent]]:
        by_row = self.inner.agents()
        for row in np.flatnonzero(self._lost).tolist():
            by_row[row] = self._still_to_close(row)
        return by_row

    def infos(self) -> list[Infos]:
        by_row = self.inner.infos()
        for row in np.flatnonzero(self._lost).tolist():
            by_row[row] = {agent: {} for agent in self.layout.agents}
        return by_row

    def info_values(self, keys: Sequence[str]) -> np.ndarray:
        values = self.inner.info_values(keys)
        values[self._lost] = np.nan
        return values

    def render(self) -> list[Raw]:
        by_row = self.inner.render()
        for row in np.flatnonzero(self._lost).tolist():  # a video needs frames of one shape
            by_row[row] = np.zeros_like(by_row[row]) if type(by_row[row]) is np.ndarray else None
        return by_row

    def _still_to_close(self, row: int) -> list[Agent]:
        playing = {
            agent
            for name, group in self.layout.block_groups.items()
            for agent, plays in zip(group.agents, self.memory["groups"][name]["playing"][row])
            if plays
        }
        return [agent for agent in self.layout.agents if agent in playing]

    def _closing_step(self, rows: np.ndarray) -> ArrayStep:
        agent = None
        step_type = np.full(len(rows), int(LAST), np.int8)
        if self.layout.sequential:
            ((name, kept),) = self.memory["groups"].items()
            waiting = kept["playing"][rows]
            numbers = [
                self.layout.seats[each].number for each in self.layout.group_named(name).agents
            ]
            first_waiting = np.where(waiting, numbers, len(numbers)).min(1)
            # With nobody waiting, the episode still needs its LAST: a padding turn serves.
            agent = np.where(waiting.any(1), first_waiting, self.memory["agent"][rows])
            step_type[waiting.sum(1) > 1] = int(MID)
        blocks = [self._closing_block(name, rows, agent) for name in self.layout.block_groups]
        state = None if self.layout.state_space is None else take(self.memory["state"], rows)
        return ArrayStep(step_type, blocks, self.memory["moves"][rows], agent, state, rows)

    def _closing_block(self, name: str, rows: np.ndarray, agent: Array) -> Block:
        index = block_index(self.layout, rows, agent)
        group = self.layout.group_named(name)
        playing = self.memory["groups"][name]["playing"][index]
        seen = take(self.memory["groups"][name]["seen"], index)
        observation, legal = select(
            playing, seen, (group.blank_observation, group.mask_reader.nothing)
        )
        terminal = np.ones_like(playing)
        reward = np.zeros(playing.shape, np.float32)
        discount = playing.astype(np.float32)
        present = None if playing.all() else playing
        return Block(
            name, index, observation, legal, terminal, reward, reward, discount, present, None
        )

"""Adds up the raw returns in each environment of a vector."""

import numpy as np

from marl_wrappers.arrays.kernels import all_equal
from marl_wrappers.core.array_env import ArrayEnv, Layer
from marl_wrappers.core.rows import row_numbers
from marl_wrappers.core.step import FIRST, LAST, MID, ArrayStep, FinishedRows


class EpisodeTally(Layer):
    """Fills in `ArrayStep.finished`. Its memory is each agent's raw return so far, by group."""

    def __init__(self, inner: ArrayEnv) -> None:
        super().__init__(inner)
        groups = self.layout.block_groups
        for name, group in groups.items():
            self.memory[name] = np.zeros((*self.layout.batch_shape, len(group.agents)))
        agents = [agent for group in groups.values() for agent in group.agents]
        self._seat_order = np.argsort([self.layout.seats[agent].number for agent in agents])

    def on_step(self, step: ArrayStep) -> ArrayStep:
        for block in step.blocks:
            index, reward = block.index, block.raw_reward
            if self.layout.sequential:  # indexing by two arrays is slow, and few turns pay
                (paid,) = (reward != 0).nonzero()
                index, reward = (index[0][paid], index[1][paid]), reward[paid]
            self.memory[block.group][index] += reward.astype(np.float64)
        if all_equal(step.step_type, MID):
            return step
        rows = row_numbers(self.layout, step.rows)
        (ended,) = step.has_type(LAST).nonzero()
        if len(ended):
            step.finished = self._finished(rows[ended], step.moves[ended])
        started = rows[step.has_type(FIRST)]
        for returns in self.memory.values():
            returns[started] = 0
        return step

    def _finished(self, rows: np.ndarray, lengths: np.ndarray) -> FinishedRows:
        totals = np.concatenate([returns.take(rows, 0) for returns in self.memory.values()], 1)
        return FinishedRows(rows, lengths, self.layout.agents, totals.take(self._seat_order, 1))

"""Adds up each row's raw returns, and reports them when its episode ends."""

import numpy as np
from dm_env import StepType

from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import FinishedEpisode, Step


class EpisodeTally:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._returns = {name: np.zeros(layout.members_shape(name)) for name in layout.groups}
        self._all_mid = bytes([StepType.MID]) * (layout.num_envs or 0)
        self._order = np.argsort(np.concatenate(list(layout.numbers.values())))

    def __call__(self, step: Step) -> None:
        for block in step.blocks:
            self._returns[block.group][block.index] += block.raw_reward.astype(np.float64)
        if step.step_type.tobytes() == self._all_mid:
            return
        (ended,) = (step.step_type == StepType.LAST).nonzero()
        if len(ended):
            totals = np.concatenate([group[ended] for group in self._returns.values()], axis=1)
            columns = ended.tolist(), step.moves[ended].tolist(), totals[:, self._order].tolist()
            step.finished = [
                FinishedEpisode(row, length, dict(zip(self._layout.agents, returns, strict=True)))
                for row, length, returns in zip(*columns, strict=True)
            ]
        started = step.step_type == StepType.FIRST
        for returns in self._returns.values():
            returns[started] = 0

"""Lets a worker play on from a position that the user has set, as by `worker.env.restore`."""

import numpy as np

from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import FIRST, ArrayStep, first_flags, present_flags


class Takeover:
    """Shows the rest of each episode that was under way as an episode of its own.

    Its time starts at 0, and each agent's first timestep in it is marked as first.

    Args:
        opening: The latest step of the vector when the worker takes over.
    """

    def __init__(self, layout: Layout, opening: ArrayStep) -> None:
        self._opening = opening
        self._under_way = ~opening.has_type(FIRST)
        self._unseen = {
            name: np.ones((len(self._under_way), len(group.agents)), bool)
            for name, group in layout.block_groups.items()
        }

    @property
    def over(self) -> bool:
        """Whether every environment has started another episode since."""
        return not self._under_way.any()

    def as_new(self, step: ArrayStep) -> ArrayStep:
        """Takes every step once, from the opening one on."""
        shown = step.copy()
        if step is self._opening:
            shown.step_type = np.full_like(step.step_type, int(FIRST))
        else:
            self._under_way &= ~step.has_type(FIRST)
        shown.moves = step.moves - np.where(self._under_way, self._opening.moves, 0)
        for block in shown.blocks:
            if step is self._opening:  # these rewards were paid before the new episodes began
                block.reward = block.raw_reward = np.zeros_like(block.reward)
            unseen = self._unseen[block.group]
            present = present_flags(block)
            block.first = first_flags(block) | (unseen[block.index] & present)
            unseen[block.index] &= ~present
        return shown

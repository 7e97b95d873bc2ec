"""A sequential vector has all groups in one block. Only here is that split and joined again."""

from collections.abc import Callable
from operator import itemgetter

import numpy as np

from marl_wrappers.arrays.nests import Nest, concatenate, take
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.rows import map_blocks, places_by_value
from marl_wrappers.core.step import Actions, ArrayStep, Block

Hook = Callable[[Nest, Block], Nest]
StepHook = Callable[[ArrayStep], ArrayStep]


class GroupSplitter:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._names = list(layout.groups)
        positions = {name: position for position, name in enumerate(self._names)}
        self._positions = np.array([positions[seat.group] for seat in layout.seats.values()])

    def blocks(self, step: ArrayStep) -> list[Block]:
        """A block for each group that is in the step."""
        if not self._layout.mixed:
            return step.blocks
        (whole,) = step.blocks
        blocks = []
        for position, places in places_by_value(self._positions[step.agent]):
            index = (whole.index[0][places], self._layout.slots[step.agent[places]])
            blocks.append(map_blocks(itemgetter(places), self._names[position], index, whole))
        return blocks

    def by_group(self, on_step: StepHook) -> StepHook:
        """Makes a function that replaces fields of each block see a block for each group."""
        if not self._layout.mixed:
            return on_step

        def split_and_join(step: ArrayStep) -> ArrayStep:
            (whole,) = step.blocks
            step.blocks = self.blocks(step)
            blocks = on_step(step).blocks
            order = _row_order(blocks)
            step.blocks = [
                map_blocks(lambda *a: np.concatenate(a)[order], whole.group, whole.index, *blocks)
            ]
            return step

        return split_and_join

    def map_actions(self, hook: Hook, actions: Actions, answered: ArrayStep) -> Actions:
        """Calls `hook` with each group's actions and the block that they answer."""
        blocks = self.blocks(answered)
        if not self._layout.mixed:
            return list(map(hook, actions, blocks))
        rows = answered.blocks[0].index[0]
        results = [hook(take(actions[0], rows.searchsorted(b.index[0])), b) for b in blocks]
        return [take(concatenate(results), _row_order(blocks))]


def _row_order(blocks: list[Block]) -> np.ndarray:
    return np.argsort(np.concatenate([block.index[0] for block in blocks]))

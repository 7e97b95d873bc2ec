"""What an export does with an action that the mask forbids: it refuses or replaces it."""

import functools
from collections.abc import Sequence

import numpy as np

from marl_wrappers.arrays.actions import allowed
from marl_wrappers.arrays.errors import IllegalActionError
from marl_wrappers.arrays.nests import Nest, select
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.seeding import wrapper_generator
from marl_wrappers.core.step import Block, check_actions, whose
from marl_wrappers.loops.random import random_actions


def masked_error(refusal: IllegalActionError, export: str, hint: str = "") -> IllegalActionError:
    """The environment's refusal of a masked action, with the ways out that an export has."""
    return IllegalActionError(
        f"{refusal} Choose from the action mask.{hint} To play a random legal action in place of a "
        f"masked one, give {export} replace_masked=True."
    )


class BlockActions:
    """Checks the actions of an export that steps whole blocks."""

    def __init__(self, layout: Layout, export: str, replace_masked: bool) -> None:
        self._layout = layout
        self._export = export
        self._replace_masked = replace_masked
        self._rng = np.random.default_rng()

    def seed(self, seeds: Sequence[int] | None) -> None:
        self._rng = wrapper_generator(seeds, depth=0)

    def checked(self, actions: Nest, block: Block) -> Nest:
        layout = self._layout
        try:
            return check_actions(layout, block, actions)
        except IllegalActionError as error:
            refusal = error
        group = layout.group_named(block.group)
        # Without the masks, this raises for every other fault, such as an action out of range.
        owner = functools.partial(whose, layout, block)
        actions = group.checker.check(actions, None, block.terminal, owner)
        if not self._replace_masked:
            raise masked_error(refusal, self._export)
        space = group.action_space
        kept = allowed(space, actions, block.legal_actions, group.padded_bits) | block.terminal
        drawn = random_actions(space, block.legal_actions, self._rng)
        return check_actions(layout, block, select(kept, actions, drawn))

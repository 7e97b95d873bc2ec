"""What an export does with an action that the mask forbids: it refuses or replaces it."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from marl_wrappers.arrays.actions import ActionChecker
from marl_wrappers.arrays.errors import CONVERSION_ERRORS, IllegalActionError
from marl_wrappers.arrays.masks import allowed
from marl_wrappers.arrays.nests import Nest, Raw, select
from marl_wrappers.arrays.spaces import Space
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.seeding import derive_seed, wrapper_generator
from marl_wrappers.core.step import Block, check_actions, whose
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.loops.random import random_actions


class MaskedActions:
    """Deals with them for an export that steps whole blocks, or that passes actions by agent.

    Args:
        export: The export's name, for the error.
        hint: A sentence for the error, which says where the mask is.
    """

    def __init__(self, layout: Layout, export: str, replace_masked: bool, hint: str = "") -> None:
        self._layout = layout
        self._export = export
        self._replace_masked = replace_masked
        self._hint = hint
        self._rng = np.random.default_rng()

    def seed(self, seed: int) -> None:
        self._rng = np.random.default_rng(derive_seed(seed, 2))

    def seed_rows(self, seeds: Sequence[int] | None) -> None:
        self._rng = wrapper_generator(seeds, depth=0)

    def checked(self, actions: object, block: Block) -> Nest:
        """The actions that answer a block, with the masked ones replaced."""
        layout = self._layout
        try:
            return check_actions(layout, block, actions)
        except IllegalActionError as error:
            refusal = error
        group = layout.group_named(block.group)
        # Without the masks, this raises for every other fault, such as an action out of range.
        owner = functools.partial(whose, layout, block)
        actions = group.checker.check(actions, None, block.terminal, owner)
        space = group.action_space
        drawn = self._draw_or_refuse(space, block.legal_actions, refusal)
        kept = allowed(space, actions, block.legal_actions, group.padded_bits) | block.terminal
        return check_actions(layout, block, select(kept, actions, drawn))

    def replacements(
        self, actions: Mapping[Agent, Raw], seen: Mapping[Agent, OLT], refusal: IllegalActionError
    ) -> dict[Agent, Nest]:
        """After a refused step: a new action for each agent whose own only the mask forbids."""
        drawn = {}
        for agent, action in actions.items():
            if agent not in seen or seen[agent].terminal or not self._layout.check_masks:
                continue
            group = self._layout.group_of(agent)
            legal = seen[agent].legal_actions
            if _fits(group.checker, action, None) and not _fits(group.checker, action, legal):
                drawn[agent] = self._draw_or_refuse(group.action_space, legal, refusal)
        return drawn

    def _draw_or_refuse(self, space: Space, legal: Nest, refusal: IllegalActionError) -> Nest:
        if not self._replace_masked:
            raise IllegalActionError(
                f"{refusal} Choose from the action mask.{self._hint} To play a random legal action "
                f"in place of a masked one, give {self._export} replace_masked=True."
            ) from None
        return random_actions(space, legal, self._rng)


def _fits(checker: ActionChecker, action: object, legal: Nest) -> bool:
    try:
        checker.one(action, legal)
    except CONVERSION_ERRORS:
        return False
    return True

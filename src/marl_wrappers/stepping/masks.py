"""The masks that the books supply where a backend has none that a learner could use."""

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.nests import Array, Nest, map_leaves
from marl_wrappers.arrays.spaces import Space, space_parts


def idle_mask(action_space: Space) -> Nest:
    """For an agent that is kept while the backend lacks it: only its first choice is legal."""

    def first_only(space: Space) -> Nest:
        if isinstance(space, spaces.Discrete):
            return np.arange(space.n) == 0
        if isinstance(space, spaces.MultiDiscrete):
            return tuple(np.arange(size) == 0 for size in space.nvec.flat)
        return np.full(space.shape or (), not isinstance(space, spaces.MultiBinary))

    return map_leaves(first_only, space_parts(action_space))


def with_a_choice(action_space: Space, legal: Nest, truncated: Array) -> Nest:
    """Allows every choice where a truncated agent has none.

    Games offer no move out of turn or after their end, but a learner must bootstrap from some.
    """

    def opened(mask: np.ndarray) -> Array:
        return mask | (truncated & ~mask.any(-1))[..., None]

    def part(space: Space, mask: Nest) -> Nest:
        has_choices = isinstance(space, (spaces.Discrete, spaces.MultiDiscrete))
        return map_leaves(opened, mask) if has_choices else mask

    return map_leaves(part, space_parts(action_space), legal)

"""Tells which of some well-formed actions their masks allow."""

import functools

import numpy as np
from gymnasium import spaces

from marl_wrappers.core.nests import leaves, map_leaves
from marl_wrappers.core.spaces import Space, space_parts
from marl_wrappers.core.types import Array, Nest


def allowed(space: Space, actions: Nest, legal: Nest, ignore_bits: bool = False) -> Array:
    """A flag for each action. The leading axes of actions and masks broadcast together.

    With `ignore_bits`, the masks of `MultiBinary` parts forbid nothing.
    """

    def part_allowed(part: Space, action: Array, mask: Nest) -> Array:
        if isinstance(part, spaces.Discrete):
            return _chosen(mask, action - part.start)
        if isinstance(part, spaces.MultiDiscrete):
            choices = (action - part.start).reshape(*action.shape[: -part.nvec.ndim], -1)
            branches = map(_chosen, mask, np.moveaxis(choices, -1, 0))
            return functools.reduce(np.logical_and, branches)
        axes = tuple(range(-len(part.shape or ()), 0))
        enforced = isinstance(part, spaces.MultiBinary) and not ignore_bits
        return np.all(action <= mask, axes) if enforced else np.True_

    flags = map_leaves(part_allowed, space_parts(space), actions, legal)
    return functools.reduce(np.logical_and, leaves(flags))


def _chosen(mask: np.ndarray, choices: Array) -> Array:
    return np.take_along_axis(mask, np.asarray(choices)[..., None], -1)[..., 0]

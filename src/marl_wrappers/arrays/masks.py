"""What masks allow, and the masks of agents to whom the backend offers nothing."""

import functools

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.nests import Array, Nest, leaves, map_leaves
from marl_wrappers.arrays.spaces import Space, space_parts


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


def offers_a_choice(space: Space, legal: Nest) -> bool:
    """Whether every discrete part of an action has something that its mask allows."""

    def offers(part: Space, mask: Nest) -> bool:
        discrete = isinstance(part, (spaces.Discrete, spaces.MultiDiscrete))
        return not discrete or all(branch.any() for branch in leaves(mask))

    return all(leaves(map_leaves(offers, space_parts(space), legal)))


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

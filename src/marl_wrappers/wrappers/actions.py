"""Wrappers for continuous actions."""

from typing import Any, TypeGuard

import numpy as np
from gymnasium import spaces

from marl_wrappers.core.environment import Environment, array_env
from marl_wrappers.core.nests import leaves, map_leaves
from marl_wrappers.core.spaces import Space, box, map_space, space_parts
from marl_wrappers.core.step import Block
from marl_wrappers.core.types import Array, Nest
from marl_wrappers.wrappers.base import ActionWrapper
from marl_wrappers.wrappers.layers import trusted


def _continuous(space: Space) -> TypeGuard[spaces.Box]:
    return isinstance(space, spaces.Box) and space.low.dtype.kind == "f"


def _own_spaces(wrapper: ActionWrapper) -> dict[str, Nest]:
    """The parts of each group's action space beneath a wrapper, if some are continuous."""
    name = type(wrapper).__name__
    layout = array_env(wrapper.env).layout
    if layout.widened_bounds:
        raise ValueError(
            f"{name} needs each agent's own bounds, which PadActions has joined. "
            "Put it beneath PadActions."
        )
    parts = {key: space_parts(group.action_space) for key, group in layout.groups.items()}
    if not any(map(_continuous, leaves(parts))):
        agent, space = next(iter(wrapper.env.action_spaces.items()))
        raise ValueError(
            f"{name} needs continuous actions, and no agent has any: {agent!r} has {space}. "
            "Leave the wrapper out."
        )
    return parts


class ClipAction(ActionWrapper):
    """Clips continuous actions to their bounds. The space stays as it is."""

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        self._own_spaces = _own_spaces(self)

    @trusted
    def transform(self, action: Nest, block: Block) -> Nest:
        return map_leaves(_clipped, self._own_spaces[block.group], action)


def _clipped(space: Space, action: Array) -> Array:
    return np.minimum(np.maximum(action, space.low), space.high) if _continuous(space) else action


class RescaleAction(ActionWrapper):
    """Takes continuous actions in `[low, high]` and maps them linearly onto their real bounds."""

    def __init__(self, env: Environment, low: Any = -1, high: Any = 1) -> None:
        self._low = np.asarray(low, np.float64)
        self._high = np.asarray(high, np.float64)
        if not (np.isfinite(self._high - self._low) & (self._low < self._high)).all():
            raise ValueError(f"RescaleAction needs finite low < high, not {low} and {high}.")
        self._outer_spaces: dict[str, Nest] = {}
        super().__init__(env)
        self._own_spaces = _own_spaces(self)

    def transform_space(self, space: Space, group: str) -> Space:
        def outer(part: Space) -> Space:
            if not _continuous(part):
                return part
            if not part.is_bounded():
                agent = self.groups[group][0]
                raise ValueError(f"RescaleAction needs bounded actions, but {agent!r} has {part}.")
            return box(self._low, self._high, part.shape, part.dtype)

        space = map_space(outer, space)
        self._outer_spaces[group] = space_parts(space)
        return space

    @trusted
    def transform(self, action: Nest, block: Block) -> Nest:
        group = block.group
        return map_leaves(_rescaled, self._own_spaces[group], self._outer_spaces[group], action)


def _rescaled(own: Space, outer: spaces.Box, action: Array) -> Array:
    if not _continuous(own):
        return action
    low = outer.low.astype(np.float64)
    share = (action - low) / (outer.high - low)
    return (1 - share) * own.low + share * own.high  # exact at both ends

"""Wrappers for continuous actions."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.spaces import Space
from marl_wrappers.core.step import Block
from marl_wrappers.core.types import Nest
from marl_wrappers.wrappers.base import ActionWrapper
from marl_wrappers.wrappers.leafwise import Convert, box, leafwise, unchanged


class _ContinuousActionWrapper(ActionWrapper):
    """Converts the continuous parts of the actions, and leaves the others alone."""

    def __init__(self, env: Environment) -> None:
        self._converts: dict[str, Convert] = {}
        self._applies = False
        super().__init__(env)
        if self._widens_bounds:
            raise ValueError(
                f"{type(self).__name__} needs each agent's own bounds, which PadActions has "
                "joined. Put it beneath PadActions."
            )
        if not self._applies:
            agent, space = next(iter(env.action_spaces.items()))
            raise ValueError(
                f"{type(self).__name__} needs continuous actions, and no agent has any: "
                f"{agent!r} has {space}. Leave the wrapper out."
            )

    def _build(self, space: spaces.Box, group: str) -> tuple[Space, Convert]:
        raise NotImplementedError

    def transform_space(self, space: Space, group: str) -> Space:
        def build(part: Space, _: str) -> tuple[Space, Convert]:
            if not (isinstance(part, spaces.Box) and part.low.dtype.kind == "f"):
                return part, unchanged
            self._applies = True
            return self._build(part, group)

        space, self._converts[group] = leafwise(space, build)
        return space

    def transform(self, action: Nest, block: Block) -> Nest:
        return self._converts[block.group](action, block)


class ClipAction(_ContinuousActionWrapper):
    """Clips continuous actions to their bounds. The space stays as it is."""

    def _build(self, space: spaces.Box, group: str) -> tuple[Space, Convert]:
        return space, lambda action, _: np.minimum(np.maximum(action, space.low), space.high)


class RescaleAction(_ContinuousActionWrapper):
    """Takes continuous actions in `[low, high]` and maps them linearly onto their real bounds."""

    def __init__(self, env: Environment, low: Any = -1, high: Any = 1) -> None:
        self._low, self._high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        if not (np.isfinite(self._high - self._low) & (self._low < self._high)).all():
            raise ValueError(f"RescaleAction needs finite low < high, not {low} and {high}.")
        super().__init__(env)

    def _build(self, space: spaces.Box, group: str) -> tuple[Space, Convert]:
        if not space.is_bounded():
            agent = self._layout.groups[group].agents[0]
            raise ValueError(f"RescaleAction needs bounded actions, but {agent!r} has {space}.")
        outer = box(self._low, self._high, space.shape, space.dtype)
        low, span = outer.low.astype(np.float64), outer.high.astype(np.float64) - outer.low

        def rescale(action: Any, _: Block) -> Any:
            share = (action - low) / span
            return (1 - share) * space.low + share * space.high  # exact at both ends

        return outer, rescale

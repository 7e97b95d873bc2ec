"""Wrappers that scale by running statistics."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.spaces import Space, bounds
from marl_wrappers.core.step import Block, Step
from marl_wrappers.wrappers.base import RewardWrapper
from marl_wrappers.wrappers.leafwise import (
    BuiltObservationWrapper,
    Convert,
    box,
    float_dtype,
    leafwise,
)
from marl_wrappers.wrappers.moments import (
    EPSILON,
    MomentsRegistry,
    RunningMoments,
    rows_by_slot,
)
from marl_wrappers.wrappers.rewards import checked_bounds


class StandardizeObservation(BuiltObservationWrapper):
    """Gives each feature mean 0 and deviation 1: `(x - mean) / sqrt(variance + 1e-8)`.

    An observation joins the statistics before it is scaled. Padding rows never do.

    Args:
        env: The environment.
        over: `"time"` keeps running statistics for each feature. `"features"` keeps none, and
            scales each array of a single observation by its own mean and deviation.
        per_agent: Keeps statistics for each agent instead of each group.
        include_state: Standardises `extras["state"]` too.
        clip: Limits the results to `[-clip, clip]`.
    """

    def __init__(
        self,
        env: Environment,
        over: str = "time",
        per_agent: bool = False,
        include_state: bool = False,
        clip: float | None = None,
    ) -> None:
        if over not in ("time", "features"):
            raise ValueError(f"over must be 'time' or 'features', not {over!r}.")
        if clip is not None and not clip > 0:
            raise ValueError(f"clip must be positive or None, not {clip!r}.")
        self._running, self._per_agent, self._clip = over == "time", per_agent, clip
        super().__init__(env)
        if include_state:
            if self._layout.state_space is None:
                raise ValueError("include_state needs an environment made with with_state=True.")
            space, self._convert_state = leafwise(self._layout.state_space, self._build_state_leaf)
            self._attach(self._on_state, dataclasses.replace(self._layout, state_space=space))

    @cached_property
    def _registry(self) -> MomentsRegistry:
        return MomentsRegistry(self, "observation")

    def _build_leaf(self, space: Space, group: str, path: str) -> tuple[Space, Convert]:
        shape = bounds(space)[0].shape
        if not self._running:
            return self._finished(space, _over_features(shape))
        moments = self._registry.for_group(group, self._per_agent, path, shape)
        if len(moments) > 1:
            return self._finished(space, lambda value, block: _by_agent(moments, value, block))
        (shared,) = moments
        return self._finished(
            space, lambda value, block: shared.centered(value, block.present) / shared.deviation
        )

    def _build_state_leaf(self, space: Space, path: str) -> tuple[Space, Convert]:
        shape = bounds(space)[0].shape
        if not self._running:
            return self._finished(space, _over_features(shape))
        moments = self._registry.create(f"state{path}", shape)
        return self._finished(space, lambda value, _: moments.centered(value) / moments.deviation)

    def _finished(self, space: Space, scale: Convert) -> tuple[Space, Convert]:
        dtype, clip = float_dtype(space.dtype), self._clip
        new_space = box(-(clip or np.inf), clip or np.inf, space.shape or (), dtype)
        if clip is None:
            return new_space, lambda value, block: scale(value, block).astype(dtype)
        return new_space, lambda value, block: scale(value, block).clip(-clip, clip).astype(dtype)

    def _on_state(self, step: Step) -> None:
        step.state = self._convert_state(step.state, step.blocks[0])


def _over_features(shape: tuple[int, ...]) -> Convert:
    axes = tuple(range(-len(shape), 0))

    def scale(value: Any, _: Block) -> Any:
        centered = value - value.mean(axes, np.float64, keepdims=True)
        deviation = np.sqrt((centered * centered).mean(axes, keepdims=True))
        varied = value.max(axes, keepdims=True) != value.min(axes, keepdims=True)
        return (centered / np.where(varied, deviation, np.inf))[()]

    return scale


def _by_agent(moments: list[RunningMoments], value: Any, block: Block) -> Any:
    scaled = np.empty(value.shape)
    for slot, rows in rows_by_slot(block):
        present = None if block.present is None else block.present[rows]
        scaled[rows] = moments[slot].centered(value[rows], present) / moments[slot].deviation
    return scaled[()]


class StandardizeReward(RewardWrapper):
    """Divides each reward by the running deviation of the discounted return, then clips it.

    The mean is not subtracted, which would change what is optimal. Until the returns have varied
    at all, rewards are only clipped.

    Args:
        env: The environment.
        lower_bound: The least reward after scaling.
        upper_bound: The greatest reward after scaling.
        gamma: The discount of the return whose deviation is tracked.
        per_agent: Keeps statistics for each agent instead of each group.
    """

    _exact = True

    def __init__(
        self,
        env: Environment,
        lower_bound: float = -10,
        upper_bound: float = 10,
        gamma: float = 0.99,
        per_agent: bool = False,
    ) -> None:
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be between 0 and 1, not {gamma!r}.")
        self._low, self._high = checked_bounds(lower_bound, upper_bound)
        self._gamma = gamma
        super().__init__(env)
        layout, registry = self._layout, MomentsRegistry(self, "reward")
        self._moments = {
            name: registry.for_group(name, per_agent, "", ()) for name in layout.groups
        }
        self._returns = {name: np.zeros(layout.members_shape(name)) for name in layout.groups}

    def transform(self, reward: Any, block: Block) -> Any:
        memory, moments = self._returns[block.group], self._moments[block.group]
        earlier = memory[block.index]
        if block.first is not None:
            earlier = np.where(block.first, 0, earlier)
        returns = earlier * self._gamma + reward
        rewarded = block.rewarded
        if len(moments) == 1:
            scale = _return_scale(moments[0], returns, rewarded)
        else:
            scale = np.empty(reward.shape)
            for slot, rows in rows_by_slot(block):
                counted = None if rewarded is None else rewarded[rows]
                scale[rows] = _return_scale(moments[slot], returns[rows], counted)
        memory[block.index] = returns
        return np.minimum(np.maximum(np.float32(reward / scale), self._low), self._high)


def _return_scale(moments: RunningMoments, returns: Any, counted: Any) -> Any:
    moments.centered(returns, counted)
    return moments.deviation if moments.m2 > EPSILON**2 * moments.count else 1.0

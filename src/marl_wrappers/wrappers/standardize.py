"""Wrappers that scale by running statistics."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import optree
from dm_env import specs
from gymnasium import spaces

from marl_wrappers.arrays.nests import Array, Nest, leafwise, map_leaves
from marl_wrappers.arrays.spaces import Space, bounds, box, map_space, space_parts
from marl_wrappers.core.array_env import Layer
from marl_wrappers.core.environment import Environment, add_layer, frozen, stack_of
from marl_wrappers.core.statistics import with_loaded
from marl_wrappers.core.step import ArrayStep, Block
from marl_wrappers.core.types import Agent
from marl_wrappers.wrappers.base import (
    ObservationWrapper,
    RewardWrapper,
    declare_memory,
    top_layer,
    wrappers_of,
)
from marl_wrappers.wrappers.layers import trusted
from marl_wrappers.wrappers.moments import EPSILON, MomentsMaker, RunningMoments, places_by_slot
from marl_wrappers.wrappers.observations import float_dtype
from marl_wrappers.wrappers.rewards import checked_bounds

_RETURN = specs.Array((), np.float64)


class _Scaler:
    """Scales one plain part, by one set of moments, by one for each agent, or else by itself."""

    def __init__(self, space: Space, moments: list[RunningMoments], clip: float | None) -> None:
        self._moments = moments
        self._clip = clip
        self._dtype = float_dtype(space.dtype)
        self._axes = tuple(range(-len(space.shape or ()), 0))

    def scale(self, value: Array, block: Block | None) -> Array:
        if len(self._moments) == 1:
            (moments,) = self._moments
            scaled = moments.centered(value, block and block.present) / moments.deviation
        elif self._moments and block:
            scaled = self._by_agent(value, block)
        else:
            scaled = self._over_features(value)
        if self._clip is not None:
            scaled = scaled.clip(-self._clip, self._clip)
        return scaled.astype(self._dtype)

    def _by_agent(self, value: Array, block: Block) -> Array:
        scaled = np.empty(value.shape)
        for slot, places in places_by_slot(block):
            moments = self._moments[slot]
            present = None if block.present is None else block.present[places]
            scaled[places] = moments.centered(value[places], present) / moments.deviation
        return scaled[()]

    def _over_features(self, value: Array) -> Array:
        centered = value - value.mean(self._axes, np.float64, keepdims=True)
        deviation = np.sqrt((centered * centered).mean(self._axes, keepdims=True))
        varied = value.max(self._axes, keepdims=True) != value.min(self._axes, keepdims=True)
        return (centered / np.where(varied, deviation, np.inf))[()]


class _StateLayer(Layer):
    def __init__(self, inner: Layer, space: Space, scale: Callable[..., Nest]) -> None:
        super().__init__(inner, dataclasses.replace(inner.layout, state_space=space))
        self._scale = scale

    def on_step(self, step: ArrayStep) -> ArrayStep:
        step.state = self._scale(step.state, None)
        return step


class StandardizeObservation(ObservationWrapper):
    """Scales each feature to mean 0 and standard deviation 1.

    The result is `(x - mean) / sqrt(variance + 1e-8)`. Each observation is added to the statistics
    before it is scaled. The padding of absent agents is never added. While the statistics are
    frozen, a feature that they never saw vary is divided by 1.

    Args:
        env: The environment.
        over: `"time"` keeps running statistics for each feature. `"features"` keeps none, and
            scales each array of a single observation by its own mean and deviation.
        per_agent: Keeps statistics for each agent instead of each group.
        include_state: Standardises `extras["state"]` too.
        clip: Limits the results to `[-clip, clip]`.
        keys: Scales only these entries of a dict observation. The others stay as they are.

    Examples:
        >>> import marl_wrappers as mw
        >>> env = mw.StandardizeObservation(mw.make("gymnasium:FrozenLake-v1", is_slippery=False))
        >>> timestep = env.reset()  # on square 0
        >>> timestep = env.step({"agent_0": 1})  # on square 4: the mean is 2, the deviation 2
        >>> print(timestep.observation["agent_0"].observation)
        1.0
    """

    def __init__(
        self,
        env: Environment,
        over: Literal["time", "features"] = "time",
        per_agent: bool = False,
        include_state: bool = False,
        clip: float | None = None,
        *,
        keys: Sequence[str] | None = None,
    ) -> None:
        if isinstance(keys, str) or (keys is not None and not len(keys)):
            raise ValueError(f"keys must list some entries of the observation, not {keys!r}.")
        if over not in ("time", "features"):
            raise ValueError(f"over must be 'time' or 'features', not {over!r}.")
        if clip is not None and not clip > 0:
            raise ValueError(f"clip must be positive or None, not {clip!r}.")
        self._clip = clip
        self._keys = None if keys is None else list(keys)
        self._unscaled: dict[str, Space] = {}
        super().__init__(env)
        layout = stack_of(env).layout
        maker = MomentsMaker(top_layer(self), "observation")

        def scalers(space: Space, group: str | None) -> Callable[..., Nest]:
            def scaler(entries: tuple[Any, ...], part: Any) -> _Scaler:
                path = "".join(f"/{entry}" for entry in entries)
                if over == "features":
                    return _Scaler(part, [], clip)
                if group is None:
                    return _Scaler(part, [maker.create(f"state{path}", part.shape)], clip)
                return _Scaler(part, maker.for_group(group, per_agent, path, part.shape), clip)

            parts = optree.tree_map_with_path(scaler, space_parts(space))
            return leafwise(map_leaves(lambda part: part.scale, parts))

        self._scalers = {name: scalers(space, name) for name, space in self._unscaled.items()}
        if include_state:
            if layout.state_space is None:
                raise ValueError("include_state needs an environment made with with_state=True.")
            space = map_space(self._scaled_space, layout.state_space)
            add_layer(self, _StateLayer(top_layer(self), space, scalers(layout.state_space, None)))

    def transform_space(self, space: Space, group: str) -> Space:
        if self._keys is None:
            self._unscaled[group] = space
            return map_space(self._scaled_space, space)
        entries = space.spaces if isinstance(space, spaces.Dict) else {}
        if missing := [key for key in self._keys if key not in entries]:
            raise ValueError(f"keys names {missing}, but {space} has no such entry.")
        self._unscaled[group] = spaces.Dict([(key, entries[key]) for key in self._keys])
        scaled = {key: map_space(self._scaled_space, entries[key]) for key in self._keys}
        return spaces.Dict(list((entries | scaled).items()))

    def _scaled_space(self, space: Space) -> Space:
        reach = self._clip or np.inf
        return box(-reach, reach, bounds(space)[0].shape, float_dtype(space.dtype))

    @trusted
    def transform(self, observation: Nest, block: Block) -> Nest:
        if self._keys is None:
            return self._scalers[block.group](observation, block)
        chosen = {key: observation[key] for key in self._keys}
        return observation | self._scalers[block.group](chosen, block)


@contextlib.contextmanager
def standardized_apart(
    env: Environment, agents: Collection[Agent], state: Mapping[str, Array]
) -> Iterator[None]:
    """Freezes a single environment, and scales these agents' observations by another state."""
    stack = stack_of(env)

    def scale_apart(
        scale: Callable[..., Nest], members: list[Agent], observation: Nest, block: Block
    ) -> Nest:
        scaled = scale(observation, block)
        stack.set_statistics(other)
        try:
            apart = scale(observation, block)
        finally:
            stack.set_statistics(own)
        chosen = np.array([agent in agents for agent in members])[block.index]
        # Transposed, so that the agents' axis is the last, along which `chosen` is broadcast.
        return map_leaves(lambda a, b: np.where(chosen, a.T, b.T).T.copy()[()], apart, scaled)

    with frozen(env), contextlib.ExitStack() as undo:
        own = stack.get_statistics()
        other = with_loaded(own, state)
        for wrapper in wrappers_of(env):
            if isinstance(wrapper, StandardizeObservation):
                scalers = wrapper._scalers
                undo.callback(scalers.update, dict(scalers))
                for group, members in wrapper.groups.items():
                    scalers[group] = functools.partial(scale_apart, scalers[group], members)
        yield


class StandardizeReward(RewardWrapper):
    """Divides each reward by the running standard deviation of the discounted return.

    The result is then clipped. The mean is not subtracted, because that would change which policy
    is best. As long as all returns have been equal, rewards are only clipped.

    Args:
        env: The environment.
        lower_bound: The least reward after scaling.
        upper_bound: The greatest reward after scaling.
        gamma: The discount of the return whose deviation is tracked.
        per_agent: Keeps statistics for each agent instead of each group.

    Examples:
        >>> import marl_wrappers as mw
        >>> env = mw.StandardizeReward(mw.make("openspiel:matrix_pd"))
        >>> timestep = env.reset()
        >>> timestep = env.step({"player_0": 0, "player_1": 1})  # the game pays 0 and 10
        >>> print(*timestep.reward.values())
        0.0 2.0
    """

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
        maker = MomentsMaker(top_layer(self), "reward")
        groups = self.groups
        self._moments = {name: maker.for_group(name, per_agent, "", ()) for name in groups}
        self._returns = {name: declare_memory(self, name, _RETURN) for name in groups}

    @trusted
    def transform(self, reward: Any, block: Block) -> Any:
        memory = self._returns[block.group]
        moments = self._moments[block.group]
        returns = memory[block.index] * self._gamma + reward
        rewarded = block.rewarded
        if len(moments) == 1:
            scale = _return_scale(moments[0], returns, rewarded)
        else:
            scale = np.empty(reward.shape)
            for slot, places in places_by_slot(block):
                counted = None if rewarded is None else rewarded[places]
                scale[places] = _return_scale(moments[slot], returns[places], counted)
        memory[block.index] = returns
        scaled = reward.astype(np.float64) / scale  # NumPy 1 would divide an array in float32
        return np.minimum(np.maximum(np.float32(scaled), self._low), self._high)


def _return_scale(moments: RunningMoments, returns: Array, counted: Array) -> Array:
    moments.centered(returns, counted)
    return moments.deviation if moments.m2 > EPSILON**2 * moments.count else 1.0

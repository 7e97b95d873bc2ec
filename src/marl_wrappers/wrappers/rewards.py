"""Reward wrappers that keep no memory."""

import reprlib
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.kernels import float32_array
from marl_wrappers.core.step import Block
from marl_wrappers.core.types import Array
from marl_wrappers.wrappers.base import RewardWrapper
from marl_wrappers.wrappers.layers import fitted_reward, trusted


class RewardLambda(RewardWrapper):
    """Applies a function once to each reward.

    Args:
        env: The environment.
        function: From a Python float to a number, such as `lambda r: max(r, 0)`.
        batched: If True, `function` is called once per group, with an array of any shape that
            may include padding, and returns one of the same shape. That is faster.
    """

    def __init__(
        self, env: Environment, function: Callable[[Any], Any], batched: bool = False
    ) -> None:
        if not callable(function):
            raise TypeError(f"RewardLambda needs a function, not {function!r}.")
        self._function = function
        self._batched = batched
        super().__init__(env)

    @trusted
    def transform(self, reward: Any, block: Block) -> Any:
        if self._batched:
            return fitted_reward(type(self).__name__, self._function(reward.copy()), reward)
        if block.first is None and block.present is None:
            return self._mapped(reward)
        rewarded = block.rewarded
        rewards = np.array(reward)
        rewards[rewarded] = self._mapped(rewards[rewarded])
        return rewards[()]

    def _mapped(self, rewards: Array) -> Array:
        flat = rewards if rewards.ndim == 1 else rewards.ravel()
        values = list(map(self._function, flat.tolist()))
        try:
            results = float32_array(values, rewards.shape)
        except TypeError:
            raise ValueError(
                f"RewardLambda's function must return one number, but gave {reprlib.repr(values)}."
            ) from None
        return results if rewards.ndim else results[()]


def checked_bounds(lower_bound: float, upper_bound: float) -> tuple[np.float32, np.float32]:
    if not lower_bound <= upper_bound:
        raise ValueError(
            f"lower_bound ({lower_bound}) must not exceed upper_bound ({upper_bound})."
        )
    # Rounded inwards, so that a clipped float32 reward lies within the bounds as they were given.
    low = np.float32(lower_bound)
    high = np.float32(upper_bound)
    if lower_bound < upper_bound:
        low = low if float(low) >= lower_bound else np.nextafter(low, high)
        high = high if float(high) <= upper_bound else np.nextafter(high, low)
    return low, high


class ClipReward(RewardWrapper):
    """Clips each reward to `[lower_bound, upper_bound]`."""

    def __init__(self, env: Environment, lower_bound: float = -1, upper_bound: float = 1) -> None:
        self._low, self._high = checked_bounds(lower_bound, upper_bound)
        super().__init__(env)

    @trusted
    def transform(self, reward: Any, block: Block) -> Any:
        return np.minimum(np.maximum(reward, self._low), self._high)


class TeamReward(RewardWrapper):
    """Mixes each reward with its group's: `(1 - weight) * own + weight * team`.

    Only agents that are in play or have just finished count and share. It needs a parallel
    environment: in turns, teammates' rewards cover different stretches of the game.

    Args:
        env: The environment.
        reduce: `"sum"` or `"mean"` over the group.
        weight: From 0, for the agent's own reward, to 1, for the team's.
    """

    def __init__(
        self, env: Environment, reduce: Literal["sum", "mean"] = "sum", weight: float = 1
    ) -> None:
        if reduce not in ("sum", "mean"):
            raise ValueError(f"TeamReward's reduce must be 'sum' or 'mean', not {reduce!r}.")
        if not 0 <= weight <= 1:
            raise ValueError(f"TeamReward's weight must be between 0 and 1, not {weight!r}.")
        self._mean = reduce == "mean"
        self._weight = weight
        super().__init__(env)
        if self.env_type == "sequential":
            raise ValueError(
                "TeamReward has no clear meaning in a sequential environment, where teammates' "
                "rewards cover different stretches of the game. Use env_type='parallel'."
            )

    def transform(self, reward: Any, block: Block) -> Any:
        team = reward.sum(-1, np.float64, keepdims=True)  # rows that do not count hold 0
        if self._mean:
            rewarded = block.rewarded
            sharers = reward.shape[-1] if rewarded is None else rewarded.sum(-1, keepdims=True)
            team /= np.maximum(sharers, 1)
        return (1 - self._weight) * reward + self._weight * team

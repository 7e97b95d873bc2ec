"""Reward wrappers that keep no memory."""

import reprlib
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from marl_wrappers.arrays.kernels import float32_array
from marl_wrappers.arrays.nests import Array
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.step import Block
from marl_wrappers.wrappers.base import RewardWrapper
from marl_wrappers.wrappers.layers import fitted_reward, trusted


class RewardLambda(RewardWrapper):
    """Applies a function once to each reward.

    Args:
        env: The environment.
        function: Takes a Python float and returns a number, such as `lambda r: max(r, 0)`.
        batched: With True, `function` is called once for each group, which is faster. It then gets
            an array of any shape, which may include padding, and must return one of the same shape.

    Examples:
        >>> import marl_wrappers as mw
        >>> env = mw.RewardLambda(mw.make("openspiel:matrix_rps"), lambda reward: max(reward, 0.0))
        >>> timestep = env.reset()
        >>> timestep = env.step({"player_0": 0, "player_1": 1})  # the game pays -1 and 1
        >>> print(*timestep.reward.values())
        0.0 1.0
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
    """Clips each reward to `[lower_bound, upper_bound]`.

    Examples:
        >>> import marl_wrappers as mw
        >>> env = mw.ClipReward(mw.make("openspiel:matrix_pd"))
        >>> timestep = env.reset()
        >>> timestep = env.step({"player_0": 0, "player_1": 1})  # the game pays 0 and 10
        >>> print(*timestep.reward.values())
        0.0 1.0
    """

    def __init__(self, env: Environment, lower_bound: float = -1, upper_bound: float = 1) -> None:
        self._low, self._high = checked_bounds(lower_bound, upper_bound)
        super().__init__(env)

    @trusted
    def transform(self, reward: Any, block: Block) -> Any:
        return np.minimum(np.maximum(reward, self._low), self._high)


class TeamReward(RewardWrapper):
    """Mixes each agent's reward with that of its group: `(1 - weight) * own + weight * team`.

    Only agents that are in play or have just finished add to the team's reward and receive it. The
    environment must be parallel. In a turn-based game, the rewards of teammates cover different
    parts of the game.

    Args:
        env: The environment.
        reduce: Whether the team's reward is the `"sum"` or the `"mean"` of the group's rewards.
        weight: A number from 0 to 1. With 0 an agent gets its own reward, and with 1 the team's.

    Examples:
        >>> import marl_wrappers as mw
        >>> env = mw.TeamReward(mw.make("openspiel:matrix_pd"), reduce="mean", weight=0.5)
        >>> timestep = env.reset()
        >>> timestep = env.step({"player_0": 0, "player_1": 1})  # the game pays 0 and 10
        >>> print(*timestep.reward.values())
        2.5 7.5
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

"""`to_openspiel_policy`."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from open_spiel.python import policy

from marl_wrappers.adapters.openspiel import OpenSpielAdapter
from marl_wrappers.arrays.nests import Raw, leaves
from marl_wrappers.core.array_env import Layer, beneath
from marl_wrappers.core.environment import Environment, frozen, stack_of
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.exports.openspiel import openspiel_adapter
from marl_wrappers.loops.random import RandomExecutor
from marl_wrappers.wrappers.layers import RewardLayer

Probabilities = Callable[[Any, OLT], ArrayLike]
_TRIAL_STEPS = 100
_ROUNDING = 1e-3
_REMEMBERS = (
    "to_openspiel_policy shows each position by itself, but {env} remembers earlier steps or draws "
    "at random, so its observations depend on more. Leave out wrappers such as FrameStack."
)


def to_openspiel_policy(env: Environment, probabilities: Probabilities) -> "_Policy":
    """Returns your policy as an OpenSpiel `Policy`, for `exploitability` and `nash_conv`.

    Using it changes no running statistics, and an episode of `env` can go on afterwards.

    Args:
        env: A single environment of an OpenSpiel game. None of its wrappers may have memory.
        probabilities: A function that takes an agent and its `OLT`, as `env` gives it. It returns
            an array with a probability for each action. Illegal actions must have the probability
            0.
    """
    adapter = openspiel_adapter(env, "to_openspiel_policy")
    if env.env_type != adapter.env_type:
        raise ValueError("to_openspiel_policy needs the game's own form. Leave env_type out.")
    if not callable(probabilities):
        raise TypeError(f"probabilities must be a function of (agent, olt), not {probabilities!r}.")
    layers = [each for each in beneath(stack_of(env)) if isinstance(each, Layer)]
    declares_memory = any(each.memory for each in layers if not isinstance(each, RewardLayer))
    if declares_memory or not _play_agrees_with_positions(env, adapter):
        raise ValueError(_REMEMBERS.format(env=env))
    return _Policy(adapter.game, env, probabilities)


@contextlib.contextmanager
def _borrowed(env: Environment) -> Iterator[None]:
    """Leaves the environment as it was, whether it has an episode or not."""
    stack = stack_of(env)
    stack.awaiting()
    saved = stack.snapshot()
    try:
        with frozen(env):
            yield
    finally:
        stack.restore(saved, None)


def _shown(env: Environment, seen: Any) -> dict[Agent, OLT]:
    return {env.current_agent: seen} if env.env_type == "sequential" else seen


def _shown_after(env: Environment, history: Sequence[int]) -> dict[Agent, OLT]:
    with _borrowed(env):
        return _shown(env, env.reset(options={"history": history}).observation)


def _play_agrees_with_positions(env: Environment, adapter: OpenSpielAdapter) -> bool:
    """A user's wrapper declares no memory, so only a trial can show that it has some."""
    player = RandomExecutor(env, seed=0)
    with _borrowed(env):
        timestep = env.reset(seed=0)
        for _ in range(_TRIAL_STEPS):
            played = _shown(env, copy.deepcopy(timestep.observation))
            if any(seen.terminal for seen in played.values()):
                timestep = env.reset()
                continue
            alone = _shown_after(env, adapter.position.history())
            if not all(map(np.array_equal, leaves(played), leaves(alone))):
                return False
            actions = player.select_actions(played)
            timestep = env.step(actions.popitem()[1] if env.env_type == "sequential" else actions)
    return True


class _Policy(policy.Policy):  # type: ignore[misc]
    def __init__(self, game: Raw, env: Environment, probabilities: Probabilities) -> None:
        super().__init__(game, list(range(game.num_players())))
        self._env = env
        self._probabilities = probabilities

    def action_probabilities(self, state: Raw, player_id: int | None = None) -> dict[int, float]:
        player = state.current_player() if player_id is None else player_id
        if player < 0:
            raise ValueError("Give a state in which a player moves, or say which one by player_id.")
        legal = state.legal_actions(player)
        if not legal:
            return {0: 1.0} if state.is_simultaneous_node() else {}
        agent = self._env.possible_agents[player]
        seen = _shown_after(self._env, state.history())[agent]
        chances = np.asarray(self._probabilities(agent, seen), float)
        if fault := _fault(chances, legal, self.game.num_distinct_actions()):
            raise ValueError(f"The probabilities of {agent!r} after {state.history()} {fault}.")
        return dict(zip(legal, (chances[legal] / chances[legal].sum()).tolist(), strict=True))


def _fault(chances: np.ndarray, legal: list[int], count: int) -> str | None:
    if chances.shape != (count,):
        return f"must be {count} numbers, one for each action, but have the shape {chances.shape}"
    if not (chances >= 0).all():
        return "hold a negative number or NaN"
    if abs(chances.sum() - 1) > _ROUNDING:
        return f"add up to {chances.sum():g}, not to 1"
    if chances.sum() - chances[legal].sum() > _ROUNDING:
        illegal = np.setdiff1d(chances.nonzero()[0], legal).tolist()
        return f"give a share to the illegal actions {illegal[:30]}. Apply olt.legal_actions"
    return None

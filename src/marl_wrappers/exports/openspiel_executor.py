"""OpenSpiel's bots and policies as executors."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyspiel

from marl_wrappers.adapters.openspiel_positions import moves_of
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.types import OLT, Agent, Raw
from marl_wrappers.exports.openspiel import openspiel_adapter
from marl_wrappers.loops.executor import Executor


class OpenSpielExecutor(Executor):
    """An executor that plays an OpenSpiel bot or policy.

    The bot or policy gets a copy of the game's whole state. A bot is restarted for each game and is
    told of all other moves, as in OpenSpiel itself. A bot that was made for a certain player must
    play only that agent. OpenSpiel's own bots crash otherwise.

    Args:
        env: A single environment of an OpenSpiel game. It must be the one that is played.
        bot_or_policy: An object with `step(state)`, or with `action_probabilities(state)`.
        seed: Fixes the draws from a policy. A bot has its own generator.
    """

    def __init__(self, env: Environment, bot_or_policy: Any, *, seed: int | None = None) -> None:
        openspiel_adapter(env, "OpenSpielExecutor")
        self._is_bot = hasattr(bot_or_policy, "step")
        usable = self._is_bot or hasattr(bot_or_policy, "action_probabilities")
        if isinstance(bot_or_policy, type) or not usable:
            raise TypeError(
                "OpenSpielExecutor takes a bot, with step(state), or a policy, with "
                f"action_probabilities(state), not {bot_or_policy!r:.100}. Of a solver, pass its "
                "average_policy()."
            )
        self._env = env
        self._player = bot_or_policy
        self._rng = np.random.default_rng(seed)
        self._known: Raw = None
        """The position that the bot has been told of."""

    def select_action(self, agent: Agent, observation: OLT) -> Any:
        adapter = openspiel_adapter(self._env, "OpenSpielExecutor")
        position = adapter.position
        player = self._env.possible_agents.index(agent)
        simultaneous = position.is_simultaneous_node()
        if not position.legal_actions(player):
            if adapter.env_type == "sequential":
                raise ValueError(
                    f"{agent!r} has no move in the environment that OpenSpielExecutor was given. "
                    "Give it the very environment that is played."
                )
            return 0  # a pass
        if not self._is_bot:
            chances = self._probabilities(position.clone(), player, simultaneous)
            weights = np.array(list(chances.values()), float)
            return int(self._rng.choice(list(chances), p=weights / weights.sum()))
        self._catch_up(adapter.game, position.history())
        action = self._player.step(position.clone())
        if not simultaneous and action in position.legal_actions():
            self._known.apply_action(action)  # a bot is not told of its own move
        return action

    def _probabilities(self, state: Raw, player: int, simultaneous: bool) -> Mapping[int, float]:
        if not simultaneous:
            return dict(self._player.action_probabilities(state))
        if isinstance(self._player, pyspiel.Policy):
            return dict(self._player.get_state_policy(state, player))
        return dict(self._player.action_probabilities(state, player))

    def _catch_up(self, game: Raw, history: Sequence[int]) -> None:
        told = None if self._known is None else self._known.history()
        if told is None or history[: len(told)] != told:
            told = []
            self._known = game.new_initial_state()
            # A bot written in Python may have either method. The base class refuses `restart_at`.
            if inspect.isfunction(getattr(type(self._player), "restart_at", None)):
                self._player.restart_at(self._known.clone())
            else:
                self._tell("restart")
        state = self._known
        for move in moves_of(state, history[len(told) :]):
            if state.is_simultaneous_node():
                self._tell("inform_actions", state.clone(), move)
            else:
                self._tell("inform_action", state.clone(), state.current_player(), move[0])

    def _tell(self, method: str, *arguments: Raw) -> None:
        if hasattr(self._player, method):
            getattr(self._player, method)(*arguments)

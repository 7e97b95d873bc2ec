"""OpenSpiel's sequential and simultaneous games, on `pyspiel` directly."""

import abc
import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyspiel
from gymnasium import spaces
from open_spiel.python import observation as observers

from marl_wrappers.adapters.openspiel.chance import CHANCE, Chance, SavedChance
from marl_wrappers.adapters.openspiel.games import refusal, try_out
from marl_wrappers.adapters.openspiel.positions import SavedPosition, play_history
from marl_wrappers.arrays.errors import BackendError, IllegalActionError, UnknownOptionsError
from marl_wrappers.arrays.kernels import any_true, mask_filler, mask_of
from marl_wrappers.arrays.nests import Nest
from marl_wrappers.arrays.spaces import AnyText, Space
from marl_wrappers.core.types import Agent, ResetOptions
from marl_wrappers.stepping.adapter import (
    Adapter,
    JointStep,
    ParallelAdapter,
    SequentialAdapter,
    Turn,
)

_TERMINAL = int(pyspiel.PlayerId.TERMINAL)
_FEW_ACTIONS = 12


def adapt(
    backend: Any, observation_type: str | None = None, *, with_history: bool = False
) -> Adapter:
    """Takes a `pyspiel.Game` or an `rl_environment.Environment`."""
    game = backend
    if not isinstance(backend, pyspiel.Game):
        game = backend.game
        chosen = "observation" if backend.use_observation else "information_state"
        observation_type = observation_type or chosen
        _check_settings(backend)
    kind = game.get_type()
    if reason := refusal(kind):
        raise ValueError(reason)
    if not _written_in_python(game):
        try_out(kind, game.get_parameters())
    simultaneous = kind.dynamics == pyspiel.GameType.Dynamics.SIMULTANEOUS
    adapter = _SimultaneousAdapter if simultaneous else _TurnAdapter
    return adapter(game, observation_type, backend, with_history)


def _check_settings(env: Any) -> None:
    """Refuses the settings of an `rl_environment.Environment` that a timestep cannot show."""
    if (discount := env._discounts[0]) != 1:
        raise ValueError(
            f"The environment has a discount of {discount}, but a timestep's discount is 1 until "
            "the agent terminates. Make it without one, and give your learner that gamma instead."
        )
    if env._include_full_state:
        raise ValueError(
            "The environment has include_full_state, but no observation may show the full state. "
            "Make it without, and pass with_history=True for all actions so far in infos."
        )


def _written_in_python(game: pyspiel.Game) -> bool:
    return type(game).__module__.partition(".")[0] != "pyspiel"


def _observation_type(game: pyspiel.Game, wanted: str | None) -> tuple[Space, str]:
    """The space of the observations, and the method of a state that gives one."""
    kind = game.get_type()
    order = ["information_state", "observation"]
    if kind.information == pyspiel.GameType.Information.PERFECT_INFORMATION:
        order.reverse()
    tensors = {
        name: tuple(getattr(game, f"{name}_tensor_shape")())
        for name in order
        if getattr(kind, f"provides_{name}_tensor") and getattr(game, f"{name}_tensor_size")()
    }
    provided = [*tensors, "string"]
    name = wanted or provided[0]
    if name not in provided:
        raise ValueError(f"observation_type must be one of {provided} for {game}, not {name!r}.")
    if name == "string":
        strings = [name for name in order if getattr(kind, f"provides_{name}_string")]
        # A game that declares no string may have one all the same.
        return AnyText(), f"{[*strings, 'observation'][0]}_string"
    return spaces.Box(-np.inf, np.inf, tensors[name], np.float32), f"{name}_tensor"


def _observer(game: pyspiel.Game, method: str, space: Space) -> Any:
    """What fills a buffer with a tensor, which is much faster than the method. It may be None."""
    if space.shape is None or _written_in_python(game):  # whose buffers can be silently wrong
        return None
    recall = observers.INFO_STATE_OBS_TYPE if method == "information_state_tensor" else None
    try:
        observer = observers.make_observation(game, recall)
    except pyspiel.SpielError:  # it looks at the first state, which an EFG game's chance refuses
        return None
    if (
        observer is None
        or observer.tensor is None
        or observer.tensor.size != math.prod(space.shape)
    ):
        return None
    return observer


@functools.cache
def _remembered_masks(count: int) -> Callable[[tuple[int, ...]], np.ndarray]:
    """From legal actions to a mask, for games with so few that all masks can be kept."""
    return functools.cache(functools.partial(mask_of, count))


@functools.cache
def _players(count: int) -> dict[Agent, int]:
    """Like all cached tables here, it is shared, so that many games fit the processor's cache."""
    return {f"player_{player}": player for player in range(count)}


class OpenSpielAdapter(Adapter):
    """What both kinds of game share.

    Attributes:
        first: The state object with which the game under way began. It tells games apart.
        at_end: Functions to call when that game ends.
    """

    def __init__(
        self, game: pyspiel.Game, observation_type: str | None, backend: Any, with_history: bool
    ) -> None:
        self.game = game
        self._with_history = with_history
        self.at_end: list[Callable[[], None]] = []
        self.position = self.first = game.new_initial_state()
        self._space, self._method = _observation_type(game, observation_type)
        self._fill = None
        if observer := _observer(game, self._method, self._space):
            self._fill = observer._observation.set_from  # which the Python observer only calls
            self._buffer = observer.tensor.reshape(self._space.shape)
        self._players = _players(game.num_players())
        self._names = list(self._players)
        self.num_actions = game.num_distinct_actions()
        if self.num_actions < 1:
            raise ValueError(f"{game} has no actions. Check its parameters.")
        make_masks = _remembered_masks if self.num_actions <= _FEW_ACTIONS else mask_filler
        self._mask_makers = [make_masks(self.num_actions) for _ in self._names]
        self._masks = [mask_of(0, ())] * len(self._names)
        self.chance = Chance(game, None if backend is game else backend._chance_event_sampler)
        super().__init__(
            dict.fromkeys(self._names, self._space),
            dict.fromkeys(self._names, spaces.Discrete(self.num_actions)),
            backend,
        )

    @property
    def metadata(self) -> dict[str, Any]:
        kind = self.game.get_type()
        has_constant_sum = kind.utility.name in ("ZERO_SUM", "CONSTANT_SUM")
        return {
            "constant_sum": self.game.utility_sum() if has_constant_sum else None,
            "deterministic": kind.chance_mode.name == "DETERMINISTIC",
        }

    def begin(self, seed: int | None, options: ResetOptions) -> int:
        """Starts a game, and returns its first player."""
        if options and (unknown := [name for name in options if name != "history"]):
            raise UnknownOptionsError(unknown, "OpenSpiel's one reset option is 'history'.")
        self.at_end.clear()
        self.position = self.first = self.chance.new_state(seed)
        if options and options.get("history") is not None:
            play_history(self.position, options["history"], self.chance.note)
            if self.position.is_terminal():
                raise ValueError("The history ends the game, so nobody can act after it.")
        return self.chance.resolve(self.position)

    def snapshot(self) -> tuple[SavedPosition, SavedChance]:
        chance = self.chance.snapshot()
        self.at_end.clear()  # the next end may be only that of a search's trial
        return SavedPosition(self.position, self.first, self.chance.drawn.copy()), chance

    def restore(self, snapshot: tuple[SavedPosition, SavedChance], seed: int | None) -> None:
        position, chance = snapshot
        self.at_end.clear()
        self.position = position.state_of(self.game)
        self.first = position.first
        self.chance.drawn = position.drawn.copy()
        self.chance.restore(chance, seed)
        self._resume(self.position.current_player())

    def get_seed_stream(self) -> SavedChance:
        return self.chance.get_seed_stream()

    def set_seed_stream(self, saved: SavedChance) -> None:
        self.chance.set_seed_stream(saved)

    @abc.abstractmethod
    def _resume(self, player: int) -> None:
        """Works out again what the next `step` needs to know about the position."""

    def _announce_end(self) -> None:
        while self.at_end:
            self.at_end.pop(0)()

    def _too_many_actions(self, player: int) -> BackendError:
        return BackendError(
            f"{self.game.get_type().short_name} declares {self.num_actions} actions but offers "
            f"action {max(self.position.legal_actions(player))}, so no spec can describe it. "
            "No option makes it playable here."
        )

    def observe(self, agent: Agent) -> tuple[Nest, np.ndarray]:
        player = self._players[agent]
        # Not `legal_actions_mask()`, which corrupts the heap if a game miscounts its actions.
        legal = tuple(self.position.legal_actions(player))
        try:
            mask = self._masks[player] = self._mask_makers[player](legal)
        except IndexError:
            raise self._too_many_actions(player) from None
        if self._fill is None:
            return self.read(player), mask
        self._fill(self.position, player)
        return self._buffer, mask

    def read(self, player: int) -> Any:
        """A player's observation, which the caller may keep."""
        if self._fill is not None:
            self._fill(self.position, player)
            return self._buffer.copy()
        if self._space.shape is None:
            return getattr(pyspiel.State, self._method)(self.position, player)
        tensor = getattr(self.position, self._method)(player)
        return np.array(tensor, np.float32).reshape(self._space.shape)

    def _illegal(self, agent: Agent, action: int) -> IllegalActionError:
        return IllegalActionError(
            f"The action {action} of agent {agent!r} is illegal, and the mask that allowed it had "
            "been changed in place. Change a copy instead."
        )

    def state_space(self) -> Space:
        if isinstance(self._space, spaces.Box):
            return spaces.Box(-np.inf, np.inf, (len(self._names), *self._space.shape), np.float32)
        return self._space

    def state(self) -> Any:
        """All players' tensors, stacked, since OpenSpiel has no tensor of the whole state."""
        if not isinstance(self._space, spaces.Box):
            return str(self.position)
        return list(map(self.read, range(len(self._names))))

    def infos(self) -> Mapping[Agent, Mapping[str, Any]]:
        info = {"history": self.position.history()} if self._with_history else {}
        return dict.fromkeys(self._names, info)

    def render(self) -> str:
        return str(self.position)


@functools.lru_cache(maxsize=1024)
def _turn(mover: int, *rewards: float) -> Turn:
    """Most games pay only a few amounts, and building a turn takes longer than a move."""
    names = list(_players(len(rewards)))
    agent = None if mover == _TERMINAL else names[mover]
    return Turn(agent, dict(zip(names, rewards, strict=True))) if any(rewards) else Turn(agent)


class _TurnAdapter(OpenSpielAdapter, SequentialAdapter):
    def __init__(
        self, game: pyspiel.Game, observation_type: str | None, backend: Any, with_history: bool
    ) -> None:
        super().__init__(game, observation_type, backend, with_history)
        self._no_rewards = [0.0] * len(self._names)
        self._unpaid_turns = [_turn(player, *self._no_rewards) for player in self._players.values()]
        self._mover = _TERMINAL

    def reset(self, seed: int | None, options: ResetOptions) -> Turn:
        self._mover = self.begin(seed, options)
        return _turn(self._mover, *self._no_rewards)

    def _resume(self, player: int) -> None:
        self._mover = player
        if player >= 0:  # neither the end, nor chance before the first reset
            self._masks[player] = self._mask_makers[player](tuple(self.position.legal_actions()))

    def step(self, action: int) -> Turn:
        state = self.position
        if not self._masks[self._mover][action]:
            raise self._illegal(self._names[self._mover], action)
        state.apply_action(action)
        player = state.current_player()
        if player == CHANCE:
            player = self.chance.resolve(state)
        self._mover = player
        # Once per move and after chance: read at any other time, some games' rewards repeat.
        rewards = state.rewards()
        if rewards == self._no_rewards and player != _TERMINAL:
            return self._unpaid_turns[player]  # type: ignore[no-any-return]
        if self.at_end and player == _TERMINAL:
            self._announce_end()
        return _turn(player, *rewards)


class _SimultaneousAdapter(OpenSpielAdapter, ParallelAdapter):
    def reset(self, seed: int | None, options: ResetOptions) -> JointStep:
        return self._report(self.begin(seed, options), {})

    def _resume(self, player: int) -> None:
        self._report(player, {})

    def step(self, actions: dict[Agent, int]) -> JointStep:
        for agent, action in actions.items():
            if not self._legal[agent][action]:
                raise self._illegal(agent, action)
        state = self.position
        joint = list(actions.values())
        if state.is_simultaneous_node():
            state.apply_actions(joint)
        else:
            state.apply_action(joint[state.current_player()])
        player = self.chance.resolve(state)
        if player == _TERMINAL:
            self._announce_end()
        return self._report(player, dict(zip(self._names, state.rewards(), strict=True)))

    def _report(self, player: int, rewards: Mapping[Agent, float]) -> JointStep:
        observations: dict[Agent, Any] = {}
        self._legal: dict[Agent, np.ndarray] = {}
        over = player == _TERMINAL
        for name in self._names:
            observation, mask = self.observe(name)
            observations[name] = copy.copy(observation)
            # During the game, a player without a move passes, which OpenSpiel writes as action 0.
            self._legal[name] = mask if over or any_true(mask) else mask_of(len(mask), [0])
        terminations = dict.fromkeys(observations, over)
        return JointStep(observations, rewards, terminations, legal_actions=self._legal)

"""Finds and loads OpenSpiel games, without letting bad parameters crash the interpreter."""

import functools
import importlib
import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyspiel

from marl_wrappers.arrays.errors import suggest
from marl_wrappers.core.types import EnvType

_TRIAL_SECONDS = 20
_TRIAL = """
import json, random, sys, pyspiel
parameters = json.load(sys.stdin)
if "python_" in str(parameters):
    import open_spiel.python.games
game = pyspiel.load_game(parameters.pop("name"), parameters)
kind, players = game.get_type(), range(game.num_players())
choose = random.Random(0).choice
state = game.new_initial_state()
for _ in range(200):
    if state.is_chance_node():
        state.apply_action(choose(state.chance_outcomes())[0])
        continue
    for player in players:
        if kind.provides_observation_tensor:
            state.observation_tensor(player)
        if kind.provides_information_state_tensor:
            state.information_state_tensor(player)
    if state.is_terminal():
        break
    if state.is_simultaneous_node():
        state.apply_actions([choose(state.legal_actions(player) or [0]) for player in players])
    else:
        state.apply_action(choose(state.legal_actions()))
"""


def _registered(wanted: str = "python_") -> dict[str, pyspiel.GameType]:
    if "python_" in wanted or wanted.partition("(")[0] not in pyspiel.registered_names():
        importlib.import_module("open_spiel.python.games")  # slow, so only when needed
    return {kind.short_name: kind for kind in pyspiel.registered_games()}


def known_ids() -> list[str]:
    kinds = _registered().items()
    return sorted(name for name, kind in kinds if kind.default_loadable and not refusal(kind))


def refusal(kind: pyspiel.GameType) -> str | None:
    """Why games of this type cannot be played, or None if they can."""
    if kind.dynamics == pyspiel.GameType.Dynamics.MEAN_FIELD:
        return (
            f"{kind.short_name} is a mean-field game: its steps depend on a population's "
            "distribution, not on other agents' actions. Use open_spiel.python.mfg for it."
        )
    if kind.action_structs_only:
        return (
            f"{kind.short_name} takes structured actions only, and has no numbered ones. No option "
            "makes it playable here."
        )
    return None


def resolve(text: str, env_type: EnvType | None) -> Callable[..., pyspiel.Game]:
    """A function that loads the game, and that works in another process too."""
    name = text.partition("(")[0].strip()
    kinds = _registered(text)
    if name not in kinds:
        raise ValueError(f"OpenSpiel has no game {name!r}.{suggest(name, kinds)}")
    return functools.partial(_load, text)


def _load(text: str, /, **options: Any) -> pyspiel.Game:
    try:
        if text.count("(") != text.count(")"):
            raise ValueError("its brackets do not match")
        given = pyspiel.game_parameters_from_string(text.replace(", ", ",").strip()) | options
        kind = _registered(text + str(options))[given.pop("name").strip()]
        parameters = _typed(given, kind)
        try_out(kind, parameters)
        return pyspiel.load_game(kind.short_name, parameters)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ValueError(f"Cannot load the OpenSpiel game {text!r}: {error}") from error


def _typed(given: Mapping[str, object], kind: pyspiel.GameType) -> dict[str, object]:
    defaults = kind.parameter_specification
    parameters = {}
    for key, given_value in given.items():
        if key not in defaults:
            raise ValueError(
                f"it has no parameter {key!r}.{suggest(key, defaults)} It has {sorted(defaults)}."
            )
        value = given_value.item() if isinstance(given_value, np.generic) else given_value
        if type(value) is int and type(defaults[key]) is float:
            value = float(value)
        parameters[key] = value
    return parameters


def try_out(kind: pyspiel.GameType, parameters: Mapping[str, object]) -> None:
    """Plays a game in a throwaway process first, unless its parameters are the defaults.

    OpenSpiel answers some values, such as a board without rows, by ending the process.
    """
    defaults = kind.parameter_specification
    changed = {key: value for key, value in parameters.items() if value != defaults.get(key)}
    if changed.keys() - {"rng_seed"} and _crashes(json.dumps({**changed, "name": kind.short_name})):
        raise ValueError(f"{kind.short_name} crashes with {changed}. Choose other values.")


@functools.lru_cache(maxsize=1024)
def _crashes(parameters: str) -> bool:
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL],
            input=parameters.encode(),
            capture_output=True,
            timeout=_TRIAL_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False
    return trial.returncode not in (0, 1)  # 1 is a Python exception, which the caller will see

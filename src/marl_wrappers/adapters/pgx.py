"""Pgx's board, card and MinAtar games."""

import functools
import typing
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import pgx
from gymnasium import spaces

from marl_wrappers.adapters.inspection import redefines
from marl_wrappers.adapters.jax_games import SequentialGame, real_space
from marl_wrappers.adapters.jax_turns import SequentialRows
from marl_wrappers.arrays.errors import suggest
from marl_wrappers.core.types import EnvType
from marl_wrappers.stepping.batched.books import Report


def known_ids() -> list[str]:
    return sorted(pgx.available_envs())


def resolve(name: str, env_type: EnvType | None) -> Callable[..., pgx.Env]:
    if name in known_ids():
        return functools.partial(_make, name)
    if name in typing.get_args(pgx.EnvId):
        raise ValueError(
            f"Pgx does not make {name!r} from its name, as it needs data of its own. Make it from "
            "its class, and pass that to wrap() or return it from a factory."
        )
    raise ValueError(f"Pgx has no game {name!r}.{suggest(name, known_ids())}")


def _make(name: str, /, **options: Any) -> pgx.Env:
    if options:
        raise TypeError(
            f"A Pgx id takes no arguments, but got {sorted(options)}. Give a factory that calls "
            "the game's class, such as lambda: Go(size=13), after `from pgx.go import Go`."
        )
    return pgx.make(name)


def adapt(env: pgx.Env) -> SequentialRows:
    return SequentialRows(PgxGame(env))


def _observes_from_scratch(env: pgx.Env, state: pgx.State) -> bool:
    """Whether `_observe` alone makes the observation, without a look at the previous one."""
    if redefines(env, pgx.Env, "init") or redefines(env, pgx.Env, "step"):
        return False
    try:
        seen = jax.eval_shape(env._observe, state.replace(observation=None), state.current_player)
    except Exception:  # it has looked
        return False
    return seen is not None


class PgxGame(SequentialGame):
    """A frame is Pgx's own state, if possible without its observation.

    A closing turn needs another view than the mover's. Making both would take twice as long.
    """

    backend_name = "Pgx"
    rare_starts = False
    environment: pgx.Env

    def __init__(self, env: pgx.Env) -> None:
        if redefines(env, pgx.Env, "observe"):
            raise ValueError(
                f"{type(env).__name__} overrides observe(), which cannot give the closing views of "
                "the players who did not move. Override _observe() instead."
            )
        super().__init__(env)
        state = jax.eval_shape(env.init, jax.random.PRNGKey(0))
        self._drops_observation = _observes_from_scratch(env, state)
        agents = [f"player_{number}" for number in range(env.num_players)]
        self.observation_spaces = dict.fromkeys(agents, real_space(state.observation))
        self.action_spaces = dict.fromkeys(agents, spaces.Discrete(len(state.legal_action_mask)))

    def start(self, key: jax.Array) -> pgx.State:
        return self._frame_of(self.environment.init(key))

    def move(self, key: jax.Array, frame: pgx.State, actions: jax.Array) -> pgx.State:
        if self._drops_observation:  # the compiler removes this unless the move reads it
            frame = frame.replace(observation=self.view(frame, frame.current_player)[0])
        return self._frame_of(self.environment.step(frame, actions, key))

    def report(self, frame: pgx.State) -> Report:
        return Report(frame.rewards, frame.terminated, frame.truncated)

    def mover(self, frame: pgx.State) -> jax.Array:
        return frame.current_player

    def view(self, frame: pgx.State, agent: jax.Array) -> tuple[jax.Array, jax.Array]:
        moves_next = agent == frame.current_player
        # Every game implements `_observe`, while `observe` is about to lose its player.
        seen = self.environment._observe(frame, agent)
        if not self._drops_observation:
            seen = jnp.where(moves_next, frame.observation, seen)
        # Pgx knows only the mover's mask, which may show its cards.
        return seen, frame.legal_action_mask | ~moves_next

    def _frame_of(self, state: pgx.State) -> pgx.State:
        return state.replace(observation=None) if self._drops_observation else state

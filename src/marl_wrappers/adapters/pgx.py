"""Pgx's board, card and MinAtar games."""

import functools
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pgx
from gymnasium import spaces

from marl_wrappers.adapters.jax_rows import JaxRows, unbounded_box
from marl_wrappers.core.batched_adapter import BatchedSequentialAdapter, BatchedTurn
from marl_wrappers.core.errors import suggest
from marl_wrappers.core.types import EnvType, Options, Raw

_ROWS_PER_CLOSING_VIEW = 8


def known_ids() -> list[str]:
    return sorted(pgx.available_envs())


def resolve(name: str, env_type: EnvType | None) -> Callable[..., Any]:
    if name in known_ids():
        return functools.partial(_make, name)
    if name in typing.get_args(pgx.EnvId):
        raise ValueError(
            f"Pgx does not make {name!r} from its name, as it needs data of its own. Make it from "
            "its class, and pass that to wrap() or return it from a factory."
        )
    raise ValueError(f"Pgx has no game {name!r}.{suggest(name, known_ids())}")


def _make(name: str, /, **options: Any) -> Any:
    if options:
        raise TypeError(
            f"A Pgx id takes no arguments, but got {sorted(options)}. Give a factory that calls "
            "the game's class, such as lambda: pgx.go.Go(size=13)."
        )
    return pgx.make(name)


def adapt(env: Raw) -> "PgxAdapter":
    return PgxAdapter(env)


def _show(state: Raw) -> Raw:
    turn = (state.current_player, state.rewards, state.terminated, state.truncated)
    return turn, state.observation, state.legal_action_mask


class PgxAdapter(BatchedSequentialAdapter):
    environment: Raw

    def __init__(self, env: Raw) -> None:
        state = jax.eval_shape(env.init, jax.random.PRNGKey(0))
        agents = [f"player_{number}" for number in range(env.num_players)]
        super().__init__(
            dict.fromkeys(agents, unbounded_box(state.observation)),
            dict.fromkeys(agents, spaces.Discrete(state.legal_action_mask.shape[0])),
            env,
        )

    def allocate(self, num_envs: int) -> None:
        env = self.environment

        def move(keys: Raw, states: Raw, actions: Raw) -> Raw:
            return jax.vmap(env.step)(states, actions, keys)

        def views(states: Raw, rows: Raw, players: Raw) -> Raw:
            # Every game implements `_observe`, while `observe` is about to lose its player.
            return jax.vmap(env._observe)(jax.tree.map(lambda leaf: leaf[rows], states), players)

        self._rows = JaxRows(jax.vmap(env.init), move, _show, np.zeros(num_envs, np.int32))
        self._views = jax.jit(views)
        self._views_per_call = -(-num_envs // _ROWS_PER_CLOSING_VIEW)

    def reset(self, rows: np.ndarray, seeds: np.ndarray, options: Options) -> None:
        self._rows.reset(rows, seeds)

    def step(self, actions: Any, rows: np.ndarray) -> None:
        self._rows.step(actions, rows)

    def report(self) -> BatchedTurn:
        turn, self._observations, self._masks = self._rows.advance()
        self._movers = turn[0]
        return BatchedTurn(*turn)

    def observe(self, agents: np.ndarray) -> tuple[Any, Any]:
        (waiting,) = (agents != self._movers).nonzero()
        if not len(waiting):
            return self._observations, self._masks
        observations = self._observations.copy()
        # Few rows are in a closing turn. They go in parts of one size, which compile only once.
        for first in range(0, len(waiting), self._views_per_call):
            rows = np.resize(waiting[first:], self._views_per_call).astype(np.int32)
            observations[rows] = self._views(self._rows.frame, rows, agents[rows].astype(np.int32))
        masks = self._masks.copy()
        masks[waiting] = True  # Pgx knows only the mover's, which may give away its cards
        return observations, masks

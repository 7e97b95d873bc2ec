"""Pgx's board, card and MinAtar games."""

import functools
import typing
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from gymnasium import spaces

from marl_wrappers.adapters.inspection import redefines
from marl_wrappers.adapters.jax_rows import JaxRows
from marl_wrappers.adapters.refusals import refuse_options
from marl_wrappers.arrays.errors import suggest
from marl_wrappers.arrays.spaces import unbounded_box
from marl_wrappers.core.attributes import mark_compiled
from marl_wrappers.core.types import EnvType, ResetOptions
from marl_wrappers.stepping.batched.adapter import BatchedSequentialAdapter, BatchedTurn

_ROWS_PER_EXTRA_VIEW = 8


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


def adapt(env: pgx.Env) -> "PgxAdapter":
    return PgxAdapter(env)


class PgxAdapter(BatchedSequentialAdapter):
    environment: pgx.Env

    def __init__(self, env: pgx.Env) -> None:
        if redefines(env, pgx.Env, "observe"):
            raise ValueError(
                f"{type(env).__name__} overrides observe(), which cannot give the closing views of "
                "the players who did not move. Override _observe() instead."
            )
        mark_compiled(env)
        state = jax.eval_shape(env.init, jax.random.PRNGKey(0))
        seen = state.observation
        agents = [f"player_{number}" for number in range(env.num_players)]
        super().__init__(
            dict.fromkeys(agents, unbounded_box(seen.shape, seen.dtype)),
            dict.fromkeys(agents, spaces.Discrete(state.legal_action_mask.shape[0])),
            env,
        )

    def allocate(self, num_envs: int) -> None:
        idle = np.zeros(num_envs, np.int32)
        start = jax.vmap(self.environment.init)
        self._rows = JaxRows(start, self._move, self._show, idle, rare_starts=False)
        self._views_now = self._rows.query(self._views)
        self._views_per_call = -(-num_envs // _ROWS_PER_EXTRA_VIEW)

    def _move(self, keys: jax.Array, states: pgx.State, actions: jax.Array) -> pgx.State:
        return jax.vmap(self.environment.step)(states, actions, keys)

    def _show(self, states: pgx.State, rests: jax.Array) -> tuple[jax.Array, ...]:
        """A finished game shows its players' views in turn, as its closing turns will want them."""
        ended = states.terminated | states.truncated
        viewers = jnp.where(ended, rests % self.environment.num_players, states.current_player)
        # Every game implements `_observe`, while `observe` is about to lose its player.
        views = jax.vmap(self.environment._observe)(states, viewers)
        observations = jax.vmap(jnp.where)(ended, views, states.observation)
        # One array, since each result of a compiled call takes time.
        turn = jnp.stack([viewers, states.current_player, states.terminated, states.truncated])
        return turn, states.rewards, observations, states.legal_action_mask

    def _views(self, states: pgx.State, wanted: jax.Array) -> jax.Array:
        rows, players = wanted
        chosen = jax.tree.map(lambda leaf: leaf[rows], states)
        return jax.vmap(self.environment._observe)(chosen, players)

    def reset(self, rows: np.ndarray, seeds: np.ndarray, options: ResetOptions) -> None:
        refuse_options(options, "Pgx takes none.")
        self._rows.reset(rows, seeds)

    def step(self, actions: np.ndarray, rows: np.ndarray) -> None:
        self._rows.step(actions, rows)

    def report(self) -> BatchedTurn:
        turn, rewards, self._observations, self._masks = self._rows.advance()
        self._viewers, self._movers = turn[:2]
        terminated, truncated = turn[2:] != 0
        return BatchedTurn(self._movers, rewards, terminated, truncated)

    def snapshot(self) -> Any:
        return self._rows.snapshot(), self._viewers, self._movers, self._observations, self._masks

    def restore(self, snapshot: Any, seeds: np.ndarray | None) -> None:
        rows, self._viewers, self._movers, self._observations, self._masks = snapshot
        self._rows.restore(rows, seeds)

    def observe(self, agents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        masks = self._masks.copy()
        masks[agents != self._movers] = True  # Pgx knows only the mover's, which may show its cards
        (unseen,) = (agents != self._viewers).nonzero()
        observations = self._observations.copy() if len(unseen) else self._observations
        # These are few, as under a time limit. They go in parts of one size, which compile once.
        for first in range(0, len(unseen), self._views_per_call):
            rows = unseen[first : first + self._views_per_call]
            wanted = np.zeros((2, self._views_per_call), np.int32)
            wanted[:, : len(rows)] = rows, agents[rows]
            observations[rows] = np.asarray(self._views_now(wanted))[: len(rows)]
        return observations, masks

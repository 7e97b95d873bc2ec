"""The rows of a turn-based JAX game, whose compiled call also advances the books."""

import collections
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from marl_wrappers.adapters.jax_games import SequentialGame
from marl_wrappers.adapters.jax_rows import JaxRows
from marl_wrappers.arrays.nests import Array, Nest
from marl_wrappers.core.layout import Layout
from marl_wrappers.stepping.batched.adapter import BatchedSequentialAdapter, BatchedTurn
from marl_wrappers.stepping.batched.books import ArrayBooks, Orders, Report, outcome_of
from marl_wrappers.stepping.batched.sequential import AdvanceBooks, View
from marl_wrappers.stepping.batched.sequential_books import SequentialRules, Visit
from marl_wrappers.stepping.options import WrapOptions


class _Parcels:
    """Stacks the arrays of a pytree by their kind of number, since each transfer takes time.

    Args:
        like: Such a pytree. Each array is `[rows]` or `[agents, rows]`.
    """

    def __init__(self, like: Nest) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        self._places: list[tuple[str, int | slice]] = []
        filled: collections.Counter[str] = collections.Counter()
        for leaf in leaves:
            kind = leaf.dtype.kind
            start = filled[kind]
            filled[kind] += 1 if leaf.ndim == 1 else leaf.shape[0]
            self._places.append((kind, start if leaf.ndim == 1 else slice(start, filled[kind])))

    def packed(self, xp: ModuleType, nest: Nest) -> dict[str, Array]:
        parts = collections.defaultdict(list)
        for (kind, _), leaf in zip(self._places, jax.tree.leaves(nest), strict=True):
            parts[kind].append(leaf[None] if leaf.ndim == 1 else leaf)
        return {kind: xp.concatenate(arrays) for kind, arrays in parts.items()}

    def unpacked(self, parcels: dict[str, Array]) -> Any:
        return self._structure.unflatten([parcels[kind][place] for kind, place in self._places])


class SequentialRows(JaxRows[SequentialGame], BatchedSequentialAdapter):
    """A stepper uses `compile_books`. The conformance checks read `report` and `observe`."""

    def __init__(self, game: SequentialGame) -> None:
        super().__init__(game)
        self._advance = self._compile(self._reported)
        self._compiled_views = jax.jit(self._views)

    def report(self) -> BatchedTurn:
        movers, report = jax.device_get(self._advance())
        return BatchedTurn(movers, *report)

    def observe(self, agents: np.ndarray) -> View:
        views = self._compiled_views(self._leaves, agents.astype(np.int32))
        return jax.tree.map(np.asarray, views)  # type: ignore[no-any-return]

    def compile_books(self, layout: Layout, options: WrapOptions) -> AdvanceBooks:
        rules = SequentialRules(layout, options, jnp)
        rows = jax.ShapeDtypeStruct(layout.batch_shape, bool)

        def visited(frames: Nest, books: ArrayBooks, orders: Orders) -> Nest:
            movers, report = self._reported(frames)
            books = rules.opened(books, orders)
            outcome = outcome_of(jnp, jax.tree.map(jnp.transpose, report), books.playing, orders)
            return rules.advance(books, outcome, orders, movers)

        first_books = jax.eval_shape(rules.new_books)
        like = jax.eval_shape(visited, self._frames(), first_books, Orders(rows, rows, rows))
        parcels = _Parcels(like)
        no_visit = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like[1])

        def shown(frames: Nest, moving: Array, starting: Array, asked: Array, packed: Nest) -> Nest:
            books, _ = parcels.unpacked(packed)
            books, visit = visited(frames, books, Orders(asked, moving, starting))
            observation, legal = jax.vmap(self.game.view)(frames, visit.agent)
            legal = rules.final_masks(rules.group, legal, visit.terminal, visit.live)
            return parcels.packed(jnp, (books, visit)), (observation, legal)

        advance = self._compile(shown)
        latest: ArrayBooks | None = None
        packed: Nest = None

        def advance_books(books: ArrayBooks, orders: Orders) -> tuple[ArrayBooks, Visit, View]:
            nonlocal latest, packed
            if books is not latest:  # otherwise the device has them already
                packed = parcels.packed(np, (books, no_visit))
            latest = None  # in case of an interrupt
            packed, view = advance(orders.asked, packed)
            books, visit = parcels.unpacked(
                {kind: np.asarray(each) for kind, each in packed.items()}
            )
            latest = books
            return books, visit, jax.tree.map(np.array, view)

        return advance_books

    def _reported(self, frames: Nest, *_: jax.Array) -> tuple[jax.Array, Report]:
        return jax.vmap(self.game.mover)(frames), jax.vmap(self.game.report)(frames)

    def _views(self, leaves: Nest, agents: jax.Array) -> Nest:
        return jax.vmap(self.game.view)(self._structure.unflatten(leaves), agents)

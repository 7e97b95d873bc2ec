"""Shuffles more rows than fit into memory: pieces come in a random order, and mix in a pool."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from marl_wrappers.batches.columns import Leaves, length_of

_LANES = 16
_POOL_BYTES = 2**25
_POOL_ROWS = 2**15


class Piece(NamedTuple):
    """Some rows of one part.

    Attributes:
        size: The bytes of all their columns, so that the order does not depend on which are read.
    """

    rows: Leaves
    size: int


def interleaved(
    parts: Mapping[int, int], pieces_of: Callable[[int], Iterator[Piece]], rng: np.random.Generator
) -> Generator[Piece, None, None]:
    """Deals the parts into a few lanes, and draws from each lane as often as it has rows left.

    So only one file of each lane is open, and a part of any size may come at any time.

    Args:
        parts: By its number, the rows of each part.
    """
    lanes: list[list[int]] = [[] for _ in range(_LANES)]
    left = np.zeros(_LANES, np.int64)
    for number in rng.permutation(list(parts)).tolist():
        shortest = left.argmin()
        lanes[shortest].append(number)
        left[shortest] += parts[number]

    def stream(lane: list[int]) -> Generator[Piece, None, None]:
        for number in lane:
            yield from pieces_of(number)

    with contextlib.ExitStack() as opened:
        streams = [opened.enter_context(contextlib.closing(stream(lane))) for lane in lanes]
        while left.any():
            chosen = left.cumsum().searchsorted(rng.integers(left.sum()), "right")
            piece = next(streams[chosen])
            left[chosen] -= length_of(piece.rows)
            yield piece


def shuffled(
    pieces: Generator[Piece, None, None], size: int, rng: np.random.Generator
) -> Iterator[Leaves]:
    """Gives every row once. When the pool is full, a random half leaves it."""
    pool: list[Leaves] = []
    weights: list[np.ndarray] = []  # the bytes of each row
    count = 0
    total = 0.0
    with contextlib.closing(pieces):
        for piece in pieces:
            length = length_of(piece.rows)
            pool.append(piece.rows)
            weights.append(np.full(length, piece.size / length))
            count += length
            total += piece.size
            if count >= 2 * size and (count >= _POOL_ROWS or total >= _POOL_BYTES):
                leaving, staying = np.split(rng.permutation(count), [count // 2 // size * size])
                pool = [_joined(pool)]
                yield from _minibatches(pool[0], leaving, size)
                pool = [_taken(pool[0], staying)]
                weights = [np.concatenate(weights)[staying]]
                count = len(staying)
                total = weights[0].sum()
    if count:
        pool = [_joined(pool)]
        yield from _minibatches(pool[0], rng.permutation(count), size)


def _joined(pool: list[Leaves]) -> Leaves:
    """It empties the pieces column by column, so that not all rows are held twice."""
    return {path: np.concatenate([rows.pop(path) for rows in pool]) for path in list(pool[0])}


def _taken(rows: Leaves, places: np.ndarray) -> Leaves:
    return {path: leaf.take(places, 0) for path, leaf in rows.items()}


def _minibatches(rows: Leaves, order: np.ndarray, size: int) -> Iterator[Leaves]:
    return (_taken(rows, order[start : start + size]) for start in range(0, len(order), size))

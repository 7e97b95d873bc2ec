"""The columns of a batch: our own, and those that users add, which become plain arrays."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from marl_wrappers.arrays.nests import Nest, Raw, map_leaves

Columns: TypeAlias = dict[str, Nest]
LeafPath: TypeAlias = tuple[Any, ...]
"""The keys and positions that lead to one array of a nest."""
Leaves: TypeAlias = dict[LeafPath, np.ndarray]

COLUMNS = (
    "observation",
    "legal_actions",
    "action",
    "reward",
    "discount",
    "terminal",
    "next_observation",
    "next_legal_actions",
    "agent_index",
    "episode_id",
    "t",
    "next_t",
    "state",
    "next_state",
)
"""The names of the columns that a worker fills in."""


def form_of(columns: Columns) -> dict[str, Any]:
    """The shape of one row of each column."""
    return {
        name: column.shape[1:] if type(column) is np.ndarray else map_leaves(_row_shape, column)
        for name, column in columns.items()
    }


def _row_shape(leaf: ArrayLike) -> tuple[int, ...]:
    return np.asarray(leaf).shape[1:]


def plain_array(value: Raw) -> np.ndarray:
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise ValueError(
            "A column is a masked array, which would lose its mask here. Use its .filled() and "
            "np.ma.getmaskarray() as two columns."
        )
    return _list_as_array(value) if isinstance(value, list) else np.asarray(value)


def _list_as_array(values: list[Raw]) -> np.ndarray:
    """Strings stay objects. NumPy's own would all take the longest one's room, and lose NULs."""
    first: Raw = values
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, str):
        texts = np.array(values, object)
        if all(isinstance(text, str) for text in texts.flat):
            return texts
    return np.asarray(values)


def plain_columns(columns: Mapping[str, Nest]) -> dict[str, Nest]:
    return {name: map_leaves(plain_array, column) for name, column in columns.items()}


def without_lists(columns: Mapping[str, Nest]) -> dict[str, Nest]:
    """Lists become arrays. A tensor or a masked array stays what it is."""

    def convert(leaf: Raw) -> Raw:
        return _list_as_array(leaf) if isinstance(leaf, list) else leaf

    return {name: map_leaves(convert, column) for name, column in columns.items()}


def without_rows(columns: Columns) -> Columns:
    return {name: map_leaves(lambda leaf: leaf[:0].copy(), own) for name, own in columns.items()}


def row_bytes(leaf: np.ndarray) -> np.ndarray:
    """The size of each row in memory. A character of text counts as one byte."""
    width = math.prod(leaf.shape[1:])
    sizes = np.full(len(leaf), width * leaf.itemsize, np.int64)
    if leaf.dtype.hasobject:
        lengths = np.fromiter(map(operator.length_hint, leaf.flat), np.int64)
        sizes += lengths.reshape(len(leaf), width).sum(1)
    return sizes


def children(nest: dict[Any, Nest] | tuple[Nest, ...]) -> Iterable[tuple[Any, Nest]]:
    return nest.items() if isinstance(nest, dict) else enumerate(nest)


def by_path(nest: Nest, path: LeafPath = ()) -> Leaves:
    """The arrays of a nest, in its own order."""
    if not isinstance(nest, dict | tuple):
        return {path: nest}
    found: Leaves = {}
    for key, part in children(nest):
        found |= by_path(part, (*path, key))
    return found


def length_of(arrays: Leaves) -> int:
    return len(next(iter(arrays.values())))


def from_paths(model: Nest, arrays: Leaves, path: LeafPath = ()) -> Nest:
    """The opposite of `by_path`, for a nest with the structure of `model`."""
    if not isinstance(model, dict | tuple):
        return arrays[path]
    parts = {key: from_paths(part, arrays, (*path, key)) for key, part in children(model)}
    return parts if isinstance(model, dict) else tuple(parts.values())

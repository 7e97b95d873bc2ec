"""The columns of a batch: our own, and those that users add, which become plain arrays."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from marl_wrappers.arrays.nests import Nest, Raw, map_leaves

Columns: TypeAlias = dict[str, Nest]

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

"""Makes arrays of the columns that users add to a batch, or refuses if that would lose data."""

from collections.abc import Mapping

import numpy as np

from marl_wrappers.arrays.nests import Nest, Raw, map_leaves


def plain_array(value: Raw) -> np.ndarray:
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise ValueError(
            "A column is a masked array, which would lose its mask here. Use its .filled() and "
            "np.ma.getmaskarray() as two columns."
        )
    return np.asarray(value)


def plain_columns(columns: Mapping[str, Nest]) -> dict[str, Nest]:
    return {name: map_leaves(plain_array, column) for name, column in columns.items()}


def without_lists(columns: Mapping[str, Nest]) -> dict[str, Nest]:
    """Lists become arrays. A tensor or a masked array stays what it is."""

    def convert(leaf: Raw) -> Raw:
        return np.asarray(leaf) if isinstance(leaf, list) else leaf

    return {name: map_leaves(convert, column) for name, column in columns.items()}

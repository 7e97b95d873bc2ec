"""Holds the columns that a policy attaches to its actions, until those rows are in a batch."""

import numpy as np

from marl_wrappers.arrays.nests import map_leaves, put, take_rows, zeros_like_rows
from marl_wrappers.batches.columns import Columns, form_of, without_rows
from marl_wrappers.rollouts.table import Table


class AttachedColumns(Table):
    """One policy's own columns, under the numbers of the timesteps that it answered.

    Args:
        name: The policy's name.
        model: Columns that show the names and the shapes of all.
        reserved: The names of the columns that the worker fills in.
    """

    def __init__(self, name: str, model: Columns, reserved: list[str]) -> None:
        if taken := [key for key in model if key in reserved or not isinstance(key, str)]:
            raise ValueError(
                f"Policy {name!r} cannot attach columns named {taken}. A name must be a string "
                f"other than {reserved}."
            )
        super().__init__(without_rows(model))
        self.form = form_of(model)

    def for_rows(self, numbers: np.ndarray) -> Columns:
        """The columns of these actions. A random or logged one gets NaN, "" or else zero."""
        if not self.form:
            return {}
        known, places = self.find(numbers)
        columns = {name: take_rows(column, places) for name, column in self.read()[1].items()}
        if len(places) == len(numbers):
            return columns

        def unknown(leaf: np.ndarray) -> np.ndarray:
            nothing = zeros_like_rows(leaf, numbers.shape)
            return nothing + np.nan if leaf.dtype.kind == "f" else nothing

        filled: Columns = map_leaves(unknown, columns)
        put(filled, known, columns)
        return filled

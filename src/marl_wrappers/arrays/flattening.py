"""Joins the values of a nested space into one vector."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from marl_wrappers.arrays.nests import Nest, Shape
from marl_wrappers.arrays.sizes import SPACE_COPIES, check_size
from marl_wrappers.arrays.spaces import Space, bounds, box


class UnfitValueError(ValueError):
    """Raised by a hook for the first True of `wrong`. The layer adds whose value that is."""

    def __init__(self, values: ArrayLike, wrong: ArrayLike, reason: str) -> None:
        self.index = tuple(np.argwhere(wrong)[0].tolist())
        super().__init__(f"{np.asarray(values)[self.index]} {reason}")


class Flattener:
    """Keeps the order of the space, and makes `Discrete` and `MultiDiscrete` one-hot.

    Attributes:
        space: That of the vectors. Its dtype holds all `Box` parts, or is float32 if there is none.
    """

    def __init__(self, space: Space) -> None:
        self._parts = list(_parts(space, ()))
        dtypes = [part.dtype for part in self._parts if part.dtype is not None]
        dtype = np.result_type(*dtypes) if dtypes else np.dtype(np.float32)
        low = np.concatenate([part.low for part in self._parts])
        high = np.concatenate([part.high for part in self._parts])
        self.space = box(low, high, low.shape, dtype)

    def __call__(self, value: Nest, leading: Shape) -> np.ndarray:
        pieces = [part.flatten(value, leading) for part in self._parts]
        if len(pieces) == 1:
            return pieces[0].astype(self.space.dtype, copy=False)
        return np.concatenate(pieces, axis=-1, dtype=self.space.dtype, casting="unsafe")


class _Part:
    """One plain space, at a path in the nest."""

    def __init__(self, space: Space, path: tuple[Any, ...]) -> None:
        self._space = space
        self._path = path
        self.dtype = space.dtype if isinstance(space, spaces.Box) else None
        self.low, self.high = (bound.ravel() for bound in bounds(space))
        self._choices = None
        if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            count = sum(int(high) - int(low) + 1 for low, high in zip(self.low, self.high))
            check_size(
                f"The one-hot form of {space}",
                count * SPACE_COPIES * np.float32().itemsize,
                "Use a space with fewer choices, or CastObservation to keep it as one number.",
            )
            ranges = [np.arange(low, int(high) + 1) for low, high in zip(self.low, self.high)]
            self._sizes = np.array(list(map(len, ranges)))
            self._choices = np.concatenate(ranges)
            self.low = np.zeros(len(self._choices), np.int8)
            self.high = self.low + 1

    def flatten(self, value: Nest, leading: Shape) -> np.ndarray:
        for key in self._path:
            value = value[key]
        flat = np.asarray(value).reshape(*leading, -1)
        if self._choices is None:
            return flat
        one_hot: np.ndarray = flat.repeat(self._sizes, axis=-1) == self._choices
        if np.count_nonzero(one_hot) < flat.size:
            low, high = (bound.ravel() for bound in bounds(self._space))
            reason = f"is outside {self._space}, so it has no one-hot form. Correct the space."
            raise UnfitValueError(flat, (flat < low) | (flat > high), reason)
        return one_hot


def _parts(space: Space, path: tuple[Any, ...]) -> Iterator[_Part]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in items:
            yield from _parts(part, (*path, key))
    else:
        yield _Part(space, path)

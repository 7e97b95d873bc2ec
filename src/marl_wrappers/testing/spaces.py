"""How a raw value departs from its declared space."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from marl_wrappers.core.nests import leaves, map_leaves
from marl_wrappers.core.spaces import AnyText, Space, bounds, space_parts
from marl_wrappers.core.types import Nest


class Misfit(NamedTuple):
    kind: str
    """One of "shape", "dtype", "finite" and "bounds"."""
    expected: str
    found: str


def misfits(space: Space, value: Any, name: str) -> Iterator[Misfit]:
    """Every kind of departure in each part of a value, which messages call `name`."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or set(value) != set(space.spaces):
            found = f"the keys {list(value)}" if isinstance(value, Mapping) else _shown(value)
            yield Misfit("shape", f"{name} with the keys {list(space.spaces)}", found)
            return
        for key, part in space.spaces.items():
            yield from misfits(part, value[key], f"{name}[{key!r}]")
    elif isinstance(space, spaces.Tuple):
        listed = isinstance(value, (tuple, list)) or np.ndim(value) > 0
        if not listed or len(value) != len(space):
            yield Misfit("shape", f"{name} with {len(space)} entries", _shown(value))
            return
        for index, part in enumerate(space.spaces):
            yield from misfits(part, value[index], f"{name}[{index}]")
    elif not isinstance(space, spaces.Text):
        yield from _array_misfits(space, value, name)
    elif not isinstance(value, str):
        yield Misfit("dtype", f"{name} to be a string", _shown(value))
    elif not (isinstance(space, AnyText) or space.contains(value)):
        yield Misfit("bounds", f"{name} within {space}", _shown(value))


def _array_misfits(space: Space, value: Any, name: str) -> Iterator[Misfit]:
    try:
        array = np.asarray(value)
    except ValueError:  # rows of unequal length
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or array.shape != space.shape:
        found = f"the shape {array.shape}" if array.dtype.kind in "biuf" else _shown(value)
        yield Misfit("shape", f"{name} of shape {space.shape}", found)
        return
    if isinstance(space, spaces.Box) and isinstance(value, (np.ndarray, np.generic)):
        right_dtype = array.dtype == space.dtype
    else:  # Python's numbers have no width, and the other spaces take any integer
        right_dtype = array.dtype.kind != "f" or np.dtype(space.dtype).kind == "f"
    if not right_dtype:
        yield Misfit("dtype", f"{name} of dtype {space.dtype}", str(array.dtype))
    low, high = bounds(space)
    if array.dtype.kind == "f":
        if not (finite := np.isfinite(array)).all():
            yield Misfit("finite", f"{name} to be finite", _entry(array, _first(~finite)))
            return
        if low.dtype.kind == "f":  # the bounds were rounded in the same way
            array = array.astype(low.dtype, copy=False)
    if (outside := (array < low) | (array > high)).any():
        index = _first(outside)
        expected = f"{name} within [{low[index]!s}, {high[index]!s}]"
        yield Misfit("bounds", expected, _entry(array, index))


def _first(wrong: Any) -> tuple[int, ...]:
    return tuple(np.argwhere(wrong)[0].tolist())


def _entry(array: np.ndarray, index: tuple[int, ...]) -> str:
    return f"{array[index]!s} at {list(index)}" if index else str(array)


def _shown(value: Any) -> str:
    return reprlib.repr(value)


def offers_a_choice(space: Space, legal: Nest) -> bool:
    """Whether every discrete part of an action has something that its mask allows."""

    def offers(part: Space, mask: Nest) -> bool:
        discrete = isinstance(part, (spaces.Discrete, spaces.MultiDiscrete))
        return not discrete or all(branch.any() for branch in leaves(mask))

    return all(leaves(map_leaves(offers, space_parts(space), legal)))

"""How a value departs from its declared space."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.nests import Raw, Shape
from marl_wrappers.arrays.spaces import AnyText, Space, bounds


class Misfit(NamedTuple):
    """One way in which a value departs from its space, with the words for a message."""

    kind: str
    """One of "shape", "dtype", "finite" and "bounds"."""
    expected: str
    found: str
    place: tuple[int, ...] = ()
    """Where on the leading axes the first wrong number is."""
    bounds: str = ""


def misfits(space: Space, value: Raw, name: str) -> Iterator[Misfit]:
    """Every kind of departure in each part of a value, which messages call `name`."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or set(value) != set(space.spaces):
            found = f"the keys {list(value)}" if isinstance(value, Mapping) else reprlib.repr(value)
            yield Misfit("shape", f"{name} with the keys {list(space.spaces)}", found)
            return
        for key, part in space.spaces.items():
            yield from misfits(part, value[key], f"{name}[{key!r}]")
    elif isinstance(space, spaces.Tuple):
        listed = isinstance(value, (tuple, list)) or np.ndim(value) > 0
        if not listed or len(value) != len(space):
            yield Misfit("shape", f"{name} with {len(space)} entries", reprlib.repr(value))
            return
        for index, part in enumerate(space.spaces):
            yield from misfits(part, value[index], f"{name}[{index}]")
    elif not isinstance(space, spaces.Text):
        for misfit in array_misfits(space, value, name):
            yield misfit
            if misfit.kind == "finite":  # which explains any number out of bounds
                break
    elif not isinstance(value, str):
        yield Misfit("dtype", f"{name} to be a string", reprlib.repr(value))
    elif not (isinstance(space, AnyText) or space.contains(value)):
        yield Misfit("bounds", f"{name} within {space}", reprlib.repr(value))


def array_misfits(space: Space, value: object, name: str, leading: Shape = ()) -> Iterator[Misfit]:
    """The same for a plain numeric space, and for a value that may have leading axes."""
    try:
        array = np.asarray(value)
    except ValueError:  # rows of unequal length
        array = np.asarray(None)
    low, high = bounds(space)
    if array.dtype.kind not in "biuf" or array.shape != leading + low.shape:
        found = f"the shape {array.shape}" if array.dtype.kind in "biuf" else reprlib.repr(value)
        yield Misfit("shape", f"{name} of shape {leading + low.shape}", found)
        return
    if isinstance(space, spaces.Box) and isinstance(value, (np.ndarray, np.generic)):
        right_dtype = array.dtype == space.dtype
    else:  # Python's numbers have no width, and the other spaces take any integer
        right_dtype = array.dtype.kind != "f" or low.dtype.kind == "f"
    if not right_dtype:
        yield Misfit("dtype", f"{name} of dtype {space.dtype}", str(array.dtype))

    def first(kind: str, wrong: np.ndarray) -> Misfit:
        index = tuple(np.argwhere(wrong)[0].tolist())
        feature = index[len(leading) :]
        limits = f"[{low[feature]!s}, {high[feature]!s}]"
        expected = f"{name} to be finite" if kind == "finite" else f"{name} within {limits}"
        found = f"{array[index]!s} at {list(feature)}" if feature else str(array[index])
        return Misfit(kind, expected, found, index[: len(leading)], limits)

    finite = np.isfinite(array)
    if not finite.all():
        yield first("finite", ~finite)
    if array.dtype.kind == low.dtype.kind == "f":  # the bounds were rounded in the same way
        array = array.astype(low.dtype, copy=False)
    inside = (array >= low) & (array <= high)  # False for NaN
    if not inside.all():
        yield first("bounds", ~inside)

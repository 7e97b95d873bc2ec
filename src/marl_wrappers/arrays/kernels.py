"""The speed tricks of the step path, each with its reason. All are pure functions.

On the small arrays of one step, NumPy takes longer to start a call than to do the work.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from marl_wrappers.arrays.nests import Array, Raw, Shape

T = TypeVar("T")
_BOOL = np.dtype(bool)
_FLOAT32 = np.dtype(np.float32)
_FEW_VECTORS = 16
_dtype_of = operator.attrgetter("dtype")

new_tuple = tuple.__new__
"""`new_tuple(OLT, values)` builds a named tuple without the Python call of its constructor."""
new_object = object.__new__
"""Makes an empty instance. Filling that in takes half the time of calling its constructor."""
float32 = functools.lru_cache(maxsize=256)(np.float32)
"""`np.float32`, remembered. The rewards of a game are mostly the same few numbers."""


def any_true(flags: Array) -> bool:
    """`flags.any()`, by a search of the bytes."""
    return 1 in flags.tobytes()


def all_equal(values: Array, value: int) -> bool:
    """`(values == value).all()` for bool or int8, by a search of the bytes."""
    return bool(values.tobytes().count(value) == values.size)


def tuple_getter(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """`itemgetter`, but with a tuple for one key too. It also splits an array fastest."""
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    (key,) = keys
    return lambda values: (values[key],)


def chained(lists: Iterable[Sequence[T]]) -> list[T]:
    """The lists end to end. Extending one list copies whole runs, which chaining does not."""
    return functools.reduce(operator.iadd, lists, [])


def byte_array(values: Sequence[int], dtype: type) -> np.ndarray:
    """`np.array(values, dtype)` for a dtype of one byte."""
    return np.frombuffer(bytearray(values), dtype)


def float32_array(values: Sequence[object], shape: Shape) -> np.ndarray:
    """`np.array` for Python numbers. It raises `TypeError` for None and for an overflow."""
    array = np.empty(shape, _FLOAT32)
    try:
        _float_packer(len(values))(array, 0, *values)
    except (struct.error, OverflowError) as error:
        raise TypeError(error) from None
    return array


@functools.lru_cache(maxsize=256)
def _float_packer(count: int) -> Callable[..., None]:
    return struct.Struct(f"={count}f").pack_into


def gather_into(out: np.ndarray, values: Sequence[Raw], shape: Shape) -> bool:
    """Copies arrays of one shape straight into `out`. Returns False if they would need a cast."""
    if not shape or set(map(len, values)) != {shape[0]}:
        return False
    try:
        np.concatenate(values, out=out.reshape(-1, *shape[1:]), casting="no")
    except TypeError:
        return False
    return True


def stack_exact(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.stack` for contiguous arrays of one shape and dtype, as one join of their bytes."""
    data = bytearray().join(arrays)  # type: ignore[arg-type]
    return np.ndarray((len(arrays), *arrays[0].shape), arrays[0].dtype, data)


def stack_vectors(values: Sequence[Raw], shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
    """`np.array(values)`. Checking many vectors and joining their bytes takes a third less time."""
    count = len(values)
    if count > _FEW_VECTORS and len(shape) == 1 and getattr(values[0], "shape", None) == shape:
        try:
            dtypes = list(map(_dtype_of, values))
            lengths = list(map(len, values))
            if dtypes.count(dtype) == lengths.count(shape[0]) == count:
                return np.frombuffer(bytearray().join(values), dtype).reshape(count, *shape)
        except (AttributeError, TypeError, ValueError):  # not all are contiguous vectors
            pass
    return np.array(values)


def mask_of(count: int, legal: Iterable[int]) -> np.ndarray:
    """A mask with these actions True. A loop over bytes beats NumPy's indexing by a list."""
    mask = bytearray(count)
    for action in legal:
        mask[action] = 1
    return np.frombuffer(mask, _BOOL)


def mask_filler(count: int) -> Callable[[Iterable[int]], np.ndarray]:
    """Like `mask_of`, but it fills the same mask each time. Making an array costs more."""
    flags = bytearray(count)
    nothing = bytearray(count)
    mask = np.frombuffer(flags, _BOOL)

    def fill(legal: Iterable[int]) -> np.ndarray:
        flags[:] = nothing
        for action in legal:
            flags[action] = 1
        return mask

    return fill


def places_in_masks(choices: np.ndarray, size: int) -> np.ndarray:
    """Where `masks.take` finds each choice. The same call refuses choices that are out of range."""
    return np.ravel_multi_index((_positions(choices.shape), choices), (choices.size, size))


@functools.lru_cache(maxsize=256)
def _positions(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def sum_rows(values: Array, counted: Array, shape: Shape, ones: Array) -> tuple[Array, int]:
    """The sum and the number of the rows, each of `shape`, that `counted` marks (None for all).

    With `ones`, a square matrix, the sum comes once for each row. Arithmetic with it then needs no
    broadcasting, which is most of the cost on a few short vectors.
    """
    if ones is None:
        rows = values.reshape(-1, *shape) if counted is None else values[counted]
        return np.add.reduce(rows), len(rows)
    if counted is None:
        return ones.dot(values), len(values)
    return (ones * counted).dot(values), int(np.count_nonzero(counted))

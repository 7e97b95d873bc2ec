"""Copies a backend's values into fresh arrays of the declared shape and dtype."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Number
from typing import Any, Protocol

import numpy as np
from dm_env import specs
from gymnasium import spaces

from marl_wrappers.arrays.errors import CONVERSION_ERRORS, BackendError
from marl_wrappers.arrays.kernels import any_true, gather_into, stack_vectors
from marl_wrappers.arrays.nests import Array, Nest, Raw, Shape, constant, map_leaves
from marl_wrappers.arrays.spaces import Space, legal_spec_of

_FLOAT64 = np.dtype(np.float64)
_LARGEST_REWARD = float(np.finfo(np.float32).max)
DEMANDED_BIT = (
    "it demands a 1 in a MultiBinary action, and legal_actions can only forbid one. Declare the "
    "action as MultiDiscrete([2, 2, ...]), with a mask for the two values of each bit"
)
Cast = Callable[[np.ndarray, np.dtype[Any]], np.ndarray]


class Reader(Protocol):
    """Raises one of `CONVERSION_ERRORS` for a value that does not fit its spec."""

    def one(self, value: object) -> Nest:
        """Copies one value."""

    def many(self, values: Sequence[object], leading: Shape, out: Nest = None) -> Nest:
        """Gathers a flat list of values under the leading axes, into `out` if it is given."""


def reader_for(spec: Nest, convert: Cast | None = None) -> Reader:
    """`convert` changes a dtype. By default that is `cast`."""
    if isinstance(spec, (dict, tuple)):
        return _NestReader(spec, lambda part: reader_for(part, convert))
    return _TextReader() if isinstance(spec, specs.StringArray) else _ArrayReader(spec, convert)


class _ArrayReader:
    """Reads numbers. It takes a plain number where the shape is `(1,)`."""

    def __init__(self, spec: specs.Array, convert: Cast | None) -> None:
        self._cast = convert or cast
        self._shape = spec.shape
        self._dtype = spec.dtype

    def one(self, value: object) -> Array:
        array = np.array(value)
        if array.dtype != self._dtype:
            array = self._cast(array, self._dtype)
        if array.shape != self._shape:
            if array.ndim or self._shape != (1,):
                raise ValueError(f"expected the shape {self._shape}, found {array.shape}")
            return array.reshape(1)
        return array if self._shape else array[()]

    def many(self, values: Sequence[object], leading: Shape, out: Nest = None) -> Array:
        if out is not None and gather_into(out, values, self._shape):
            return out
        array = stack_vectors(values, self._shape, self._dtype)
        if array.dtype != self._dtype:
            array = self._cast(array, self._dtype)
        if array.shape[1:] != self._shape:
            if array.ndim > 1 or self._shape != (1,):
                raise ValueError(f"expected the shape {self._shape}, found {array.shape[1:]}")
            return array.reshape(*leading, 1)
        return array if len(leading) == 1 else array.reshape(leading + self._shape)


def cast(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Changes the dtype. A float may lose digits. Any other change of a value is a `ValueError`."""
    if dtype.kind == array.dtype.kind == "f":
        try:
            return _cast_floats(array, dtype)
        except FloatingPointError:
            largest = max(array[np.isfinite(array)], key=abs)
            raise ValueError(f"{dtype} cannot hold {largest}") from None
    if (
        dtype.kind == "f"
        and array.dtype.hasobject
        and all(isinstance(x, Number) for x in array.flat)
    ):
        result = cast(array.astype(_FLOAT64), dtype)
        for given, kept in zip(array.flat, result.flat, strict=True):
            if isinstance(given, Integral) and given != int(kept):
                raise ValueError(f"{dtype} cannot hold {given}")
        return result
    if array.dtype.kind not in "iufb":
        raise TypeError("expected numbers")
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype)
        changed = (result.astype(array.dtype) if dtype.kind == "f" else result) != array
    if any_true(changed):
        raise ValueError(f"{dtype} cannot hold {array[changed][0]}")
    return result


@np.errstate(over="raise", under="ignore")
def _cast_floats(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return array.astype(dtype)


class _TextReader:
    """Reads strings. Many of them make an array of objects."""

    def one(self, value: object) -> str:
        if not isinstance(value, str):
            raise TypeError(f"expected a string, found {type(value).__name__}")
        return value

    def many(self, values: Sequence[object], leading: Shape, out: Nest = None) -> np.ndarray:
        return np.array([self.one(value) for value in values], object).reshape(leading)


class _NestReader:
    """Reads a dict or a tuple. Each part has its own reader."""

    def __init__(
        self, nest: dict[Any, Nest] | tuple[Nest, ...], reader_of: Callable[[Nest], Reader]
    ) -> None:
        self._is_dict = isinstance(nest, dict)
        parts = nest.items() if isinstance(nest, dict) else enumerate(nest)
        self._readers = {key: reader_of(part) for key, part in parts}

    def _check_length(self, value: Raw) -> None:
        if not self._is_dict and len(value) != len(self._readers):
            raise ValueError(f"expected {len(self._readers)} entries, found {len(value)}")

    def one(self, value: Raw) -> Nest:
        self._check_length(value)
        parts = {}
        for key, reader in self._readers.items():
            part = value[key]
            try:
                parts[key] = reader.one(part)
            except CONVERSION_ERRORS as error:
                raise ValueError(f"in its entry {key!r}, {_cause(error)}") from None
        return parts if self._is_dict else tuple(parts.values())

    def many(self, values: Sequence[Raw], leading: Shape, out: Nest = None) -> Nest:
        for value in values:
            self._check_length(value)
        parts = {
            key: reader.many([value[key] for value in values], leading, out and out[key])
            for key, reader in self._readers.items()
        }
        return parts if self._is_dict else tuple(parts.values())


class MaskReader:
    """Reads action masks. None, for the whole or for a part, allows every action."""

    def __init__(self, action_space: Space) -> None:
        self._space = action_space
        self._spec = legal_spec_of(action_space)
        self._plain = isinstance(self._spec, specs.Array)
        self._reader = _mask_reader(action_space)
        self._everything = self.filled((), True)
        self.nothing = self.filled((), False)

    def filled(self, leading: Shape, allowed: bool) -> Nest:
        """Read-only masks that allow every action or none."""
        return map_leaves(lambda leaf: constant(leading + leaf.shape, allowed, bool), self._spec)

    def one(self, mask: object) -> Nest:
        if mask is None:
            return map_leaves(lambda leaf: leaf, self._everything)  # a dict is not read-only
        if not self._plain:
            mask = _completed(mask, self._space, self._everything)
        return self._reader.one(mask)

    def many(self, masks: Sequence[object], leading: Shape, out: Nest = None) -> Nest:
        if self._plain:
            masks = [self._everything if mask is None else mask for mask in masks]
        else:
            masks = [_completed(mask, self._space, self._everything) for mask in masks]
        return self._reader.many(masks, leading)


def _mask_reader(space: Space) -> Reader:
    if isinstance(space, spaces.Dict):
        return _NestReader(dict(space.spaces), _mask_reader)
    if isinstance(space, spaces.Tuple):
        return _NestReader(tuple(space.spaces), _mask_reader)
    convert = _BitFlags() if isinstance(space, spaces.MultiBinary) else _as_flags
    return reader_for(legal_spec_of(space), convert)


def _as_flags(mask: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Any positive whole number allows an action. A negative one is from an additive mask."""
    if mask.dtype.kind not in "iu" or (mask.dtype.kind == "i" and any_true(mask < 0)):
        return cast(mask, dtype)
    return mask.astype(dtype)


class _BitFlags:
    """A 2 shows that masks have Gymnasium's form, in which 2 is free and 1 demands a 1."""

    def __init__(self) -> None:
        self._has_seen_free_bit = False

    def __call__(self, mask: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        flags = _as_flags(mask, dtype)
        self._has_seen_free_bit |= any_true(mask == 2)
        if self._has_seen_free_bit and any_true(mask == 1):
            raise ValueError(DEMANDED_BIT)
        return flags


def _completed(mask: Raw, space: Space, everything: Nest) -> Raw:
    if mask is None:
        return everything
    if type(everything) is np.ndarray:
        return mask
    if isinstance(space, spaces.Dict):
        if not isinstance(mask, Mapping):
            raise TypeError(f"expected a dict with the keys {list(space)}")
        return {key: _completed(mask.get(key), space[key], everything[key]) for key in space}
    if isinstance(space, spaces.Tuple):
        return [_completed(*parts) for parts in zip(mask, space.spaces, everything, strict=True)]
    for _ in range(len(space.shape or ()) - 1):  # Gymnasium nests the branches like the action
        mask = [part for row in mask for part in row] if isinstance(mask[0], tuple) else mask
    if np.ndim(mask[0]) == 0:  # the branches of a MultiDiscrete, end to end
        return np.split(np.asarray(mask), np.cumsum([len(part) for part in everything])[:-1])
    return mask


def read_all(
    reader: Reader,
    values: Sequence[object],
    leading: Shape,
    describe: Callable[[int], str],
    out: Nest = None,
) -> Nest:
    """Gathers values; if one does not fit, says whose it is, as `describe(position)`."""
    try:
        return reader.many(values, leading, out)
    except CONVERSION_ERRORS:
        return reader.many(
            [read_one(reader, value, describe(position)) for position, value in enumerate(values)],
            leading,
        )


def read_one(reader: Reader, value: object, description: str) -> Nest:
    try:
        return reader.one(value)
    except CONVERSION_ERRORS as error:
        raise BackendError(
            f"{description} does not fit what the environment declares: {_cause(error)}. It was "
            f"{reprlib.repr(value)}. Correct the value or the declared space."
        ) from None


def _cause(error: Exception) -> str:
    return f"it has no entry {error}" if isinstance(error, KeyError) else str(error)


def reward_amount(agent: object, reward: object) -> float:
    try:
        if isinstance(reward, (float, int, np.floating)):
            amount = float(reward)
        else:
            amount = float(cast(np.asarray(reward), _FLOAT64).item())
    except (TypeError, ValueError, OverflowError):
        raise BackendError(
            f"The reward of agent {agent!r} must be one number, but was {reward!r}."
        ) from None
    if _LARGEST_REWARD < abs(amount) < math.inf:
        raise BackendError(
            f"The reward of agent {agent!r} was {amount}, which float32 cannot hold. Scale it down "
            "in the environment."
        )
    return amount

"""Copies a backend's values into fresh arrays of the declared shape and dtype."""

import reprlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any, Protocol

import numpy as np
from dm_env import specs
from gymnasium import spaces

from marl_wrappers.core.errors import CONVERSION_ERRORS, BackendError, WarnOnce
from marl_wrappers.core.kernels import any_true, gather_into, stack_vectors
from marl_wrappers.core.nests import constant, leaves, map_leaves
from marl_wrappers.core.spaces import Space, legal_spec_of, space_parts
from marl_wrappers.core.types import Agent, Array, Nest, Raw, Shape

_FLOAT64 = np.dtype(np.float64)
Cast = Callable[[np.ndarray, np.dtype[Any]], np.ndarray]


class Reader(Protocol):
    """Raises one of `CONVERSION_ERRORS` for a value that does not fit its spec."""

    def one(self, value: Raw) -> Nest:
        """Copies one value."""

    def many(self, values: Sequence[Raw], leading: Shape, out: Nest = None) -> Nest:
        """Gathers a flat list of values under the leading axes, into `out` if it is given."""


def reader_for(spec: Nest, convert: Cast | None = None) -> Reader:
    """`convert` changes a dtype. By default that is `cast`."""
    if isinstance(spec, (dict, tuple)):
        return _NestReader(spec, convert)
    return _TextReader() if isinstance(spec, specs.StringArray) else _ArrayReader(spec, convert)


class _ArrayReader:
    def __init__(self, spec: specs.Array, convert: Cast | None) -> None:
        self._cast = convert or cast
        self._shape = spec.shape
        self._dtype = spec.dtype

    def one(self, value: Raw) -> Array:
        array = np.array(value)
        if array.dtype != self._dtype:
            array = self._cast(array, self._dtype)
        if array.shape != self._shape:
            if array.ndim or self._shape != (1,):
                raise ValueError(f"expected the shape {self._shape}, found {array.shape}")
            return array.reshape(1)
        return array if self._shape else array[()]

    def many(self, values: Sequence[Raw], leading: Shape, out: Nest = None) -> Array:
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
    """Changes the dtype. A value that would change is an error, or a warning if it is rounded."""
    if (
        dtype.kind == "f"
        and array.dtype.hasobject
        and all(isinstance(x, Number) for x in array.flat)
    ):
        return array.astype(dtype)
    if array.dtype.kind not in "iufb":
        raise TypeError("expected numbers")
    if dtype.kind == array.dtype.kind == "f":  # NumPy itself warns of an overflow
        return array.astype(dtype)
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype)
        changed = (result.astype(array.dtype) if dtype.kind == "f" else result) != array
    if any_true(changed):
        if dtype.kind != "f":
            raise ValueError(f"{dtype} cannot hold {array[changed][0]}")
        warnings.warn(
            f"Whole numbers are rounded, since they are too large for {dtype}. Declare an integer "
            "space for them, or scale them down.",
            stacklevel=1,
        )
    return result


class _TextReader:
    def one(self, value: Raw) -> str:
        if not isinstance(value, str):
            raise TypeError(f"expected a string, found {type(value).__name__}")
        return value

    def many(self, values: Sequence[Raw], leading: Shape, out: Nest = None) -> Array:
        return np.array([self.one(value) for value in values], object).reshape(leading)


class _NestReader:
    def __init__(self, spec: dict[Any, Nest] | tuple[Nest, ...], convert: Cast | None) -> None:
        self._is_dict = isinstance(spec, dict)
        parts = spec.items() if isinstance(spec, dict) else enumerate(spec)
        self._readers = {key: reader_for(part, convert) for key, part in parts}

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
        self._reader = reader_for(self._spec, self._as_flags)
        self._has_bits = any(
            isinstance(p, spaces.MultiBinary) for p in leaves(space_parts(action_space))
        )
        self._has_seen_free_bit = False
        self._warn_once = WarnOnce()
        self._everything = self.filled((), True)
        self.nothing = self.filled((), False)

    def _as_flags(self, mask: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        """Any positive whole number allows an action. A negative one is from an additive mask."""
        if mask.dtype.kind not in "iu" or (mask.dtype.kind == "i" and any_true(mask < 0)):
            return cast(mask, dtype)
        if self._has_bits and any_true(mask == 2):
            self._has_seen_free_bit = True
        if self._has_seen_free_bit and any_true(mask == 1):
            self._warn_once(
                "bits",
                "An action mask holds a 2, so it is read as Gymnasium's mask of a MultiBinary "
                "space. Its 0 forbids a 1, but legal_actions cannot show that its 1 demands a 1: "
                "such a bit may be played as 0.",
            )
        return mask.astype(dtype)

    def filled(self, leading: Shape, allowed: bool) -> Nest:
        """Read-only masks that allow every action or none."""
        return map_leaves(lambda leaf: constant(leading + leaf.shape, allowed, bool), self._spec)

    def one(self, mask: Raw) -> Nest:
        if mask is None:
            return map_leaves(lambda leaf: leaf, self._everything)  # a dict is not read-only
        if not self._plain:
            mask = _completed(mask, self._space, self._everything)
        return self._reader.one(mask)

    def many(self, masks: Sequence[Raw], leading: Shape, out: Nest = None) -> Nest:
        if self._plain:
            masks = [self._everything if mask is None else mask for mask in masks]
        else:
            masks = [_completed(mask, self._space, self._everything) for mask in masks]
        return self._reader.many(masks, leading)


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
    values: Sequence[Raw],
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


def read_one(reader: Reader, value: Raw, description: str) -> Nest:
    try:
        return reader.one(value)
    except CONVERSION_ERRORS as error:
        raise BackendError(
            f"{description} does not fit what the environment declares: {_cause(error)}. It was "
            f"{reprlib.repr(value)}. Correct the value or the declared space."
        ) from None


def _cause(error: Exception) -> str:
    return f"it has no entry {error}" if isinstance(error, KeyError) else str(error)


def reward_amount(agent: Agent, reward: Raw) -> float:
    try:
        if isinstance(reward, (float, int, np.floating)):
            return float(reward)
        return float(cast(np.asarray(reward), _FLOAT64).item())
    except (TypeError, ValueError, OverflowError):
        raise BackendError(
            f"The reward of agent {agent!r} must be one number, but was {reward!r}."
        ) from None

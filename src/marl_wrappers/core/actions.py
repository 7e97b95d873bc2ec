"""Checks actions against a space and its masks, one at a time or in batches."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.core.nests import leaves, take
from marl_wrappers.core.spaces import Space, blank, bounds, spec_of
from marl_wrappers.core.types import Nest

_MOST_LISTED = 30


class Checker(abc.ABC):
    """Turns a caller's actions into fresh values of the space's dtype, or raises one of `MISFIT`.

    `legal` is None where masks are not enforced.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.filler = blank(spec_of(space))

    @abc.abstractmethod
    def one(self, value: Any, legal: Nest) -> Any:
        """Checks one action and returns it as a backend wants it."""

    @abc.abstractmethod
    def many(self, values: Any, leading: tuple[int, ...], legal: Nest, idle: Any) -> Nest:
        """Checks a batch. Rows where `idle` (an array or None) is True become `filler`."""

    def listed(self, values: tuple[Any, ...], legal: Nest) -> Nest:
        """Checks and batches separate actions, all of which count."""
        return self.many(list(values), (len(values),), legal, None)

    @abc.abstractmethod
    def rows(self, batch: Nest, axes: int) -> list[Any]:
        """Splits a checked batch into lists, `axes` deep, of actions that a backend may keep."""

    def allowed(self, legal: Nest) -> str:
        return str(self.space)


def checker_for(space: Space) -> Checker:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return _NestChecker(space)
    if isinstance(space, spaces.Discrete):
        return _DiscreteChecker(space)
    return _ArrayChecker(space)


def _numbers(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    if value is None:
        raise ValueError("it is missing")
    array = np.asarray(value)
    if array.dtype.kind not in "iufb":
        raise TypeError("it is not a number in range")
    if array.shape != shape:
        raise ValueError(f"it has the shape {array.shape}, not {shape}")
    return array


def _listed(choices: np.ndarray) -> str:
    more = f" and {len(choices) - _MOST_LISTED} more" if len(choices) > _MOST_LISTED else ""
    return f"{choices[:_MOST_LISTED].tolist()}{more}"


class _ArrayChecker(Checker):
    """Box, MultiBinary and MultiDiscrete."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self._low, self._high = bounds(space)
        self._shape, self._dtype = self._low.shape, self._low.dtype
        self._branched = isinstance(space, spaces.MultiDiscrete)

    def _fitted(self, values: Any, leading: tuple[int, ...], idle: Any) -> np.ndarray:
        array = _numbers(values, leading + self._shape)
        if idle is not None:
            array = np.where(idle.reshape(leading + (1,) * len(self._shape)), self.filler, array)
        if array.dtype.kind == "f" and np.count_nonzero(np.isnan(array)):
            raise ValueError("it holds NaN")
        if self._dtype.kind != "f":
            if ((array < self._low) | (array > self._high)).any():
                raise ValueError("it is out of range")
            if array.dtype.kind == "f" and (array % 1).any():
                raise ValueError("it is not a whole number")
        return array.astype(self._dtype)

    def one(self, value: Any, legal: Nest) -> Any:
        return self.many(value, (), legal, None)

    def many(self, values: Any, leading: tuple[int, ...], legal: Nest, idle: Any) -> Nest:
        array = self._fitted(values, leading, idle)
        if self._branched and legal is not None:
            choices = (array - self._low).reshape(*leading, -1)
            for branch, mask in enumerate(legal):
                chosen = np.take_along_axis(mask, choices[..., branch, None], -1)[..., 0]
                if not (chosen if idle is None else chosen | idle).all():
                    raise ValueError(f"its branch {branch} is masked")
        return array

    def rows(self, batch: Nest, axes: int) -> list[Any]:
        if axes > 1:
            return [self.rows(row, axes - 1) for row in batch]
        return [np.array(row) for row in batch]

    def allowed(self, legal: Nest) -> str:
        if not self._branched or legal is None:
            return str(self.space)
        branches = zip(legal, self._low.flat, strict=True)
        return "by branch, " + ", ".join(_listed(np.flatnonzero(m) + low) for m, low in branches)


class _DiscreteChecker(_ArrayChecker):
    def __init__(self, space: spaces.Discrete[Any]) -> None:
        super().__init__(space)
        self._start, self._size = int(space.start), int(space.n)
        self._positions = np.arange(0)
        self._few_choices = frozenset(range(self._start, self._start + min(self._size, 256)))

    def one(self, value: Any, legal: Nest) -> int:
        if type(value) is not int:
            value = int(value if isinstance(value, np.integer) else self._fitted(value, (), None))
        choice = value - self._start
        if not 0 <= choice < self._size:
            raise ValueError("it is out of range")
        if legal is not None and not legal[choice]:
            raise ValueError("it is masked")
        return value  # type: ignore[no-any-return]

    def listed(self, values: tuple[Any, ...], legal: Nest) -> Nest:
        # A set finds equal numbers of any type, several times faster than NumPy can start up.
        hashable = type(values[0]) is not np.ndarray
        if legal is None and hashable and self._few_choices.issuperset(values):
            return np.array(values, self._dtype)
        return self.many(values, (len(values),), legal, None)

    def many(self, values: Any, leading: tuple[int, ...], legal: Nest, idle: Any) -> Nest:
        array = np.array(values)
        if array.dtype != self._dtype or array.shape != leading:
            array = self._fitted(array, leading, idle)
        elif idle is not None:
            array[idle] = self.filler
        count = array.size
        if self._positions.shape != leading:
            self._positions = np.arange(count).reshape(leading)
        choices = array - self._start if self._start else array
        # One call both refuses what is out of range and finds each choice in the masks.
        places = np.ravel_multi_index((self._positions, choices), (count, self._size))
        if legal is not None:
            chosen = legal.take(places)
            if 0 in (chosen if idle is None else chosen | idle).tobytes():
                raise ValueError("it is masked")
        return array

    def rows(self, batch: Nest, axes: int) -> list[Any]:
        return batch.tolist()  # type: ignore[no-any-return]

    def allowed(self, legal: Nest) -> str:
        choices = np.arange(self._size) if legal is None else np.flatnonzero(legal)
        return _listed(choices + self._start)


class _NestChecker(Checker):
    def __init__(self, space: spaces.Dict | spaces.Tuple[Any]) -> None:
        super().__init__(space)
        self._is_dict = isinstance(space, spaces.Dict)
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        self._checkers: dict[Any, Checker] = {key: checker_for(part) for key, part in parts}

    def _each(self, value: Any, check: Callable[[Checker, Any], Any]) -> Nest:
        if self._is_dict:
            if not isinstance(value, Mapping) or value.keys() != self._checkers.keys():
                raise ValueError(f"it is not a dict with the keys {list(self._checkers)}")
            return {key: check(checker, key) for key, checker in self._checkers.items()}
        if not isinstance(value, (tuple, list, np.ndarray)) or len(value) != len(self._checkers):
            raise ValueError(f"it is not a tuple of {len(self._checkers)} entries")
        return tuple(check(checker, key) for key, checker in self._checkers.items())

    def one(self, value: Any, legal: Nest) -> Any:
        return self._each(value, lambda part, key: part.one(value[key], legal and legal[key]))

    def many(self, values: Any, leading: tuple[int, ...], legal: Nest, idle: Any) -> Nest:
        if not isinstance(values, (Mapping, tuple)):
            raise TypeError("a batch of nested actions is a dict or a tuple of arrays")
        return self._each(
            values, lambda part, key: part.many(values[key], leading, legal and legal[key], idle)
        )

    def rows(self, batch: Nest, axes: int) -> list[Any]:
        if axes > 1:
            count = len(leaves(batch)[0])
            return [self.rows(take(batch, row), axes - 1) for row in range(count)]
        rows = zip(*(part.rows(batch[key], 1) for key, part in self._checkers.items()), strict=True)
        if self._is_dict:
            return [dict(zip(self._checkers, row, strict=True)) for row in rows]
        return list(rows)

    def allowed(self, legal: Nest) -> str:
        parts = self._checkers.items()
        return "; ".join(f"[{key!r}] {part.allowed(legal and legal[key])}" for key, part in parts)

"""Checks actions against a space and its masks, and says who gave a bad one."""

import abc
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import CONVERSION_ERRORS, IllegalActionError
from marl_wrappers.arrays.kernels import all_equal, any_true, places_in_masks
from marl_wrappers.arrays.nests import Array, Nest, Raw, Shape, leaves, take
from marl_wrappers.arrays.reading import reader_for
from marl_wrappers.arrays.sizes import MAX_ACTION_CHARACTERS
from marl_wrappers.arrays.spaces import AnyText, Space, blank, bounds, spec_of

_MOST_LISTED = 30
Whose = Callable[[tuple[int, ...]], str]
"""Names the owner of the action at an index of the leading axes."""


class ActionChecker(abc.ABC):
    """Turns a caller's actions into fresh values of the space's dtype.

    `legal` holds the masks, or None where they are not enforced. `idle` has the leading axes and
    is True for those who do not act: their actions are ignored, and become `filler`.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.filler = blank(spec_of(space))

    def check(self, actions: object, legal: Nest, idle: Array, whose: Whose) -> Nest:
        """Checks a batch, or one action if `idle` has no axes. Raises `IllegalActionError`."""
        if not idle.ndim:
            return self._check_one(actions, legal, whose, ())
        try:
            return self.many(actions, idle.shape, legal, idle if any_true(idle) else None)
        except CONVERSION_ERRORS:
            return self.check_each(self._separate(actions, idle.shape, whose), legal, idle, whose)

    def check_each(
        self, actions: Sequence[object], legal: Nest, idle: np.ndarray, whose: Whose
    ) -> Nest:
        """The same for a flat list of actions. It is slower, but finds the one that is wrong."""
        checked = [
            self.filler if idle[index] else self._check_one(action, legal, whose, index)
            for index, action in zip(np.ndindex(idle.shape), actions, strict=True)
        ]
        return reader_for(spec_of(self.space)).many(checked, idle.shape)

    def _check_one(self, action: object, legal: Nest, whose: Whose, index: tuple[int, ...]) -> Nest:
        mask = None if legal is None else take(legal, index)
        try:
            return self.one(action, mask)
        except CONVERSION_ERRORS as error:
            shown = action.tolist() if isinstance(action, (np.ndarray, np.generic)) else action
            stuck = mask is not None and not any(part.any() for part in leaves(mask))
            way_out = " If an empty mask means a pass, use check_actions=False." if stuck else ""
            named = "" if action is None else f" {reprlib.repr(shown)}"
            raise IllegalActionError(
                f"The action{named} of {whose(index)} is illegal: {error}. "
                f"Allowed: {self.allowed(mask)}.{way_out}"
            ) from None

    def _separate(self, actions: object, leading: Shape, whose: Whose) -> list[object]:
        if actions is None:
            return [None] * int(np.prod(leading))
        separate = [actions]
        nested = isinstance(self.filler, (dict, tuple))
        try:
            for length in leading:
                separate = [part for each in separate for part in _parts(each, length, nested)]
        except CONVERSION_ERRORS:
            raise IllegalActionError(
                f"The actions of {whose(())} must have the leading shape {leading}, "
                f"each from {self.space}, but were {reprlib.repr(actions)}."
            ) from None
        return separate

    @abc.abstractmethod
    def one(self, action: Raw, legal: Nest) -> Nest:
        """One action as a backend wants it. Like `many`, it raises one of `CONVERSION_ERRORS`."""

    @abc.abstractmethod
    def many(self, actions: object, leading: Shape, legal: Nest, idle: np.ndarray | None) -> Nest:
        """A batch of actions as arrays. Here `idle` is None if all act."""

    def listed(self, actions: Sequence[object], legal: Nest) -> Nest:
        """`many` for separate actions, none of which is idle."""
        return self.many(list(actions), (len(actions),), legal, None)

    @abc.abstractmethod
    def for_backends(self, batch: Nest, axes: int) -> list[Any]:
        """Splits a checked batch into lists, `axes` deep, of actions that a backend may keep."""

    def allowed(self, legal: Nest) -> str:
        return str(self.space)


def checker_for(space: Space, padded_bits: bool = False) -> ActionChecker:
    """With `padded_bits`, the masks of `MultiBinary` parts are not enforced."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return _NestChecker(space, padded_bits)
    if isinstance(space, spaces.Discrete):
        return _DiscreteChecker(space)
    if isinstance(space, spaces.Text):
        return _TextChecker(space)
    return _ArrayChecker(space, padded_bits)


def _parts(batch: Raw, length: int, nested: bool) -> list[Raw]:
    """Splits the first axis of a list, an array or a nest of them."""
    if nested and isinstance(batch, Mapping):
        columns = {key: _parts(part, length, True) for key, part in batch.items()}
        return [{key: column[row] for key, column in columns.items()} for row in range(length)]
    if nested and isinstance(batch, tuple):
        return list(zip(*(_parts(part, length, True) for part in batch), strict=True))
    if len(batch) != length or isinstance(batch, (Mapping, str)):
        raise ValueError("wrong length")
    return list(batch)


def _listed(choices: np.ndarray) -> str:
    more = f" and {len(choices) - _MOST_LISTED} more" if len(choices) > _MOST_LISTED else ""
    return f"{choices[:_MOST_LISTED].tolist()}{more}"


class _ArrayChecker(ActionChecker):
    """Box, MultiBinary and MultiDiscrete."""

    def __init__(self, space: Space, padded_bits: bool = False) -> None:
        super().__init__(space)
        self._low, self._high = bounds(space)
        self._dtype = self._low.dtype
        self._branched = isinstance(space, spaces.MultiDiscrete)
        self._bits = isinstance(space, spaces.MultiBinary) and not padded_bits

    def _converted(self, actions: object, leading: Shape, idle: np.ndarray | None) -> np.ndarray:
        if actions is None:
            raise ValueError("it is missing")
        array = np.asarray(actions)
        if array.dtype.kind not in "iufb":
            raise TypeError("it is not a number in range")
        if array.shape != leading + self._low.shape:
            raise ValueError(f"it has the shape {array.shape}, not {leading + self._low.shape}")
        if idle is not None:
            array = np.where(idle.reshape(leading + (1,) * self._low.ndim), self.filler, array)
        if array.dtype.kind == "f" and any_true(np.isnan(array)):
            raise ValueError("it holds NaN")
        if self._dtype.kind != "f":
            if ((array < self._low) | (array > self._high)).any():
                raise ValueError("it is out of range")
            if array.dtype.kind == "f" and (array % 1).any():
                raise ValueError("it is not a whole number")
        return array.astype(self._dtype)

    def one(self, action: Raw, legal: Nest) -> Nest:
        return self.many(action, (), legal, None)

    def many(self, actions: object, leading: Shape, legal: Nest, idle: np.ndarray | None) -> Nest:
        array = self._converted(actions, leading, idle)
        if self._branched and legal is not None:
            choices = (array - self._low).reshape(*leading, -1)
            for branch, mask in enumerate(legal):
                chosen = np.take_along_axis(mask, choices[..., branch, None], -1)[..., 0]
                if not (chosen if idle is None else chosen | idle).all():
                    raise ValueError(f"its branch {branch} is masked")
        elif self._bits and legal is not None and any_true(array > legal):  # idle ones are all 0
            raise ValueError("it sets a bit that is masked")
        return array

    def for_backends(self, batch: Nest, axes: int) -> list[Any]:
        if axes > 1:
            return [self.for_backends(row, axes - 1) for row in batch]
        return [np.array(row) for row in batch]

    def allowed(self, legal: Nest) -> str:
        if self._bits and legal is not None:
            return f"a 1 only at {_listed(np.flatnonzero(legal))}"
        if not self._branched or legal is None:
            return str(self.space)
        branches = zip(legal, self._low.flat, strict=True)
        return "by branch, " + ", ".join(_listed(np.flatnonzero(m) + low) for m, low in branches)


class _DiscreteChecker(_ArrayChecker):
    """Discrete, with short ways for Python's integers."""

    def __init__(self, space: "spaces.Discrete[Any]") -> None:
        super().__init__(space)
        self._start = int(space.start)
        self._size = int(space.n)
        self._first_choices = frozenset(range(self._start, self._start + min(self._size, 256)))

    def one(self, action: Raw, legal: Nest) -> Nest:
        if type(action) is not int:
            whole = isinstance(action, np.integer)
            action = int(action if whole else self._converted(action, (), None))
        choice = action - self._start
        if not 0 <= choice < self._size:
            raise ValueError("it is out of range")
        if legal is not None and not legal[choice]:
            raise ValueError("it is masked")
        return action

    def listed(self, actions: Sequence[object], legal: Nest) -> Nest:
        # A set finds equal numbers of any type, several times faster than NumPy can start up.
        hashable = type(actions[0]) is not np.ndarray
        if legal is None and hashable and self._first_choices.issuperset(actions):
            return np.array(actions, self._dtype)
        return self.many(actions, (len(actions),), legal, None)

    def many(self, actions: object, leading: Shape, legal: Nest, idle: np.ndarray | None) -> Nest:
        array = np.asarray(actions).copy()  # for a tensor, `np.array` would warn
        if array.dtype != self._dtype or array.shape != leading:
            array = self._converted(array, leading, idle)
        elif idle is not None:
            array[idle] = self.filler
        places = places_in_masks(array - self._start if self._start else array, self._size)
        if legal is not None:
            chosen = legal.take(places)
            if not all_equal(chosen if idle is None else np.logical_or(chosen, idle), True):
                raise ValueError("it is masked")
        return array

    def for_backends(self, batch: Nest, axes: int) -> list[Any]:
        return batch.tolist()  # type: ignore[no-any-return]

    def allowed(self, legal: Nest) -> str:
        choices = np.arange(self._size) if legal is None else np.flatnonzero(legal)
        return _listed(choices + self._start)


class _TextChecker(ActionChecker):
    """Text. A batch is an array of objects, since NumPy's strings are padded and drop final NULs.

    The game judges the characters: Gymnasium's default alphabet lacks even the space.
    """

    def __init__(self, space: spaces.Text) -> None:
        super().__init__(space)
        declared = MAX_ACTION_CHARACTERS if isinstance(space, AnyText) else space.max_length
        self._longest = min(declared, MAX_ACTION_CHARACTERS)

    def one(self, action: Raw, legal: Nest) -> Nest:
        if type(action) is not str:
            if isinstance(action, np.ndarray) and not action.ndim:
                action = action.item()
            if not isinstance(action, str):
                raise TypeError("it is missing" if action is None else "it is not a str")
            action = str.__str__(action)  # the plain characters, whatever a subclass would print
        if len(action) > self._longest:
            raise ValueError(f"it has {len(action):,} characters")
        return action

    def many(self, actions: object, leading: Shape, legal: Nest, idle: np.ndarray | None) -> Nest:
        texts = np.array(actions, object)
        if texts.shape != leading:
            raise ValueError(f"it has the shape {texts.shape}, not {leading}")
        if idle is not None:
            texts[idle] = self.filler
        return np.array([self.one(text, None) for text in texts.flat], object).reshape(leading)

    def for_backends(self, batch: Nest, axes: int) -> list[Any]:
        return batch.tolist()  # type: ignore[no-any-return]

    def allowed(self, legal: Nest) -> str:
        return f"a str of up to {self._longest:,} characters"


class _NestChecker(ActionChecker):
    """Dict and Tuple. Each part has its own checker."""

    def __init__(self, space: "spaces.Dict | spaces.Tuple[Any]", padded_bits: bool) -> None:
        super().__init__(space)
        self._is_dict = isinstance(space, spaces.Dict)
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        self._checkers: dict[Any, ActionChecker] = {
            key: checker_for(part, padded_bits) for key, part in parts
        }

    def _each(self, action: Raw, check: Callable[[ActionChecker, Any], Nest]) -> Nest:
        if self._is_dict:
            if not isinstance(action, Mapping) or action.keys() != self._checkers.keys():
                raise ValueError(f"it is not a dict with the keys {list(self._checkers)}")
            return {key: check(checker, key) for key, checker in self._checkers.items()}
        if not isinstance(action, (tuple, list, np.ndarray)) or len(action) != len(self._checkers):
            raise ValueError(f"it is not a tuple of {len(self._checkers)} entries")
        return tuple(check(checker, key) for key, checker in self._checkers.items())

    def one(self, action: Raw, legal: Nest) -> Nest:
        return self._each(action, lambda part, key: part.one(action[key], legal and legal[key]))

    def many(self, actions: object, leading: Shape, legal: Nest, idle: np.ndarray | None) -> Nest:
        if not isinstance(actions, (Mapping, tuple)):
            raise TypeError("a batch of nested actions is a dict or a tuple of arrays")
        return self._each(
            actions, lambda part, key: part.many(actions[key], leading, legal and legal[key], idle)
        )

    def for_backends(self, batch: Nest, axes: int) -> list[Any]:
        if axes > 1:
            count = len(leaves(batch)[0])
            return [self.for_backends(take(batch, row), axes - 1) for row in range(count)]
        columns = (part.for_backends(batch[key], 1) for key, part in self._checkers.items())
        rows = zip(*columns, strict=True)
        if self._is_dict:
            return [dict(zip(self._checkers, row, strict=True)) for row in rows]
        return list(rows)

    def allowed(self, legal: Nest) -> str:
        parts = self._checkers.items()
        return "; ".join(f"[{key!r}] {part.allowed(legal and legal[key])}" for key, part in parts)

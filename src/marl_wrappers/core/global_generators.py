"""Gives a backend its own state of the global `random` and `np.random`, if it uses them."""

# ruff: noqa: NPY002 (the global generator is what this module is about)

import abc
import contextlib
import functools
import itertools
import operator
import pickle
import random
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from marl_wrappers.core.seeding import SEED_LIMIT

Result = TypeVar("Result")
MOST_WATCHED_CALLS = 10_000
"""The watch ends after so many calls, even if the first episode does not."""

_NUMPY_GLOBAL: Any = np.random.random.__self__  # type: ignore[attr-defined]
_STAND_IN = types.SimpleNamespace(state={"bit_generator": ""})
_IN_USE = threading.RLock()
"""All threads share the global generators, so only one backend may have them at a time."""
_SECONDS_TO_WAIT = 1
_unseeded_backends = itertools.count()
_by_backend: "weakref.WeakValueDictionary[int, GlobalGenerators]" = weakref.WeakValueDictionary()


class _Stream(abc.ABC):
    """A backend's own state of one global generator."""

    module: ClassVar[str]

    @abc.abstractmethod
    def seed(self, seed: int) -> None: ...

    @abc.abstractmethod
    def used(self) -> bool:
        """Whether the backend has ever drawn from it or seeded it."""

    @abc.abstractmethod
    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Calls a function while this is the global state, and then puts the caller's back."""

    @abc.abstractmethod
    def get_state(self) -> object: ...

    @abc.abstractmethod
    def set_state(self, state: Any) -> None: ...


class _PythonStream(_Stream):
    """The state of `random`.

    Until it is used, it keeps only the seed: a state takes 25 kB, and a vector has many.
    """

    module = "random"
    _state: Any = None

    def seed(self, seed: int) -> None:
        self._seed = seed
        fresh = random.Random(seed).getstate()
        self._fresh = hash(fresh)
        if self.used():
            self._state = fresh

    def used(self) -> bool:
        return self._state is not None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        callers = random.getstate()
        try:
            if self._state is None:
                random.seed(self._seed)
            else:
                random.setstate(self._state)
            result = function(*arguments)
            state = random.getstate()
        finally:
            random.setstate(callers)
        if self._state is not None or hash(state) != self._fresh:
            self._state = state
        return result

    def get_state(self) -> object:
        return self._state

    def set_state(self, state: Any) -> None:
        self._state = state


class _NumPyStream(_Stream):
    """The state of `np.random`.

    It swaps bit generators, which is a hundred times as fast as copying their states.
    """

    module = "numpy.random"

    def __init__(self) -> None:
        self._generator = np.random.MT19937(0)
        self._spare_normal: float | None = None
        self._used = False
        self._unchecked = False

    def seed(self, seed: int) -> None:
        used = self.used()
        np.random.RandomState(self._generator).seed(seed)
        self._spare_normal = None
        if not used:
            self._fresh = self._checksum()

    def used(self) -> bool:
        if self._unchecked and not self._used:
            self._used = self._checksum() != self._fresh
            self._unchecked = False
        return self._used

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        callers = np.random.get_bit_generator(), _spare_normal()  # type: ignore[attr-defined]
        self._unchecked = True
        try:
            _install(self._generator, self._spare_normal)
            result = function(*arguments)
            self._spare_normal = _spare_normal()
        finally:
            _install(*callers)
        return result

    def get_state(self) -> object:
        return self._generator.state, self._spare_normal

    def set_state(self, state: Any) -> None:
        self._generator.state, self._spare_normal = state
        self._used = True

    def _checksum(self) -> tuple[int, int]:
        state = self._generator.state["state"]
        return zlib.crc32(state["key"].data), state["pos"]


def _spare_normal() -> float | None:
    """NumPy draws normal numbers in pairs, and forgets the second when generators are swapped."""
    state = _without_copying_the_generator(functools.partial(np.random.get_state, legacy=False))
    return state["gauss"] if state["has_gauss"] else None


def _install(generator: np.random.BitGenerator, spare_normal: float | None) -> None:
    np.random.set_bit_generator(generator)  # type: ignore[attr-defined]
    if spare_normal is not None:
        state = {"bit_generator": "", "state": {}, "has_gauss": 1, "gauss": spare_normal}
        _without_copying_the_generator(functools.partial(np.random.set_state, state))


def _without_copying_the_generator(access: functools.partial[Any]) -> Any:
    """Only `get_state` and `set_state` reach the spare number. They get a stand-in to copy."""
    real = _NUMPY_GLOBAL._bit_generator
    place = functools.partial(setattr, _NUMPY_GLOBAL, "_bit_generator")
    calls = functools.partial(place, _STAND_IN), access, functools.partial(place, real)
    # All in C, so that neither Ctrl-C nor another thread can come in between.
    _, result, _ = map(operator.call, calls)
    return result


class SavedGenerators(NamedTuple):
    """The snapshot of one backend's global generators."""

    seed: int | None
    states: dict[type[_Stream], object]
    """The states of the streams that had been used."""


class GlobalGenerators:
    """One backend's own global generators. After its first episode it keeps those that it used.

    Args:
        expected: The modules whose generators it keeps in any case, since the first episode may end
            before any draw: "random", "numpy.random" or both.

    Attributes:
        must_swap: Whether calls of the backend must go through `call`. It is False inside `call`.
        has_streams: Whether it still watches the backend, or has found it to use any.
    """

    def __init__(self, backend: object, expected: Collection[str] = ()) -> None:
        _by_backend[id(backend)] = self
        self._expected = expected
        self.must_swap = self.has_streams = True
        self._streams: list[_Stream] = [_PythonStream(), _NumPyStream()]
        self._calls = 0
        self._seed: int | None = None
        self._saved: SavedGenerators | None = None
        """A snapshot that still holds."""

    def seed(self, seed: int | None) -> None:
        """For a new episode. With None, the streams go on."""
        self.must_swap = self.has_streams  # an interrupted `call` may have left it False
        if seed is not None:
            # Never the user's own number, or a policy under np.random.seed(0) would draw the same.
            self._seed_streams(SEED_LIMIT + seed % SEED_LIMIT)

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Calls something that may reach the backend."""
        if not self.must_swap:
            return function(*arguments)
        if self._seed is None:
            self._seed_streams(_seed_from_the_callers_streams())
        # A backend that waits for another thread's environment must not wait for ever.
        if not _IN_USE.acquire(timeout=_SECONDS_TO_WAIT):
            self.end_watch()
            if not self.must_swap:
                return function(*arguments)
            _IN_USE.acquire()
        try:
            self.must_swap = False
            self._saved = None
            for stream in self._streams:
                function, arguments = stream.call, (function, *arguments)
            return function(*arguments)
        finally:
            self.must_swap = True
            _IN_USE.release()
            self._calls += 1
            if self._calls == MOST_WATCHED_CALLS:
                self.end_watch()

    def end_watch(self) -> None:
        """Drops the streams that have not been used. Call it when an episode has ended."""
        self._streams = [s for s in self._streams if s.module in self._expected or s.used()]
        self.must_swap = self.has_streams = bool(self._streams)

    def as_they_are(self) -> Callable[[Callable[[], Result]], Result]:
        """Inside `call`: something that later calls a function under the states of this moment."""
        if not self._streams:
            return operator.call
        return functools.partial(_call_under, random.getstate(), np.random.get_state(legacy=False))

    def snapshot(self) -> SavedGenerators:
        if self._saved is None:
            states = {type(each): each.get_state() for each in self._streams if each.used()}
            self._saved = SavedGenerators(self._seed, states)
        return self._saved

    def restore(self, saved: SavedGenerators, seed: int | None) -> None:
        if (saved is self._saved and seed is None) or not (self._streams or saved.states):
            return
        self._saved = None
        missing = saved.states.keys() - map(type, self._streams)
        self._streams += [kind() for kind in missing]
        self.must_swap = self.has_streams = True
        if missing or saved.seed != self._seed or any(each.used() for each in self._streams):
            self._seed_streams(saved.seed)
        for stream in self._streams:
            if type(stream) in saved.states:
                stream.set_state(saved.states[type(stream)])
        self.seed(seed)

    def _seed_streams(self, seed: int | None) -> None:
        self._seed = seed
        self._saved = None
        if seed is not None:
            for stream in self._streams:
                stream.seed(seed)


def call_backend(backend: object, function: Callable[[], Result]) -> Result:
    """Calls one of a backend's methods under its own generators, if it has any."""
    generators = _by_backend.get(id(backend))
    return function() if generators is None else generators.call(function)


def seed_globals(seed: int) -> None:
    """Makes code that draws from `random` or `np.random` repeat, and so resume, too."""
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """Puts the caller's states of both generators back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _call_under(python_state: Any, numpy_state: Any, function: Callable[[], Result]) -> Result:
    with globals_kept():
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        return function()


def _seed_from_the_callers_streams() -> int:
    """Without moving them. So a program that seeds only those repeats when it is run again."""
    states = random.getstate(), np.random.get_state(legacy=False)
    return zlib.crc32(pickle.dumps((next(_unseeded_backends), states)))

"""Reads, calls and sets attributes of backends, through the backends' own wrappers."""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.global_generators import call_backend

Visit = Callable[[Raw], Any]
"""Something to do with one backend. It may be sent to a worker."""
_MISSING = object()
_compiled: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_remade: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def mark_compiled(backend: object) -> None:
    """Refuses changes to a backend whose attributes become constants of a compiled step."""
    _compiled[id(backend)] = backend


def mark_remade(backend: object) -> None:
    """Refuses to set attributes of a backend that is made anew for each episode."""
    _remade[id(backend)] = backend


def _no_effect(change: str, backend: object) -> ValueError:
    return ValueError(
        f"{change} would have no effect, since the step of {type(backend).__name__} is compiled "
        "with its settings. Give the setting when you make it, as a keyword or in a factory."
    )


@contextlib.contextmanager
def _unchanged_if_compiled(backend: object, method: str) -> Iterator[None]:
    """Undoes and refuses a call that sets an attribute. A new name is no part of the step."""
    if id(backend) not in _compiled:
        yield
        return
    attributes = backend.__dict__
    before = dict(attributes)
    yield
    if any(
        value is not before.get(name, getattr(type(backend), name, value))
        for name, value in attributes.items()
    ):
        attributes.clear()
        attributes.update(before)
        raise _no_effect(f"What {method}() sets", backend)


def levels_of(backend: object) -> Iterator[object]:
    """A backend and all that it wraps, from the outermost in."""
    seen = set()
    while backend is not None and id(backend) not in seen:
        seen.add(id(backend))
        yield backend
        links = [link for link in ("aec_env", "env") if _owns(backend, link)]
        backend = getattr(backend, links[0] if links else "unwrapped", None)


def _owns(candidate: object, name: str) -> bool:
    """Unlike `hasattr`, it is False for a wrapper that only forwards the name."""
    return inspect.getattr_static(candidate, name, _MISSING) is not _MISSING


def _owner(backend: object, name: str) -> object:
    """The outermost that owns the name, or else the innermost that makes it up, or None."""
    chain = list(levels_of(backend))
    for candidate in chain:
        if _owns(candidate, name):
            return candidate
    return next((candidate for candidate in reversed(chain) if hasattr(candidate, name)), None)


@dataclasses.dataclass(frozen=True)
class Has:
    """The visit that asks whether a backend has an attribute."""

    name: str

    def __call__(self, backend: object) -> bool:
        return _owner(backend, self.name) is not None


@dataclasses.dataclass(frozen=True)
class Read:
    """The visit that reads an attribute."""

    name: str

    def __call__(self, backend: object) -> object:
        return getattr(_owner(backend, self.name), self.name)


@dataclasses.dataclass(frozen=True)
class Call:
    """The visit that calls a method, or reads an attribute that is not callable."""

    name: str
    args: Sequence[object]
    kwargs: Mapping[str, object]

    def __call__(self, backend: object) -> object:
        value = Read(self.name)(backend)
        if callable(value):
            with _unchanged_if_compiled(backend, self.name):
                return call_backend(backend, lambda: value(*self.args, **self.kwargs))
        if self.args or self.kwargs:
            raise TypeError(
                f"{self.name!r} is not callable, so it takes no arguments. To change it, use "
                "set_attr()."
            )
        return value


@dataclasses.dataclass(frozen=True)
class Assign:
    """The visit that sets an attribute, on the backend or the wrapper of it that owns the name."""

    name: str
    value: object

    def __call__(self, backend: object) -> None:
        if id(backend) in _compiled:
            raise _no_effect(f"Setting {self.name!r}", backend)
        if id(backend) in _remade:
            raise ValueError(
                f"Setting {self.name!r} would not last, since this game is made anew for each "
                "episode. Give the setting when you make it, as a keyword."
            )
        setattr(_owner(backend, self.name), self.name, self.value)


def visit_rows(
    visit: Visit, backends: Sequence[object], rows: Sequence[int], first_row: int = 0
) -> list[Any]:
    """A result for each of `rows`. A backend that serves several is visited once."""
    results = {}
    for row in rows:
        backend = backends[row - first_row]
        if id(backend) not in results:
            try:
                results[id(backend)] = visit(backend)
            except Exception as error:
                error.add_note(f"Raised by the backend of row {row}.")
                raise
    return [results[id(backends[row - first_row])] for row in rows]

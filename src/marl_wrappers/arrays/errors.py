"""The library's exceptions, and the pieces that its messages share."""

import difflib
import importlib
import pkgutil
import warnings
from collections.abc import Iterable
from numbers import Integral
from types import ModuleType
from typing import Any

CONVERSION_ERRORS = (ValueError, TypeError, LookupError, OverflowError)
"""What NumPy and our readers raise for a value that does not fit its spec."""


class IllegalActionError(ValueError):
    """An action was refused before any backend moved, so the episode can go on."""


class BackendError(ValueError):
    """An environment gave a value that contradicts its own spaces, agents or flags."""


class WorkerError(RuntimeError):
    """A worker process raised an exception, died or did not answer in time."""


class UnknownOptionsError(ValueError):
    """A reset was refused before it reached the backend, which does not take all its options.

    Attributes:
        unknown: The keys that the backend does not take.
    """

    def __init__(self, unknown: Iterable[str], reason: str) -> None:
        self.unknown = list(unknown)
        super().__init__(self.unknown, reason)  # pickle builds it again from these

    def __str__(self) -> str:
        return f"Cannot reset with the options {self.unknown}. {self.args[1]} Leave them out."


class WarnOnce:
    """Gives one warning of each kind, however often it is called."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()

    def __call__(self, kind: str, message: str) -> None:
        if kind not in self._kinds:
            self._kinds.add(kind)
            warnings.warn(message, stacklevel=2)


def suggest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns " Did you mean ...?" for the nearest known words, or "" if none is near."""
    matches = difflib.get_close_matches(word, list(known), n=3, cutoff=cutoff)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def with_notes(error: BaseException) -> str:
    """An exception's message and its notes, which `str` leaves out."""
    return " ".join([str(error), *getattr(error, "__notes__", ())])


def require(module: str, package: str) -> ModuleType:
    """Imports an optional module, or says which package provides it."""
    return _imported(module, f"Install it with: pip install '{package}'")


def require_extra(module: str, extra: str) -> ModuleType:
    """The same for one that an extra installs. The package alone may have unfit versions."""
    return _imported(module, install_extra(extra))


def install_extra(extra: str) -> str:
    return f"Install the extra `{extra}`. In a clone of this library, run: pip install '.[{extra}]'"


def _imported(module: str, way_out: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"Cannot import {module} ({error}). {way_out}") from error


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """Returns an argument as an int, if it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_timeout(name: str, seconds: float | None) -> None:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"{name} must be a positive number of seconds or None, not {seconds!r}.")


def is_import_name(text: str) -> bool:
    """Whether the text has the form `module:name`."""
    module, _, name = text.partition(":")
    return all(part.isidentifier() for part in f"{module}.{name}".split("."))


def import_name(text: str, hint: str = "") -> Any:
    """Imports `module:name`, or raises `ModuleNotFoundError` or says that the name is missing."""
    module, _, name = text.partition(":")
    found = importlib.import_module(module)
    try:
        return pkgutil.resolve_name(text)
    except AttributeError:
        hint = suggest(name, dir(found)) + hint
        raise ValueError(f"Module {module!r} has no {name!r}.{hint}") from None

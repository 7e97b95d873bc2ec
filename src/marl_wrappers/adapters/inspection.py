"""Finds out what a backend's object is, has and declares, also beneath its own wrappers."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.attributes import levels_of
from marl_wrappers.stepping.adapter import Adapter


def instance_of(module: str, *names: str) -> Callable[[Raw], bool]:
    """`isinstance` without an import: a module that was never imported has no instances."""
    return lambda env: any(isinstance(env, getattr(sys.modules.get(module), n, ())) for n in names)


def has(env: object, *names: str) -> bool:
    return all(hasattr(env, name) for name in names)


def can_call(owner: object, name: str, *arguments: object) -> bool:
    """Whether it has a method of this name that takes such arguments."""
    try:
        inspect.signature(getattr(owner, name, None)).bind(*arguments)  # type: ignore[arg-type]
    except TypeError:
        return False
    except ValueError:  # a method written in C does not say
        pass
    return True


def redefines(env: object, base: type, name: str) -> bool:
    """Whether its method of this name is another one than that of the base class."""
    return inspect.getattr_static(env, name) is not inspect.getattr_static(base, name)


def call_if_present(env: object, name: str) -> Raw:
    """For `render` and `close`, which an environment without a base class may lack."""
    return getattr(env, name)() if hasattr(env, name) else None


def wrapper_chain(env: object) -> Iterator[Raw]:
    """Yields its wrappers from the outside in, and then the environment, but none that it holds."""
    for level in levels_of(env):
        yield level
        if level is getattr(level, "unwrapped", level):
            return


def owner_of(env: object, name: str) -> Raw:
    """The outermost level that defines a method of this name, or else the environment itself."""
    for level in wrapper_chain(env):
        if inspect.getattr_static(level, name, None) is not None and callable(getattr(level, name)):
            break
    return level


class Declarations(NamedTuple):
    """What a game says about itself in the `metadata` of its backend or of its adapter."""

    constant_sum: float | None
    """What the returns add up to, or None if that varies."""
    deterministic: bool
    """Whether the game has no chance."""


def declarations_of(adapter: Adapter) -> Declarations:
    declared: dict[str, Any] = {}
    for owner in (adapter.environment, adapter):
        metadata = getattr(owner, "metadata", None)
        if isinstance(metadata, Mapping):
            declared.update(metadata)
    return Declarations(declared.get("constant_sum"), bool(declared.get("deterministic")))

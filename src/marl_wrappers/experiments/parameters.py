"""Finds the types that a parameter takes, from its annotation or else from its default."""

import contextlib
import functools
import inspect
import pkgutil
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

from marl_wrappers.factory import Recipe, wrap

Accepted: TypeAlias = list[object]
"""The types that a parameter takes, and the texts of a `Literal`. It is empty if unknown."""


def parameter_types(function: Callable[..., object]) -> dict[str, Accepted]:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a function written in C
        return {}
    module = vars(sys.modules.get(getattr(function, "__module__", ""), types))
    return {
        name: _of_annotation(each.annotation, module) or _of_default(each.default)
        for name, each in parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def constructor_types(factory: Callable[..., object]) -> dict[str, Accepted]:
    """A class may pass its `**kwargs` on to its bases, so their parameters count too."""
    if not isinstance(factory, type):
        return parameter_types(factory)
    found: dict[str, Accepted] = {}
    for base in reversed(factory.__mro__):
        if inspect.isfunction(init := vars(base).get("__init__")):
            found |= parameter_types(init)
    return found


def environment_types(env: str, names: list[str]) -> dict[str, Accepted]:
    """Those of the backend, and of the `names` that are options of `make` itself."""
    recipe = Recipe.of(env, dict.fromkeys(names))
    scheme, _, name = env.strip().partition(":")
    found = constructor_types(recipe.factory)
    if scheme == "openspiel":
        found = _of_openspiel_game(name.partition("(")[0].strip())
    elif isinstance(recipe.factory, functools.partial):
        for maker in _registered_makers(scheme, recipe.factory):
            found |= {key: kinds for key, kinds in constructor_types(maker).items() if kinds}
    own = parameter_types(wrap)
    return found | {key: own.get(key, []) for key in recipe.wrap_options}


def _of_openspiel_game(name: str) -> dict[str, Accepted]:
    import pyspiel

    (game,) = (each for each in pyspiel.registered_games() if each.short_name == name)
    return {key: _of_default(value) for key, value in game.parameter_specification.items()}


def _registered_makers(scheme: str, factory: functools.partial[Any]) -> Iterator[Any]:
    """The functions that get the arguments of a Gymnasium or PettingZoo id, the innermost first."""
    if factory.args and isinstance(factory.args[0], functools.partial):
        factory = factory.args[0]  # beneath our function that asks for real frames
    entries = [getattr(spec, "entry_point", None) for spec in factory.args]
    if scheme == "pettingzoo" and not any(entries):  # before 1.27, a module and its function
        entries = [":".join(factory.args[:2])]
    for entry in entries:
        if isinstance(entry, str):
            with contextlib.suppress(Exception):  # making the environment will report it
                # PettingZoo's `env(**kwargs)` hides the signature of the module's `raw_env`.
                module = pkgutil.resolve_name(entry.partition(":")[0])
                yield from filter(callable, [getattr(module, "raw_env", None)])
                yield pkgutil.resolve_name(entry)
        elif callable(entry):
            yield entry
    if scheme in ("gymnasium", "gym") and scheme in sys.modules:
        yield sys.modules[scheme].make


def _of_annotation(annotation: object, module: dict[str, Any]) -> Accepted:
    if isinstance(annotation, str):
        holder = types.SimpleNamespace(__annotations__={"value": annotation})
        try:
            annotation = typing.get_type_hints(holder, module)["value"]
        except Exception:  # such as a name that only a type checker imports
            return []
    origin = typing.get_origin(annotation)
    parts = typing.get_args(annotation)
    if origin is Literal:
        return [part if isinstance(part, str) else type(part) for part in parts]
    if origin in (typing.Union, types.UnionType):
        return [kind for part in parts for kind in _of_annotation(part, module) or [object]]
    if origin is typing.Annotated:
        return _of_annotation(parts[0], module)
    return [] if annotation in (inspect.Parameter.empty, Any) else [origin or annotation]


def _of_default(default: object) -> Accepted:
    if default is None or default is inspect.Parameter.empty:
        return []
    return [int, float] if type(default) is int else [type(default)]

"""Gives an argument that was written as text the type of its parameter.

Passed on as it is, `is_slippery="no"` would count as true. A parameter's type comes from its
annotation, or else from its default.
"""

import contextlib
import functools
import inspect
import os
import pkgutil
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import pydantic

from marl_wrappers.experiments.building import (
    NamedWrappers,
    factory_named,
    options_for_make,
    wrapper_named,
)
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.factory import Recipe, wrap

_NAMES = {int: "an integer", float: "a number", bool: "true or false", type(None): "null"}
_NULL = ("none", "null")
_LETTERS = ("t", "f")  # pydantic takes these for booleans, and people do not
Accepted: TypeAlias = list[object]
"""The types that a parameter takes, and the texts of a `Literal`. It is empty if unknown."""


class Quoted(str):
    """Text that stood in quotes on the command line. If it fits no other type, it stays text."""

    __slots__ = ()


def typed_settings(settings: Settings, given: Mapping[str, object]) -> Settings:
    """Converts the settings that are in `given`. Stored ones were converted when they were new."""
    typed: dict[str, object] = {}
    if "env_args" in given:
        typed["env_args"] = _typed_env_args(settings.env, settings.env_args)
    if "wrappers" in given:
        typed["wrappers"] = _typed_wrappers(settings.wrappers)
    if "executor_args" in given:
        typed["executor_args"] = _typed_arguments(
            settings.executor_args,
            lambda: _constructor_types(factory_named(settings.role, settings.player)),
            "--set",
        )
    if "curriculum" in given and (curriculum := settings.curriculum):
        path = given["curriculum"]
        source = os.fspath(path) if isinstance(path, str | os.PathLike) else "the curriculum"
        lessons = [
            _typed_env_args(settings.env, curriculum.arguments(number), source)
            for number in range(curriculum.num_lessons)
        ]
        values = {name: [each[name] for each in lessons] for name in curriculum.parameters}
        typed["curriculum"] = curriculum.model_copy(update={"parameters": values})
    return settings.model_copy(update=typed)


def typed_options_for_make(
    env: str, arguments: Mapping[str, object], wrappers: NamedWrappers
) -> dict[str, Any]:
    """The keywords for `make`, for a command that stores no settings."""
    return options_for_make(env, _typed_env_args(env, arguments), _typed_wrappers(wrappers))


def _typed_env_args(
    env: str, arguments: Mapping[str, object], source: str = "--env-args"
) -> dict[str, object]:
    names = [name.replace("-", "_") for name in arguments]
    return _typed_arguments(arguments, lambda: _environment_types(env, names), source)


def _typed_wrappers(wrappers: NamedWrappers) -> tuple[tuple[str, dict[str, object] | None], ...]:
    def typed(name: str, arguments: Mapping[str, object]) -> dict[str, object]:
        source = f"--wrapper {name}"
        return _typed_arguments(arguments, lambda: _constructor_types(wrapper_named(name)), source)

    return tuple((name, None if given is None else typed(name, given)) for name, given in wrappers)


def _typed_arguments(
    arguments: Mapping[str, object], find_types: Callable[[], dict[str, Accepted]], source: str
) -> dict[str, object]:
    typed = dict(arguments)
    texts = {name: value for name, value in arguments.items() if isinstance(value, str)}
    known = find_types() if texts else {}
    for name, text in texts.items():
        try:
            typed[name] = _typed(text, known.get(name.replace("-", "_"), []))
        except ValueError as error:
            raise ValueError(
                f"In {source}, {name} is the text {text!r}, {error}. If you do mean text, pass it "
                f"to a function of your own that annotates {name} as str, or write "
                f'"{name}={text!r}" on the command line.'
            ) from None
    return typed


def _typed(text: str, accepted: Accepted) -> object:
    wanted = [kind for kind in _NAMES if kind in accepted]
    others = [kind for kind in accepted if kind not in _NAMES and not isinstance(kind, str)]
    if text in accepted:
        return str(text)
    readings = _readings(text)
    fitting = [readings[kind] for kind in wanted if kind in readings]
    if fitting and str not in accepted:
        return fitting[0]
    if isinstance(text, Quoted) or (str in accepted and (not fitting or fitting == [None])):
        return str(text)
    if set(wanted) - {type(None)} and not others:
        choices = [_NAMES[kind] for kind in wanted] + [repr(k) for k in accepted if type(k) is str]
        raise ValueError(f"but it must be {' or '.join(choices)}")
    if readings:
        raise ValueError(
            "and its type does not tell what that means. Write true, false, null or a number, "
            "without quotes"
        )
    if text.startswith(("[", "(", "{")):
        raise ValueError("since it is no Python or JSON literal. Check its brackets and quotes")
    return str(text)


def _readings(text: str) -> dict[type, object]:
    """What the text means as each type that it can be read as."""
    word = text.strip().lower()
    readings: dict[type, object] = {type(None): None} if word in _NULL else {}
    for kind in (int, float, bool):
        with contextlib.suppress(pydantic.ValidationError):
            readings[kind] = pydantic.TypeAdapter(kind).validate_python(word)
    return {} if word in _LETTERS else readings


def _parameter_types(function: Callable[..., object]) -> dict[str, Accepted]:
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


def _constructor_types(factory: Callable[..., object]) -> dict[str, Accepted]:
    """A class may pass its `**kwargs` on to its bases, so their parameters count too."""
    if not isinstance(factory, type):
        return _parameter_types(factory)
    found: dict[str, Accepted] = {}
    for base in reversed(factory.__mro__):
        if inspect.isfunction(init := vars(base).get("__init__")):
            found |= _parameter_types(init)
    return found


def _environment_types(env: str, names: list[str]) -> dict[str, Accepted]:
    """Those of the backend, and of the `names` that are options of `make` itself."""
    recipe = Recipe.of(env, dict.fromkeys(names))
    scheme, _, name = env.strip().partition(":")
    found = _constructor_types(recipe.factory)
    if scheme == "openspiel":
        found = _of_openspiel_game(name.partition("(")[0].strip())
    elif isinstance(recipe.factory, functools.partial):
        for maker in _registered_makers(scheme, recipe.factory):
            found |= {key: kinds for key, kinds in _constructor_types(maker).items() if kinds}
    own = _parameter_types(wrap)
    return found | {key: own.get(key, []) for key in recipe.wrap_options}


def _of_openspiel_game(name: str) -> dict[str, Accepted]:
    import pyspiel

    (game,) = (each for each in pyspiel.registered_games() if each.short_name == name)
    return {key: _of_default(value) for key, value in game.parameter_specification.items()}


def _registered_makers(
    scheme: str, factory: functools.partial[object]
) -> Iterator[Callable[..., object]]:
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


def _of_annotation(annotation: object, module: dict[str, object]) -> Accepted:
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

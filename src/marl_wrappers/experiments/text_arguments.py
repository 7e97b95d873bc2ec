"""Gives an argument that was written as text the type of its parameter.

Passed on as it is, `is_slippery="no"` would count as true.
"""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import pydantic

from marl_wrappers.experiments.building import (
    NamedWrappers,
    executor_named,
    make_options,
    wrapper_named,
)
from marl_wrappers.experiments.parameters import Accepted, constructor_types, environment_types
from marl_wrappers.experiments.settings import Settings

_NAMES = {int: "an integer", float: "a number", bool: "true or false", type(None): "null"}
_NULL = ("none", "null")
_LETTERS = ("t", "f")  # pydantic takes these for booleans, and people do not


class Quoted(str):
    """Text that stood in quotes on the command line. If it fits no other type, it stays text."""

    __slots__ = ()


def typed_settings(settings: Settings, given: Mapping[str, Any]) -> Settings:
    """Converts the settings that are in `given`. Stored ones were converted when they were new."""
    typed: dict[str, Any] = {}
    if "env_args" in given:
        typed["env_args"] = _typed_env_args(settings.env, settings.env_args)
    if "wrappers" in given:
        typed["wrappers"] = _typed_wrappers(settings.wrappers)
    if "executor_args" in given:
        typed["executor_args"] = _typed_arguments(
            settings.executor_args,
            lambda: constructor_types(executor_named(settings.executor)),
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


def typed_make_options(
    env: str, arguments: Mapping[str, Any], wrappers: NamedWrappers
) -> dict[str, Any]:
    """The keywords for `make`, for a command that stores no settings."""
    return make_options(env, _typed_env_args(env, arguments), _typed_wrappers(wrappers))


def _typed_env_args(
    env: str, arguments: Mapping[str, Any], source: str = "--env-args"
) -> dict[str, Any]:
    names = [name.replace("-", "_") for name in arguments]
    return _typed_arguments(arguments, lambda: environment_types(env, names), source)


def _typed_wrappers(wrappers: NamedWrappers) -> tuple[tuple[str, dict[str, Any] | None], ...]:
    def typed(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        source = f"--wrapper {name}"
        return _typed_arguments(arguments, lambda: constructor_types(wrapper_named(name)), source)

    return tuple((name, None if given is None else typed(name, given)) for name, given in wrappers)


def _typed_arguments(
    arguments: Mapping[str, Any], find_types: Callable[[], dict[str, Accepted]], source: str
) -> dict[str, Any]:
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

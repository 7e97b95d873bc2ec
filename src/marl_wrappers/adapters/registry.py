"""Picks the backend for an id or for an object. No backend is imported until it is needed."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from marl_wrappers.core.adapter import Adapter
from marl_wrappers.core.errors import require, suggest
from marl_wrappers.core.types import EnvType

# By scheme: our module that resolves its ids, the backend's module, and the package that has it.
_SCHEMES = {
    "openspiel": ("openspiel_games", "pyspiel", "open_spiel"),
    "pettingzoo": ("pettingzoo", "pettingzoo", "pettingzoo"),
    "gymnasium": ("gymnasium", "gymnasium", "gymnasium"),
    "gym": ("gymnasium", "gym", "gym==0.26.2"),
}
_ADAPTER_OPTIONS = {
    "openspiel": {"observation_type"},
    "pettingzoo": {"possible_agents"},
    "gymnasium": {"multi_agent"},
    "gym": {"multi_agent"},
}
_UNITY_OPTIONS = {"max_agents", "max_steps"}
_UNITY_SHAPE = ("behavior_specs", "get_steps", "set_actions", "reset", "step")


def _ours(name: str) -> Any:
    return importlib.import_module(f"marl_wrappers.adapters.{name}")


def known_ids() -> list[str]:
    """The ids that the required backends have registered."""
    return [
        f"{scheme}:{name}"
        for scheme in ("openspiel", "pettingzoo", "gymnasium")
        for name in _ours(_SCHEMES[scheme][0]).known_ids()
    ]


def resolve(target: Any, env_type: EnvType | None) -> tuple[Callable[..., Any], set[str]]:
    """Returns a function that makes the backend, and the keywords that are the adapter's."""
    if isinstance(target, str):
        scheme, _, name = target.strip().partition(":")
        if scheme in _SCHEMES and name:
            ours, module, package = _SCHEMES[scheme]
            require(module, package)
            details = {"openspiel": (), "pettingzoo": (env_type,)}.get(scheme, (scheme,))
            return _ours(ours).resolve(name, *details), _ADAPTER_OPTIONS[scheme]
        target = _import_factory(scheme, name)
    if not callable(target):
        raise TypeError(
            f"Expected an id or a function that makes an environment, not {target!r:.100}. "
            "Pass its class or a lambda that makes a new one. To adapt just this one, use wrap()."
        )
    try:
        own = dict(inspect.signature(target).parameters)
    except ValueError:  # a function written in C
        own = {}
    options = set().union(*_ADAPTER_OPTIONS.values())
    # Many environments have a `max_steps` of their own, which may hide behind **kwargs.
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values()):
        options |= _UNITY_OPTIONS
    return target, options - own.keys()


def _import_factory(module: str, name: str) -> Any:
    text = f"{module}:{name}" if name else module
    if not (name and all(part.isidentifier() for part in module.split("."))):
        ids = known_ids()
        same = [each for each in ids if each.partition(":")[2] == text]
        raise ValueError(
            f"{text!r} is not an environment id.{suggest(text, same or ids, cutoff=0.4)} "
            f"An id is 'backend:name', with a backend from {list(_SCHEMES)}, or 'module:factory'."
        )
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ValueError(
            f"In the id {text!r}, {module!r} is neither a backend ({', '.join(_SCHEMES)}) nor a "
            f"module that can be imported.{suggest(module, _SCHEMES)}"
        ) from None
    try:
        return functools.reduce(getattr, name.split("."), found)
    except AttributeError:
        hint = suggest(name, dir(found)) + suggest(module, _SCHEMES)
        raise ValueError(f"Module {module!r} has no {name!r}.{hint}") from None


def _is(backend: Any, module: str, name: str) -> bool:
    """`isinstance` without an import: a module that was never imported has no instances."""
    return isinstance(backend, getattr(sys.modules.get(module), name, ()))


def adapt(backend: Any, **options: Any) -> Adapter:
    build: Callable[..., Adapter]
    if isinstance(backend, Adapter):
        build = _itself
    elif _is(backend, "pettingzoo", "ParallelEnv"):
        build = _ours("pettingzoo").PettingZooParallelAdapter
    elif _is(backend, "pettingzoo", "AECEnv"):
        build = _ours("pettingzoo").PettingZooAECAdapter
    elif _is(backend, "pyspiel", "Game") or _is(
        backend, "open_spiel.python.rl_environment", "Environment"
    ):
        build = _ours("openspiel").adapt
    elif _is(backend, "gymnasium", "Env") or _is(backend, "gym", "Env"):
        build = _ours("gymnasium").GymAdapter
    elif not isinstance(backend, type) and all(hasattr(backend, name) for name in _UNITY_SHAPE):
        build = _ours("unity").UnityAdapter
    else:
        way_out = (
            "For an id or a factory, use make()."
            if isinstance(backend, str) or callable(backend)
            else "For another kind, subclass ParallelAdapter or SequentialAdapter."
        )
        raise TypeError(
            f"Cannot wrap {backend!r:.100}: it is no PettingZoo, OpenSpiel, Gym or Unity "
            f"environment. {way_out}"
        )
    known = list(inspect.signature(build).parameters)[1:]
    for option in options.keys() - known:
        raise TypeError(
            f"The option {option!r} does not apply to {type(backend).__name__}, whose own options "
            f"are {known}.{suggest(option, known)} Arguments of the backend go to make()."
        )
    return build(backend, **options)


def _itself(adapter: Adapter) -> Adapter:
    return adapter

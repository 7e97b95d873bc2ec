"""From names and arguments to an environment, its wrappers and an executor or a learner."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import marl_wrappers
from marl_wrappers import wrappers as wrapper_package
from marl_wrappers.arrays.errors import import_name, is_import_name, suggest
from marl_wrappers.core.environment import Environment
from marl_wrappers.experiments.settings import Role
from marl_wrappers.factory import Recipe, WrapperEntry, is_our_wrapper
from marl_wrappers.loops.executor import Executor
from marl_wrappers.loops.q_learning import QLearningExecutor
from marl_wrappers.loops.random import RandomExecutor

BUILT_IN_EXECUTORS: dict[str, type[Executor]] = {
    "random": RandomExecutor,
    "q-learning": QLearningExecutor,
}
_OUR_EXECUTORS = ("RandomExecutor", "QLearningExecutor", "PolicyExecutor")
_PUBLIC = "marl_wrappers:"
NamedWrappers = Iterable[tuple[str, Mapping[str, Any] | None]]


def options_for_make(
    env: str, arguments: Mapping[str, object], wrappers: NamedWrappers
) -> dict[str, Any]:
    """The keywords for `make`, with each name looked up and checked."""
    recipe = Recipe.of(env, arguments)
    _check_keywords(env, recipe.factory, recipe.backend_options, positional=0)
    entries = wrapper_entries(wrappers)
    return {**arguments, **({"env_preprocess_wrappers": entries} if entries else {})}


def wrapper_entries(wrappers: NamedWrappers) -> list[WrapperEntry]:
    entries: list[WrapperEntry] = []
    for name, given in wrappers:
        wrapper = wrapper_named(name)
        _check_keywords(name, wrapper, given or {}, positional=1)
        entries.append((wrapper, given))
    return entries


def make_player(
    role: Role, name: str, arguments: Mapping[str, object], env: Environment, seed: int
) -> Any:
    """Calls the factory, with the environment and the seed if it has a place for them."""
    factory = factory_named(role, name)
    parameters = inspect.signature(factory).parameters
    keywords = {**({"seed": seed} if "seed" in parameters else {}), **arguments}
    first = next(iter(parameters.values()), None)
    takes_env = (
        first is not None
        and first.kind < first.KEYWORD_ONLY
        and first.name not in keywords
        and (first.default is first.empty or first.name == "env")
    )
    _check_keywords(name, factory, keywords, positional=int(takes_env))
    return factory(env, **keywords) if takes_env else factory(**keywords)


def factory_named(role: Role, name: str) -> Callable[..., Any]:
    return _look_up(role, name, BUILT_IN_EXECUTORS if role == "executor" else {})


def wrapper_named(name: str) -> Callable[..., Any]:
    return our_wrapper(name) or _look_up("wrapper", name, _built_in_wrappers())


def is_our_executor(name: str) -> bool:
    built_in = plain_name(name) in map(plain_name, BUILT_IN_EXECUTORS)
    return built_in or name in (_PUBLIC + each for each in _OUR_EXECUTORS)


def our_wrapper(name: str) -> type[Environment] | None:
    """The built-in wrapper of this name, if there is one."""
    for known, wrapper in _built_in_wrappers().items():
        if plain_name(name) == plain_name(known) or name == _PUBLIC + known:
            return wrapper
    return None


def _built_in_wrappers() -> dict[str, type[Environment]]:
    modules = [
        importlib.import_module(f"{wrapper_package.__name__}.{found.name}")
        for found in pkgutil.iter_modules(wrapper_package.__path__)
        if found.name != "base"
    ]
    public = dir(marl_wrappers)
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if name in public and value.__module__ == module.__name__
    }


def _look_up(
    kind: str, name: str, built_in: Mapping[str, Callable[..., Any]]
) -> Callable[..., Any]:
    for known, found in built_in.items():
        if plain_name(known) == plain_name(name):
            return found
    if not is_import_name(name):
        module = name.partition(":")[0]
        ours = f" Built in are {sorted(built_in)}." if built_in else ""
        hint = suggest(module, built_in.keys() - {module}) or ours
        raise ValueError(
            f"There is no {kind} {name!r}.{hint} Arguments are KEY=VALUE, and your own {kind} is "
            "'module:factory'."
        )
    try:
        imported: object = import_name(name)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"Cannot import the {kind} {name!r}: {error}. Install that module, or put the folder "
            "that holds it on PYTHONPATH."
        ) from error
    if not callable(imported):
        raise ValueError(
            f"The {kind} {name!r} must be a class or a function, not {imported!r:.100}."
        )
    return imported


def plain_name(name: str) -> str:
    """The same for `FrameStack`, `frame-stack` and `frame_stack`."""
    return name.lower().replace("-", "").replace("_", "")


def _check_keywords(name: str, function: Any, given: Mapping[str, object], positional: int) -> None:
    # Our wrappers have a `__new__` that takes anything, which hides their real signature.
    signature = inspect.signature(function.__init__ if is_our_wrapper(function) else function)
    positional += is_our_wrapper(function)
    try:
        signature.bind(*[None] * positional, **given)
    except TypeError as error:
        known = list(signature.parameters)[positional:]
        unknown = [key for key in given if key not in known]
        hints = [suggest(key, known) for key in unknown]
        cause = f"cannot take {unknown}" if any(hints) else f"cannot be called: {error}"
        raise ValueError(f"{name} {cause}.{''.join(hints)} Its arguments are {known}.") from None

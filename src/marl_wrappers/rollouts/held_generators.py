"""Finds and reseeds the random generators that a policy holds, so that its copies differ."""

import contextlib
import gc
import random
import sys
import sysconfig
import types
from collections.abc import Iterator

import numpy as np

from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.global_generators import globals_kept

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def reseed_held_generators(holder: Raw, seeds: np.random.SeedSequence) -> None:
    """Reseeds those that `holder` refers to, and the global ones, which any code may use."""
    torch = sys.modules.get("torch")
    # NumPy's `Generator` and `RandomState` each hold a `BitGenerator`.
    kinds = (np.random.BitGenerator, random.Random, *([torch.Generator] if torch else []))
    generators = list(_held_by(holder, kinds))
    for generator, own in zip(generators, seeds.spawn(len(generators)), strict=True):
        if isinstance(generator, random.Random):
            generator.seed(own.generate_state(4).tobytes())
        elif isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(own).state
        else:
            generator.manual_seed(own.generate_state(1).item())
    for_python, for_numpy, for_torch = seeds.generate_state(12).reshape(3, 4)
    random.seed(for_python.tobytes())
    np.random.seed(for_numpy)  # noqa: NPY002
    if torch:
        torch.manual_seed(for_torch.item(0))


@contextlib.contextmanager
def reseeded_for_a_while(holder: Raw, seeds: np.random.SeedSequence) -> Iterator[None]:
    """The same in the caller's own process, whose global generators go on afterwards."""
    with contextlib.ExitStack() as kept:
        kept.enter_context(globals_kept())
        if torch := sys.modules.get("torch"):
            kept.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        reseed_held_generators(holder, seeds)
        yield


def _held_by(holder: Raw, kinds: tuple[type, ...]) -> Iterator[Raw]:
    """Pickling would not do: it sends a function of a module by name, without its globals."""
    package = _package(getattr(holder, "__module__", None))
    # The collector ignores numbers and arrays, but also PyTorch's generators and what holds those.
    wanted = (dict, tuple, *kinds)
    seen = set()
    waiting = [holder]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), kinds):
            yield value
        else:
            parts = _parts(value, package)
            waiting += [each for each in parts if gc.is_tracked(each) or type(each) in wanted]


def _parts(value: Raw, package: str) -> list[Raw]:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return []
    if issubclass(kind, type):
        own = _is_users(value.__module__, package)
        return [*vars(value).values(), *value.__bases__] if own else []
    if kind is types.FunctionType:
        parts = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if _is_users(value.__module__, package):
            parts += _globals_of(value, package)
        return parts
    return gc.get_referents(value)


def _globals_of(function: types.FunctionType, package: str) -> list[Raw]:
    """The globals that it names, such as `rng`, and what it names in those, as in `common.rng`."""
    names = list(_names_in(function.__code__))
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    for value in found:  # which grows, since a module may be inside another
        if type(value) is types.ModuleType and _is_users(value.__name__, package):
            inside = [vars(value)[name] for name in names if name in vars(value)]
            found += [each for each in inside if not any(each is known for known in found)]
    return found


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _package(module: Raw) -> str:
    return str(module).partition(".")[0]


def _is_users(module: Raw, package: str) -> bool:
    """The code of libraries is not followed, since it leads to all of their state."""
    if _package(module) in (package, "__main__") or module not in sys.modules:
        return True
    file = getattr(sys.modules[module], "__file__", None)
    return file is not None and not file.startswith(_INSTALLED)

"""Calls `reset` and `step` in their old forms too, and finds a method beneath Gym's wrappers."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from marl_wrappers.arrays.errors import BackendError, UnknownOptionsError, WarnOnce
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.attributes import levels_of
from marl_wrappers.core.types import Options

_SEED_TAKES_NOTHING = re.compile(r"\bseed\(\) takes (0|1) positional arguments? but")
"""EPyMARL's wrappers hand their seed to SMAC's `seed()`, which only tells the seed."""


class Resetter:
    """Gives `reset` the seed and the options, as far as it takes them.

    Attributes:
        has_lost_seed: Whether the environment has turned out to take no seed at all.
    """

    def __init__(self, env: Raw) -> None:
        self._env = env
        self.has_reset = False
        self.has_lost_seed = False
        self._refused: set[str] = set()
        self._warn_once = WarnOnce()

    def __call__(self, seed: int | None, options: Options) -> Raw:
        # Python names the first keyword that it refuses, so options fail before any seeding.
        keywords = {"options": options, "seed": seed}
        while True:
            if "options" in self._refused:
                refuse_options(options, "This environment's reset() takes none.")
                keywords.pop("options", None)
            if "seed" in self._refused and keywords.pop("seed", None) is not None:
                self._seed_apart(seed)
            try:
                result = self._env.reset(**keywords)
            except TypeError as error:  # no signature can tell, since wrappers take any keyword
                refused = {name for name in keywords if _refuses(error, name)}
                if not refused:
                    raise
                self._refused |= refused
            else:
                self.has_reset = True
                return result

    def _seed_apart(self, seed: int | None) -> None:
        if not _seed_by_method(owner_of(self._env, "seed"), seed):
            self.has_lost_seed = True
            self._warn_once(
                "seed",
                "This environment takes a seed neither in reset() nor by a seed() method, so the "
                "seed does not reach it. Seed it when you make it.",
            )


def _seed_by_method(owner: Raw, seed: int | None) -> bool:
    """Calls `owner.seed(seed)`, and tells whether that has worked."""
    if not can_call(owner, "seed", seed):
        return False
    try:
        owner.seed(seed)
    except NotImplementedError:  # which EPyMARL's base class raises
        return False
    except TypeError as error:
        if not _refuses(error, "seed"):
            raise
        return False
    return True


def refuse_options(options: Options, reason: str) -> None:
    """For a backend that takes no reset options."""
    if options:
        raise UnknownOptionsError(options, reason)


def _refuses(error: TypeError, keyword: str) -> bool:
    text = str(error)
    if keyword == "seed" and _SEED_TAKES_NOTHING.search(text):
        return True
    return f"unexpected keyword argument '{keyword}'" in text or "no keyword arguments" in text


def instance_of(module: str, *names: str) -> Callable[[Raw], bool]:
    """`isinstance` without an import: a module that was never imported has no instances."""
    return lambda env: any(isinstance(env, getattr(sys.modules.get(module), n, ())) for n in names)


def has(env: Raw, *names: str) -> bool:
    return all(hasattr(env, name) for name in names)


def can_call(owner: Raw, name: str, *arguments: Any) -> bool:
    """Whether it has a method of this name that takes such arguments."""
    try:
        inspect.signature(getattr(owner, name, None)).bind(*arguments)  # type: ignore[arg-type]
    except TypeError:
        return False
    except ValueError:  # a method written in C does not say
        pass
    return True


def overrides(env: Raw, base: type, name: str) -> bool:
    """Whether its method of this name is another one than that of the base class."""
    return inspect.getattr_static(env, name) is not inspect.getattr_static(base, name)


def refuse_seed(options: Mapping[str, Any]) -> None:
    """For a simulator that is seeded at its resets, which would replace this seed."""
    if (seed := options.get("seed")) is not None:
        raise TypeError(
            f"This simulator takes no seed when it is made. Call reset(seed={seed!r}) instead."
        )


def call_if_present(env: Raw, name: str) -> Raw:
    """For `render` and `close`, which an environment without a base class may lack."""
    return getattr(env, name)() if hasattr(env, name) else None


def wrapper_chain(env: Raw) -> Iterator[Raw]:
    """Yields its wrappers from the outside in, and then the environment, but none that it holds."""
    for level in levels_of(env):
        yield level
        if level is getattr(level, "unwrapped", level):
            return


def owner_of(env: Raw, name: str) -> Raw:
    """The outermost level that defines a method of this name, or else the environment itself."""
    for level in wrapper_chain(env):
        if inspect.getattr_static(level, name, None) is not None and callable(getattr(level, name)):
            break
    return level


def five_values(result: Raw) -> tuple[Raw, Raw, Raw, Raw, Raw]:
    """A step's observation, reward, terminated, truncated and info, also from four values."""
    count = len(result) if isinstance(result, (tuple, list)) else 0
    if count == 5:
        return result  # type: ignore[no-any-return]
    if count != 4:
        raise BackendError(
            "step() must return (observation, reward, terminated, truncated, info) or "
            f"(observation, reward, done, info), not {result!r:.200}."
        )
    observation, reward, done, info = result
    return observation, reward, done, False, info

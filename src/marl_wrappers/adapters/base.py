"""What the adapters of plain Python objects share: snapshots, and old forms of calls."""

import re

from marl_wrappers.adapters.inspection import call_if_present, can_call, owner_of
from marl_wrappers.adapters.refusals import refuse_options
from marl_wrappers.arrays.errors import BackendError, WarnOnce
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.copying import AttributeCopy
from marl_wrappers.core.types import ResetOptions
from marl_wrappers.stepping.adapter import Adapter

_SEED_TAKES_NOTHING = re.compile(r"\bseed\(\) takes (0|1) positional arguments? but")
"""EPyMARL's wrappers hand their seed to SMAC's `seed()`, which only tells the seed."""


class PythonAdapter(Adapter):
    """A snapshot copies it and its backend. Objects that a user may hold stay the same ones.

    Attributes:
        has_inferred_spaces: Whether its observation spaces were taken from a first reset.
    """

    has_inferred_spaces = False

    def render(self) -> Raw:
        return call_if_present(self.environment, "render")

    def close(self) -> None:
        call_if_present(self.environment, "close")

    def snapshot(self) -> AttributeCopy:
        return AttributeCopy(self._owners())

    def restore(self, snapshot: AttributeCopy, seed: int | None) -> None:
        snapshot.restore(self._owners(), (), seed)

    def _owners(self) -> list[Raw]:
        outer = self.environment
        inner = getattr(outer, "unwrapped", outer)
        return [outer, self] if inner is outer else [inner, outer, self]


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

    def __call__(self, seed: int | None, options: ResetOptions) -> Raw:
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


def _refuses(error: TypeError, keyword: str) -> bool:
    text = str(error)
    if keyword == "seed" and _SEED_TAKES_NOTHING.search(text):
        return True
    return f"unexpected keyword argument '{keyword}'" in text or "no keyword arguments" in text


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

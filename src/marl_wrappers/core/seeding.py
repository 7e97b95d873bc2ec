"""From one seed to a seed for every episode of every environment."""

from collections.abc import Sequence

import numpy as np

from marl_wrappers.arrays.errors import BackendError, UnknownOptionsError, whole_number
from marl_wrappers.core.types import Saved, Seeds

SEED_LIMIT = 2**31
"""Backends refuse larger seeds, some of them because they keep a seed in a C int."""
_MIXING_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


class DerivedSeed(int):
    """Marks a seed that the user did not choose, on its way to a `SeedStream`."""


def note_derived_seed(error: Exception, seed: int | None) -> None:
    """Names the way out in an error of a backend's reset. Our own errors name theirs."""
    if not isinstance(error, (BackendError, UnknownOptionsError)):
        error.add_note(
            f"This reset had the derived seed {seed}. If the environment takes only certain seeds, "
            "give it one of those and make it with reseed=False."
        )


def derive_seed(seed: int, *path: int) -> int:
    """A seed that is independent of `seed` itself and of those derived along other paths."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0]) % SEED_LIMIT


def row_seeds(seed: Seeds, num_envs: int | None, derived: bool = True) -> list[int]:
    """Checks a user's seed, and gives one for each environment."""
    if num_envs is None:
        return [seed if isinstance(seed, DerivedSeed) else whole_number("seed", seed, 0)]
    if not isinstance(seed, (Sequence, np.ndarray)) or np.ndim(seed) == 0:
        first = whole_number("seed", seed, 0)
        if not derived:
            return list(range(first, first + num_envs))
        # Consecutive, so that no two rows can draw the same one.
        base = derive_seed(first, 0)
        return [DerivedSeed((base + row) % SEED_LIMIT) for row in range(num_envs)]
    if len(seed) != num_envs:
        raise ValueError(f"Got {len(seed)} seeds for {num_envs} rows. Give one, or one per row.")
    return [whole_number("seed", each, 0) for each in seed]


def wrapper_generator(seeds: Sequence[int] | None, depth: int) -> np.random.Generator:
    """A generator that is independent of the backend's, and of those at other depths."""
    entropy = None if seeds is None else list(seeds)
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(4, depth)))


def _mixed(values: np.ndarray) -> np.ndarray:
    """The mixing function of SplitMix64, since SeedSequence takes only one seed at a time."""
    for shift, factor in _MIXING_ROUNDS:
        values = (values ^ (values >> shift)) * factor
    return values


def _small_seeds(seeds: Sequence[int]) -> np.ndarray:
    return np.array([seed if seed < SEED_LIMIT else derive_seed(seed) for seed in seeds], np.uint64)


class SeedStream:
    """The seeds of one backend's episodes: the user's own first, then ones that follow from it.

    Many environments draw fresh entropy when they are reset without a seed, so each episode is
    given one, unless the backend is known to continue its own stream. Without `reseed`, it gets
    only the user's own, unchanged.

    Attributes:
        derived: Whether the latest seed of `next` is one that the user did not choose.
    """

    def __init__(self, backend_continues: bool, reseed: bool = True) -> None:
        self.seeds_later_episodes = reseed and not backend_continues
        self.derived = False
        self._reseed = reseed
        self._given: int | None = None
        self._later: np.random.Generator | None = None
        self._started = False

    @property
    def left_to_backend(self) -> bool:
        """Whether the next episode goes on with chance that only the backend knows."""
        return self._started and not self._reseed and self._given is None

    def ensure_next(self) -> None:
        """Draws a seed if none is to come.

        Otherwise the backend would go on from a seed that it got in the meantime.
        """
        if self._reseed and self._given is None and self._later is None:
            self.seed(DerivedSeed(np.random.default_rng().integers(SEED_LIMIT)))

    def seed(self, seed: int) -> None:
        """Makes this the next episode's seed, from which the later ones follow."""
        too_large = self._reseed and seed >= SEED_LIMIT
        self._given = DerivedSeed(derive_seed(seed)) if too_large else seed
        if self.seeds_later_episodes:
            self._later = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))

    def snapshot(self) -> Saved:
        return self._given, self._started, self._later and self._later.bit_generator.state

    def restore(self, saved: Saved) -> None:
        self._given, self._started, state = saved
        self._later = state and (self._later or np.random.default_rng(0))
        if self._later:
            self._later.bit_generator.state = state

    def next(self) -> int | None:
        """The seed of the episode that starts now, or None if the backend gets none."""
        seed = self._given
        self._given = None
        self._started = True
        if seed is None and self._later is not None:
            self.derived = True
            return int(self._later.integers(SEED_LIMIT))
        self.derived = isinstance(seed, DerivedSeed)
        return None if seed is None else int(seed)


class RowSeeds:
    """`SeedStream` for many rows at once. A row's seeds follow from its own first seed alone."""

    def __init__(self, count: int) -> None:
        self.seed(np.random.default_rng().integers(SEED_LIMIT, size=count).tolist())

    def seed(self, seeds: Sequence[int]) -> None:
        self._first = _small_seeds(seeds)
        self._episodes = np.zeros_like(self._first)

    def seed_midway(self, seeds: Sequence[int] | None) -> np.ndarray | None:
        """Takes new seeds in the middle of the episodes, and gives the seeds for their rest."""
        if seeds is None:
            return None
        self.seed(seeds)
        return self.next(np.arange(len(seeds)))

    def next(self, rows: np.ndarray) -> np.ndarray:
        """A seed for every row, of which those at the indices `rows` are new."""
        first = self._first[rows]
        episodes = self._episodes[rows]
        self._episodes[rows] += 1
        mixed = _mixed(first + (episodes << 32))
        seeds = np.zeros(len(self._first), np.int64)
        seeds[rows] = np.where(episodes, mixed >> 33, first)
        return seeds


class RowStreams:
    """Random numbers for each row, which follow from its seed, its episode and a counter.

    Attributes:
        keys: All its state: for each row, the key of this episode and that of the next.
    """

    def __init__(self, count: int, stream: int) -> None:
        self._stream = np.uint64((stream + 1) << 32)
        self.keys = np.random.default_rng().integers(2**64, size=(count, 2), dtype=np.uint64)

    def seed(self, seeds: Sequence[int]) -> None:
        self.keys[:] = _mixed(_small_seeds(seeds) + self._stream)[:, None]

    def start_episodes(self, rows: np.ndarray) -> None:
        if len(rows):
            self.keys[rows, 0] = self.keys[rows, 1]
            self.keys[rows, 1] = _mixed(~self.keys[rows, 1])

    def uniform(self, rows: np.ndarray, counters: np.ndarray) -> np.ndarray:
        """A number in [0, 1) for each of `counters`, which is `[rows, any]`."""
        bits = _mixed(self.keys[rows, :1] + counters.astype(np.uint64) * _GOLDEN_STEP)
        return np.asarray((bits >> 11) / 2**53)

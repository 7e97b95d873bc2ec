"""Running statistics as values: the tree that an environment holds, and the stored state.

A state maps `v1/<name>/count`, `.../mean` and `.../m2` (the sum of squared deviations) to
float64 arrays. The prefix is the format's version.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, cast

import numpy as np

from marl_wrappers.arrays.nests import Array, leaves, map_leaves

VERSION = "v1"
FIELDS = ("count", "mean", "m2")
State = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Statistic:
    """One set of running statistics at one moment. Each row of a vector may have its own."""

    name: str
    values: State
    loaded: State
    """The part of `values` that was loaded, and not seen here."""
    frozen: bool


StatisticsTree: TypeAlias = "Statistic | tuple[StatisticsTree, ...]"
"""All statistics of an environment, nested like its layers and its rows."""


def merged_state(tree: StatisticsTree) -> State:
    """One state for the whole tree. What all rows have loaded counts once."""
    by_name: dict[str, list[Statistic]] = {}
    for statistic in leaves(tree):
        by_name.setdefault(statistic.name, []).append(statistic)
    state: State = {}
    for rows in by_name.values():
        loaded = rows[0].loaded
        alike = all(np.array_equal(row.loaded[key], loaded[key]) for row in rows for key in loaded)
        state |= merge_statistics((row.values for row in rows), loaded if alike else None)
    return state


def with_loaded(tree: StatisticsTree, state: Mapping[str, Any]) -> StatisticsTree:
    """The tree after every row has loaded a state. Raises `ValueError` if that does not fit."""
    like = {key: value for each in leaves(tree) for key, value in each.values.items()}
    checked = checked_state(state, like)

    def load(statistic: Statistic) -> Statistic:
        values = {key: checked[key] for key in statistic.values}
        return dataclasses.replace(statistic, values=values, loaded=values)

    return cast(StatisticsTree, map_leaves(load, tree))


def with_frozen(tree: StatisticsTree, frozen: bool) -> StatisticsTree:
    changed = map_leaves(lambda statistic: dataclasses.replace(statistic, frozen=frozen), tree)
    return cast(StatisticsTree, changed)


def checked_state(state: Mapping[str, Any], like: Mapping[str, np.ndarray]) -> State:
    """Copies a state, if it has exactly the entries and shapes of `like`, with usable values."""
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is a dict of arrays, not {state!r:.80}. For a file, use np.load.")
    missing = [key for key in like if key not in state]
    unexpected = [key for key in state if key not in like]
    if missing or unexpected:
        raise ValueError(
            "These statistics come from other wrappers, other groups or a newer release. "
            f"Missing: {missing[:6]}. Unexpected: {unexpected[:6]}. "
            "Build the same stack as the one that saved them."
        )
    checked = {}
    for key, model in like.items():
        value = np.asarray(state[key])
        if value.shape != model.shape:
            raise ValueError(
                f"The statistic {key!r} has the shape {value.shape}, not {model.shape}. "
                "It was saved from an environment with other observations."
            )
        usable = value.dtype.kind in "iuf" and np.isfinite(value).all()
        if not usable or (not key.endswith("/mean") and (value < 0).any()):
            raise ValueError(
                f"The statistic {key!r} is damaged: it must hold finite numbers, and only a mean "
                "may be negative. Load another copy."
            )
        checked[key] = value.astype(np.float64)
    return checked


def merge_statistics(
    states: Iterable[Mapping[str, Any]], shared: Mapping[str, Any] | None = None
) -> dict[str, Array]:
    """Combines the running statistics of several environments.

    The result is the `state_dict()` that one environment would have after it had seen all their
    data.

    Args:
        states: The `state_dict()` of each environment. All must have the same wrappers.
        shared: A state that all of them had loaded before they played on. Its data is counted only
            once.

    Returns:
        A state for `load_state_dict`.
    """
    given = list(states)
    if not given:
        raise ValueError("merge_statistics needs at least one state.")
    like = {key: np.asarray(value) for key, value in given[0].items()}
    parts = [(1, checked_state(state, like)) for state in given]
    if len(parts) == 1:
        return parts[0][1]
    if shared is not None:
        parts.append((1 - len(given), checked_state(shared, like)))
    merged: State = {}
    for name in dict.fromkeys(key.rpartition("/")[0] for key in like):
        keys = [f"{name}/{field}" for field in FIELDS]
        moments: list[Any] = [(weight, *(state[key] for key in keys)) for weight, state in parts]
        # Relative to the fullest part, so that a large mean costs no precision.
        _, most, reference, spread = max(moments, key=lambda part: float(part[1]))
        count = sum(weight * n for weight, n, _, _ in moments)
        mean = reference
        m2 = spread
        if count > most:
            mean = reference + sum(w * n * (m - reference) for w, n, m, _ in moments) / count
            m2 = np.maximum(sum(w * (s + n * (m - mean) ** 2) for w, n, m, s in moments), 0)
        merged.update(zip(keys, map(np.asarray, (count, mean, m2)), strict=True))
    return merged

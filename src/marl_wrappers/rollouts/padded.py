"""Arranges a policy's rows by sequence or by episode, with zeros where there is no row."""

from collections.abc import Mapping, Sequence

import numpy as np

from marl_wrappers.core.nests import map_leaves
from marl_wrappers.core.types import Nest, Shape
from marl_wrappers.rollouts.returns import Lives

FILLED = "filled"
STATES = ("state", "next_state")


def sequences(columns: Mapping[str, Nest], length: int) -> dict[str, Nest]:
    order, ages = Lives(columns).ages()
    time = np.empty_like(order)
    time[order] = ages % length
    sequence = np.empty_like(order)
    sequence[order] = np.cumsum(ages % length == 0) - 1
    return _table(columns, (sequence, time), (int(np.sum(time == 0)), length))


def episodes(
    columns: Mapping[str, Nest], agents: Sequence[int], everyone: Sequence[Mapping[str, Nest]]
) -> dict[str, Nest]:
    """`agents` are ascending indices. Time starts at an episode's first row among `everyone`'s."""
    Lives(columns)  # which refuses two rows for one place
    ids, episode = np.unique(columns["episode_id"], return_inverse=True)
    starts = np.full(len(ids), np.iinfo(np.int64).max)
    for other in everyone:
        shared = np.isin(other["episode_id"], ids)
        np.minimum.at(starts, np.searchsorted(ids, other["episode_id"][shared]), other["t"][shared])
    time = columns["t"] - starts[episode]
    index = episode, time, np.searchsorted(agents, np.asarray(columns["agent_index"]))
    shape = len(ids), int(time.max(initial=-1)) + 1, len(agents)
    table = _table({name: columns[name] for name in columns if name not in STATES}, index, shape)
    for name in STATES:
        if name in columns:
            table[name] = _placed(columns[name], index[:2], shape[:2])
    return table


def _table(
    columns: Mapping[str, Nest], index: tuple[np.ndarray, ...], shape: Shape
) -> dict[str, Nest]:
    if FILLED in columns:
        raise ValueError(f"The name {FILLED!r} marks the real rows here. Rename your own column.")
    marked = {**columns, FILLED: np.ones(len(index[0]), bool)}
    return {name: _placed(column, index, shape) for name, column in marked.items()}


def _placed(column: Nest, index: tuple[np.ndarray, ...], shape: Shape) -> Nest:
    def place(leaf: np.ndarray) -> np.ndarray:
        leaf = np.asarray(leaf)
        padded = np.zeros(shape + leaf.shape[1:], leaf.dtype)
        if leaf.dtype == object:
            padded[...] = ""
        padded[index] = leaf
        return padded

    return map_leaves(place, column)

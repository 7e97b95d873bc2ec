"""Arranges a policy's rows by sequence or by episode, with zeros where there is no row."""

from collections.abc import Mapping, Sequence

import numpy as np
from dm_env import specs

from marl_wrappers.arrays.nests import Nest, Shape, map_leaves, zeros_like_rows
from marl_wrappers.arrays.sizes import bytes_of, check_size
from marl_wrappers.batches.trajectories import Lives

FILLED = "filled"
STATES = ("state", "next_state")


def sequences(columns: Mapping[str, Nest], length: int) -> dict[str, Nest]:
    order, ages = Lives(columns).ages()
    pieces = int(np.sum(ages % min(length, len(ages) + 1) == 0))  # `length` may not fit an int64
    check_size(
        f"sequences() with length={length}",
        max(pieces, 1) * length * _row_bytes(columns),
        "Use a shorter length, or trajectories(), which does not pad.",
    )
    time = np.empty_like(order)
    time[order] = ages % length
    sequence = np.empty_like(order)
    sequence[order] = np.cumsum(ages % length == 0) - 1
    return _table(columns, (sequence, time), (pieces, length))


def episodes(
    columns: Mapping[str, Nest],
    agents: Sequence[int],
    everyone: Sequence[Mapping[str, Nest]],
    length: int | None,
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
    longest = int(time.max(initial=-1)) + 1
    if length is not None and longest > length:
        raise ValueError(
            f"Episode {columns['episode_id'][time.argmax()]} has {longest} steps, so it does not "
            f"fit length={length}. Give a greater length, or end episodes sooner with TimeLimit."
        )
    shape = len(ids), length or longest, len(agents)
    states = {name: columns[name] for name in STATES if name in columns}
    others = {name: columns[name] for name in columns if name not in STATES}
    check_size(
        f"episodes() of the shape {shape}",
        max(len(ids), 1) * shape[1] * (len(agents) * _row_bytes(others) + _row_bytes(states)),
        "Use a smaller batch or length, or trajectories(), which does not pad.",
    )
    table = _table(others, index, shape)
    return table | {name: _placed(state, index[:2], shape[:2]) for name, state in states.items()}


def _row_bytes(columns: Mapping[str, Nest]) -> int:
    return bytes_of(map_leaves(lambda leaf: specs.Array(leaf.shape[1:], leaf.dtype), dict(columns)))


def _table(
    columns: Mapping[str, Nest], index: tuple[np.ndarray, ...], shape: Shape
) -> dict[str, Nest]:
    if FILLED in columns:
        raise ValueError(f"The name {FILLED!r} marks the real rows here. Rename your own column.")
    marked = {**columns, FILLED: np.ones(len(index[0]), bool)}
    return {name: _placed(column, index, shape) for name, column in marked.items()}


def _placed(column: Nest, index: tuple[np.ndarray, ...], shape: Shape) -> Nest:
    def place(leaf: np.ndarray) -> np.ndarray:
        padded = zeros_like_rows(leaf, shape)
        padded[index] = leaf
        return padded

    return map_leaves(place, column)

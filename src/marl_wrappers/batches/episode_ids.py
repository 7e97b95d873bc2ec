"""Keeps the episodes of different workers apart when their batches are joined."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from marl_wrappers.arrays.nests import Nest, leaves

EPISODES_PER_WORKER = 2**40
MAX_WORKER_INDEX = 2**23 - 1

Workers: TypeAlias = Mapping[str, int]
"""For each worker of a batch, a name that no other has, and the index in its episodes' ids."""

_ORDER = ("t", "agent_index", "episode_id")


def joined_workers(parts: Sequence[Workers]) -> dict[str, int]:
    """A worker whose index another one has taken gets the highest index that is free."""
    joined: dict[str, int] = {}
    taken = set()
    spare = MAX_WORKER_INDEX
    for workers in parts:
        for name, index in workers.items():
            if name not in joined:
                while spare in taken:
                    spare -= 1
                joined[name] = spare if index in taken else index
                taken.add(joined[name])
    return joined


def all_workers(ids: Iterable[np.ndarray], known: Workers) -> dict[str, int]:
    """The `known` workers, and a new one for each other index that these episode ids have."""
    indices = [np.unique(each.astype(np.int64) // EPISODES_PER_WORKER) for each in ids]
    unknown = set(np.concatenate(indices).tolist()) - set(known.values())
    return {**known, **{uuid.uuid4().hex: index for index in sorted(unknown)}}


def renumbered(ids: np.ndarray, before: Workers, after: Workers) -> np.ndarray:
    indices, episodes = np.divmod(np.asarray(ids, np.int64), EPISODES_PER_WORKER)
    moved = {index: after[name] for name, index in before.items()}
    distinct = np.unique(indices)
    new = np.array([moved.get(index, index) for index in distinct.tolist()], np.int64)
    return np.asarray(new[distinct.searchsorted(indices)] * EPISODES_PER_WORKER + episodes)


def check_seams(policy: str, columns: Mapping[str, Nest], lengths: Sequence[int]) -> None:
    """For batches whose workers are unknown: where one continues another, the rows must agree.

    Args:
        columns: Those of all the batches, joined.
        lengths: How many rows each batch has given.
    """
    if not {*_ORDER, "next_t", "terminal", "observation", "next_observation"} <= columns.keys():
        return
    order = np.lexsort([columns[name] for name in _ORDER])
    batch = np.repeat(np.arange(len(lengths)), lengths)
    earlier, later = order[:-1], order[1:]
    seam = (batch[earlier] != batch[later]) & (columns["next_t"][earlier] == columns["t"][later])
    seam &= ~columns["terminal"][earlier].astype(bool)
    for name in ("agent_index", "episode_id"):
        seam &= columns[name][earlier] == columns[name][later]
    pairs = zip(leaves(columns["next_observation"]), leaves(columns["observation"]), strict=True)
    for left, found in pairs:
        floats = left.dtype.kind == found.dtype.kind == "f"
        if not np.array_equal(left[earlier[seam]], found[later[seam]], equal_nan=floats):
            raise ValueError(
                f"By their episode_id, rows of policy {policy!r} go on from one batch to another, "
                "but the next_observation in one is not the observation in the other. If the "
                "batches come from different workers, add another number to the column "
                "'episode_id' of each worker. If you have changed observations, join first."
            )

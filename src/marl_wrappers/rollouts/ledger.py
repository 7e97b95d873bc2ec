"""Adds up each episode's raw returns, until a batch reports it."""

from collections.abc import Sequence

import numpy as np

from marl_wrappers.batches.summaries import EpisodeTable
from marl_wrappers.core.types import Agent


class Ledger:
    """It only replaces its attributes and appends to lists, so that a `Savepoint` covers it."""

    def __init__(self, agents: Sequence[Agent]) -> None:
        self._agents = agents
        self._ids = np.zeros(0, np.int64)
        self._lengths = np.zeros(0, np.int64)
        self._returns = np.zeros((0, len(agents)))
        self._ended = [(self._ids, np.zeros((0, len(agents)), np.int64))]
        """Ids, with their line-ups."""

    def add(
        self, episode_id: np.ndarray, agent_index: np.ndarray, t: np.ndarray, reward: np.ndarray
    ) -> None:
        """Takes in timesteps."""
        # The agents of one step lie side by side, so most ids repeat the one before.
        changes = episode_id[1:] != episode_id[:-1]
        starts = np.flatnonzero(np.append(True, changes))
        ids, places = np.unique(np.append(self._ids, episode_id[starts]), return_inverse=True)
        earlier, runs = np.split(places, [len(self._ids)])
        lengths = np.zeros(len(ids), np.int64)
        lengths[earlier] = self._lengths
        np.maximum.at(lengths, runs, np.maximum.reduceat(t, starts))
        width = len(self._agents)
        cells = np.repeat(runs * width, np.diff(starts, append=len(t))) + agent_index
        returns: np.ndarray = np.bincount(cells, reward, len(ids) * width).reshape(-1, width)
        returns[earlier] += self._returns
        self._ids = ids
        self._lengths = lengths
        self._returns = returns

    def end(self, ids: np.ndarray, line_ups: np.ndarray) -> None:
        """Notes episodes that have ended. Naming one again, even much later, does no harm."""
        self._ended.append((ids, line_ups))

    def ended(self) -> np.ndarray:
        return np.concatenate([ids for ids, _ in self._ended])

    def remove(self, held_back: np.ndarray, names: Sequence[str]) -> EpisodeTable:
        """Gives and forgets the episodes that have ended, except those with the ids `held_back`."""
        ended, line_ups = map(np.concatenate, zip(*self._ended, strict=True))
        ids, own, reported = np.intersect1d(self._ids, ended, return_indices=True)
        waiting = np.isin(ids, held_back)
        shown = ~waiting & (self._lengths[own] > 0)  # without a step, nothing has been played
        table = EpisodeTable(
            self._agents,
            names,
            ids[shown],
            self._lengths[own[shown]],
            self._returns[own[shown]],
            line_ups[reported[shown]],
        )
        kept = np.ones(len(self._ids), bool)
        kept[own[~waiting]] = False
        self._ids = self._ids[kept]
        self._lengths = self._lengths[kept]
        self._returns = self._returns[kept]
        self._ended = [(ids[waiting], line_ups[reported[waiting]])]
        return table

"""Follows the episodes that a sampler plays, from their line-up to their summary."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.nests import concatenate, map_leaves, take_rows
from marl_wrappers.batches.summaries import EpisodeTable
from marl_wrappers.core.infos import LatestInfos
from marl_wrappers.rollouts.roster import Roster
from marl_wrappers.rollouts.table import lengthened


class Tally(NamedTuple):
    """What is known about some episodes. Each array has an entry for each of them.

    Attributes:
        lengths: The steps so far.
        rows: The rows so far, where batches are measured in those.
        returns: By agent, the raw reward so far.
        wrapped_returns: The same after the reward wrappers.
        line_ups: By agent, the number of its policy.
    """

    ids: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    returns: np.ndarray
    wrapped_returns: np.ndarray
    line_ups: np.ndarray
    infos: LatestInfos


class Episodes:
    """The latest episode of each environment, and the ended ones that no batch has reported yet.

    Attributes:
        latest: By environment, its latest episode.
        under_way: By environment, whether that episode has yet to end.
    """

    def __init__(self, roster: Roster, info_keys: Sequence[str]) -> None:
        self._roster = roster
        self._info_keys = info_keys
        by_agent = (0, len(roster.layout.agents))
        self.latest = Tally(
            ids=np.zeros(0, np.int64),
            lengths=np.zeros(0, np.int64),
            rows=np.zeros(0, np.int64),
            returns=np.zeros(by_agent),
            wrapped_returns=np.zeros(by_agent),
            line_ups=np.zeros(by_agent, np.int64),
            infos=LatestInfos.blank(*by_agent, len(info_keys)),
        )
        self.under_way = np.zeros(0, bool)
        self._ended = [self.latest]
        self._drawn: dict[int, np.ndarray] = {}

    def reserve(self, num_envs: int) -> None:
        """Makes room for at least this many environments."""
        if num_envs > len(self.under_way):
            self.latest = map_leaves(lambda field: lengthened(field, num_envs), self.latest)
            self.under_way = lengthened(self.under_way, num_envs)

    def draw_line_ups(self, ids: Iterable[int]) -> None:
        """Call it before anything moves toward `start`, so a matchmaker's error loses nothing."""
        if self._roster.fixed is None:
            for episode_id in ids:
                if episode_id not in self._drawn:
                    self._drawn[episode_id] = self._roster.line_up(episode_id)

    def start(self, envs: np.ndarray, ids: range) -> None:
        latest = self.latest
        fixed = self._roster.fixed
        latest.line_ups[envs] = [self._drawn.pop(each) for each in ids] if fixed is None else fixed
        latest.ids[envs] = np.arange(ids.start, ids.stop)
        latest.lengths[envs] = latest.rows[envs] = 0
        latest.returns[envs] = latest.wrapped_returns[envs] = 0
        if self._info_keys:
            latest.infos.times[envs] = 0
        self.under_way[envs] = True

    def end(self, envs: np.ndarray) -> Tally:
        *fields, infos = self.latest
        ended_infos = LatestInfos(infos.values.take(envs, 0), infos.times.take(envs, 0))
        ended = Tally._make([*(field.take(envs, 0) for field in fields), ended_infos])
        self._ended.append(ended)
        self.under_way[envs] = False
        return ended

    def report(self, held_back: np.ndarray) -> EpisodeTable:
        """Gives and forgets the episodes that have ended, except those with the ids `held_back`."""
        ended: Tally = concatenate(self._ended)
        waits = np.isin(ended.ids, held_back)
        self._ended = [take_rows(ended, np.flatnonzero(waits))]
        due = np.flatnonzero(~waits & (ended.lengths > 0))  # without a step, nothing was played
        shown: Tally = take_rows(ended, due[ended.ids[due].argsort()])
        return EpisodeTable(
            agents=self._roster.layout.agents,
            names=self._roster.names,
            ids=shown.ids,
            lengths=shown.lengths,
            returns=shown.returns,
            line_ups=shown.line_ups,
            info_keys=self._info_keys,
            infos=shown.infos.means() if self._info_keys else None,
            wrapped_returns=shown.wrapped_returns,
        )

"""What a batch tells about each episode that it completes."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from marl_wrappers.core.types import Agent


class EpisodeSummary(NamedTuple):
    """An episode that has ended in a rollout worker.

    Attributes:
        episode_id: The episode's id, as in the batch's column `"episode_id"`.
        length: The number of joint steps, or of moves in a turn-based game.
        returns: Each possible agent's return before any reward wrapper.
        policies: The name of each possible agent's policy.
        infos: For each of the worker's `info_keys`, the mean over the agents that had it, at the
            last step on which any did. It is NaN if none ever did.
    """

    episode_id: int
    length: int
    returns: dict[Agent, float]
    policies: dict[Agent, str]
    infos: dict[str, float] = {}  # noqa: RUF012 (a named tuple has no default factory)


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeTable:
    """Summaries in arrays, until someone asks for each of them."""

    agents: Sequence[Agent]
    names: Sequence[str]
    ids: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray
    line_ups: np.ndarray
    info_keys: Sequence[str] = ()
    infos: np.ndarray | None = None
    wrapped_returns: np.ndarray | None = None
    """After the reward wrappers. Only a run reads them, and no file stores them."""

    def __iter__(self) -> Iterator[EpisodeSummary]:
        agents = self.agents
        names = np.array(self.names, object)[self.line_ups]
        returns = (dict(zip(agents, row, strict=True)) for row in self.returns.tolist())
        policies = (dict(zip(agents, row, strict=True)) for row in names.tolist())
        means = [[]] * len(self.ids) if self.infos is None else self.infos.tolist()
        infos = (comparable(zip(self.info_keys, row, strict=True)) for row in means)
        ids, lengths = self.ids.tolist(), self.lengths.tolist()
        return map(EpisodeSummary, ids, lengths, returns, policies, infos)


def comparable(infos: Iterable[tuple[str, float]]) -> dict[str, float]:
    """With one object for every NaN, so that equal summaries compare as equal."""
    return {key: math.nan if math.isnan(value) else value for key, value in infos}

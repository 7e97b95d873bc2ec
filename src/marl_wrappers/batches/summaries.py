"""What a batch tells about each episode that it completes."""

import dataclasses
from collections.abc import Iterator, Sequence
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
    """

    episode_id: int
    length: int
    returns: dict[Agent, float]
    policies: dict[Agent, str]


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeTable:
    """Summaries in arrays, until someone asks for each of them."""

    agents: Sequence[Agent]
    names: Sequence[str]
    ids: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray
    line_ups: np.ndarray

    def __iter__(self) -> Iterator[EpisodeSummary]:
        agents = self.agents
        names = np.array(self.names, object)[self.line_ups]
        returns = (dict(zip(agents, row, strict=True)) for row in self.returns.tolist())
        policies = (dict(zip(agents, row, strict=True)) for row in names.tolist())
        return map(EpisodeSummary, self.ids.tolist(), self.lengths.tolist(), returns, policies)

"""The result of an evaluation."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from marl_wrappers.core.types import MaybeNone

_CONFIDENCE = 0.95
_ROUNDING = 1e-12
"""Means of equal returns over teams of unequal size can differ by this share."""


@dataclasses.dataclass(frozen=True)
class PlayerResult:
    """How well one player did in an evaluation.

    A player's return in an episode is the mean of its agents' returns, before any reward wrapper.
    A lone player has nobody to beat, so its `wins`, `draws` and `losses` are None.

    Attributes:
        mean_return: The mean over the episodes.
        interval: The 95% confidence interval of that mean, from Student's t distribution. Its ends
            are infinite after a single episode.
        wins: The number of episodes in which this player alone had the highest return.
        draws: The number of episodes in which it shared the highest return.
        losses: The number of episodes in which another player had a higher return.
        episodes: The number of all episodes.
    """

    mean_return: float
    interval: tuple[float, float]
    wins: int | MaybeNone
    draws: int | MaybeNone
    losses: int | MaybeNone
    episodes: int


class Evaluation(Mapping[str, PlayerResult]):
    """A `PlayerResult` for each player's name. It prints as a table."""

    def __init__(self, results: Mapping[str, PlayerResult]) -> None:
        self._results = dict(results)

    def __getitem__(self, name: str) -> PlayerResult:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        contested = any(each.wins is not None for each in self.values())
        counted = ["wins", "draws", "losses", "episodes"] if contested else ["episodes"]
        rows = [["player", "mean return", "95% interval", *counted]]
        for name, each in self.items():
            counts = (str(getattr(each, field)) for field in counted)
            interval = "{:.4g} to {:.4g}".format(*each.interval)
            rows.append([name, f"{each.mean_return:.4g}", interval, *counts])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        )


def score(names: Sequence[str], returns: np.ndarray) -> Evaluation:
    """`returns` is `[episodes, players]`."""
    from scipy.special import stdtrit  # late, since it is slow to import

    count = len(returns)
    highest = np.isclose(returns, returns.max(1, keepdims=True), rtol=_ROUNDING, atol=0)
    alone = highest.sum(1) == 1
    t = float(stdtrit(count - 1, (1 + _CONFIDENCE) / 2)) if count > 1 else None
    results = {}
    for name, own, best in zip(names, returns.T, highest.T, strict=True):
        mean = float(own.mean())
        margin = math.inf if t is None else t * float(own.std(ddof=1)) / math.sqrt(count)
        outcomes = (int(each.sum()) for each in (best & alone, best & ~alone, ~best))
        wins, draws, losses = outcomes if len(names) > 1 else (None, None, None)
        interval = mean - margin, mean + margin
        results[name] = PlayerResult(mean, interval, wins, draws, losses, count)
    return Evaluation(results)

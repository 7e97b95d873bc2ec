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
        returns: Its return in each episode.
        infos: For each of the `info_keys`, a value for each episode. That is the mean over this
            player's agents that had the key, at the last step on which any of them did, or NaN.
    """

    mean_return: float
    interval: tuple[float, float]
    wins: int | MaybeNone
    draws: int | MaybeNone
    losses: int | MaybeNone
    episodes: int
    returns: np.ndarray = dataclasses.field(compare=False, repr=False)
    infos: dict[str, np.ndarray] = dataclasses.field(compare=False, repr=False)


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
        keys = dict.fromkeys(key for each in self.values() for key in each.infos)
        measured = [title for key in keys for title in (key, "95% interval")]
        rows = [["player", "mean return", "95% interval", *counted, *measured]]
        for name, each in self.items():
            counts = (str(getattr(each, field)) for field in counted)
            rows.append([name, *_cells(each.mean_return, each.interval), *counts])
            for values in each.infos.values():
                known = values[~np.isnan(values)]
                rows[-1] += _cells(*_mean_and_interval(known)) if len(known) else ["", ""]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
            for name, *cells in rows
        )


def _cells(mean: float, interval: tuple[float, float]) -> list[str]:
    return [f"{mean:.4g}", "{:.4g} to {:.4g}".format(*interval)]


def _mean_and_interval(values: np.ndarray) -> tuple[float, tuple[float, float]]:
    from scipy.special import stdtrit  # late, since it is slow to import

    mean = float(values.mean())
    margin = math.inf
    if len(values) > 1:
        t = float(stdtrit(len(values) - 1, (1 + _CONFIDENCE) / 2))
        margin = t * float(values.std(ddof=1)) / math.sqrt(len(values))
    return mean, (mean - margin, mean + margin)


def score(names: Sequence[str], returns: np.ndarray, infos: Mapping[str, np.ndarray]) -> Evaluation:
    """All arrays are `[episodes, players]`."""
    highest = np.isclose(returns, returns.max(1, keepdims=True), rtol=_ROUNDING, atol=0)
    alone = highest.sum(1) == 1
    results = {}
    for player, name in enumerate(names):
        own = returns[:, player].copy()
        best = highest[:, player]
        mean, interval = _mean_and_interval(own)
        outcomes = (int(each.sum()) for each in (best & alone, best & ~alone, ~best))
        wins, draws, losses = outcomes if len(names) > 1 else (None, None, None)
        results[name] = PlayerResult(
            mean_return=mean,
            interval=interval,
            wins=wins,
            draws=draws,
            losses=losses,
            episodes=len(own),
            returns=own,
            infos={key: values[:, player].copy() for key, values in infos.items()},
        )
    return Evaluation(results)

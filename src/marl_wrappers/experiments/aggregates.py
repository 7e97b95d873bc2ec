"""Joins the learning curves of several runs into one line with a band."""

from typing import NamedTuple

import numpy as np

_MAX_POINTS = 1000
_RESAMPLES = 2000
_INTERVAL_PERCENTILES = (2.5, 97.5)
Curve = tuple[np.ndarray, np.ndarray]
"""One run's steps, ascending, and its values there."""


class Band(NamedTuple):
    """A line, and the two edges of the band around it."""

    steps: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_band(curves: list[Curve]) -> Band:
    """The mean and one deviation at each step, of the runs that have come so far."""
    grid = _grid(curves, -np.inf, np.inf)
    values = [np.interp(grid, *curve, right=np.nan) for curve in curves]
    mean, spread = np.nanmean(values, 0), np.nanstd(values, 0)
    return Band(grid, mean, mean - spread, mean + spread)


def iqm_band(curves: list[Curve]) -> Band:
    """The interquartile mean and its bootstrap interval, on the steps that all runs have.

    Runs that each have one evaluation may share no step. They give one point, at the latest.
    """
    first = max(steps[0] for steps, _ in curves)
    last = min(steps[-1] for steps, _ in curves)
    grid = _grid(curves, first, max(first, last))
    values = np.array([np.interp(grid, *curve) for curve in curves])
    # Whole runs are drawn, under a fixed seed, so that the same runs give the same picture.
    draws = np.random.default_rng(0).integers(len(curves), size=(_RESAMPLES, len(curves)))
    resampled = [_interquartile_mean(values[drawn]) for drawn in draws]
    low, high = np.percentile(resampled, _INTERVAL_PERCENTILES, axis=0)
    return Band(grid, _interquartile_mean(values), low, high)


def _interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the first axis, without the lowest and the highest quarter, rounded down."""
    cut = len(values) // 4
    middle: np.ndarray = np.sort(values, 0)[cut : len(values) - cut].mean(0)
    return middle


def _grid(curves: list[Curve], first: float, last: float) -> np.ndarray:
    """The steps from `first` to `last` at which some run has a point, thinned out evenly."""
    grid = np.unique(np.concatenate([steps for steps, _ in curves]))
    grid = grid[(first <= grid) & (grid <= last)]
    kept = np.linspace(0, len(grid) - 1, min(len(grid), _MAX_POINTS)).round().astype(int)
    thinned: np.ndarray = grid[kept]
    return thinned

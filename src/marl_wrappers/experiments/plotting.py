"""Learning curves, with the spread across an experiment's runs."""

import itertools
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from marl_wrappers.arrays.errors import require_extra, suggest, whole_number
from marl_wrappers.experiments.aggregates import Band, Curve, iqm_band, mean_band
from marl_wrappers.experiments.episodes_file import (
    EPISODES,
    decimal_mark,
    number_in,
    read_resaved_rows,
)
from marl_wrappers.experiments.opponent import SEAT

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MEANS = ("mean_raw_return", "mean_episode_return")
_ROUNDING = 1e-6
_STYLES = {"train": "-", "eval": "--"}
_AGGREGATES = {"mean": mean_band, "iqm": iqm_band}


def plot_runs(
    runs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    metric: str = "mean_raw_return",
    smooth: int = 10,
    aggregate: Literal["mean", "iqm"] = "mean",
) -> "Figure":
    """Draws learning curves: a metric against the number of steps.

    Each experiment gets a line for the mean of its runs, with a band of one standard deviation on
    each side. Training, including the heatup, is a solid line. Evaluation is a dashed line. If the
    mean return is the same in every episode, as in a zero-sum game, each agent gets such lines.

    Args:
        runs: Folders of experiments or of single runs, or `episodes.csv` files.
        output: Where to save the picture, in the format that its ending names.
        metric: A column of `episodes.csv`.
        smooth: Each point is the mean of this many episodes: its own and those just before it. An
            evaluation of more episodes counts whole.
        aggregate: With `"iqm"`, the line is the interquartile mean of the runs, and the band is
            its 95% bootstrap interval. They cover only the steps that all runs have.

    Returns:
        The Matplotlib figure.
    """
    whole_number("smooth", smooth)
    if aggregate not in _AGGREGATES:
        raise ValueError(f"aggregate must be 'mean' or 'iqm', not {aggregate!r}.")
    figure: Figure = require_extra("matplotlib.figure", "plot").Figure(layout="constrained")
    axes = figure.add_subplot()
    lines = []
    labels = []
    colors = (f"C{number}" for number in itertools.count())
    for run in [runs] if isinstance(runs, str | os.PathLike) else runs:
        paths = _files(Path(run))
        for column in _agents_of_a_constant_sum(paths, metric) or [metric]:
            read = [_curves(path, column, smooth) for path in paths]
            if not any(read):
                raise ValueError(f"{run} has no episode with a number for {column!r} yet.")
            color = next(colors)
            name = str(run) if column == metric else f"{run}, {column}"
            for phase, style in _STYLES.items():
                if curves := [each[phase] for each in read if phase in each]:
                    band = _AGGREGATES[aggregate](curves)
                    lines.append(_draw(axes, band, len(curves) > 1, style, color))
                    kind = "IQM of " if aggregate == "iqm" else ""
                    several = f", {kind}{len(curves)} runs" if len(curves) > 1 else ""
                    labels.append(f"{name}, {phase}{several}")
    axes.set_xlabel("steps")
    for text in (axes.set_ylabel(metric), *axes.legend(lines, labels).get_texts()):
        text.set_parse_math(False)  # a dollar sign in a name is no formula
    if output is not None:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, format=Path(output).suffix[1:] or "png")
    return figure


def _draw(axes: "Axes", band: Band, shaded: bool, style: str, color: str) -> "Line2D":
    marker = "o" if len(band.steps) == 1 else ""
    (line,) = axes.plot(band.steps, band.middle, style, marker=marker, color=color)
    if shaded:
        axes.fill_between(band.steps, band.low, band.high, color=color, alpha=0.2)
    return line


def _agents_of_a_constant_sum(paths: list[Path], metric: str) -> list[str]:
    """The agents' own columns, if their returns differ and their mean never changes."""
    if metric not in _MEANS:
        return []
    first_mean = None
    agents = []
    for path in paths:
        mark = decimal_mark(path)
        for row in read_resaved_rows(path):
            if row.get(SEAT, "").strip():  # against an opponent, the metric is one agent's
                return []
            own = [name for name in row if name.startswith("return/") and row[name].strip()]
            if len(own) < 2 or not row.get(metric, "").strip():
                continue
            mean, *returns = (number_in(row, name, path, mark) for name in (metric, *own))
            if not math.isfinite(mean):
                continue
            first_mean = mean if first_mean is None else first_mean
            if not math.isclose(mean, first_mean, abs_tol=_ROUNDING * max(map(abs, returns))):
                return []
            if len(set(returns)) > 1:
                agents = own
    return agents


def _files(run: Path) -> list[Path]:
    found = [run] if run.is_file() else [*run.glob(EPISODES), *run.glob(f"run-*/{EPISODES}")]
    if not found:
        others = [str(path) for path in run.parent.glob("*/") if path != run]
        raise ValueError(f"{run} is not a run with an {EPISODES}.{suggest(str(run), others, 0.8)}")
    return sorted(found)


def _curves(path: Path, metric: str, smooth: int) -> dict[str, Curve]:
    points: dict[str, list[tuple[float, float]]] = {}
    mark = decimal_mark(path)
    for row in read_resaved_rows(path):
        column = metric if metric in row else f"'{metric}"  # as a spreadsheet gets it
        if column not in row:
            hint = suggest(metric, row) or f" It has {list(row)[:20]}."
            raise ValueError(f"{path} has no column {metric!r}.{hint}")
        if row[column].strip() and np.isfinite(value := number_in(row, column, path, mark)):
            phase = "eval" if row["phase"] == "eval" else "train"
            points.setdefault(phase, []).append((number_in(row, "steps", path, mark), value))
    return {phase: _smoothed(np.array(each), smooth) for phase, each in points.items()}


def _smoothed(points: np.ndarray, window: int) -> Curve:
    steps, values = points[np.argsort(points[:, 0], kind="stable")].T
    totals = np.append(0, values.cumsum())
    ends = np.arange(1, len(values) + 1)
    # The episodes of one evaluation share a step, and all count for its one point.
    starts = np.minimum(np.maximum(ends - window, 0), np.searchsorted(steps, steps))
    means = (totals[ends] - totals[starts]) / (ends - starts)
    last = np.append(steps[1:] != steps[:-1], True)
    return steps[last], means[last]

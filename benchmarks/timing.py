"""Times rivals in turn, and reports the median of their ratios."""

import contextlib
import gc
import multiprocessing
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from typing import NamedTuple

Work = Callable[[], int]
"""Does a little work, and returns how many steps or moves that was."""


class Row(NamedTuple):
    """One line of the report. `ratio` should be at least its targets, or at most if `cost`.

    A row that is a speed-up over another library has a `label`, which puts it in the chart.
    """

    work: str
    ratio: float
    must: float | None
    aim: float | None
    detail: str
    cost: bool = False
    label: str = ""


class Race(NamedTuple):
    """Each side's seconds per unit of work, round by round."""

    rounds: Mapping[str, list[float]]

    def ratio(self, numerator: str, denominator: str) -> float:
        pairs = zip(self.rounds[numerator], self.rounds[denominator], strict=True)
        return statistics.median(first / second for first, second in pairs)

    def microseconds(self, digits: int = 1) -> str:
        return ", ".join(
            f"{side} {statistics.median(times) * 1e6:,.{digits}f} µs"
            for side, times in self.rounds.items()
        )


def race(
    sides: Mapping[str, Work],
    rounds: int = 31,
    seconds: float = 0.05,
    during: Callable[[str], AbstractContextManager] = contextlib.nullcontext,
) -> Race:
    """Gives each side `seconds` in turn, after one round that warms up and does not count."""
    results: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds + 1):
        for side, work in sides.items():
            with during(side):
                units, started = 0, time.perf_counter()
                while (elapsed := time.perf_counter() - started) < seconds:
                    units += work()
            results[side].append(elapsed / units)
    return Race({side: times[1:] for side, times in results.items()})


def peak_bytes(make_work: Callable[[], Work]) -> int:
    """The most memory that building something and running it once allocates."""
    make_work()()  # so that imports and caches do not count
    gc.collect()
    tracemalloc.start()
    make_work()()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def in_fresh_process(part: Callable[[], Iterable[Row]]) -> list[Row]:
    """Python specialises code to the types that it has met, so one part would slow the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_collect, part).result()


def _collect(part: Callable[[], Iterable[Row]]) -> list[Row]:
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)  # which the peers' workers need
    return list(part())


def _line(row: Row) -> str:
    def target(value: float | None) -> str:
        if value is None:
            return ""
        met = row.ratio <= value if row.cost else row.ratio >= value
        return f"{'≤' if row.cost else '≥'} {value:g}{'' if met else ' (not met)'}"

    cells = row.work, f"**{row.ratio:.2f}x**", target(row.must), target(row.aim), row.detail
    return f"| {' | '.join(cells)} |"


def print_table(parts: Iterable[Callable[[], Iterable[Row]]]) -> list[Row]:
    """Runs each part, and prints its rows as Markdown as soon as they are known."""
    print("| Work | Ratio | Must reach | Aim | Median times |\n|---|---|---|---|---|")
    rows = []
    for part in parts:
        for row in in_fresh_process(part):
            print(_line(row), flush=True)
            rows.append(row)
    return rows

"""Tables and the progress bar. Names are printed as they are, never as markup."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from rich.console import Console
from rich.table import Table
from tqdm import tqdm

from marl_wrappers.arrays.nests import Nest, map_leaves
from marl_wrappers.core.environment import Environment, make_environment_spec
from marl_wrappers.experiments import RunSummary

_UNWRAPPED_WIDTH = 1000


def print_table(title: str, rows: Iterable[Sequence[str]]) -> None:
    """Prints a title, and under it rows that each begin with their label."""
    console = Console(markup=False, emoji=False, highlight=False)
    if console.no_color or not console.is_terminal:  # rich would keep bold, and cut at 80 columns
        width = None if console.is_terminal else _UNWRAPPED_WIDTH
        console = Console(markup=False, emoji=False, color_system=None, width=width)
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(title, style="bold", soft_wrap=True)
    console.print(table)


def print_environment(env: Environment) -> None:
    spec = make_environment_spec(env)
    rows = [("env_type", str(env.env_type)), ("agents", str(len(spec.agents)))]
    print_table(repr(env), rows + [(name, _described(each)) for name, each in spec.extras.items()])
    for name, group in spec.groups.items():
        rows = [
            ("agents", ", ".join(map(str, spec.members[name]))),
            ("observation", _described(group.observations.observation)),
            ("legal_actions", _described(group.observations.legal_actions)),
            ("action", _described(group.actions)),
            ("reward", _described(group.rewards)),
            ("discount", _described(group.discounts)),
        ]
        print_table(f"group {name}", rows)


def _described(specs: Nest) -> str:
    def leaf(spec: Any) -> str:
        text = f"{'str' if spec.dtype == object else spec.dtype} {spec.shape}"
        if hasattr(spec, "num_values"):
            text += f", {np.asarray(spec.num_values).tolist()} values"
        elif hasattr(spec, "minimum"):
            text += f", from {spec.minimum.min():g} to {spec.maximum.max():g}"
        return text

    return str(map_leaves(leaf, specs))


def print_summary(summaries: list[RunSummary], interrupted: bool) -> None:
    for each in summaries:
        cells = {
            "seed" if each.num_runs == 1 else "experiment's seed": each.seed,
            "episodes": each.episodes,
            "steps": each.steps,
            "seconds": f"{each.seconds:.1f}",
            "steps a second": round(each.steps / each.seconds) if each.seconds else None,
            "recent mean return": each.mean_return,
            "evaluation return": each.evaluation_return,
            "best return": each.best_return,
            "lesson": each.lesson,
        }
        rows = [(name, _short(value)) for name, value in cells.items() if value is not None]
        print_table(f"{each.folder}: {each.status}", rows)
    if waiting := summaries[0].num_runs - len(summaries):
        print(f"{waiting} of {summaries[0].num_runs} runs have not had their turn.")
    if interrupted:
        print("Interrupted. Go on with --resume.")


def _short(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


class ProgressBar:
    """Shows all runs as one bar, on a terminal.

    Attributes:
        summaries: The latest.
    """

    def __init__(self, hidden: bool) -> None:
        self.summaries: list[RunSummary] = []
        self._hidden = hidden
        self._bar: tqdm[NoReturn] | None = None
        if not hidden and sys.stderr.isatty():  # a backend may compile for a minute
            print("Starting...", file=sys.stderr)

    def show(self, summaries: list[RunSummary]) -> None:
        known = {each.folder for each in self.summaries}
        self.summaries = summaries
        steps = sum(each.steps for each in summaries)
        if self._bar is None:
            self._bar = tqdm(unit="step", unit_scale=True, disable=self._hidden or None)
        if self._bar.disable:
            return
        # A run first reports what it has resumed from, which must not count for the speed.
        resumed = sum(each.steps for each in summaries if each.folder not in known)
        self._bar.initial += resumed
        self._bar.n += resumed
        self._bar.last_print_n += resumed
        # The total in steps is an estimate if the runs count episodes.
        shares = [each.share_done for each in summaries if each.share_done]
        self._bar.total = round(steps * summaries[0].num_runs / sum(shares)) if shares else None
        returns = [each.mean_return for each in summaries if each.mean_return is not None]
        episodes = sum(each.episodes for each in summaries)
        shown = f", return {np.mean(returns):.4g}" if returns else ""
        self._bar.set_postfix_str(f"{episodes} episodes{shown}", refresh=False)
        self._bar.update(steps - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

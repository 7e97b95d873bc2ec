"""The `collect` command."""

import collections
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from marl_wrappers.cli.arguments import (
    ENV_ARGS,
    INTERRUPTED,
    Debug,
    Env,
    EnvArgs,
    NoColor,
    Quiet,
    Seed,
    Wrappers,
    count,
    option,
    read_keywords,
    read_wrappers,
)

if TYPE_CHECKING:
    from marl_wrappers.batches.sample_batch import SampleBatch

_MOST_AGENTS_SHOWN = 8


def collect(
    env: Env,
    output: Annotated[
        Path, option("A dataset's folder, or a file that ends in .npz.", "PATH", "--output", "-o")
    ],
    steps: Annotated[int, count("Steps, over all environments.")],
    from_run: Annotated[
        Path | None, option("Let this run's executor or learner play.", "RUN")
    ] = None,
    trust: Annotated[bool, option("Run the code that RUN names.", None, "--trust")] = False,
    num_envs: Annotated[int, option("Environments side by side (1).", "N", min=1)] = 1,
    num_workers: Annotated[int, option("Processes that step them (0).", "N", min=0)] = 0,
    seed: Seed = None,
    wrapper: Wrappers = None,
    quiet: Quiet = False,
    no_color: NoColor = False,
    debug: Debug = False,
    env_args: EnvArgs = None,
) -> None:
    """Record random or trained play, in a dataset or as one batch."""
    from tqdm import tqdm

    from marl_wrappers import experiments
    from marl_wrappers.core.interrupts import handled_by

    totals = _Totals()
    interrupted = False
    # With a delay it waits for the first report, which one batch for a file never gives.
    bar = tqdm(
        total=steps, unit="step", unit_scale=True, leave=False, disable=quiet or None, delay=0.1
    )
    try:
        with bar, handled_by(signal.default_int_handler):
            # `kill` becomes Ctrl-C, which waits for a part that is being written.
            signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
            experiments.collect(
                env,
                output,
                steps=steps,
                num_envs=num_envs,
                num_workers=num_workers,
                seed=seed,
                env_args=read_keywords(ENV_ARGS, env_args or ()),
                wrappers=read_wrappers(wrapper or ()),
                from_run=from_run,
                trust=trust,
                on_progress=lambda done: bar.update(done - bar.n),
                on_stored=totals.add,
            )
    except KeyboardInterrupt:
        interrupted = True
    if totals.steps and not quiet:
        totals.print(output)
    raise typer.Exit(INTERRUPTED if interrupted else 0)


class _Totals:
    """What this command has stored."""

    def __init__(self) -> None:
        self.steps = 0
        self.rows = 0
        self.episodes = 0
        self._returns: dict[object, float] = collections.defaultdict(float)

    def add(self, batch: "SampleBatch") -> None:
        self.steps += batch.env_steps
        self.rows += batch.agent_steps
        self.episodes += len(batch.finished_episodes)
        for episode in batch.finished_episodes:
            for agent, earned in episode.returns.items():
                self._returns[agent] += earned

    def print(self, output: Path) -> None:
        from rich.filesize import decimal

        from marl_wrappers.cli.printing import print_table

        rows = [("episodes", str(self.episodes))]
        if self.episodes:
            means = {agent: total / self.episodes for agent, total in self._returns.items()}
            rows.append(("mean return", f"{sum(means.values()) / len(means):.5g}"))
            if 1 < len(means) <= _MOST_AGENTS_SHOWN:  # in a zero-sum game, the mean says nothing
                rows += [(f"return of {agent}", f"{mean:.5g}") for agent, mean in means.items()]
        files = [output] if output.is_file() else [*output.glob("*/part-*"), *output.glob("_*.npz")]
        rows.append(("size on disk", decimal(sum(path.stat().st_size for path in files))))
        print_table(f"Wrote {self.steps} steps ({self.rows} rows) to {output}", rows)

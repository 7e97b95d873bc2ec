"""The entry point, and the short commands.

Each command imports what it needs when it runs, so that `--help` answers at once.
"""

import contextlib
import fnmatch
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from marl_wrappers.arrays.errors import WorkerError, with_notes
from marl_wrappers.cli.arguments import (
    ENV_ARGS,
    Debug,
    Env,
    EnvArgs,
    NoColor,
    Quiet,
    Seed,
    Wrappers,
    option,
    read_keywords,
    read_wrappers,
)
from marl_wrappers.cli.collect import collect
from marl_wrappers.cli.run import run

app = typer.Typer(
    help="Look at, check, record and run multi-agent environments.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    # Without that default, typer imports pydantic to read the absent flag in `run --help`.
    context_settings={"help_option_names": ["--help", "-h"], "default_map": {"help": False}},
)


def main() -> None:
    """Runs the command in `sys.argv`."""
    arguments = sys.argv[1:]
    start = next((n for n, each in enumerate(arguments) if each.split("=")[0] == ENV_ARGS), None)
    if start is not None:
        pairs = arguments[start].split("=", 1)[1:] + arguments[start + 1 :]
        arguments[start:] = [f"{ENV_ARGS}={pair}" for pair in pairs]
    sys.path.append(os.getcwd())  # for module:factory
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    debug = "--debug" in arguments
    if not debug:
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(arguments, prog_name="marl-wrappers")
    except Exception as error:
        if debug:
            raise
        explained = isinstance(error, ValueError | OSError | ImportError)
        # A worker's note is its traceback.
        text = str(error) if isinstance(error, WorkerError) else with_notes(error)
        if not explained:
            text = f"{type(error).__name__}: {text} (--debug shows where)"
        sys.exit(f"Error: {text}")


@app.command("list")
def list_ids(
    pattern: Annotated[
        str, typer.Argument(metavar="[PATTERN]", help="Part of an id, or a pattern with * and ?.")
    ] = "",
    no_color: NoColor = False,
    debug: Debug = False,
) -> None:
    """List the ids of the installed backends."""
    from marl_wrappers.adapters.registry import known_ids
    from marl_wrappers.arrays.errors import suggest

    ids = known_ids()
    found = [each for each in ids if fnmatch.fnmatchcase(each.lower(), f"*{pattern.lower()}*")]
    if not found:
        names = {each.partition(":")[2] for each in ids}
        hint = suggest(pattern, sorted(names)) or " The extra `games` adds the mpe/ ids."
        raise ValueError(f"No id matches {pattern!r}.{hint}")
    typer.echo("\n".join(found))


@app.command()
def inspect(
    env: Env,
    wrapper: Wrappers = None,
    no_color: NoColor = False,
    debug: Debug = False,
    env_args: EnvArgs = None,
) -> None:
    """Show an environment's agents, groups and specs."""
    from marl_wrappers.cli.printing import print_environment
    from marl_wrappers.factory import make

    with make(env, **_options_for_make(env, env_args, wrapper)) as made:
        print_environment(made)


@app.command()
def check(
    env: Env,
    as_json: Annotated[bool, option("Print the report as JSON.", None, "--json")] = False,
    seed: Seed = None,
    max_steps: Annotated[int | None, option("The most moves in one play.", "N", min=1)] = None,
    no_isolate: Annotated[
        bool, option("Check in this process, as a debugger needs.", None, "--no-isolate")
    ] = False,
    hang_timeout: Annotated[
        float | None, option("After so long, a call is a hang (60).", "SECONDS")
    ] = None,
    wrapper: Wrappers = None,
    no_color: NoColor = False,
    debug: Debug = False,
    env_args: EnvArgs = None,
) -> None:
    """Run the conformance checks. Exits with 1 if any fails."""
    from marl_wrappers.factory import Recipe
    from marl_wrappers.testing import check_environment

    if no_isolate and hang_timeout is not None:
        raise ValueError("--hang-timeout needs another process. Leave --no-isolate out.")
    if sys.stderr.isatty():  # a backend that compiles makes it take minutes
        typer.echo(f"Checking {env}...", err=True)
    with contextlib.redirect_stdout(sys.stderr):  # an environment's prints are not the report
        # A recipe, since the checks would take a backend's seed or max_steps for their own.
        recipe = Recipe.of(env, _options_for_make(env, env_args, wrapper))
        own = {"seed": seed, "max_steps": max_steps, "hang_timeout": hang_timeout}
        given: dict[str, Any] = {name: value for name, value in own.items() if value is not None}
        report = check_environment(recipe, isolate=not no_isolate, **given)
    typer.echo(json.dumps(report.to_dict(), indent=2) if as_json else str(report))
    raise typer.Exit(0 if report.passed else 1)


app.command()(collect)
app.command()(run)


@app.command()
def plot(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs.")],
    output: Annotated[
        Path, option("A .png, .svg or .pdf (curves.png).", "FILE", "--output", "-o")
    ] = Path("curves.png"),
    metric: Annotated[str, option("A column (mean_raw_return).", "NAME")] = "mean_raw_return",
    smooth: Annotated[int, option("Episodes in each point's mean (10).", "N", min=1)] = 10,
    aggregate: Annotated[
        Literal["mean", "iqm"],
        option("Over the runs: mean (default), or interquartile mean.", "mean|iqm"),
    ] = "mean",
    quiet: Quiet = False,
    no_color: NoColor = False,
    debug: Debug = False,
) -> None:
    """Draw learning curves, with the spread across runs."""
    from marl_wrappers.experiments import plot_runs

    plot_runs(runs, output, metric=metric, smooth=smooth, aggregate=aggregate)
    if not quiet:
        typer.echo(f"Wrote {output}")


def _options_for_make(env: str, env_args: EnvArgs, wrappers: Wrappers) -> dict[str, Any]:
    from marl_wrappers.experiments.text_arguments import typed_options_for_make

    arguments = read_keywords(ENV_ARGS, env_args or ())
    return typed_options_for_make(env, arguments, read_wrappers(wrappers or ()))

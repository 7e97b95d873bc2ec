"""The `run` command. A flag that is left out is None, so a resumed run keeps its own value."""

from pathlib import Path
from typing import Annotated, Any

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

_NOT_SETTINGS = ("wrapper", "set_", "no_summary", "quiet", "no_color", "debug")


def _switch(help: str, *names: str) -> Any:
    return option(help, None, *names)


def run(
    context: typer.Context,
    env: Env,
    executor: Annotated[
        str | None, option("random (default), q-learning or module:factory.", "NAME")
    ] = None,
    learner: Annotated[
        str | None, option("Train this on a vector, in place of an executor.", "MODULE:FACTORY")
    ] = None,
    set_: Annotated[
        list[str] | None,
        option("An argument of the executor or learner. Repeatable.", "KEY=VALUE", "--set"),
    ] = None,
    wrapper: Wrappers = None,
    info: Annotated[
        list[str] | None, option("Log this entry of info, as info/KEY. Repeatable.", "KEY")
    ] = None,
    num_envs: Annotated[int | None, count("A learner's environments side by side (1).")] = None,
    env_workers: Annotated[int | None, count("Processes that step them (0).", least=0)] = None,
    ray_actors: Annotated[
        int | None, count("Such vectors on the Ray cluster at RAY_ADDRESS.")
    ] = None,
    episodes: Annotated[int | None, count("Episodes in all (100 with no other limit).")] = None,
    steps: Annotated[int | None, count("Steps in all, to an episode's or batch's end.")] = None,
    heatup_steps: Annotated[int | None, count("Random actions first.", least=0)] = None,
    stop_at: Annotated[
        float | None, option("Stop when the smoothed evaluation return gets here.", "RETURN")
    ] = None,
    output_dir: Annotated[Path, option("The folder of all runs (runs).", "DIR")] = Path("runs"),
    run_id: Annotated[str | None, option("This run's folder (named after ENV).", "NAME")] = None,
    resume: Annotated[bool, _switch("Go on with the stored run.", "--resume", "--load")] = False,
    force: Annotated[bool, _switch("Replace the stored run.", "--force")] = False,
    trust: Annotated[
        bool, _switch("Run the code that a stored run or checkpoint names.", "--trust")
    ] = False,
    seed: Seed = None,
    num_runs: Annotated[int | None, count("Independent runs (1).")] = None,
    num_workers: Annotated[int | None, count("Processes that share them (0).", least=0)] = None,
    save_freq: Annotated[int | None, count("Steps between checkpoints.", "STEPS")] = None,
    checkpoint_secs: Annotated[
        float | None, option("Seconds between checkpoints (300).", "SECONDS")
    ] = None,
    keep_checkpoints: Annotated[
        int | None, count("Checkpoints to keep (5). 0 writes none.", least=0)
    ] = None,
    restore: Annotated[
        Path | None, option("Start from another run's checkpoint or folder.", "PATH")
    ] = None,
    evaluate: Annotated[
        bool | None, _switch("No learning, and frozen statistics.", "--evaluate")
    ] = None,
    eval_every: Annotated[
        int | None, count("Evaluate after this many training episodes.", "EPISODES")
    ] = None,
    eval_episodes: Annotated[int | None, count("Episodes in each evaluation (5).")] = None,
    eval_opponent: Annotated[
        str | None, option("Evaluate against random, module:factory or a run's folder.", "WHO")
    ] = None,
    tensorboard: Annotated[bool | None, _switch("Write event files.")] = None,
    dump_gifs: Annotated[bool | None, _switch("Film the first and each best episode.")] = None,
    dump_mp4: Annotated[bool | None, _switch("The same, as MP4.")] = None,
    sampler: Annotated[Path | None, option("Environment arguments to draw.", "FILE")] = None,
    curriculum: Annotated[Path | None, option("Environment arguments by lesson.", "FILE")] = None,
    lesson: Annotated[int | None, count("The first lesson (0).", least=0)] = None,
    no_summary: Annotated[bool, _switch("No closing summary.", "--no-summary")] = False,
    quiet: Quiet = False,
    no_color: NoColor = False,
    debug: Debug = False,
    env_args: EnvArgs = None,
) -> None:
    """Run an experiment in OUTPUT_DIR/RUN_ID."""
    from marl_wrappers.cli.printing import ProgressBar, print_summary
    from marl_wrappers.experiments import run_experiment

    settings = {name: value for name, value in context.params.items() if name not in _NOT_SETTINGS}
    settings.update(
        executor_args=read_keywords("--set", set_ or ()) or None,
        info=info or None,
        wrappers=read_wrappers(wrapper or ()) or None,
        env_args=read_keywords(ENV_ARGS, env_args or ()) or None,
    )
    bar = ProgressBar(hidden=quiet)
    interrupted = False
    try:
        run_experiment(**settings, on_progress=bar.show)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        bar.close()
    if bar.summaries and not (quiet or no_summary):
        print_summary(bar.summaries, interrupted)
    raise typer.Exit(INTERRUPTED if interrupted else 0)

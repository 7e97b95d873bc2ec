"""The two ways into an experiment's folder.

`run_experiment` checks all that can be checked, claims the folder, and plays the runs. `load_run`
opens what one run has saved.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Unpack

from marl_wrappers.arrays.errors import suggest
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.global_generators import globals_kept
from marl_wrappers.core.interrupts import stop_requests
from marl_wrappers.experiments import checkpoints, folder
from marl_wrappers.experiments.executor_run import ExecutorRun
from marl_wrappers.experiments.learner_run import LearnerRun
from marl_wrappers.experiments.progress import RunSummary
from marl_wrappers.experiments.run import Run
from marl_wrappers.experiments.scheduled_environment import ScheduledArgumentsError
from marl_wrappers.experiments.settings import GivenSettings, Settings, names_a_run
from marl_wrappers.experiments.text_arguments import typed_settings
from marl_wrappers.experiments.trust import (
    Code,
    Trust,
    code_in_checkpoint,
    code_in_settings,
    code_in_state,
)
from marl_wrappers.experiments.videos import require_video
from marl_wrappers.experiments.workers import play_in_workers
from marl_wrappers.factory import closed_on_failure
from marl_wrappers.loops.tensorboard import require_tensorboard


def run_experiment(
    env: str,
    *,
    output_dir: str | os.PathLike[str] = "runs",
    run_id: str | None = None,
    resume: bool = False,
    force: bool = False,
    trust: bool = False,
    on_progress: Callable[[list[RunSummary]], object] | None = None,
    **settings: Unpack[GivenSettings],
) -> list[RunSummary]:
    """Plays the runs of an experiment in `output_dir/run_id`, as `marl-wrappers run` does.

    Args:
        env: An id, as for `make`, or `"module:factory"`.
        output_dir: The folder that holds all experiments.
        run_id: The name of this experiment's folder. By default it is made from `env`.
        resume: Goes on with a stored run. Settings that are left out keep their stored values.
        force: Replaces a stored run.
        trust: Lets `resume`, `restore` and `eval_opponent` import, call and unpickle what only
            their files name. It is never stored.
        on_progress: A function that gets the summaries of all runs that have begun. It is called a
            few times a second, and when a run ends.
        **settings: The flags of the command, with underscores, such as `episodes=100` or
            `eval_every=10`. `--set` becomes the dict `executor_args`, also for a `learner`.
            `--env-args` becomes the dict `env_args`, `--info` a list, and `--wrapper` a list such
            as `wrappers=[("FrameStack", {"n": 4})]`. `sampler` and `curriculum` each take a path or
            a dict. A setting of None counts as left out.

    Returns:
        A summary of each run.

    Raises:
        ValueError: A setting is wrong, and no file has been made.
        KeyboardInterrupt: After Ctrl-C, once the runs are saved.
    """
    if not isinstance(env, str):
        raise TypeError(f"A run stores its environment by id or as 'module:factory', not {env!r}.")
    name = re.sub(r"[^\w.-]+", "-", env).strip("-.") if run_id is None else run_id
    home = folder.folder_for(Path(output_dir), name)
    record = folder.read_record(home)
    given = {key: value for key, value in settings.items() if value is not None}
    given["env"] = env
    stored = None
    if record and resume:
        stored = Settings.checked(record["settings"], str(home / folder.SETTINGS))
    chosen = _settle(home, record, stored, given, resume, force)
    trusted = Trust(trust, frozenset(code_in_settings(chosen, given)))
    folders = folder.run_folders(home, chosen.num_runs)
    if stored:
        trusted.check([*code_in_settings(chosen), *_code_to_resume(folders)], home, resuming=True)
    chosen = typed_settings(chosen, given)  # which imports what the settings name
    if stored:
        chosen.check_resumes(stored)
    if chosen.tensorboard:
        require_tensorboard()
    if chosen.dump_gifs or chosen.dump_mp4:
        require_video(chosen.dump_mp4)
    with (
        _naming_config_files(given),
        globals_kept(),
        contextlib.closing(_make_run(chosen, trusted, 0, folders[0])) as first,
    ):
        first.try_out(resuming=stored is not None)
        with stop_requests() as should_stop, folder.locked(home):
            if folder.read_record(home) != record:
                raise ValueError(f"Another process has just written {home}. Try again.")
            if force and record:
                folder.clear(home, record["settings"]["num_runs"])
            folder.write_record(home, chosen, record if resume else None)
            summaries = _play(chosen, trusted, folders, first, on_progress, should_stop)
    if should_stop():
        raise KeyboardInterrupt
    return summaries


def load_run(path: str | os.PathLike[str], *, trust: bool = False) -> tuple[Environment, Any]:
    """Makes a run's environment, and its executor or learner, as at its newest checkpoint.

    It writes nothing.

    Args:
        path: The folder of one run, which holds its `episodes.csv`, or one of its checkpoints.
        trust: Lets the run import, call and unpickle what its files name, such as your own
            executor or learner. Without it, only our own executors and wrappers and plain ids are
            loaded.

    Returns:
        The environment, with its wrappers, running statistics and lesson, and the executor. A
        learner's run gives a vector like the one that it trained in, and the learner.

    Raises:
        ValueError: The run names other code and is not trusted, or its checkpoint is damaged.
    """
    return open_run(path, Trust(trust), "load_run()")[1]


def open_run(
    path: str | os.PathLike[str], trusted: Trust, taker: str
) -> tuple[Settings, tuple[Environment, Any]]:
    """A run's settings, and what `load_run` gives. An error calls the asker `taker`."""
    source = checkpoints.locate(Path(path).resolve(), taker)
    own = source.parent.parent
    numbered = re.fullmatch(r"run-(\d+)", own.name)
    one_of_several = numbered and not (own / folder.SETTINGS).exists()
    home = own.parent if one_of_several else own
    if not (home / folder.SETTINGS).exists() or not (record := folder.read_record(home)):
        raise ValueError(
            f"{home} has no {folder.SETTINGS}, which says how to make the environment of {source}. "
            "Put the checkpoint back into its run's folder."
        )
    settings = Settings.checked(record["settings"], str(home / folder.SETTINGS))
    checkpoint = checkpoints.load(source)
    pickled = code_in_state(checkpoint.executor_form, checkpoint.executor)
    # No opponent is made.
    named = code_in_settings(settings, Settings.model_fields.keys() - {"eval_opponent"})
    trusted.check([*named, *pickled], home)
    with globals_kept():
        index = int(numbered[1]) if numbered and one_of_several else 0
        run = _make_run(settings, trusted, index, own)
        with closed_on_failure(run):
            return settings, run.as_saved(checkpoint)


def _make_run(settings: Settings, trust: Trust, index: int, path: Path) -> Run:
    kind = LearnerRun if settings.role == "learner" else ExecutorRun
    return kind(settings, index, path, trust)


@contextlib.contextmanager
def _naming_config_files(given: Mapping[str, object]) -> Iterator[None]:
    """The settings hold only the content of these files, so a run cannot name them itself."""
    try:
        yield
    except ScheduledArgumentsError as error:
        sources = [given.get("sampler"), given.get("curriculum")]
        paths = [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]
        place = " or ".join(paths) or "the sampler or curriculum"
        raise ValueError(f"In {place}: {error}") from error


def _settle(
    home: Path,
    record: dict[str, Any] | None,
    stored: Settings | None,
    given: dict[str, Any],
    resume: bool,
    force: bool,
) -> Settings:
    if resume and force:
        raise ValueError("--resume keeps a run and --force replaces it. Choose one.")
    if resume and not home.exists():
        others = [path.parent.name for path in home.parent.glob(f"*/{folder.SETTINGS}")]
        raise ValueError(
            f"There is no run in {home} to resume.{suggest(home.name, others)} "
            "To start it, leave out --resume."
        )
    opponent: Any = given.get("eval_opponent")
    if is_run := names_a_run(opponent):
        given = given | {"eval_opponent": str(Path(opponent).resolve())}
    if stored:
        return stored.resumed(given)
    if record and not force:
        raise ValueError(
            f"The run {home} exists already. Go on with --resume, replace it with --force, or "
            "choose another --run-id."
        )
    if "restore" in given:
        given = given | {"restore": _checkpoint_outside(home, given["restore"], "--restore")}
    if is_run:
        if not Path(opponent).exists():
            raise ValueError(
                f"There is no checkpoint at {opponent}. Give --eval-opponent random, "
                "module:factory, a checkpoint, or the folder of one run."
            )
        given = given | {"eval_opponent": _checkpoint_outside(home, opponent, "--eval-opponent")}
    return Settings.new(given)


def _code_to_resume(folders: list[Path]) -> Iterator[Code]:
    """So that one error lists it all before anything is written. Each run checks its own again."""
    if paths := checkpoints.newest_first(folders[0] / checkpoints.CHECKPOINTS):
        yield from code_in_checkpoint(checkpoints.newest_whole(paths)[1])


def _checkpoint_outside(home: Path, path: str | os.PathLike[str], taker: str) -> str:
    source = checkpoints.locate(Path(path).resolve(), taker)
    if source.is_relative_to(home.resolve()):
        raise ValueError(f"--force would delete {source}. Use it under another --run-id.")
    return str(source)


def _play(
    settings: Settings,
    trust: Trust,
    folders: list[Path],
    first: Run,
    on_progress: Callable[[list[RunSummary]], object] | None,
    should_stop: Callable[[], bool],
) -> list[RunSummary]:
    latest: dict[Path, RunSummary | None] = dict.fromkeys(folders)

    def report(summary: RunSummary) -> None:
        latest[summary.folder] = summary
        if on_progress:
            on_progress([each for each in latest.values() if each])

    make_run = functools.partial(_make_run, settings, trust)
    if min(settings.num_workers, settings.num_runs) > 1:
        first.close()
        play_in_workers(make_run, settings.num_workers, folders, report, should_stop)
    else:
        for index, path in enumerate(folders):
            with contextlib.closing(make_run(index, path) if index else first) as run:
                run.play(report, should_stop)
            if should_stop():
                break
    return [each for each in latest.values() if each]

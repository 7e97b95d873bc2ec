"""What the run of an executor and that of a learner share: rows, checkpoints and resuming.

A run goes on in rounds, each of which is an episode or a batch. Each round is seeded from the run's
seed and its counters, and checkpoints fall between rounds. So a run resumes by cutting its files
back to a checkpoint and playing on.
"""

import abc
import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from marl_wrappers.arrays.archives import sync
from marl_wrappers.arrays.nests import take
from marl_wrappers.core.environment import Environment, frozen, stack_of
from marl_wrappers.core.global_generators import seed_globals
from marl_wrappers.core.infos import checked_keys, info_columns
from marl_wrappers.core.seeding import DerivedSeed, derive_seed
from marl_wrappers.experiments import checkpoints
from marl_wrappers.experiments.episodes_file import EPISODES, EventLog, cut_back, read_rows
from marl_wrappers.experiments.folder import locked
from marl_wrappers.experiments.no_effect import (
    refuse_declared_constant_sum,
    warn_of_no_effect,
    watch_for_zero_sum,
)
from marl_wrappers.experiments.opponent import SEAT, Opponent, check_opponent_fits
from marl_wrappers.experiments.player import Player
from marl_wrappers.experiments.progress import Progress, RunSummary
from marl_wrappers.experiments.restoring import (
    check_fit,
    refuse_overruled_arguments,
    settings_to_store,
)
from marl_wrappers.experiments.schedules import Lesson
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.experiments.trust import Trust
from marl_wrappers.experiments.videos import set_later_videos_aside
from marl_wrappers.experiments.writing import writing
from marl_wrappers.factory import closed_on_failure
from marl_wrappers.loops.executor import Phase
from marl_wrappers.loops.infos import EPISODES_TO_WATCH, InfoObserver
from marl_wrappers.loops.loggers import CSVLogger, RowFormat, append_cells
from marl_wrappers.loops.loop import Observer, make_loop, raw_returns_of
from marl_wrappers.loops.specs import specs_as_text

Reporter = Callable[[RunSummary], None]
Result = dict[str, Any]
"""An episode's result, with the entries of a loop's."""
# Stored runs depend on these numbers.
ENVIRONMENT, _EXECUTOR, _EPISODES, _EVALUATIONS, _OPPONENT, BATCHES = range(6)
_REPORT_SECONDS = 0.1


class Run(abc.ABC):
    """Builds the environment and the executor or learner. Nothing is written before `play`."""

    def __init__(self, settings: Settings, index: int, folder: Path, trust: Trust) -> None:
        self._settings = settings
        self._trust = trust
        self._folder = folder
        self._index = index
        self._seed = derive_seed(settings.seed, index)
        self._progress = Progress(lesson=Lesson(number=settings.lesson or 0))
        self._saved: tuple[int, int] | None = None
        """The rows and the steps of the newest checkpoint."""
        self._opponent: Opponent | None = None
        self._info_keys = checked_keys(settings.info)
        self._opened = contextlib.ExitStack()
        with closed_on_failure(self):
            self._env, self._player = self._build()
        self._infos = InfoObserver(self._info_keys)

    @abc.abstractmethod
    def _build(self) -> tuple[Environment, Player]:
        """The environment that holds the statistics of training, and who learns in it."""

    @abc.abstractmethod
    def _single_env(self) -> Environment:
        """The one in which `_play_episode` plays."""

    @abc.abstractmethod
    def _play_round(self, phase: Phase) -> None:
        """Plays an episode or a batch, and calls `_record`."""

    def _make_player(self, env: Environment) -> Player:
        settings = self._settings
        seed_globals(derive_seed(self._seed, _EXECUTOR, 0))
        seed = derive_seed(self._seed, _EXECUTOR, 1)
        return Player(settings.role, settings.player, settings.executor_args, env, seed)

    def close(self) -> None:
        self._opened.close()

    def try_out(self, resuming: bool) -> None:
        """Raises and warns now, once for all runs and before anything is written."""
        settings = self._settings
        env = self._env
        refuse_declared_constant_sum(settings, self._single_env)
        warn_of_no_effect(settings)
        if settings.eval_opponent is not None and not resuming:
            check_opponent_fits(settings, env, self._trust)
            self._opponent = self._make_opponent(None)
        if settings.restore and not resuming:
            path = Path(settings.restore)
            checkpoint = checkpoints.load(path)
            check_fit(settings, env, checkpoint, path, self._trust)
            refuse_overruled_arguments(settings, checkpoint, path)
            self._restore(checkpoint, path)
        if settings.keep_checkpoints:
            self._checkpoint()  # refuses an executor that cannot be saved

    def as_saved(self, checkpoint: checkpoints.Checkpoint) -> tuple[Environment, Any]:
        """The environment and the executor as they were at a checkpoint of this run."""
        self._load(checkpoint, self._folder, keep_random=False)
        return self._env, self._player.own

    def play(self, report: Reporter, should_stop: Callable[[], bool]) -> None:
        """Goes on from the folder's newest checkpoint, until the run is over or asked to stop."""
        with contextlib.ExitStack() as contexts:
            if self._settings.num_runs > 1:  # a killed parent's worker may take a moment to go
                contexts.enter_context(locked(self._folder))
            self._rewind()
            path = self._folder / EPISODES
            self._row_format = RowFormat()
            self._table = CSVLogger(path)
            self._events = None
            if self._settings.tensorboard:
                self._events = EventLog(self._folder, read_rows(path) if path.exists() else ())
                contexts.callback(self._events.close)
            contexts.callback(lambda: report(self._progress.summary(self._settings, self._folder)))
            is_new = not self._progress.rows
            self._infos.watch.unsure &= self._progress.rows < EPISODES_TO_WATCH
            self._play_rounds(report, should_stop)
            self._save()
            if is_new and not should_stop():  # the run may have been too short for the usual check
                self._infos.watch.check()

    def _play_rounds(self, report: Reporter, should_stop: Callable[[], bool]) -> None:
        settings = self._settings
        progress = self._progress
        saved_at = time.monotonic()
        reported_at = -float("inf")
        self._began = saved_at - progress.seconds
        while progress.status(settings) == "unfinished" and not should_stop():
            if time.monotonic() - reported_at >= _REPORT_SECONDS:
                report(progress.summary(settings, self._folder))
                reported_at = time.monotonic()
            before = progress.steps
            every = settings.save_freq
            self._play_round(progress.next_phase(settings))
            due = every and progress.steps // every > before // every
            if due or time.monotonic() - saved_at >= settings.checkpoint_secs:
                self._save()
                saved_at = time.monotonic()

    def _seeds_of_next_episode(self) -> list[int]:
        """For the environment, the global generators, and the random play of each side."""
        progress = self._progress
        # Periodic evaluations have seeds of their own, so they leave training as it would be.
        episode = (
            (_EVALUATIONS, progress.rows - progress.episodes)
            if progress.evaluations_due
            else (_EPISODES, progress.episodes)
        )
        return [derive_seed(self._seed, *episode, n) for n in range(4)]

    def _seed_env(self, env: Environment, seed: int, is_first: bool) -> None:
        if stack_of(env).layout.reseeds:
            env.seed(DerivedSeed(seed))
        elif is_first:  # given again, it would repeat the first episodes
            env.seed(self._settings.seed + self._index * (env.num_envs or 1))

    def _play_episode(
        self, phase: Phase, is_first: bool, observers: Iterable[Observer] = ()
    ) -> Result:
        """Plays one episode in a loop. `is_first` says that its environment has had no seed yet."""
        progress = self._progress
        env = self._single_env()
        for_env, for_globals, for_executor, for_opponent = self._seeds_of_next_episode()
        self._seed_env(env, for_env, is_first)
        seed_globals(for_globals)
        executor = self._player.for_episode(env, phase, for_executor)
        observers = [*observers, self._infos] if self._info_keys else observers
        with frozen(env) if phase == "eval" else contextlib.nullcontext():
            if self._opponent and phase == "eval":
                seat = progress.next_seat()
                result = self._opponent.play(executor, seat, for_opponent, observers)
                if self._info_keys:  # like the returns, they are those of the executor's seat
                    means = take(self._infos.latest, [seat]).means().tolist()
                    result |= info_columns(self._info_keys, means)
                return result
            loop = make_loop(env, executor, observers=observers)
            result = loop.run_episode()
        watch_for_zero_sum(self._settings, progress, raw_returns_of(loop).values())
        return result

    def _record(
        self,
        phase: Phase,
        steps: int,
        results: Sequence[Result],
        columns: Mapping[str, object],
        learned: Mapping[str, object],
    ) -> None:
        """Counts a round, and writes a row for each episode that has ended in it.

        Args:
            columns: More of our own, for each of the rows.
            learned: Those that the user's code has named, besides its `get_metrics()`.
        """
        settings = self._settings
        progress = self._progress
        trained = progress.training_episodes
        progress.count_steps(steps)
        progress.seconds = time.monotonic() - self._began
        metrics = {**learned, **self._player.metrics()} if results else {}
        rows = []
        for result in results:
            progress.count_episode(settings, phase, result["mean_raw_return"])
            row = {"phase": phase, **result}
            if self._opponent:
                row.setdefault(SEAT, "")
            row.update(episodes=progress.episodes, steps=progress.steps, wall_time=progress.seconds)
            row.update(columns)
            for name, value in metrics.items():
                row[f"{settings.role}/{name}" if name in row else name] = value
            rows.append(self._row_format.cells(row))  # so that the events mirror the table
        progress.plan_evaluation(settings, trained)
        if rows:
            with writing(self._folder / EPISODES):
                append_cells(self._table, rows)
        if self._events:
            for cells in rows:
                self._events.write(cells)

    def _save(self) -> None:
        progress = self._progress
        keep = self._settings.keep_checkpoints
        if self._saved == (progress.rows, progress.steps) or not keep:
            return
        if progress.rows:
            sync(self._folder / EPISODES)  # a checkpoint must never be ahead of the rows
        checkpoints.save(self._checkpoint(), self._folder, keep)
        self._saved = progress.rows, progress.steps

    def _checkpoint(self) -> checkpoints.Checkpoint:
        form, arrays = self._player.export()
        checkpoint = checkpoints.Checkpoint(
            progress=self._progress,
            role=self._player.role,
            executor_name=self._player.name,
            executor_form=form,
            executor=arrays,
            statistics=self._env.state_dict(),
            settings=settings_to_store(self._settings),
            specs=specs_as_text(self._env),
        )
        return self._opponent.added_to(checkpoint) if self._opponent else checkpoint

    def _rewind(self) -> None:
        checkpoint = checkpoints.to_resume_from(self._folder)
        if self._settings.eval_opponent is not None:
            self._opponent = self._make_opponent(checkpoint)
        if checkpoint:
            self._load(checkpoint, self._folder, keep_random=False)
            self._progress = checkpoint.progress
            self._saved = checkpoint.progress.rows, checkpoint.progress.steps
        elif self._settings.restore:
            path = Path(self._settings.restore)
            self._restore(checkpoints.load(path), path)
            self._save()  # from here on the run does not need the other one's file
        elif self._opponent:
            self._save()  # likewise
        if self._opponent:
            self._progress.seats = len(self._env.possible_agents)
        cut_back(self._folder / EPISODES, self._progress)
        set_later_videos_aside(self._folder, self._progress.rows)

    def _make_opponent(self, saved: checkpoints.Checkpoint | None) -> Opponent:
        env = self._single_env()
        seed_globals(derive_seed(self._seed, _OPPONENT, 0))
        seed = derive_seed(self._seed, _OPPONENT, 1)
        return Opponent(self._settings, env, self._player, seed, saved, self._trust)

    def _restore(self, checkpoint: checkpoints.Checkpoint, path: Path) -> None:
        settings = self._settings
        self._load(checkpoint, path, keep_random=True)
        if settings.curriculum and settings.lesson is None:
            last = settings.curriculum.num_lessons - 1
            self._progress.lesson = Lesson(number=min(checkpoint.progress.lesson.number, last))

    def _load(self, checkpoint: checkpoints.Checkpoint, source: Path, keep_random: bool) -> None:
        self._player.load(checkpoint, source, self._trust, keep_random)
        self._env.load_state_dict(checkpoint.statistics)

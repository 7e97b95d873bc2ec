"""One run, played episode by episode.

Each episode is seeded from the run's seed and its own number, and checkpoints fall between
episodes. So a run resumes by cutting its files back to a checkpoint and playing on.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from marl_wrappers.arrays.archives import sync
from marl_wrappers.core.environment import Environment, frozen, stack_of
from marl_wrappers.core.seeding import DerivedSeed, derive_seed
from marl_wrappers.experiments import checkpoints
from marl_wrappers.experiments.checkpointed_executor import CheckpointedExecutor
from marl_wrappers.experiments.episodes_file import EPISODES, EventLog, cut_back, read_rows
from marl_wrappers.experiments.folder import locked
from marl_wrappers.experiments.no_effect import (
    refuse_declared_constant_sum,
    warn_of_no_effect,
    watch_for_zero_sum,
)
from marl_wrappers.experiments.opponent import SEAT, Opponent, check_opponent_fits
from marl_wrappers.experiments.progress import Progress, RunSummary
from marl_wrappers.experiments.restoring import (
    check_fit,
    refuse_overruled_arguments,
    settings_to_store,
)
from marl_wrappers.experiments.scheduled_environment import ScheduledEnvironment, seed_globals
from marl_wrappers.experiments.schedules import Lesson
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.experiments.trust import Trust
from marl_wrappers.experiments.videos import VideoRecorder, set_later_videos_aside
from marl_wrappers.experiments.writing import writing
from marl_wrappers.loops.loggers import CSVLogger, RowFormat
from marl_wrappers.loops.loop import make_loop, raw_returns_of
from marl_wrappers.loops.specs import specs_as_text

Reporter = Callable[[RunSummary], None]
# Stored runs depend on these numbers.
_ENVIRONMENT, _EXECUTOR, _EPISODES, _EVALUATIONS, _OPPONENT = range(5)
_REPORT_SECONDS = 0.1


class Run:
    """Builds the environment and the executor. Nothing is written before `play`."""

    def __init__(self, settings: Settings, index: int, folder: Path, trust: Trust) -> None:
        self._settings = settings
        self._trust = trust
        self._folder = folder
        self._index = index
        self._seed = derive_seed(settings.seed, index)
        self._scheduled = ScheduledEnvironment(settings, derive_seed(self._seed, _ENVIRONMENT))
        try:
            seed_globals(derive_seed(self._seed, _EXECUTOR, 0))
            seed = derive_seed(self._seed, _EXECUTOR, 1)
            self._executor = CheckpointedExecutor(
                settings.executor, settings.executor_args, self._scheduled.env, seed
            )
        except BaseException:
            self.close()
            raise
        self._progress = Progress(lesson=Lesson(number=settings.lesson or 0))
        self._saved_rows: int | None = None
        self._opponent: Opponent | None = None

    def close(self) -> None:
        self._scheduled.env.close()

    def try_out(self, resuming: bool) -> None:
        """Raises and warns now, once for all runs and before anything is written."""
        settings = self._settings
        env = self._scheduled.env
        refuse_declared_constant_sum(settings, env)
        self._scheduled.try_out()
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
        self._scheduled.move_to(checkpoint.progress.lesson.number, checkpoint.progress.steps)
        return self._scheduled.env, self._executor.executor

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
            self._play_episodes(report, should_stop)
            self._save()

    def _play_episodes(self, report: Reporter, should_stop: Callable[[], bool]) -> None:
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
            self._play_episode()
            due = every and progress.steps // every > before // every
            if due or time.monotonic() - saved_at >= settings.checkpoint_secs:
                self._save()
                saved_at = time.monotonic()

    def _play_episode(self) -> None:
        settings = self._settings
        progress = self._progress
        phase = progress.next_phase(settings)
        lesson = progress.lesson
        self._scheduled.move_to(lesson.number, progress.steps)
        # Periodic evaluations have seeds of their own, so they leave training as it would be.
        episode = (
            (_EVALUATIONS, progress.rows - progress.episodes)
            if progress.evaluations_due
            else (_EPISODES, progress.episodes)
        )
        for_env, for_globals, for_heatup = (derive_seed(self._seed, *episode, n) for n in range(3))
        if stack_of(self._scheduled.env).layout.reseeds:
            self._scheduled.env.seed(DerivedSeed(for_env))
        elif not progress.rows:  # given again, it would repeat the first episodes
            self._scheduled.env.seed(settings.seed + self._index)
        seed_globals(for_globals)
        executor = self._executor.for_episode(phase, for_heatup)
        with contextlib.ExitStack() as contexts:
            if phase == "eval":
                contexts.enter_context(frozen(self._scheduled.env))
            recorders = []
            if (settings.dump_gifs or settings.dump_mp4) and progress.is_scored(settings):
                recorders.append(
                    contexts.enter_context(contextlib.closing(VideoRecorder(self._folder)))
                )
            if self._opponent and phase == "eval":
                result = self._opponent.play(executor, progress.next_seat(), recorders)
            else:
                loop = make_loop(self._scheduled.env, executor, observers=recorders)
                result = loop.run_episode()
                watch_for_zero_sum(settings, progress, raw_returns_of(loop).values())
                result |= {SEAT: ""} if self._opponent else {}
            episode_return = result["mean_raw_return"]
            if recorders and progress.is_best(episode_return):
                recorders[0].save(progress.rows + 1, settings.dump_gifs, settings.dump_mp4)
        progress.count(settings, result["episode_length"], episode_return)
        progress.seconds = time.monotonic() - self._began
        self._log({"phase": phase, **result})
        if settings.curriculum and phase == "train":
            share = progress.share_done(settings) or 0
            next_lesson = settings.curriculum.after_episode(lesson, episode_return, share)
            if not progress.zero_sum_episodes or settings.curriculum.measure == "progress":
                progress.lesson = next_lesson

    def _log(self, row: dict[str, object]) -> None:
        progress = self._progress
        row.update(episodes=progress.episodes, steps=progress.steps, wall_time=progress.seconds)
        if self._settings.curriculum:
            row["lesson"] = progress.lesson.number
        row.update((f"env/{name}", value) for name, value in self._scheduled.arguments.items())
        for name, value in self._executor.metrics().items():
            row[f"executor/{name}" if name in row else name] = value
        cells = self._row_format.cells(row)  # so that the events mirror the table
        with writing(self._folder / EPISODES):
            self._table.write(cells)
        if self._events:
            self._events.write(cells)

    def _save(self) -> None:
        rows = self._progress.rows
        keep = self._settings.keep_checkpoints
        if self._saved_rows == rows or not keep:
            return
        if rows:
            sync(self._folder / EPISODES)  # a checkpoint must never be ahead of the rows
        checkpoints.save(self._checkpoint(), self._folder, keep)
        self._saved_rows = rows

    def _checkpoint(self) -> checkpoints.Checkpoint:
        env = self._scheduled.env
        form, arrays = self._executor.export()
        checkpoint = checkpoints.Checkpoint(
            progress=self._progress,
            executor_name=self._executor.name,
            executor_form=form,
            executor=arrays,
            statistics=env.state_dict(),
            settings=settings_to_store(self._settings),
            specs=specs_as_text(env),
        )
        return self._opponent.added_to(checkpoint) if self._opponent else checkpoint

    def _rewind(self) -> None:
        checkpoint = checkpoints.to_resume_from(self._folder)
        if self._settings.eval_opponent is not None:
            self._opponent = self._make_opponent(checkpoint)
        if checkpoint:
            self._load(checkpoint, self._folder, keep_random=False)
            self._progress = checkpoint.progress
            self._saved_rows = checkpoint.progress.rows
        elif self._settings.restore:
            path = Path(self._settings.restore)
            self._restore(checkpoints.load(path), path)
            self._save()  # from here on the run does not need the other one's file
        elif self._opponent:
            self._save()  # likewise
        if self._opponent:
            self._progress.seats = len(self._scheduled.env.possible_agents)
        cut_back(self._folder / EPISODES, self._progress)
        set_later_videos_aside(self._folder, self._progress.rows)

    def _make_opponent(self, saved: checkpoints.Checkpoint | None) -> Opponent:
        seed_globals(derive_seed(self._seed, _OPPONENT, 0))
        seed = derive_seed(self._seed, _OPPONENT, 1)
        return Opponent(self._settings, self._scheduled.env, seed, saved, self._trust)

    def _restore(self, checkpoint: checkpoints.Checkpoint, path: Path) -> None:
        settings = self._settings
        self._load(checkpoint, path, keep_random=True)
        if settings.curriculum and settings.lesson is None:
            last = settings.curriculum.num_lessons - 1
            self._progress.lesson = Lesson(number=min(checkpoint.progress.lesson.number, last))

    def _load(self, checkpoint: checkpoints.Checkpoint, source: Path, keep_random: bool) -> None:
        self._executor.load(checkpoint, source, self._trust, keep_random)
        self._scheduled.env.load_state_dict(checkpoint.statistics)

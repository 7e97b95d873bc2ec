"""The run of an executor, which plays one environment episode by episode."""

import contextlib
from typing import Any

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.experiments.checkpoints import Checkpoint
from marl_wrappers.experiments.learners import has_policies
from marl_wrappers.experiments.player import Player
from marl_wrappers.experiments.run import ENVIRONMENT, Run
from marl_wrappers.experiments.scheduled_environment import ScheduledEnvironment
from marl_wrappers.experiments.videos import VideoRecorder
from marl_wrappers.loops.executor import Phase, complete, is_executor


class ExecutorRun(Run):
    """Each episode is a round with its own seeds, so a resumed run repeats exactly."""

    def _build(self) -> tuple[Environment, Player]:
        self._scheduled = ScheduledEnvironment(self._settings, derive_seed(self._seed, ENVIRONMENT))
        env = self._opened.enter_context(self._scheduled.env)
        made = self._make_player(env)
        if has_policies(made.own) and not is_executor(made.own):
            raise ValueError(
                f"{made.name} has policies, and no select_action(). Give it with --learner."
            )
        complete(made.own)  # refuses anything that cannot act
        return env, made

    def _single_env(self) -> Environment:
        return self._env

    def try_out(self, resuming: bool) -> None:
        self._scheduled.try_out()
        super().try_out(resuming)

    def as_saved(self, checkpoint: Checkpoint) -> tuple[Environment, Any]:
        saved = super().as_saved(checkpoint)
        self._scheduled.move_to(checkpoint.progress.lesson.number, checkpoint.progress.steps)
        return saved

    def _play_round(self, phase: Phase) -> None:
        settings = self._settings
        progress = self._progress
        lesson = progress.lesson
        self._scheduled.move_to(lesson.number, progress.steps)
        with contextlib.ExitStack() as contexts:
            recorders = []
            if (settings.dump_gifs or settings.dump_mp4) and progress.is_scored(settings, phase):
                recorders.append(
                    contexts.enter_context(contextlib.closing(VideoRecorder(self._folder)))
                )
            result = self._play_episode(phase, not progress.rows, recorders)
            episode_return = result["mean_raw_return"]
            if recorders and progress.is_best(episode_return):
                recorders[0].save(progress.rows + 1, settings.dump_gifs, settings.dump_mp4)
        columns: dict[str, object] = {"lesson": lesson.number} if settings.curriculum else {}
        columns.update((f"env/{name}", value) for name, value in self._scheduled.arguments.items())
        self._record(phase, result["episode_length"], [result], columns, learned={})
        if settings.curriculum and phase == "train":
            share = progress.share_done(settings) or 0
            next_lesson = settings.curriculum.after_episode(lesson, episode_return, share)
            if not progress.zero_sum_episodes or settings.curriculum.measure == "progress":
                progress.lesson = next_lesson

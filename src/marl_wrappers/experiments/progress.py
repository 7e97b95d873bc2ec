"""How far a run has come: the counters that a checkpoint stores, and their summary."""

import dataclasses
import math
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, Field

from marl_wrappers.experiments.schedules import Lesson
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.loops.executor import Phase

RunStatus = Literal["unfinished", "finished", "reached stop-at"]
_RECENT_EPISODES = 100
_SMOOTHED_EVALUATIONS = 10


@dataclasses.dataclass(frozen=True)
class RunSummary:
    """The progress and the results of one run.

    Each return here is a `mean_raw_return`, and is None until the run has one. With an
    `eval_opponent`, all returns come from the episodes against that opponent.

    Attributes:
        folder: Holds the run's `episodes.csv` and `checkpoints`.
        seed: The seed of the experiment, given or drawn at random. Each run derives its own.
        status: `"unfinished"`, `"finished"` or `"reached stop-at"`.
        episodes: The number of episodes so far, without those of periodic evaluations.
        steps: The number of steps in those episodes. For a learner, those of all its batches.
        share_done: From 0 to 1, or None if the run has no total.
        seconds: The time spent so far.
        mean_return: The mean return of the last 100 of those episodes.
        evaluation_return: The smoothed evaluation return, which `stop_at` watches.
        best_return: The highest return of any episode.
        lesson: The current lesson, or None without a curriculum.
        num_runs: How many runs the experiment has, with those that have not begun.
    """

    folder: Path
    seed: int
    status: RunStatus
    episodes: int
    steps: int
    share_done: float | None
    seconds: float
    mean_return: float | None
    evaluation_return: float | None
    best_return: float | None
    lesson: int | None
    num_runs: int = 1


class Progress(BaseModel):
    """The counters. Each episode's seed follows from them, so they are also the random state."""

    rows: int = 0
    episodes: int = 0
    steps: int = 0
    steps_since_row: int = 0
    """Those of a learner's batches in which no episode has ended."""
    training_episodes: int = 0
    evaluations_due: int = 0
    seconds: float = 0
    recent_returns: list[float] = []
    evaluation_returns: list[float] = []
    best_return: float | None = None
    lesson: Lesson = Lesson()
    zero_sum_episodes: int | None = 0
    """How many episodes had returns that cancelled out. None once those of one did not."""
    seats: int = Field(default=1, exclude=True)
    """How many the executor takes in turn against an opponent. It follows from the settings."""

    def next_phase(self, settings: Settings) -> Phase:
        if settings.evaluate or self.evaluations_due:
            return "eval"
        return "heatup" if self.steps < settings.heatup_steps else "train"

    def is_scored(self, settings: Settings, phase: Phase) -> bool:
        """Whether the return of an episode in this phase can be the best."""
        return settings.eval_opponent is None or phase == "eval"

    def next_seat(self) -> int:
        """The executor's, if the next episode is against an opponent."""
        return (self.rows - self.episodes if self.evaluations_due else self.episodes) % self.seats

    def is_best(self, episode_return: float) -> bool:
        return self.best_return is None or episode_return > self.best_return

    def count_steps(self, steps: int) -> None:
        """Takes in the steps of an episode or a batch, before its episodes are counted."""
        if not self.evaluations_due:
            self.steps += steps
            self.steps_since_row += steps

    def count_episode(self, settings: Settings, phase: Phase, episode_return: float) -> None:
        scored = self.is_scored(settings, phase)
        self.rows += 1
        self.steps_since_row = 0
        if scored and self.is_best(episode_return):
            self.best_return = episode_return
        if scored and (settings.eval_opponent or not self.evaluations_due):
            self.recent_returns.append(episode_return)
            del self.recent_returns[:-_RECENT_EPISODES]
        if phase == "eval":
            self.evaluation_returns.append(episode_return)
            del self.evaluation_returns[: -self._window(settings)]
        if self.evaluations_due:
            self.evaluations_due -= 1
            return
        self.episodes += 1
        if phase == "train":
            self.training_episodes += 1

    def plan_evaluation(self, settings: Settings, trained_before: int) -> None:
        """A batch may pass several multiples of `eval_every`. One evaluation follows it."""
        every = settings.eval_every
        if every and self.training_episodes // every > trained_before // every:
            self.evaluations_due = settings.eval_episodes

    def share_done(self, settings: Settings) -> float | None:
        pairs = (self.episodes, settings.episodes), (self.steps, settings.steps)
        return max((min(done / total, 1) for done, total in pairs if total), default=None)

    def status(self, settings: Settings) -> RunStatus:
        if self.evaluations_due:
            return "unfinished"
        returns = self.evaluation_returns
        goal = settings.stop_at
        in_doubt = self.zero_sum_episodes and settings.eval_opponent is None
        measured = len(returns) == self._window(settings) and not in_doubt
        if goal is not None and measured and fmean(returns) >= goal:
            return "reached stop-at"
        return "finished" if self.share_done(settings) == 1 else "unfinished"

    def summary(self, settings: Settings, folder: Path) -> RunSummary:
        return RunSummary(
            folder=folder,
            seed=settings.seed,
            status=self.status(settings),
            episodes=self.episodes,
            steps=self.steps,
            share_done=self.share_done(settings),
            seconds=self.seconds,
            mean_return=fmean(self.recent_returns) if self.recent_returns else None,
            evaluation_return=fmean(self.evaluation_returns) if self.evaluation_returns else None,
            best_return=self.best_return,
            lesson=self.lesson.number if settings.curriculum else None,
            num_runs=settings.num_runs,
        )

    def _window(self, settings: Settings) -> int:
        """Whole rounds of the seats, so that each weighs the same."""
        least = max(_SMOOTHED_EVALUATIONS, settings.eval_episodes)
        return math.ceil(least / self.seats) * self.seats

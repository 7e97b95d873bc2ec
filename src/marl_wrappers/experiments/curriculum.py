"""Environment arguments that advance, lesson by lesson."""

from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from marl_wrappers.experiments.validation import Config, Value

_KEPT_BY_SMOOTHING = 0.25


class Lesson(BaseModel):
    """Where a run stands in its curriculum."""

    number: int = 0
    episodes: int = 0
    returns: list[float] = []
    smoothed: float | None = None


class Curriculum(Config):
    measure: Literal["return", "reward", "progress"]
    thresholds: list[float]
    parameters: Annotated[dict[str, list[Value]], Field(min_length=1)]
    min_lesson_length: NonNegativeInt = 1
    signal_smoothing: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, values in self.parameters.items():
            if len(values) != self.num_lessons:
                raise ValueError(
                    f"{len(self.thresholds)} thresholds make {self.num_lessons} lessons, but "
                    f"{name!r} has {len(values)} values. Give it one for each lesson."
                )
        if self.measure == "progress" and not all(0 <= each <= 1 for each in self.thresholds):
            raise ValueError("thresholds of progress are shares of the run, from 0 to 1")
        return self

    @property
    def num_lessons(self) -> int:
        return len(self.thresholds) + 1

    def arguments(self, lesson: int) -> dict[str, Any]:
        return {name: self.parameters[name][lesson] for name in sorted(self.parameters)}

    def after_episode(self, lesson: Lesson, episode_return: float, progress: float) -> Lesson:
        """Counts a training episode, and returns the lesson of the next one."""
        if lesson.number == len(self.thresholds):
            return lesson
        lesson.episodes += 1
        lesson.returns.append(episode_return)
        del lesson.returns[: -max(self.min_lesson_length, 1)]
        measured = progress
        if self.measure != "progress":
            measured = fmean(lesson.returns)
            if self.signal_smoothing and lesson.smoothed is not None:
                measured += _KEPT_BY_SMOOTHING * (lesson.smoothed - measured)
            lesson.smoothed = measured
        if lesson.episodes >= self.min_lesson_length and measured >= self.thresholds[lesson.number]:
            return Lesson(number=lesson.number + 1)
        return lesson

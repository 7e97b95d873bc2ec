"""Environment arguments that change during a run: drawn at an interval, or lesson by lesson."""

from collections.abc import Mapping
from statistics import fmean
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from marl_wrappers.arrays.errors import suggest
from marl_wrappers.experiments.validation import ArgumentValue, Config

_KEYS = {
    "uniform": {"min_value", "max_value"},
    "gaussian": {"mean", "st_dev"},
    "multirange_uniform": {"intervals"},
}
_KEPT_BY_SMOOTHING = 0.25


class Distribution(Config):
    """What one argument is drawn from."""

    sampler_type: str
    min_value: float | None = None
    max_value: float | None = None
    mean: float | None = None
    st_dev: NonNegativeFloat | None = None
    intervals: Annotated[list[tuple[float, float]], Field(min_length=1)] | None = None
    integer: bool = False

    @field_validator("sampler_type")
    @classmethod
    def _known_type(cls, name: str) -> str:
        if name not in _KEYS:
            raise ValueError(f"{name!r} is not one of {list(_KEYS)}.{suggest(name.lower(), _KEYS)}")
        return name

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        needed = _KEYS[self.sampler_type]
        given = {key for keys in _KEYS.values() for key in keys if getattr(self, key) is not None}
        if given != needed:
            raise ValueError(f"{self.sampler_type} takes {sorted(needed)}, not {sorted(given)}")
        for low, high in self._ranges():
            if low > high:
                raise ValueError(f"the range from {low} to {high} must have its lower end first")
            if self.integer and (low % 1 or high % 1):
                raise ValueError(f"integers need a range with whole ends, not {low} to {high}")
        return self

    def _ranges(self) -> list[tuple[float, float]]:
        if self.min_value is None or self.max_value is None:
            return self.intervals or []
        return [(self.min_value, self.max_value)]

    def draw(self, rng: np.random.Generator) -> float:
        if self.mean is not None and self.st_dev is not None:
            value = float(rng.normal(self.mean, self.st_dev))
            return round(value) if self.integer else value
        ranges = self._ranges()
        sizes = np.array([high - low + self.integer for low, high in ranges])
        low, high = ranges[rng.choice(len(ranges), p=sizes / sizes.sum() if sizes.any() else None)]
        if self.integer:
            return int(rng.integers(int(low), int(high), endpoint=True))
        return float(rng.uniform(low, high))


class ArgumentSampler(Config):
    """Draws the arguments afresh every `resampling_interval` steps."""

    resampling_interval: PositiveInt
    parameters: Annotated[dict[str, Distribution], Field(min_length=1)]

    @model_validator(mode="before")
    @classmethod
    def _gather_parameters(cls, given: object) -> object:
        """The arguments may stand beside the interval, as they do in ML-Agents' files."""
        if not isinstance(given, Mapping) or "parameters" in given:
            return given
        own = {key: value for key, value in given.items() if not isinstance(value, Mapping)}
        return {**own, "parameters": {key: given[key] for key in given if key not in own}}

    def draw(self, seed: int) -> dict[str, float]:
        rng = np.random.default_rng(seed)
        return {name: self.parameters[name].draw(rng) for name in sorted(self.parameters)}


class Lesson(BaseModel):
    """Where a run stands in its curriculum."""

    number: int = 0
    episodes: int = 0
    returns: list[float] = []
    smoothed: float | None = None


class Curriculum(Config):
    """Gives the arguments the values of the next lesson when the measure reaches a threshold."""

    measure: Literal["return", "reward", "progress"]
    thresholds: list[float]
    parameters: Annotated[dict[str, list[ArgumentValue]], Field(min_length=1)]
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

    def arguments(self, lesson: int) -> dict[str, object]:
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

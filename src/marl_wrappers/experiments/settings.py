"""What a run was asked to do, and how that may change when it resumes."""

import os
import reprlib
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from marl_wrappers.arrays.errors import is_import_name
from marl_wrappers.arrays.sizes import check_size
from marl_wrappers.core.seeding import SEED_LIMIT
from marl_wrappers.experiments.config_files import read_config
from marl_wrappers.experiments.schedules import ArgumentSampler, Curriculum
from marl_wrappers.experiments.validation import ArgumentValue, Config

_DEFAULT_EPISODES = 100
_MAX_RUNS = 1000
_SOURCE = "the settings"
_ONLY_FOR_LEARNERS = ("num_envs", "env_workers", "ray_actors")
_ONLY_FOR_EXECUTORS = ("dump_gifs", "dump_mp4", "sampler", "curriculum", "lesson")
_TWO_PLAYERS = "--executor plays one environment, and --learner a vector. Give one of the two"

Role = Literal["executor", "learner"]


class GivenSettings(TypedDict, total=False):
    """The keywords of `run_experiment`, for a type checker. None means left out."""

    episodes: int | None
    steps: int | None
    stop_at: float | None
    num_workers: int | None
    env_workers: int | None
    save_freq: int | None
    checkpoint_secs: float | None
    keep_checkpoints: int | None
    tensorboard: bool | None
    dump_gifs: bool | None
    dump_mp4: bool | None
    seed: int | None
    env_args: Mapping[str, object] | None
    wrappers: Iterable[tuple[str, Mapping[str, object] | None]] | None
    executor: str | None
    executor_args: Mapping[str, object] | None
    learner: str | None
    num_envs: int | None
    ray_actors: int | None
    info: Iterable[str] | None
    num_runs: int | None
    heatup_steps: int | None
    evaluate: bool | None
    eval_every: int | None
    eval_episodes: int | None
    eval_opponent: str | os.PathLike[str] | None
    restore: str | os.PathLike[str] | None
    sampler: str | os.PathLike[str] | Mapping[str, object] | None
    curriculum: str | os.PathLike[str] | Mapping[str, object] | None
    lesson: int | None


class ChangeableSettings(Config):
    """The settings that a resumed run may change."""

    episodes: PositiveInt | None = None
    steps: PositiveInt | None = None
    stop_at: float | None = None
    num_workers: NonNegativeInt = 0
    env_workers: NonNegativeInt | None = None
    save_freq: PositiveInt | None = None
    checkpoint_secs: PositiveFloat = 300.0
    keep_checkpoints: NonNegativeInt = 5
    tensorboard: bool = False
    dump_gifs: bool = False
    dump_mp4: bool = False


class Settings(ChangeableSettings):
    """All settings. Those declared here decide the rows, so they are fixed for the run's life."""

    env: str
    seed: NonNegativeInt
    env_args: dict[str, ArgumentValue] = {}  # noqa: RUF012 (pydantic copies defaults)
    wrappers: tuple[tuple[str, dict[str, ArgumentValue] | None], ...] = ()
    executor: str = "random"
    executor_args: dict[str, ArgumentValue] = {}  # noqa: RUF012
    learner: str | None = None
    num_envs: PositiveInt | None = None
    ray_actors: PositiveInt | None = None
    info: tuple[str, ...] = ()
    num_runs: Annotated[PositiveInt, Field(le=_MAX_RUNS)] = 1
    heatup_steps: NonNegativeInt = 0
    evaluate: bool = False
    eval_every: PositiveInt | None = None
    eval_episodes: PositiveInt = 5
    eval_opponent: str | None = None
    restore: str | None = None
    sampler: ArgumentSampler | None = None
    curriculum: Curriculum | None = None
    lesson: NonNegativeInt | None = None

    @property
    def role(self) -> Role:
        return "executor" if self.learner is None else "learner"

    @property
    def player(self) -> str:
        """The name of the executor or the learner."""
        return self.executor if self.learner is None else self.learner

    @model_validator(mode="after")
    def _fits_the_role(self) -> Self:
        if self.learner is None:
            if flags := self._flags_among(_ONLY_FOR_LEARNERS):
                raise ValueError(
                    f"an executor plays one environment. Leave out {flags}, or give a --learner"
                )
        elif self.executor != "random":
            raise ValueError(_TWO_PLAYERS)
        elif flags := self._flags_among(_ONLY_FOR_EXECUTORS):
            raise ValueError(f"a learner plays a vector. Leave out {flags}, or give an --executor")
        return self

    def _flags_among(self, names: Iterable[str]) -> str:
        given = [name for name in names if getattr(self, name) != _default(name)]
        return " and ".join(f"--{name.replace('_', '-')}" for name in given)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        curriculum = self.curriculum
        if self.evaluate and (self.eval_every or self.heatup_steps):
            raise ValueError("--evaluate never trains, so drop --eval-every and --heatup-steps")
        if self.stop_at is not None and not (self.evaluate or self.eval_every):
            raise ValueError("--stop-at watches the evaluation return, so add --eval-every")
        if self.eval_opponent is not None and not (self.evaluate or self.eval_every):
            raise ValueError("--eval-opponent plays in evaluations, so add --eval-every")
        if self.lesson is not None and self.lesson >= (curriculum.num_lessons if curriculum else 0):
            raise ValueError(
                f"--lesson is {self.lesson}, but the lessons are 0 to {curriculum.num_lessons - 1}"
                if curriculum
                else "--lesson needs --curriculum"
            )
        if curriculum and curriculum.measure == "progress" and not (self.episodes or self.steps):
            raise ValueError("a curriculum that measures progress needs --episodes or --steps")
        if self.sampler and curriculum:
            for name in self.sampler.parameters.keys() & curriculum.parameters.keys():
                raise ValueError(f"the sampler and the curriculum both set {name!r}. Keep one")
        return self

    @classmethod
    def new(cls, given: Mapping[str, object]) -> Self:
        if given.keys() >= {"executor", "learner"}:
            raise ValueError(f"{_TWO_PLAYERS}.")
        defaults = {"seed": secrets.randbelow(SEED_LIMIT)}
        if not given.keys() & {"episodes", "steps", "stop_at"}:
            defaults["episodes"] = _DEFAULT_EPISODES
        settings = cls.checked(defaults | _with_files_read(given), _SOURCE)
        count = settings.eval_episodes
        check_size(f"The returns of eval_episodes={count}", 8 * count, "Play fewer.")
        return settings

    def resumed(self, given: Mapping[str, object]) -> Self:
        """These settings with the given ones in their place. See `check_resumes`."""
        kept = self.model_dump()
        if given.keys() & {"episodes", "steps"}:
            kept.update(episodes=None, steps=None)
        asked = _with_files_read(given)
        # A folder stood for its newest checkpoint, which may have been pruned since.
        for name in ("restore", "eval_opponent"):
            if kept[name] and name in asked and Path(kept[name]).is_relative_to(str(asked[name])):
                asked[name] = kept[name]
        return self.checked(kept | asked, _SOURCE)

    def check_resumes(self, stored: Self) -> None:
        """Only the `ChangeableSettings` may differ from the stored settings."""
        kept = stored.model_dump()
        now = self.model_dump()
        for name in sorted(now.keys() - ChangeableSettings.model_fields.keys()):
            if now[name] != kept[name]:
                raise ValueError(
                    f"This run has {name}={reprlib.repr(kept[name])}, so it cannot resume with "
                    f"{reprlib.repr(now[name])}. Leave that out, or start another run from this "
                    "one's checkpoint with --restore."
                )


def _default(name: str) -> object:
    return Settings.model_fields[name].default


def names_a_run(opponent: object) -> bool:
    """Whether `eval_opponent` is a path, and neither `random` nor `module:factory`."""
    if isinstance(opponent, str):
        return opponent != "random" and not is_import_name(opponent)
    return isinstance(opponent, os.PathLike)


def _with_files_read(given: Mapping[str, Any]) -> dict[str, Any]:
    read = dict(given)
    for name, kind in (("sampler", ArgumentSampler), ("curriculum", Curriculum)):
        if isinstance(path := given.get(name), str | os.PathLike):
            read[name] = kind.checked(read_config(Path(path)), str(path)).model_dump()
    if "restore" in given:
        read["restore"] = str(Path(given["restore"]).resolve())
    return read

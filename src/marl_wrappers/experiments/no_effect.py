"""Warnings about settings that are allowed, but cannot do what they were given for."""

import warnings
from collections.abc import Iterator

from marl_wrappers.adapters.declarations import declarations_of
from marl_wrappers.core.environment import Environment, array_env
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.stepping.building import books_of


def warn_of_no_effect(settings: Settings, env: Environment) -> None:
    for message in (*_unused(settings), *_watching_a_constant(settings, env)):
        warnings.warn(message, stacklevel=1)


def _unused(settings: Settings) -> Iterator[str]:
    evaluates = settings.eval_every or settings.evaluate
    if settings.eval_episodes != Settings.model_fields["eval_episodes"].default and not evaluates:
        yield "--eval-episodes has no effect without --eval-every."
    if settings.num_workers > 1 and settings.num_runs == 1:
        yield "--num-workers has no effect on one run. Workers share the runs of --num-runs."
    curriculum = settings.curriculum
    if curriculum and curriculum.signal_smoothing and curriculum.measure == "progress":
        yield "signal_smoothing has no effect on a curriculum that measures progress."
    for kind, config in (("sampler", settings.sampler), ("curriculum", curriculum)):
        if config and (names := sorted(settings.env_args.keys() & config.parameters.keys())):
            yield f"--env-args has no effect on {names}, which the {kind} sets."


def _watching_a_constant(settings: Settings, env: Environment) -> Iterator[str]:
    watchers = []
    if settings.stop_at is not None and settings.eval_opponent is None:
        watchers.append("--stop-at")
    if settings.curriculum and settings.curriculum.measure != "progress":
        watchers.append("the curriculum")
    total = declarations_of(books_of(array_env(env)).adapter).constant_sum if watchers else None
    if total is not None:
        yield (
            f"{env} declares that its returns add up to {total} (zero-sum or constant-sum), so "
            f"their mean tells {' and '.join(watchers)} nothing about learning. Go by --episodes "
            "or --steps, or let --stop-at watch the return against an --eval-opponent."
        )

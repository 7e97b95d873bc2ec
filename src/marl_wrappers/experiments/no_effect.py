"""Warnings about settings that are allowed, but cannot do what they were given for."""

import warnings
from collections.abc import Iterator

from marl_wrappers.experiments.settings import Settings


def warn_of_no_effect(settings: Settings) -> None:
    for message in _unused(settings):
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

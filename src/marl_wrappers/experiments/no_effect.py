"""Finds settings that cannot do what they were given for.

A harmless one gets a warning. One that steers a run by the mean over agents is refused where that
mean cannot change, as in a zero-sum game.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterator

from marl_wrappers.adapters.inspection import declarations_of
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.experiments.progress import Progress
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.stepping.building import books_of

_PROOF_EPISODES = 20
_ROUNDING = 1e-6


def refuse_declared_constant_sum(settings: Settings, single_env: Callable[[], Environment]) -> None:
    if _watchers(settings):
        env = single_env()
        total = declarations_of(books_of(stack_of(env)).adapter).constant_sum
        if total is not None:
            raise _refusal(settings, f"{env} declares that its returns add up to {total}")


def watch_for_zero_sum(settings: Settings, progress: Progress, returns: Collection[float]) -> None:
    """For a game that declares nothing. It takes each agent's return in one more episode."""
    if progress.zero_sum_episodes is None:
        return
    paid = math.fsum(map(abs, returns))
    if abs(math.fsum(returns)) > _ROUNDING * paid:
        progress.zero_sum_episodes = None
    elif paid:
        progress.zero_sum_episodes += 1
        if progress.zero_sum_episodes >= _PROOF_EPISODES and _watchers(settings):
            raise _refusal(settings, f"The returns of {settings.env} have always added up to 0")


def _watchers(settings: Settings) -> dict[str, str]:
    """Those that go by the mean over agents, each with its way out."""
    watchers = {}
    if settings.stop_at is not None and settings.eval_opponent is None:
        watchers["--stop-at"] = "with an --eval-opponent, or without --stop-at"
    if settings.curriculum and settings.curriculum.measure != "progress":
        watchers["the curriculum"] = "with `measure: progress`"
    return watchers


def _refusal(settings: Settings, cause: str) -> ValueError:
    watchers = _watchers(settings)
    return ValueError(
        f"{cause} (zero-sum or constant-sum), so their mean tells {' and '.join(watchers)} nothing "
        f"about learning. Start a new run {', and '.join(watchers.values())}."
    )


def warn_of_no_effect(settings: Settings) -> None:
    for message in _unused(settings):
        warnings.warn(message, stacklevel=1)


def _unused(settings: Settings) -> Iterator[str]:
    evaluates = settings.eval_every or settings.evaluate
    if settings.eval_episodes != Settings.model_fields["eval_episodes"].default and not evaluates:
        yield "--eval-episodes has no effect without --eval-every."
    if settings.num_workers > 1 and settings.num_runs == 1:
        yield "--num-workers has no effect on one run. Workers share the runs of --num-runs."
    if settings.ray_actors and settings.evaluate:
        yield "--ray-actors has no effect with --evaluate, which plays on this machine."
    curriculum = settings.curriculum
    if curriculum and curriculum.signal_smoothing and curriculum.measure == "progress":
        yield "signal_smoothing has no effect on a curriculum that measures progress."
    for kind, config in (("sampler", settings.sampler), ("curriculum", curriculum)):
        if config and (names := sorted(settings.env_args.keys() & config.parameters.keys())):
            yield f"--env-args has no effect on {names}, which the {kind} sets."

"""Refuses to steer a run by the mean over agents where that mean cannot change."""

import math
from collections.abc import Collection

from marl_wrappers.adapters.inspection import declarations_of
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.experiments.progress import Progress
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.stepping.building import books_of

_PROOF_EPISODES = 20
_ROUNDING = 1e-6


def refuse_declared_constant_sum(settings: Settings, env: Environment) -> None:
    if _watchers(settings):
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

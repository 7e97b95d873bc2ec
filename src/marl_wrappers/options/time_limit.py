"""`backend_time_limit`: an end on the backend's n-th step is a truncation."""

from typing import Any

import numpy as np

from marl_wrappers.core.adapter import JointStep, ParallelAdapter, SequentialAdapter, Turn
from marl_wrappers.core.batched_adapter import (
    BatchedAdapter,
    BatchedParallelAdapter,
    BatchedSequentialAdapter,
)
from marl_wrappers.core.kernels import any_in_row, any_true
from marl_wrappers.core.nests import leaves
from marl_wrappers.core.types import Agent, EnvType, Options, Raw
from marl_wrappers.stepping.batched.following import BatchedFollower, ReportType
from marl_wrappers.stepping.batched.reports import Outcome
from marl_wrappers.stepping.episode import AdapterType
from marl_wrappers.stepping.forwarding import ForwardingAdapter, flagged, staying


class _Limit(ForwardingAdapter[AdapterType]):
    def __init__(self, inner: AdapterType, limit: int) -> None:
        super().__init__(inner)
        self._limit = limit
        self._steps = 0


class _ParallelLimit(_Limit[ParallelAdapter], ParallelAdapter):
    def reset(self, seed: int | None, options: Options) -> JointStep:
        self._steps = 0
        return self.inner.reset(seed, options)

    def step(self, actions: dict[Agent, Any]) -> JointStep:
        actors = set(actions)  # a backend may empty the dict
        step = JointStep(*self.inner.step(actions))
        self._steps += 1
        if self._steps != self._limit or staying(step):
            return step
        cut_short = actors | flagged(step.terminations) | flagged(step.truncations)
        return step._replace(terminations={}, truncations=dict.fromkeys(cut_short, True))


class _SequentialLimit(_Limit[SequentialAdapter], SequentialAdapter):
    _reached = False

    def reset(self, seed: int | None, options: Options) -> Turn:
        self._steps = 0
        self._reached = False
        return self.inner.reset(seed, options)

    def step(self, action: Any) -> Turn:
        turn = Turn(*self.inner.step(action))
        self._steps += 1
        if self._steps != self._limit or turn.agent is not None:
            return turn
        self._reached = True
        exits = [
            leaving._replace(truncated=True, legal_actions=_unless_empty(leaving.legal_actions))
            for leaving in turn.exits or ()
        ]
        return turn._replace(truncated=True, exits=exits)

    def observe(self, agent: Agent) -> tuple[Any, Any]:
        observation, mask = self.inner.observe(agent)
        return observation, _unless_empty(mask) if self._reached else mask

    def interrupt(self) -> Turn:
        return self.inner.interrupt()


def _unless_empty(mask: Raw) -> Raw:
    """A finished game offers no move, but a learner must bootstrap from some."""
    return mask if any(np.any(part) for part in leaves(mask)) else None


class _BatchedLimit(BatchedFollower):
    def __init__(self, inner: BatchedAdapter, limit: int) -> None:
        super().__init__(inner)
        self._limit = limit

    def allocate(self, num_envs: int) -> None:
        super().allocate(num_envs)
        self._steps = np.zeros(num_envs, np.int64)

    def _amend(self, report: ReportType, outcome: Outcome) -> ReportType:
        self._steps[self._started] = 0
        self._steps += self._moved
        reached = self._moved & (self._steps == self._limit) & ~any_in_row(outcome.staying)
        if not any_true(reached):
            return report
        cut_short = reached[:, None] & (self._playing | outcome.terminated)
        return report._replace(
            terminations=outcome.terminated & ~cut_short, truncations=outcome.truncated | cut_short
        )


class _BatchedParallelLimit(_BatchedLimit, BatchedParallelAdapter):
    pass


class _BatchedSequentialLimit(_BatchedLimit, BatchedSequentialAdapter):
    def observe(self, agents: np.ndarray) -> tuple[Any, Any]:
        return self.inner.observe(agents)  # type: ignore[no-any-return]


ADAPTERS = {
    (EnvType.PARALLEL, False): _ParallelLimit,
    (EnvType.SEQUENTIAL, False): _SequentialLimit,
    (EnvType.PARALLEL, True): _BatchedParallelLimit,
    (EnvType.SEQUENTIAL, True): _BatchedSequentialLimit,
}
"""By form, and by whether the backend is batched."""

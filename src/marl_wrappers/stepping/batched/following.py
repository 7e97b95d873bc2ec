"""The base of the adapters that amend the reports of a batched simulator."""

import abc
from typing import Any, TypeVar

import numpy as np

from marl_wrappers.core.batched_adapter import BatchedAdapter, BatchedStep, BatchedTurn
from marl_wrappers.core.types import Options
from marl_wrappers.stepping.batched.reports import Outcome, read_outcome
from marl_wrappers.stepping.forwarding import ForwardingAdapter

ReportType = TypeVar("ReportType", BatchedStep, BatchedTurn)


class BatchedFollower(ForwardingAdapter[Any], BatchedAdapter):
    """Knows who is in play in each row of either form. A subclass sees each report in `_amend`.

    Attributes:
        _playing: Who was in play before the latest move, as `[rows, agents]`.
        _moved: The rows that have moved since the previous report.
        _started: The rows that have started an episode since then.
    """

    def __init__(self, inner: BatchedAdapter) -> None:
        super().__init__(inner)
        self.num_envs = inner.num_envs
        self.holds_rows_still = inner.holds_rows_still

    def allocate(self, num_envs: int) -> None:
        self.inner.num_envs = num_envs
        self.inner.allocate(num_envs)
        self.environment = self.inner.environment  # which may have been made anew
        self._follow(num_envs)

    def _follow(self, num_envs: int) -> None:
        self._playing = np.zeros((num_envs, len(self.action_spaces)), bool)
        self._moved = np.zeros(num_envs, bool)
        self._started = np.zeros(num_envs, bool)

    def step(self, actions: Any, rows: np.ndarray) -> None:
        self._moved = rows.copy()
        self.inner.step(actions, rows)

    def reset(self, rows: np.ndarray, seeds: np.ndarray, options: Options) -> None:
        self._moved &= ~rows
        self._started = rows.copy()
        self._playing[rows] = False
        self.inner.reset(rows, seeds, options)

    def report(self) -> Any:
        report = self.inner.report()
        outcome = read_outcome(report, self._playing, self._moved, self._started)
        report = self._amend(report, outcome)
        self._playing = outcome.staying
        self._moved[:] = False
        self._started[:] = False
        return report

    @abc.abstractmethod
    def _amend(self, report: ReportType, outcome: Outcome) -> ReportType: ...

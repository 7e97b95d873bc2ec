"""The results of the checks, as objects, as text and as JSON-ready data."""

import dataclasses
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from marl_wrappers.core.types import Agent, MaybeNone

CheckStatus = Literal["passed", "failed", "warning", "skipped", "expected failure"]
_ACTIONS_SHOWN = 12


@dataclasses.dataclass(frozen=True)
class CheckResult:
    """What one check found. Fields that do not apply are None.

    Attributes:
        check: The check's name.
        status: `"passed"`, `"failed"`, `"warning"`, `"skipped"` or `"expected failure"`.
        reason: Why it was skipped, or why it was expected to fail.
        expected: What should have been there.
        found: What was there.
        fix: The likely way to fix it.
        agent: The agent whose value was wrong.
        step: The number of moves before the fault. It is 0 for a fault at the reset.
        seed: The seed with which that episode was reset.
        actions: The moves that lead there, each as `{agent: action}`.
        traceback: The traceback of the exception, if there was one.
        blocked_by: For a skip, the check whose failure is its cause.
        reproduction: Lines of Python that bring the finding back.
    """

    check: str
    status: CheckStatus
    reason: str | None = None
    expected: str | None = None
    found: str | None = None
    fix: str | None = None
    agent: Agent | None = None
    step: int | None = None
    seed: int | None = None
    actions: list[dict[Agent, Any]] | MaybeNone = dataclasses.field(default=None, repr=False)
    traceback: str | None = dataclasses.field(default=None, repr=False)
    _: dataclasses.KW_ONLY
    blocked_by: str | None = None
    reproduction: str | None = dataclasses.field(default=None, repr=False)

    def __str__(self) -> str:
        places = {"agent": self.agent, "step": self.step}
        where = ", ".join(f"{k} {value!r}" for k, value in places.items() if value is not None)
        title = f"{self.status.upper()} {self.check}" + (f" ({where})" if where else "")
        lines = [f"{title}: {explanation(self)}" if self.reason else title]
        if self.found is not None:
            lines += [f"  expected: {self.expected}", f"  found:    {self.found}"]
            lines += [f"  fix:      {self.fix}"]
        if self.actions is not None:
            rest = len(self.actions) - _ACTIONS_SHOWN
            more = f" and {rest} more, all in the result's `actions`" if rest > 0 else ""
            shown = _plain(self.actions[:_ACTIONS_SHOWN])
            lines.append(f"  after:    seed {self.seed}, actions {shown}{more}")
        if self.reproduction:
            lines.append(f"  replay:   {textwrap.indent(self.reproduction, ' ' * 12).lstrip()}")
        if self.traceback:
            lines.append(textwrap.indent(self.traceback.rstrip(), "    "))
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of every check on one environment. Print it to read it.

    Attributes:
        environment: The id, or the factory's name.
        seed: The seed of the checks. With the same `max_steps`, it repeats the whole run.
        max_steps: The most moves in one run of play.
        results: A `CheckResult` for each check.
    """

    environment: str
    seed: int
    max_steps: int
    results: list[CheckResult] = dataclasses.field(repr=False)

    @property
    def passed(self) -> bool:
        """Whether no check failed. Warnings, skips and expected failures do not count."""
        return not self.failures

    @property
    def failures(self) -> list[CheckResult]:
        """The checks that failed, and were not expected to."""
        return self._with("failed")

    @property
    def warnings(self) -> list[CheckResult]:
        """The checks that found something which is often a mistake, but may be meant."""
        return self._with("warning")

    @property
    def skipped(self) -> list[CheckResult]:
        """The checks that had nothing to examine, or that another failure blocked."""
        return self._with("skipped")

    def to_dict(self) -> dict[str, Any]:
        """The report in types that `json.dump` takes, with the `version` of this format."""
        fields = {**vars(self), "results": [vars(result) for result in self.results]}
        return {"version": 1, "passed": self.passed, **_plain(fields)}

    def __str__(self) -> str:
        counts = Counter(result.status for result in self.results)
        tally = ", ".join(f"{status}: {count}" for status, count in sorted(counts.items()))
        sections = [f"{self.environment} {'passed' if self.passed else 'FAILED'} ({tally})"]
        sections += map(str, self.failures + self.warnings)
        by_reason = defaultdict(list)
        for result in self.results:
            if result.reason:
                by_reason[result.status, explanation(result)].append(result.check)
        notes = [
            f"{status} {', '.join(checks)}: {reason}"
            for (status, reason), checks in by_reason.items()
        ]
        return "\n\n".join([*sections, "\n".join(notes)]).rstrip()

    def _with(self, status: CheckStatus) -> list[CheckResult]:
        return [result for result in self.results if result.status == status]


def explanation(result: CheckResult) -> str:
    """A result's reason, with the check that blocked it."""
    cause = f"blocked by {result.blocked_by}: " if result.blocked_by else ""
    return f"{cause}{result.reason}"


def _plain(value: object) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(part) for part in value]
    return value if isinstance(value, str | int | float | None) else str(value)

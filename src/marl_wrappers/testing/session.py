"""The checks of one environment, each of which is judged beside those before it."""

import dataclasses
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from marl_wrappers.arrays.errors import check_timeout, whole_number
from marl_wrappers.arrays.sizes import check_size
from marl_wrappers.factory import Recipe
from marl_wrappers.testing.check import Check, Fault
from marl_wrappers.testing.checks import BY_NAME, CHECKS, EXPLAINED_BY
from marl_wrappers.testing.in_process import finding, run_check
from marl_wrappers.testing.isolation import IsolatedChecks
from marl_wrappers.testing.report import CheckResult
from marl_wrappers.testing.reproduction import reproduction
from marl_wrappers.testing.subject import Subject

Factory = str | Callable[..., Any]
_MOVE_BYTES = 3000
"""About what the recording keeps of a move, besides its observations."""
_FRAME = re.compile(r'File ".*", line \d+')


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: int
    max_steps: int
    expected_failures: Mapping[str, str]
    make_options: Mapping[str, Any]
    isolate: bool
    hang_timeout: float | None


class Session:
    """A failure that an earlier one explains becomes a skip, so that each cause shows once."""

    def __init__(self, factory: Factory, settings: Settings) -> None:
        self.factory = factory
        self.max_steps = whole_number("max_steps", settings.max_steps)
        check_size(f"max_steps={self.max_steps}", self.max_steps * _MOVE_BYTES, "Lower it.")
        self.seed = whole_number("seed", settings.seed, 0)
        check_timeout("hang_timeout", settings.hang_timeout)
        recipe = Recipe.of(factory, settings.make_options)
        self._settings = settings
        self._subject = Subject(recipe, self.seed, self.max_steps, CHECKS)
        self._cache_folder = tempfile.mkdtemp(prefix="marl-wrappers-")
        weakref.finalize(self, shutil.rmtree, self._cache_folder, ignore_errors=True)
        self._isolated = None
        if settings.isolate:
            self._isolated = IsolatedChecks(
                recipe, self.seed, self.max_steps, self._cache_folder, settings.hang_timeout
            )
        self._results: dict[str, CheckResult] = {}
        self._fatal_check: str | None = None

    def run(self, check: Check) -> CheckResult:
        if check.name not in self._results:
            self._results[check.name] = self._judged(check, self._run_check(check))
        return self._results[check.name]

    def run_or_show_cause(self, check: Check) -> CheckResult:
        """For a check that is run alone: if a failure that nobody has seen blocks it, that one."""
        result = self.run(check)
        if result.blocked_by is None or result.blocked_by in self._results:
            return result
        cause = self.run(BY_NAME[result.blocked_by])
        return cause if cause.status == "failed" else result

    def close(self) -> None:
        if self._isolated:
            self._isolated.close()

    def _run_check(self, check: Check) -> CheckResult:
        if self._isolated is None:
            return run_check(check, self._subject, self._cache_folder)
        if self._fatal_check:
            return _blocked(check, self._fatal_check, "the backend hangs or crashes")
        try:
            return self._isolated.run_check(check)
        except Fault as fault:
            if check.name not in self._settings.expected_failures:
                self._fatal_check = check.name
            return dataclasses.replace(finding(check, fault), status="failed")

    def _judged(self, check: Check, result: CheckResult) -> CheckResult:
        excuse = self._settings.expected_failures.get(check.name)
        if result.status == "skipped" or (result.status == "passed" and excuse is None):
            return result
        if result.status == "passed":
            return dataclasses.replace(result, reason=f"it is expected to fail ({excuse})")
        result = dataclasses.replace(result, reproduction=self._reproduction(check))
        if excuse is not None:
            return dataclasses.replace(result, status="expected failure", reason=excuse)
        if check.name == self._fatal_check:
            return result
        return self._explained(check, result) or result

    def _explained(self, check: Check, result: CheckResult) -> CheckResult | None:
        failures = [each for each in self._results.values() if each.status == "failed"]
        for earlier in failures:
            if result.traceback and _origin(earlier) == _origin(result):
                return _blocked(check, earlier.check, "it meets the same exception")
        for earlier in failures:
            if BY_NAME[earlier.check] in EXPLAINED_BY.get(check, ()):
                return _blocked(check, earlier.check, "it cannot pass until that is fixed")
        return None

    def _reproduction(self, check: Check) -> str:
        own: dict[str, Any] = {"seed": self.seed, "max_steps": self.max_steps}
        if self._isolated and self._isolated.lost:
            own |= {"isolate": True, "hang_timeout": self._settings.hang_timeout}
        return reproduction(check.name, self.factory, self._settings.make_options, own)


def _blocked(check: Check, cause: str, reason: str) -> CheckResult:
    return CheckResult(check.name, "skipped", reason, blocked_by=cause)


def _origin(result: CheckResult) -> tuple[str, list[str]]:
    """An exception's type and the line that raised it. Its message may hold changing values."""
    return str(result.found).partition(":")[0], _FRAME.findall(result.traceback or "")[-1:]

"""Runs the checks, all at once or as pytest cases."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from marl_wrappers.core.errors import require, suggest, whole_number
from marl_wrappers.factory import Recipe
from marl_wrappers.testing.check import Check, Fault, Skip
from marl_wrappers.testing.checks import CHECKS
from marl_wrappers.testing.checks.lifecycle import loads
from marl_wrappers.testing.report import CheckResult, Report
from marl_wrappers.testing.subject import Subject

Factory = str | Callable[..., Any]
_MAX_STEPS = 1000


def check_environment(
    id_or_factory: Factory,
    /,
    *,
    seed: int = 0,
    max_steps: int = _MAX_STEPS,
    expected_failures: Mapping[str, str] | None = None,
    **make_options: Any,
) -> Report:
    """Runs every conformance check. An exception in the environment is reported, not raised.

    Args:
        id_or_factory: What `make` takes. A factory must build a new instance on each call.
        seed: Fixes the episodes and the random play.
        max_steps: The most moves in one run of play. About ten such runs are made.
        expected_failures: `{check: reason}`. These checks run, but neither fail nor warn.
        **make_options: Passed to `make`. For a backend's own `seed` or `max_steps`, use a factory.
    """
    expected = _known(expected_failures)
    subject = _subject(id_or_factory, seed, max_steps, make_options)
    results = [_run(check, subject, expected) for check in CHECKS]
    return Report(_name(id_or_factory), subject.seed, subject.max_steps, results)


def parametrize_with_checks(
    ids_or_factories: Iterable[Factory],
    /,
    *,
    seed: int = 0,
    max_steps: int = _MAX_STEPS,
    expected_failures: Mapping[str, str] | None = None,
    **make_options: Any,
) -> Any:
    """Decorates `def test(factory, check): check(factory)`, with a pytest case for each check.

    `check(factory)` raises `AssertionError` on a failure, warns on a warning, and skips if it
    could not be exercised. An expected failure is an xfail.

    Args:
        ids_or_factories: A list of what `make` takes.
        seed: As in `check_environment`, like the other arguments.
        max_steps: The most moves in one run of play.
        expected_failures: `{check: reason}`, for every environment of the list.
        **make_options: Passed to `make`.
    """
    pytest = require("pytest", "pytest")
    if isinstance(ids_or_factories, str) or callable(ids_or_factories):
        raise TypeError(f"Give a list of ids or factories, such as [{ids_or_factories!r}].")
    expected = _known(expected_failures)
    latest: list[Any] = [None, None]  # one environment's cases follow each other and share its play

    def run_case(check: Check, factory: Factory) -> None:
        __tracebackhide__ = True
        if latest[0] is not factory:
            latest[:] = factory, _subject(factory, seed, max_steps, make_options)
        result = _run(check, latest[1], expected)
        if result.status == "failed":
            raise AssertionError(str(result))
        if result.status == "warning":
            warnings.warn(f"{_name(factory)}: {result}", stacklevel=2)
        elif result.status == "skipped":
            pytest.skip(result.reason)
        elif result.status == "expected failure":
            pytest.xfail(result.reason)

    cases = [
        pytest.param(each, functools.partial(run_case, check), id=f"{_name(each)}-{check.name}")
        for each in ids_or_factories
        for check in CHECKS
    ]
    return pytest.mark.parametrize(("factory", "check"), cases)


def _subject(factory: Factory, seed: int, max_steps: int, options: Mapping[str, Any]) -> Subject:
    budget = whole_number("max_steps", max_steps)
    return Subject(Recipe.of(factory, options), whole_number("seed", seed, 0), budget, CHECKS)


def _name(factory: Any) -> str:
    if isinstance(factory, functools.partial):
        return _name(factory.func)
    if isinstance(factory, Recipe):
        return _name(factory.name or factory.factory)
    if isinstance(factory, str):
        return factory
    return getattr(factory, "__name__", type(factory).__name__)


def _known(expected_failures: Mapping[str, str] | None) -> Mapping[str, str]:
    if not isinstance(expected_failures, Mapping | None):
        raise TypeError(f"expected_failures must be {{check: reason}}, not {expected_failures!r}.")
    names = [check.name for check in CHECKS]
    for name in expected_failures or ():
        if name not in names:
            hint = suggest(str(name), names) or f" The checks are {', '.join(names)}."
            raise ValueError(f"expected_failures names {name!r}, which is not a check.{hint}")
    return expected_failures or {}


def _run(check: Check, subject: Subject, expected: Mapping[str, str]) -> CheckResult:
    try:
        with warnings.catch_warnings(action="ignore"):  # the checks report the same faults better
            _exercise(check, subject)
    except Skip as skip:
        return CheckResult(check.name, "skipped", str(skip))
    except Exception as error:
        result = _finding(check, Fault.of(error, subject.place))
        if check.name in expected:
            reason = expected[check.name]
            return dataclasses.replace(result, status="expected failure", reason=reason)
        return result
    finally:
        subject.clean_up()
    stale = f"it is expected to fail ({expected[check.name]})" if check.name in expected else None
    return CheckResult(check.name, "passed", stale)


def _exercise(check: Check, subject: Subject) -> None:
    if check is not loads and subject.load_failure:
        raise Skip("the environment does not load")
    if check.unexercised is None:
        check.function(subject)
    elif check in subject.recording.faults:
        raise subject.recording.faults[check]
    elif check not in subject.recording.exercised:
        raise Skip(check.unexercised)


def _finding(check: Check, fault: Fault) -> CheckResult:
    place = fault.place
    return CheckResult(
        check.name,
        "warning" if check.warning and not fault.traceback else "failed",
        expected=fault.expected,
        found=fault.found,
        fix=check.fix,
        agent=fault.agent,
        step=place.number if place else None,
        seed=place.seed if place else None,
        actions=place.actions[: place.number] if place else None,
        traceback=fault.traceback,
    )

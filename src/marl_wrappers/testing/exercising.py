"""Runs one check in this process."""

import warnings

from marl_wrappers.testing.check import Check, Fault, Skip
from marl_wrappers.testing.checks.lifecycle import loads
from marl_wrappers.testing.jax_cache import jax_cache_in
from marl_wrappers.testing.report import CheckResult
from marl_wrappers.testing.subject import Subject


def exercise(check: Check, subject: Subject, cache_folder: str) -> CheckResult:
    """What the check finds by itself, whatever other checks have found."""
    try:
        # The checks report the same faults better than the warnings do.
        with warnings.catch_warnings(action="ignore"), jax_cache_in(cache_folder):
            _call(check, subject)
    except Skip as skip:
        return CheckResult(check.name, "skipped", skip.reason, blocked_by=skip.blocked_by)
    except Exception as error:
        return finding(check, Fault.of(error, subject.place))
    finally:
        subject.clean_up()
    return CheckResult(check.name, "passed")


def _call(check: Check, subject: Subject) -> None:
    if check is not loads and subject.load_failure:
        raise Skip("the environment does not load", loads.name)
    if check.unexercised is None:
        check.function(subject)
    elif check in subject.recording.faults:
        raise subject.recording.faults[check]
    elif check not in subject.recording.exercised:
        raise subject.stopped_by_crash() or Skip(check.unexercised)


def finding(check: Check, fault: Fault) -> CheckResult:
    place = fault.place
    return CheckResult(
        check.name,
        "warning" if check.warning and not fault.traceback else "failed",
        expected=fault.expected,
        found=fault.found,
        fix=fault.fix or check.fix,
        agent=fault.agent,
        step=place.number if place else None,
        seed=place.seed if place else None,
        actions=place.actions[: place.number] if place else None,
        traceback=fault.traceback,
    )

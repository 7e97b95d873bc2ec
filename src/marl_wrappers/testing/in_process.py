"""Runs one check in this process."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

from marl_wrappers.testing.check import Check, Fault, Skip
from marl_wrappers.testing.checks.lifecycle import loads
from marl_wrappers.testing.report import CheckResult
from marl_wrappers.testing.subject import Subject


def run_check(check: Check, subject: Subject, cache_folder: str) -> CheckResult:
    """What the check finds by itself, whatever other checks have found."""
    try:
        # The checks report the same faults better than the warnings do.
        with warnings.catch_warnings(action="ignore"), _jax_cache_in(cache_folder):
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


@contextlib.contextmanager
def _jax_cache_in(folder: str) -> Iterator[None]:
    """Has JAX keep its programs in `folder` for the time, unless it has a cache already.

    So it compiles a simulator once, although the checks make some twenty instances of it.
    """
    if "jax" not in sys.modules:
        yield
        return
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if jax.config.jax_compilation_cache_dir:
        yield
        return

    def configure(settings: dict[str, object]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX reads the settings only once otherwise

    ours = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}
    usual = {name: getattr(jax.config, name) for name in ours}
    configure(ours)
    try:
        yield
    finally:
        configure(usual)

"""Runs the checks, all at once or as pytest cases."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from marl_wrappers.arrays.errors import require, suggest
from marl_wrappers.factory import Recipe
from marl_wrappers.testing.check import Check
from marl_wrappers.testing.checks import BY_NAME, CHECKS
from marl_wrappers.testing.report import CheckResult, Report, explanation
from marl_wrappers.testing.session import Factory, Session, Settings

if TYPE_CHECKING:
    from pytest import MarkDecorator

_MAX_STEPS = 1000
_HANG_TIMEOUT = 60


def check_environment(
    id_or_factory: Factory,
    /,
    *,
    seed: int = 0,
    max_steps: int = _MAX_STEPS,
    expected_failures: Mapping[str, str] | None = None,
    isolate: bool = False,
    hang_timeout: float | None = _HANG_TIMEOUT,
    **make_options: Any,
) -> Report:
    """Runs every conformance check. An exception in the environment is reported, not raised.

    Args:
        id_or_factory: What `make` takes. A factory must build a new instance on each call.
        seed: Fixes the episodes and the random play.
        max_steps: The most moves in one run of play. About ten such runs are made.
        expected_failures: `{check: reason}`. These checks run, but neither fail nor warn.
        isolate: Runs the checks in another process, so that a hang or a crash is a failure too.
        hang_timeout: With `isolate`, the seconds after which a call counts as a hang, or None.
        **make_options: Passed to `make`. For a backend's own `seed` or `max_steps`, use a factory.
    """
    expected = _known(expected_failures)
    settings = Settings(seed, max_steps, expected, make_options, isolate, hang_timeout)
    with contextlib.closing(Session(id_or_factory, settings)) as session:
        results = [session.run(check) for check in CHECKS]
    return Report(_name(id_or_factory), session.seed, session.max_steps, results)


def reproduce(
    id_or_factory: Factory,
    check: str,
    /,
    *,
    seed: int = 0,
    max_steps: int = _MAX_STEPS,
    isolate: bool = False,
    hang_timeout: float | None = _HANG_TIMEOUT,
    **make_options: Any,
) -> CheckResult:
    """Runs the one check of this name. The other arguments are those of `check_environment`.

    Returns:
        Its result, if it has passed or was skipped.

    Raises:
        AssertionError: It fails or warns, or a failure blocks it. The message is the report.
    """
    _require_check(check, "reproduce")
    settings = Settings(seed, max_steps, {}, make_options, isolate, hang_timeout)
    with contextlib.closing(Session(id_or_factory, settings)) as session:
        result = session.run_or_show_cause(BY_NAME[check])
    if result.status in ("failed", "warning"):
        raise AssertionError(str(result))
    return result


def parametrize_with_checks(
    ids_or_factories: Iterable[Factory],
    /,
    *,
    seed: int = 0,
    max_steps: int = _MAX_STEPS,
    expected_failures: Mapping[str, str] | None = None,
    isolate: bool = False,
    hang_timeout: float | None = _HANG_TIMEOUT,
    ids: Iterable[str] | Callable[[Any], str] | None = None,
    **make_options: Any,
) -> "MarkDecorator":
    """Decorates `def test(factory, check): check(factory)`, with a pytest case for each check.

    `check(factory)` raises `AssertionError` on a failure, warns on a warning, and skips if it
    could not be exercised. An expected failure is an xfail.

    Args:
        ids_or_factories: A list of what `make` takes.
        seed: As in `check_environment`, like the other arguments.
        max_steps: The most moves in one run of play.
        expected_failures: `{check: reason}`, for every environment of the list.
        isolate: Runs each environment's checks in another process.
        hang_timeout: With `isolate`, the seconds after which a call counts as a hang, or None.
        ids: The environments' names in the cases' ids: one for each, or a function of a factory.
        **make_options: Passed to `make`.
    """
    pytest = require("pytest", "pytest")
    if isinstance(ids_or_factories, str) or callable(ids_or_factories):
        raise TypeError(f"Give a list of ids or factories, such as [{ids_or_factories!r}].")
    factories = list(ids_or_factories)
    names = _case_names(factories, ids)
    expected = _known(expected_failures)
    settings = Settings(seed, max_steps, expected, make_options, isolate, hang_timeout)
    latest: Session | None = None  # one environment's cases follow each other and share its play

    def run_case(name: str, check: Check, factory: Factory) -> None:
        __tracebackhide__ = True
        nonlocal latest
        if latest is None or latest.factory is not factory:
            if latest is not None:
                latest.close()
            latest = Session(factory, settings)
        result = latest.run_or_show_cause(check)
        if check is CHECKS[-1]:
            latest.close()
        if result.status == "failed":
            raise AssertionError(str(result))
        if result.status == "warning":
            warnings.warn(f"{name}: {result}", stacklevel=2)
        elif result.status == "skipped":
            pytest.skip(explanation(result))
        elif result.status == "expected failure":
            pytest.xfail(result.reason)

    cases = [
        pytest.param(factory, functools.partial(run_case, name, check), id=f"{name}-{check.name}")
        for factory, name in zip(factories, names, strict=True)
        for check in CHECKS
    ]
    return pytest.mark.parametrize(("factory", "check"), cases)  # type: ignore[no-any-return]


def _case_names(
    factories: list[Factory], ids: Iterable[str] | Callable[[Any], str] | None
) -> list[str]:
    if ids is None or callable(ids):
        return list(map(ids or _name, factories))
    names = list(ids)
    if isinstance(ids, str) or len(names) != len(factories):
        raise ValueError(
            f"ids must list a name for each of the {len(factories)} environments, not {ids!r}."
        )
    return names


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
    for name in expected_failures or ():
        _require_check(name, "expected_failures")
    return expected_failures or {}


def _require_check(name: str, given_to: str) -> None:
    if name not in BY_NAME:
        hint = suggest(str(name), list(BY_NAME)) or f" The checks are {', '.join(BY_NAME)}."
        raise ValueError(f"{given_to} names {name!r}, which is not a check.{hint}")

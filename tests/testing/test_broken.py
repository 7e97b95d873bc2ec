"""Each deliberate fault is found by the check that is meant for it, and sound games pass."""

import pytest

from marl_wrappers.testing import check_environment, reproduce
from marl_wrappers.testing.checks import CHECKS
from tests.testing import broken
from tests.testing.games import (
    Auction,
    Climb,
    Countdown,
    Drift,
    Race,
    Relay,
    SavedAuction,
    Siege,
    Slope,
    Sticks,
)

WARNINGS = {check.name for check in CHECKS if check.warning}
FLAG_WARNINGS = {"time_limit_is_truncation", "truncation_is_time_limit"}
# Random play meets these faults first, as an exception or in another form.
FIRST_SEEN_BY = {
    broken.MaskIgnoresWind: "plays_without_error",
    broken.MaskOffByOne: "plays_without_error",
    broken.ResetsOnce: "plays_without_error",
}
ALSO = {broken.ShrinkingMask: {"observation_shape"}}
ONE_FOR_EACH_CHECK = {check: factory for factory, check in broken.BROKEN.items()}.values()


@pytest.mark.parametrize("factory", broken.BROKEN, ids=lambda factory: factory.__name__)
@pytest.mark.sweep_except(lambda factory: factory in {*ONE_FOR_EACH_CHECK, *ALSO, *FIRST_SEEN_BY})
def test_fault_is_reported_once_by_its_check_and_its_lines_bring_it_back(factory):
    meant = broken.BROKEN[factory]
    report = check_environment(factory, max_steps=150)
    failed = {result.check for result in report.failures}
    if meant in WARNINGS:
        warned = {result.check for result in report.warnings}
        assert meant in warned and not warned >= FLAG_WARNINGS, str(report)
        assert report.passed, str(report)
    else:
        assert failed == {FIRST_SEEN_BY.get(factory, meant), *ALSO.get(factory, ())}, str(report)
        assert not report.passed
    if factory in FIRST_SEEN_BY:
        with pytest.raises(AssertionError, match=f"^FAILED {meant}"):
            reproduce(factory, meant, max_steps=150)
    assert {result.blocked_by for result in report.skipped} <= {None, *failed}
    for result in report.failures + report.warnings:
        with pytest.raises(AssertionError, match=f"^{result.status.upper()} {result.check}"):
            exec(result.reproduction, {})


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "factory", [Race, Sticks, Drift, Auction, Countdown, SavedAuction, Relay, Siege, Slope, Climb]
)
@pytest.mark.sweep_except(lambda seed: seed == 0)
def test_sound_game_has_no_failure_and_no_warning(factory, seed):
    report = check_environment(factory, seed=seed, max_steps=150)
    assert report.failures + report.warnings == [], str(report)


def test_every_check_can_fail_and_can_pass():
    names = {check.name for check in CHECKS}
    alone = {"reset_gives_first", "loop_runs_one_episode", "loop_runs_several_episodes"}
    alone.add("wrappers_stack")
    for name in alone:  # in a whole report, their cause would block them
        with pytest.raises(AssertionError, match=f"^FAILED {name}"):
            reproduce(broken.NobodyStarts, name)
    assert set(broken.BROKEN.values()) | alone == names
    passed = {
        result.check
        for factory in (Race, Sticks, SavedAuction, Climb)
        for result in check_environment(factory, max_steps=150).results
        if result.status == "passed"
    }
    assert passed == names

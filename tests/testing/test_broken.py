"""Each deliberate fault is found by the check that is meant for it, and sound games pass."""

import pytest

from marl_wrappers.testing import check_environment
from marl_wrappers.testing.checks import CHECKS
from tests.testing import broken
from tests.testing.games import Auction, Countdown, Drift, Race, Sticks

WARNINGS = {check.name for check in CHECKS if check.warning}
# These follow from many faults, since they run the environment as a user would.
DOWNSTREAM = {check.name for check in CHECKS if check.function.__module__.endswith("lifecycle")}
ALSO = {
    broken.ResetsOnce: {"allowed_actions_accepted", "seed_repeats_when_reused"},
    broken.CrashesLate: {"allowed_actions_accepted"},
    broken.ShrinkingMask: {"observation_shape"},
    broken.NeverRetires: {"rewards_accumulate"},
}


@pytest.mark.parametrize("factory", broken.BROKEN, ids=lambda factory: factory.__name__)
def test_fault_is_found_by_its_check_and_blamed_on_no_other(factory):
    meant = broken.BROKEN[factory]
    report = check_environment(factory, max_steps=150)
    failed = {result.check for result in report.failures}
    if meant in WARNINGS:
        assert meant in {result.check for result in report.warnings}, str(report)
        assert report.passed, str(report)
    else:
        assert meant in failed, str(report)
        assert not report.passed
        assert failed <= {meant, *DOWNSTREAM, *ALSO.get(factory, ())}, str(report)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("factory", [Race, Sticks, Drift, Auction, Countdown])
def test_sound_game_has_no_failure_and_no_warning(factory, seed):
    report = check_environment(factory, seed=seed, max_steps=150)
    assert report.failures + report.warnings == [], str(report)


def test_every_check_can_fail_and_can_pass():
    names = {check.name for check in CHECKS}
    found = set(broken.BROKEN.values())
    found |= {result.check for result in check_environment(broken.NobodyStarts).failures}
    assert found == names
    passed = {
        result.check
        for factory in (Race, Sticks)
        for result in check_environment(factory, max_steps=150).results
        if result.status == "passed"
    }
    assert passed == names

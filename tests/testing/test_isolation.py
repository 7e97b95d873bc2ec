"""With `isolate=True`, a hang or a crash is a failure, and no process is left."""

import atexit
import os
import signal
import threading
import time

import pytest

from marl_wrappers.testing import check_environment
from tests.testing import broken
from tests.testing.games import Race


@pytest.mark.parametrize(
    ("factory", "timeout", "found"),
    [(broken.Hangs, 2, "a hang: no answer for 2 seconds"), (broken.Dies, None, "a crash")],
)
def test_the_failure_has_the_seed_and_the_actions_up_to_it(factory, timeout, found):
    report = check_environment(factory, seed=4, isolate=True, hang_timeout=timeout)
    (failure,) = report.failures
    assert failure.check == "plays_without_error"
    assert found in failure.found
    assert {result.blocked_by for result in report.results[2:]} == {failure.check}
    game = Race()
    game.reset(seed=failure.seed)
    places = []
    for actions in failure.actions:
        game.step(actions)
        places.append(game.places["player_0"])
    assert places[-2] <= 4 < places[-1]
    with pytest.raises(AssertionError, match=found):
        exec(failure.reproduction, {})


def test_the_checks_go_on_after_an_expected_crash():
    class FatalState(Race):
        def state(self):
            os._exit(3)

    known = {"state_fits_space": "it exits"}
    report = check_environment(FatalState, max_steps=9, isolate=True, expected_failures=known)
    assert [each.check for each in report.failures] == ["state_stays_unchanged"]


def test_the_report_is_the_same_as_without_it():
    reports = [
        check_environment(broken.SeedsOnlyOnce, max_steps=40, isolate=isolate).to_dict()
        for isolate in (False, True)
    ]
    assert reports[0] == reports[1]
    assert not reports[0]["passed"]


def test_ctrl_c_reaches_the_caller_and_ends_the_worker(tmp_path):
    def game():
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            check_environment(game, isolate=True)
    finally:
        signal.signal(signal.SIGINT, usual)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_factory_that_cannot_be_sent_is_refused_with_the_way_out():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="inside the factory"):
        check_environment(lambda: lock and Race(), isolate=True)


def test_the_worker_releases_what_the_backend_holds(tmp_path):
    def game():
        atexit.register((tmp_path / "released").touch)
        return Race()

    assert check_environment(game, max_steps=5, isolate=True).passed
    assert (tmp_path / "released").exists()

"""Scores PettingZoo's own tests on the broken environments that are PettingZoo's kind."""

import contextlib
import functools
import io
import signal
import warnings

from pettingzoo import AECEnv, ParallelEnv
from pettingzoo import test as theirs
from pettingzoo.utils import parallel_to_aec

from marl_wrappers.testing import check_environment
from tests.testing.broken import BROKEN
from tests.testing.games import Race, Sticks


def _aec_tests(factory):
    return [lambda: theirs.api_test(factory()), lambda: theirs.seed_test(factory)]


def _parallel_tests(factory):
    return [
        lambda: theirs.parallel_api_test(factory()),
        lambda: theirs.parallel_seed_test(factory),
        lambda: theirs.state_test(parallel_to_aec(factory()), factory()),
    ]


def _converted_tests(factory):
    return _parallel_tests(factory) + _aec_tests(lambda: parallel_to_aec(factory()))


def _give_up(*_):
    raise TimeoutError


def objections(tests):
    """Whether any of the tests raised or hung in five tries, and all that they warned of."""
    signal.signal(signal.SIGVTALRM, _give_up)
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        try:
            for test in tests * 5:  # their play is not seeded
                signal.setitimer(signal.ITIMER_VIRTUAL, 3)
                test()
        except Exception:
            return True, set()
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return False, {str(warning.message) for warning in caught}


@functools.cache
def _found(factory):
    report = check_environment(factory)
    blocked = [result for result in report.skipped if result.blocked_by]
    return BROKEN[factory] in [each.check for each in report.failures + report.warnings + blocked]


def compare():
    """A failure or a hang counts for them whatever its cause, and so does a warning that is new."""
    for title, kind, sound, tests in (
        ("parallel", ParallelEnv, Race, _parallel_tests),
        ("parallel, with their AEC tests too", ParallelEnv, Race, _converted_tests),
        ("turn-based", AECEnv, Sticks, _aec_tests),
    ):
        raised, usual_warnings = objections(tests(sound))
        assert not raised, f"PettingZoo's tests must pass {sound.__name__}"
        broken = [each for each in BROKEN if isinstance(each, type) and issubclass(each, kind)]
        ours, missed = 0, []
        for factory in broken:
            ours += _found(factory)
            raised, warned = objections(tests(factory))
            if not (raised or warned - usual_warnings):
                missed.append(factory.__name__)
        print(f"== {title}: of {len(broken)}, these checks find {ours}", end=" ")
        print(f"and PettingZoo's {len(broken) - len(missed)}. They miss {', '.join(missed)}.")

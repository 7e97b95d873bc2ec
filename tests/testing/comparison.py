"""Scores PettingZoo's own tests on the broken environments that are PettingZoo's kind."""

import contextlib
import io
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


def objections(tests):
    """Whether any of the tests raised, and all that they warned of."""
    raised = False
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        for test in tests:
            try:
                test()
            except Exception:
                raised = True
    return raised, {str(warning.message) for warning in caught}


def compare():
    """A failure counts for them whatever its cause, and so does a warning that is new."""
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
            report = check_environment(factory)
            ours += BROKEN[factory] in [each.check for each in report.failures + report.warnings]
            raised, warned = objections(tests(factory))
            if not (raised or warned - usual_warnings):
                missed.append(factory.__name__)
        print(f"== {title}: of {len(broken)}, these checks find {ours}", end=" ")
        print(f"and PettingZoo's {len(broken) - len(missed)}. They miss {', '.join(missed)}.")

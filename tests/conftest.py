"""What all tests share: the settings of their processes, and which cases are sweeps."""

import gc
import inspect
import os
import signal

import pytest

# Set before any backend is imported, and inherited by subprocesses.
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["OMP_NUM_THREADS"] = "1"  # each core has its own tests, and idle threads spin

# A background job ignores Ctrl-C, and so would the tests that press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    for marker in (
        "sweep: repeats a check over more games, seeds or combinations. `make test` leaves it out.",
        "sweep_except(lambda ...): marks as `sweep` each case for whose parameters it gives False.",
    ):
        config.addinivalue_line("markers", marker)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all modules and cases


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(name):
    """Applies `sweep_except`. It needs a lambda: pytest would take a named function for a test."""
    cases = yield
    if isinstance(cases, list) and (mark := cases[0].get_closest_marker("sweep_except")):
        (is_kept,) = mark.args
        names = inspect.signature(is_kept).parameters
        swept = [case for case in cases if not is_kept(*map(case.callspec.getparam, names))]
        assert len(swept) < len(cases), f"sweep_except leaves `make test` no case of {name}"
        for case in swept:
            case.add_marker(pytest.mark.sweep)
    return cases

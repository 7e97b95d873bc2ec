"""Interrupts the library at one line after another, as Ctrl-C might."""

import signal
import sys
from pathlib import Path

import marl_wrappers

SOURCE = str(Path(marl_wrappers.__file__).parent)


def first_ctrl_c():
    """The real signal, which the library may hold back."""
    signal.raise_signal(signal.SIGINT)


def second_ctrl_c():
    raise KeyboardInterrupt


def interrupted_at(count, function, interrupt=second_ctrl_c):
    """Calls `function`, and interrupts it before the library's line number `count`, from 0.

    Returns False if it had fewer lines. It fails if the interrupt does not reach the caller.
    """
    remaining = count

    def trace(frame, event, argument):
        nonlocal remaining
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line":
            remaining -= 1
            if remaining == -1:
                interrupt()
        return trace

    before = sys.gettrace()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
        signal.signal(signal.SIGINT, handler)
    assert remaining >= 0, "the interrupt was swallowed"
    return False

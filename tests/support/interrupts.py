"""Raises KeyboardInterrupt at one line of the library after another, as Ctrl-C might."""

import sys
from pathlib import Path

import marl_wrappers

SOURCE = str(Path(marl_wrappers.__file__).parent)


def interrupted_at(count, function):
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
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert remaining >= 0, "the interrupt was swallowed"
    return False

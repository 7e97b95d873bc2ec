"""Turns the first Ctrl-C into a request to stop between episodes, where a run can be saved."""

import contextlib
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 0.3
"""Launchers often pass a signal on to a process that got it already."""
_PATIENT_SECONDS = 1
_WAITING = "Finishing the episode, to save the run. Press Ctrl-C again to stop without saving."


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a test of whether a signal has come. A second one raises `KeyboardInterrupt`."""
    asked_at: list[float] = []
    notice = threading.Timer(_PATIENT_SECONDS, warnings.warn, [_WAITING])

    def handle(number: int, frame: Any) -> None:
        if not asked_at:
            asked_at.append(time.monotonic())
            notice.start()
        elif time.monotonic() - asked_at[0] > _ECHO_SECONDS:
            raise KeyboardInterrupt

    try:
        with handled_by(handle):
            yield lambda: bool(asked_at)
    finally:
        notice.cancel()


@contextlib.contextmanager
def handled_by(handler: Any) -> Iterator[None]:
    """Handles Ctrl-C and `kill` for a while, if this is the thread that Python gives them to."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield

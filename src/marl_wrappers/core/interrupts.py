"""The rule for Ctrl-C: the first one waits for a safe moment, and a second one raises at once."""

import contextlib
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 0.3
"""Launchers often pass a signal on to a process that got it already."""
_PATIENT_SECONDS = 1
_WAITING = "Finishing the episode or batch, to save the run. Press Ctrl-C again to stop unsaved."

Handler = Callable[[int, FrameType | None], object] | signal.Handlers


class _StopRequest:
    """Notes the first signal, and raises `KeyboardInterrupt` for a second."""

    def __init__(self, on_first: Callable[[], None] = lambda: None) -> None:
        self._on_first = on_first
        self._made_at: float | None = None

    def is_made(self) -> bool:
        return self._made_at is not None

    def handle(self, number: int, frame: FrameType | None) -> None:
        if self._made_at is None:
            self._made_at = time.monotonic()
            self._on_first()
        elif time.monotonic() - self._made_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Holds the first Ctrl-C back until the block ends. It yields a test of whether one has come.

    If the program has set a handler with `signal.signal`, that decides instead.
    """
    request = _StopRequest()
    if not _in_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield request.is_made
        return
    try:
        signal.signal(signal.SIGINT, request.handle)
        yield request.is_made
    finally:
        if signal.getsignal(signal.SIGINT) == request.handle:  # or the block has set its own
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if request.is_made():
            raise KeyboardInterrupt


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """For a run, which saves before it stops. It yields a test of whether Ctrl-C or `kill` came."""
    notice = threading.Timer(_PATIENT_SECONDS, warnings.warn, [_WAITING])
    request = _StopRequest(notice.start)
    try:
        with handled_by(request.handle):
            yield request.is_made
    finally:
        notice.cancel()


@contextlib.contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Handles Ctrl-C and `kill` for a while, if this is the thread that Python gives them to."""
    with contextlib.ExitStack() as stack:
        if _in_main_thread():
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

"""Runs checks in a worker process, which tells where it is before each call of the backend."""

import contextlib
import faulthandler
import math
import mmap
import os
import pickle
import signal
import sys
import time
import traceback
import weakref
from typing import Any

import cloudpickle

from marl_wrappers.arrays.errors import WorkerError
from marl_wrappers.factory import Recipe
from marl_wrappers.testing.check import Check, Fault
from marl_wrappers.testing.checks import BY_NAME, CHECKS
from marl_wrappers.testing.in_process import run_check
from marl_wrappers.testing.report import CheckResult
from marl_wrappers.testing.steps import JointAction, Place
from marl_wrappers.testing.subject import Subject
from marl_wrappers.vector.channel import Channel
from marl_wrappers.vector.shared_memory import SharedMemory
from marl_wrappers.vector.spawning import Process

_CHECK_SECONDS = 0.2
_START_SECONDS = 120
_EXIT_SECONDS = 5
_HANG_FIX = (
    "Look for a loop without an end, or a wait, in the call that gets the last of these actions "
    "(with none, in reset(), __init__ or close()). If it is only slow, raise hang_timeout."
)
_CRASH_FIX = (
    "Look for a call of exit(), or of native code with a bad value, in the call that gets the last "
    "of these actions (with none, in reset(), __init__ or close()). Standard error may show where."
)


class IsolatedChecks:
    """It starts a worker when it needs one, and ends it in `close`.

    Attributes:
        lost: Whether the latest check ended in a hang or a crash.
    """

    def __init__(
        self, recipe: Recipe, seed: int, max_steps: int, cache_folder: str, timeout: float | None
    ) -> None:
        try:
            self._pickled = cloudpickle.dumps((recipe, seed, max_steps, cache_folder))
        except Exception as error:
            raise TypeError(
                f"With isolate=True the factory and its options go to another process, but they "
                f"cannot be pickled: {error}. Make such objects inside the factory."
            ) from error
        self._timeout = math.inf if timeout is None else timeout
        self._process: Process | None = None
        self._place: Place | None = None
        self.lost = False

    def run_check(self, check: Check) -> CheckResult:
        """Raises a `Fault` if the worker hangs or dies."""
        self._place = None
        self.lost = False
        try:
            process = self._process or self._start()
            with contextlib.suppress(ConnectionError):  # the wait reports the death
                process.channel.send(check.name)
            while not isinstance(message := self._receive(process, self._timeout), CheckResult):
                self._follow(message)
        except BaseException:
            self.lost = True
            self.close()
            raise
        return message

    def close(self) -> None:
        process = self._process
        if process is None:
            return
        self._process = None
        try:
            if not self.lost:  # it ends by itself now, and releases what the backend holds
                process.channel.close()
                process.exit_code(_EXIT_SECONDS)
        finally:
            self._kill()

    def _start(self) -> Process:
        process = Process(_serve, SharedMemory(1), (self._pickled,))
        self._kill = weakref.finalize(self, process.kill)
        self._process = process
        if failure := self._receive(process, max(self._timeout, _START_SECONDS)):
            raise WorkerError(
                "The factory cannot be loaded in another process. Put it in a module that can be "
                f"imported, or do not isolate the checks.\n\n{failure}"
            )
        return process

    def _receive(self, process: Process, seconds: float) -> Any:
        channel = process.channel
        deadline = time.monotonic() + seconds
        while not channel.has_message():
            try:
                if channel.transfer(_CHECK_SECONDS):
                    continue
            except ConnectionError:
                raise self._death(process) from None
            if process.exit_code() is not None:  # a child of its own may hold the channel open
                raise self._death(process)
            if time.monotonic() >= deadline:
                found = f"a hang: no answer for {seconds:g} seconds"
                raise Fault("every call to return", found, place=self._place, fix=_HANG_FIX)
        return pickle.loads(channel.receive())

    def _death(self, process: Process) -> Fault:
        code = process.exit_code(_EXIT_SECONDS)
        how = signal.strsignal(-code) if code and code < 0 else f"exit code {code}"
        found = f"a crash: the process ended with {how}"
        return Fault("every call to return", found, place=self._place, fix=_CRASH_FIX)

    def _follow(self, news: tuple[int, int, list[JointAction]] | None) -> None:
        """The news is a seed, how many of the known actions still hold, and those after them."""
        if news is None:
            self._place = None
            return
        seed, kept, later = news
        actions = self._place.actions if self._place and kept else []
        actions[kept:] = later
        self._place = Place(seed, actions, len(actions))


def _serve(owner: Channel, _: mmap.mmap, pickled: bytes) -> None:
    os.dup2(2, 1)  # an environment's prints are not the report
    sys.stdout = sys.stderr
    faulthandler.enable()
    told: Place | None = None

    def send(message: object) -> None:
        owner.send_all(cloudpickle.dumps(message))

    def tell(place: Place | None) -> None:
        nonlocal told
        if place is None:
            send(None)
        else:
            kept = min(told.number, place.number) if told and told.actions is place.actions else 0
            send((place.seed, kept, place.actions[kept : place.number]))
        told = place

    try:
        recipe, seed, max_steps, cache_folder = pickle.loads(pickled)
    except Exception:
        send(traceback.format_exc())
        return
    send(None)
    subject = Subject(recipe, seed, max_steps, CHECKS, tell)
    with contextlib.suppress(ConnectionError):  # the owner has no more checks
        while True:
            send(run_check(BY_NAME[owner.receive()], subject, cache_folder))

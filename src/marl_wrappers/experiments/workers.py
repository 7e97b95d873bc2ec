"""Spreads the runs of an experiment over processes."""

import contextlib
import mmap
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

from marl_wrappers.arrays.errors import WorkerError, with_notes
from marl_wrappers.core.interrupts import STOP_SIGNALS, handled_by
from marl_wrappers.experiments.run import Reporter, Run
from marl_wrappers.vector.channel import Channel
from marl_wrappers.vector.shared_memory import SharedMemory
from marl_wrappers.vector.spawning import Process

_CHECK_SECONDS = 0.05
RunMaker = Callable[[int, Path], Run]
"""Takes a run's number and its folder."""


def play_in_workers(
    make_run: RunMaker,
    num_workers: int,
    folders: list[Path],
    report: Reporter,
    should_stop: Callable[[], bool],
) -> None:
    """Plays every run. If one fails, the others save and stop, and then its error is raised."""
    count = min(num_workers, len(folders))
    stop_flag = SharedMemory(1)
    running: list[Process] = []
    failures: list[Exception] = []
    try:
        for first in range(count):
            share = list(enumerate(folders))[first::count]
            # The workers ignore these signals, so only this process decides when to stop.
            running.append(Process(_work, stop_flag, (make_run, share), STOP_SIGNALS))
        while running:
            stop_flag.buffer[0] = bool(failures) or should_stop()
            time.sleep(_CHECK_SECONDS)
            for process in list(running):
                exit_code = process.exit_code()
                _pass_on(process.channel, report, failures)
                if exit_code is not None:
                    process.kill()  # which releases its descriptors
                    running.remove(process)
                if exit_code:
                    failures.append(WorkerError(f"A worker died with exit code {exit_code}."))
    finally:
        for process in running:
            process.kill()
    if failures:
        raise failures[0]


def _pass_on(channel: Channel, report: Reporter, failures: list[Exception]) -> None:
    with contextlib.suppress(ConnectionError):  # the worker has ended, and its exit code tells how
        while channel.transfer(0):
            pass
    while channel.has_message():
        message = channel.receive()
        if isinstance(message, Exception):
            failures.append(message)
        elif isinstance(message, str):
            warnings.warn(message, stacklevel=1)
        else:
            report(message)


def _work(
    parent: Channel,
    stop_flag: mmap.mmap,
    make_run: RunMaker,
    share: list[tuple[int, Path]],
) -> None:
    sending = threading.RLock()  # any thread may warn

    def send(message: object) -> None:
        with sending:
            parent.send_all(message)

    warnings.showwarning = lambda message, *_, **__: send(str(message))
    # Unlike SIG_IGN, a handler is not passed on to the processes that an environment starts.
    with handled_by(lambda *_: None):
        try:
            for index, folder in share:
                if not stop_flag[0]:
                    with contextlib.closing(make_run(index, folder)) as run:
                        run.play(send, lambda: bool(stop_flag[0]))
        except Exception as error:
            cause = f"{type(error).__name__}: {with_notes(error)}"
            failure = WorkerError(f"{folder.name} failed with {cause}")
            failure.add_note(traceback.format_exc())
            send(failure)

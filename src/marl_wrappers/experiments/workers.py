"""Spreads the runs of an experiment over processes."""

import contextlib
import multiprocessing
import signal
import threading
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from marl_wrappers.core.errors import WorkerError
from marl_wrappers.experiments.interrupts import handled_by
from marl_wrappers.experiments.run import Report, Run
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.vector.processes import main_module_hidden
from marl_wrappers.vector.worker import exit_with_parent

_CHECK_SECONDS = 0.1


def play_in_workers(
    settings: Settings, folders: list[Path], report: Report, should_stop: Callable[[], bool]
) -> None:
    """Plays every run. If one fails, the others save and stop, and then its error is raised."""
    context = multiprocessing.get_context("spawn")
    count = min(settings.num_workers, len(folders))
    stop = context.RawValue("b", False)  # without a lock, which a killed worker could keep
    workers: dict[Any, Any] = {}
    failures: list[Exception] = []
    try:
        # The workers start with signals ignored, so only this process decides when to stop.
        with main_module_hidden(), handled_by(signal.SIG_IGN):
            for first in range(count):
                near, far = context.Pipe(duplex=False)
                share = list(enumerate(folders))[first::count]
                process = context.Process(target=_work, args=(settings, share, far, stop))
                with far:
                    process.start()
                workers[near] = process
        running = dict(workers)
        while running:
            stop.value = bool(failures) or should_stop()
            wait(list(running), _CHECK_SECONDS)
            for connection, process in list(running.items()):
                ended = not process.is_alive()
                _pass_on(connection, report, failures)
                if ended and running.pop(connection).exitcode:
                    code = process.exitcode
                    failures.append(WorkerError(f"A worker died with exit code {code}."))
    finally:
        for connection, process in workers.items():
            process.kill()
            process.join()
            connection.close()
    if failures:
        raise failures[0]


def _pass_on(connection: Connection, report: Report, failures: list[Exception]) -> None:
    with contextlib.suppress(EOFError):
        while connection.poll():
            message = connection.recv()
            if isinstance(message, Exception):
                failures.append(message)
            elif isinstance(message, str):
                warnings.warn(message, stacklevel=1)
            else:
                report(message)


def _work(settings: Settings, share: list[tuple[int, Path]], parent: Connection, stop: Any) -> None:
    threading.Thread(target=exit_with_parent, daemon=True).start()
    warnings.showwarning = lambda message, *_, **__: parent.send(str(message))
    # Unlike SIG_IGN, a handler is not passed on to the processes that an environment starts.
    with handled_by(lambda *_: None):
        try:
            for index, folder in share:
                if not stop.value:
                    with contextlib.closing(Run(settings, index, folder)) as run:
                        run.play(parent.send, lambda: bool(stop.value))
        except Exception as error:
            failure = WorkerError(f"{folder.name} failed with {type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc())
            parent.send(failure)

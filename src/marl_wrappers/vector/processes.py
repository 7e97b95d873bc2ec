"""Talks to a vector's workers without ever waiting on a dead one, and ends them."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Collection
from typing import Any

from marl_wrappers.arrays.errors import WorkerError
from marl_wrappers.core.interrupts import STOP_SIGNALS
from marl_wrappers.vector.shared_memory import SharedMemory
from marl_wrappers.vector.spawning import Process
from marl_wrappers.vector.worker import serve

_CHECK_SECONDS = 0.2
_CLOSE_SECONDS = 2


class WorkerLostError(WorkerError):
    """The worker died or is stuck, so it cannot be asked again."""


@dataclasses.dataclass(slots=True)
class Request:
    """Once it is `done`, its `answer` is the worker's result or a `WorkerError`."""

    worker: "Worker"
    done: bool = False
    answer: Any = None


class Worker:
    """Answers carry the number of their request, so one that Ctrl-C left unread misleads nobody."""

    def __init__(self, memory: SharedMemory, rows: range, spin: float) -> None:
        self.rows = rows
        self._numbers = itertools.count()
        self._unanswered: dict[int, Request] = {}
        # A scheduler's `kill` hits the whole job, and the owner may need more steps to save.
        self.process = Process(serve, memory, (rows, spin), STOP_SIGNALS)
        self.channel = self.process.channel

    def __str__(self) -> str:
        first = self.rows[0]
        last = self.rows[-1]
        return (
            f"The worker of row {first}" if first == last else f"The worker of rows {first}-{last}"
        )

    def ask(self, method: Callable[..., Any], *arguments: Any) -> Request:
        number = next(self._numbers)
        request = Request(self)
        self._unanswered[number] = request
        with contextlib.suppress(ConnectionError):  # `wait` reports the death
            self.channel.send((number, method, arguments))
        return request

    def read_answer(self) -> None:
        """The message is dropped last, so that Ctrl-C cannot lose it."""
        number, failure, result = self.channel.peek()
        if failure is not None:
            result = WorkerError(f"{self} raised an exception.\n\n{failure}")
        if (request := self._unanswered.get(number)) is not None:
            request.answer = result
            request.done = True
            del self._unanswered[number]
        self.channel.drop()

    def death(self) -> WorkerLostError:
        exit_code = self.process.exit_code(_CHECK_SECONDS)
        return WorkerLostError(f"{self} died with exit code {exit_code}.")


def wait(requests: Collection[Request], timeout: float | None, patient: bool) -> None:
    """Waits until all are done. Unless `patient`, a lost worker raises at once."""
    seconds = math.inf if timeout is None else timeout
    deadline = time.monotonic() + seconds

    def advance(request: Request) -> None:
        worker = request.worker
        try:
            # This sleeps: when cores are scarce, spinning would take the workers' time.
            if worker.channel.has_message() or worker.channel.transfer(
                min(_CHECK_SECONDS, seconds)
            ):
                while worker.channel.has_message():
                    worker.read_answer()
                return
        except ConnectionError:
            raise worker.death() from None
        # Asked of the process, since a child of its own may hold its channel open.
        for each in [request] if patient else requests:
            if each.worker.process.exit_code() is not None:
                raise each.worker.death()
        if time.monotonic() >= deadline:
            raise WorkerLostError(
                f"{worker} is stuck: it gave no answer within the timeout of {timeout} seconds."
            )

    # Long requests go out first, or each worker would begin when the one before it is done.
    for sending in (True, False):
        for request in requests:
            try:
                while not (request.done or (sending and request.worker.channel.has_sent_all())):
                    advance(request)
            except WorkerLostError as error:
                if not patient:
                    raise
                request.answer = error
                request.done = True


def stop(workers: list[Worker], grace: float = _CLOSE_SECONDS) -> None:
    """Lets the workers close their environments, and kills those that take too long."""
    processes = [worker.process for worker in workers if worker.process.is_ours()]
    try:
        workers.clear()
        for process in processes:
            with contextlib.suppress(OSError):
                process.channel.send(None)
            process.channel.close()
        deadline = time.monotonic() + grace
        for process in processes:
            process.exit_code(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()

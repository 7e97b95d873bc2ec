"""Starts worker processes, talks to them without ever waiting on a dead one, and ends them."""

import contextlib
import math
import multiprocessing
import os
import socket
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from marl_wrappers.core.errors import WorkerError
from marl_wrappers.vector.channel import Channel
from marl_wrappers.vector.worker import serve

_CHECK_SECONDS = 0.2
_CLOSE_SECONDS = 2


class Worker:
    """A spawned process. Forking is unsafe beside the threads of PyTorch or JAX."""

    def __init__(self, arena: Any, rows: range, spin: float) -> None:
        self.rows = rows
        self.owner = os.getpid()
        self._asked = 0
        context = multiprocessing.get_context("spawn")
        near_end, far_end = socket.socketpair()
        self.channel = Channel(near_end)
        self.process = context.Process(target=serve, args=(far_end, arena, rows, spin), daemon=True)
        with far_end, main_module_hidden():
            self.process.start()

    def __str__(self) -> str:
        first = self.rows[0]
        last = self.rows[-1]
        return (
            f"The worker of row {first}" if first == last else f"The worker of rows {first}-{last}"
        )

    def ask(self, method: Callable[..., Any], *arguments: Any) -> None:
        self._asked += 1
        with contextlib.suppress(ConnectionError):  # `answers` reports the death
            self.channel.send((self._asked, method, arguments))

    def receive(self) -> tuple[bool, Any]:
        """Reads one message: whether it answers the latest request, and the result or error."""
        try:
            number, failure, result = self.channel.receive()
        except (EOFError, ConnectionError):
            return True, self.death()
        if failure is not None:
            result = WorkerError(f"{self} raised an exception.\n\n{failure}")
        return number == self._asked, result  # an older one's wait was interrupted

    def death(self) -> "WorkerLostError":
        self.process.join(_CHECK_SECONDS)
        return WorkerLostError(f"{self} died with exit code {self.process.exitcode}.")


class WorkerLostError(WorkerError):
    """The worker died or is stuck, so it cannot be asked again."""


@contextlib.contextmanager
def main_module_hidden() -> Iterator[None]:
    """Stops the child from running the user's script again. cloudpickle carries what it needs."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def answers(workers: list[Worker], timeout: float | None, patient: bool) -> list[Any]:
    """Each worker's result or `WorkerError`. Unless `patient`, a lost worker raises at once."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    results = []
    for worker in workers:
        done = False
        while not done:
            # This sleeps: when cores are scarce, spinning would take the workers' time.
            if worker.channel.ready(min(_CHECK_SECONDS, deadline - time.monotonic())):
                done, result = worker.receive()
                continue
            # Asked of the process, since a child of its own may hold its channel open.
            dead = [
                each for each in ([worker] if patient else workers) if not each.process.is_alive()
            ]
            if dead:
                done = True
                result = dead[0].death()
            elif time.monotonic() >= deadline:
                silence = f"it gave no answer within the timeout of {timeout} seconds"
                done = True
                result = WorkerLostError(f"{worker} is stuck: {silence}.")
        if isinstance(result, WorkerLostError) and not patient:
            raise result
        results.append(result)
    return results


def stop(workers: list[Worker], grace: float = _CLOSE_SECONDS) -> None:
    """Lets the workers close their environments, and kills those that take too long."""
    own = [worker for worker in workers if worker.owner == os.getpid()]  # not a fork's to stop
    workers.clear()
    try:
        for worker in own:
            with contextlib.suppress(OSError):
                worker.channel.send(None)
            worker.channel.close()
        deadline = time.monotonic() + grace
        for worker in own:
            worker.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for worker in own:
            worker.process.kill()
            worker.process.join()
            worker.process.close()

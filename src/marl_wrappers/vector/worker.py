"""What runs in a worker process."""

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from marl_wrappers.core.step import Step
from marl_wrappers.vector.buffer import StepBuffer
from marl_wrappers.vector.channel import Channel
from marl_wrappers.vector.local import local_source, make_rows

_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


def serve(end: socket.socket, arena: Any, rows: range, spin: float) -> None:
    """Answers each `(number, method, arguments)` with `(number, failure or None, result)`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    threading.Thread(target=exit_with_parent, daemon=True).start()
    multiprocessing.current_process().daemon = False  # so that environments may have children
    with contextlib.suppress(AttributeError, OSError):  # Linux only
        # A worker that wakes must not displace the parent before it has told the others.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    channel, share = Channel(end), _Share(arena, rows)
    try:
        while (request := _next_request(channel, spin)) is not None:
            number, method, arguments = request
            try:
                channel.send((number, None, getattr(share, method)(*arguments)))
            except Exception:
                channel.send((number, traceback.format_exc(), None))
    except (EOFError, ConnectionError):
        pass  # the parent has gone
    finally:
        share.close()


def _next_request(channel: Channel, spin: float) -> Any:
    """Stays awake for a moment first: the next step usually follows at once, and waking is slow."""
    deadline = time.monotonic() + spin
    while not channel.ready(0) and time.monotonic() < deadline:
        _yield_core()
    return channel.receive()


def exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)  # even if the main thread is stuck in an environment


class _Share:
    """A worker's rows, and its view of the shared buffer."""

    def __init__(self, arena: Any, rows: range) -> None:
        self._arena, self._rows = arena, rows
        self._source: Any = None

    def build(self, pickled: bytes) -> dict[str, np.ndarray]:
        recipe, layout = pickle.loads(pickled)
        rows = self._rows
        stacks = make_rows(recipe, rows, dataclasses.replace(layout, num_envs=None))
        own = dataclasses.replace(layout, num_envs=len(rows))
        self._buffer = StepBuffer(layout, self._arena.buffer).part(
            slice(rows.start, rows.stop), own
        )
        self._source = local_source(stacks, rows.start, self._buffer)
        return self._source.loaded  # type: ignore[no-any-return]

    def reset(self, pickled_options: bytes) -> list[np.ndarray]:
        return self._publish(self._source.reset(pickle.loads(pickled_options)))

    def step(self, cut: Sequence[int], abandoned: Sequence[int]) -> list[np.ndarray]:
        self._source.cut(cut)
        self._source.abandon(abandoned)
        return self._publish(self._source.step(self._buffer.read_actions(self._latest.blocks)))

    def _publish(self, step: Step) -> list[np.ndarray]:
        self._latest = step
        self._buffer.write(..., step)  # NumPy skips arrays that are in place already
        return self._buffer.texts

    def forward(self, method: str, *arguments: Any) -> bytes:
        # Infos may hold classes from the user's script, which plain pickle cannot find here.
        return cloudpickle.dumps(getattr(self._source, method)(*arguments))  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._source is not None:
            self._source.close()

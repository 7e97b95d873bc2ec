"""What runs in a worker process."""

import contextlib
import dataclasses
import math
import mmap
import os
import pickle
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from marl_wrappers.core.array_env import ArrayEnv
from marl_wrappers.core.attributes import visit_rows
from marl_wrappers.core.errors import IllegalActionError
from marl_wrappers.core.step import ArrayStep
from marl_wrappers.core.types import Rows
from marl_wrappers.stepping.stepper import Stepper
from marl_wrappers.vector.buffer import StepBuffer
from marl_wrappers.vector.channel import Channel
from marl_wrappers.vector.joined import make_rows

_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


def serve(channel: Channel, memory: mmap.mmap, rows: range, spin: float) -> None:
    """Answers each `(number, method, arguments)` with `(number, failure or None, result)`."""
    with contextlib.suppress(AttributeError, OSError):  # Linux only
        # A worker that wakes must not displace the parent before it has told the others.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    share = Share(memory, rows)
    latest_number = -math.inf
    try:
        while (request := _next_request(channel, spin)) is not None:
            number, method, arguments = request
            try:
                if number <= latest_number:  # a forked child counts on from its parent's number
                    latest_number = math.inf
                    raise RuntimeError(
                        "Two processes have used this vector. Let each make its own."
                    )
                latest_number = number
                channel.send((number, None, method(share, *arguments)))
            except Exception:
                channel.send((number, traceback.format_exc(), None))
    except ConnectionError:
        pass  # the parent has gone
    finally:
        share.close()


def _next_request(channel: Channel, spin: float) -> Any:
    """Stays awake for a moment first: the next step usually follows at once, and waking is slow."""
    deadline = time.monotonic() + spin
    while time.monotonic() < deadline and not (channel.has_message() or channel.transfer(0)):
        _yield_core()
    return channel.receive()


class Share:
    """A worker's rows, and its view of the shared buffer. Its methods count rows from its first."""

    def __init__(self, memory: mmap.mmap, rows: range) -> None:
        self._memory = memory
        self._rows = rows
        self._cleanup = contextlib.ExitStack()
        self.close = self._cleanup.close

    def build(self, pickled: bytes) -> bool:
        """Makes the environments, and tells whether they translate actions."""
        recipes, layout = pickle.loads(pickled)
        self._env = make_rows(recipes, self._rows, dataclasses.replace(layout, num_envs=None))
        self._cleanup.callback(self._env.close)
        self._buffer = StepBuffer(layout, self._memory, slice(self._rows.start, self._rows.stop))
        if isinstance(self._env, Stepper):
            tables = self._buffer.tables.items()
            self._env.observation_buffers = {name: table["observation"] for name, table in tables}
        return self._env.translates_actions

    def reset(self, pickled_options: bytes, rows: Rows) -> list[np.ndarray]:
        return self._publish(self._env.reset(pickle.loads(pickled_options), rows))

    def send(self, last_moves: Sequence[int], rows: Rows) -> IllegalActionError | None:
        self._env.truncate_after_move(last_moves)
        try:
            self._env.send(self._buffer.read_actions(rows), rows)
        except IllegalActionError as refusal:
            return refusal
        return None

    def recv(self) -> list[np.ndarray]:
        return self._publish(self._env.recv())

    def step(self, last_moves: Sequence[int], rows: Rows) -> list[np.ndarray]:
        self._env.truncate_after_move(last_moves)
        return self._publish(self._env.step(self._buffer.read_actions(rows), rows))

    def call(self, function: Callable[[ArrayEnv], Any]) -> bytes:
        # Infos may hold classes from the user's script, which plain pickle cannot find here.
        return cloudpickle.dumps(function(self._env))  # type: ignore[no-any-return]

    def visit(self, pickled_visit: bytes, rows: Sequence[int]) -> bytes:
        """Unlike the other methods, it counts rows from the vector's first."""
        visit = pickle.loads(pickled_visit)
        return self.call(lambda env: visit_rows(visit, env.backends(), rows, self._rows.start))

    def snapshot(self) -> bytes | TypeError:
        try:
            return cloudpickle.dumps(self._env.snapshot())  # type: ignore[no-any-return]
        except TypeError as refusal:
            return TypeError(str(refusal))

    def restore(self, pickled: bytes, seeds: Sequence[int] | None) -> None:
        self._env.restore(pickle.loads(pickled), seeds)

    def set_seed_streams(self, pickled: bytes) -> None:
        self._env.set_seed_streams(pickle.loads(pickled))

    def _publish(self, step: ArrayStep) -> list[np.ndarray]:
        self._buffer.write(step)
        return self._buffer.texts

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
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from marl_wrappers.arrays.errors import BackendError, IllegalActionError
from marl_wrappers.core.array_env import ArrayEnv, beneath
from marl_wrappers.core.attributes import visit_rows
from marl_wrappers.core.statistics import StatisticsTree
from marl_wrappers.core.step import ArrayStep
from marl_wrappers.core.types import Rows
from marl_wrappers.stepping.batched.stepper import BatchedStepper
from marl_wrappers.stepping.stepper import Stepper
from marl_wrappers.vector.assignments import Assignments, Place, assign, one_by_one, read_back
from marl_wrappers.vector.buffer import StepBuffer
from marl_wrappers.vector.channel import Channel
from marl_wrappers.vector.in_process import make_rows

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


class Handover(NamedTuple):
    """All that a new worker gets of the lost one's rows.

    Attributes:
        assignments: What `set_attr` has set.
        fresh_seeds: Ones that no episode has had, or None to leave the backends unseeded.
        unused_seeds: The caller's, if the next episodes are still owed them.
        pickled_options: Those of the latest reset, or None if there has been none.
        statistics: As the vector last saw them.
    """

    assignments: Assignments
    fresh_seeds: Sequence[int] | None
    unused_seeds: Sequence[int] | None
    pickled_options: bytes | None
    statistics: StatisticsTree


class Share:
    """A worker's rows, and its view of the shared buffer. Its methods count rows from its first."""

    def __init__(self, memory: mmap.mmap, rows: range) -> None:
        self._memory = memory
        self._rows = rows
        self._cleanup = contextlib.ExitStack()
        self.close = self._cleanup.close
        self._waiting: Assignments = {}
        """Those of a `Handover` whose attributes the backends have yet to create."""

    def build(self, pickled: bytes) -> bool:
        """Makes the environments, and tells whether they translate actions."""
        recipes, layout = pickle.loads(pickled)
        self._env = make_rows(recipes, self._rows, dataclasses.replace(layout, num_envs=None))
        self._cleanup.callback(self._env.close)
        self._buffer = StepBuffer(layout, self._memory, slice(self._rows.start, self._rows.stop))
        self._share_observations(True)
        return self._env.translates_actions

    def take_over(self, handover: Handover) -> None:
        """Makes a new worker ready to stand in for a lost one. It publishes nothing."""
        if handover.fresh_seeds is not None:
            self._env.seed(handover.fresh_seeds)
        if handover.pickled_options is not None:
            # The reset may need an attribute, and a setter may need the reset. So set them twice.
            for part in one_by_one(handover.assignments):
                with contextlib.suppress(Exception):
                    assign(part, self._env.backends(), self._rows.start)
            self._start_unplayed_episodes(handover.pickled_options)
        self._waiting = handover.assignments
        self._assign_waiting()
        if handover.unused_seeds is not None:
            self._env.seed(handover.unused_seeds)
        self._env.set_statistics(handover.statistics)

    def reset(self, pickled_options: bytes, rows: Rows) -> list[np.ndarray]:
        return self._publish(self._env.reset(pickle.loads(pickled_options), rows))

    def send(
        self, last_moves: Sequence[int], rows: Rows, *texts: np.ndarray
    ) -> IllegalActionError | None:
        self._env.truncate_after_move(last_moves)
        try:
            self._env.send(self._buffer.read_actions(rows, texts), rows)
        except IllegalActionError as refusal:
            return refusal
        return None

    def recv(self) -> list[np.ndarray]:
        return self._publish(self._env.recv())

    def step(self, last_moves: Sequence[int], rows: Rows, *texts: np.ndarray) -> list[np.ndarray]:
        self._env.truncate_after_move(last_moves)
        return self._publish(self._env.step(self._buffer.read_actions(rows, texts), rows))

    def info_values(self, keys: Sequence[str]) -> np.ndarray | BackendError:
        try:
            return self._env.info_values(keys)
        except BackendError as refusal:
            return refusal

    def call(self, function: Callable[[ArrayEnv], Any]) -> bytes:
        # Infos may hold classes from the user's script, which plain pickle cannot find here.
        return cloudpickle.dumps(function(self._env))  # type: ignore[no-any-return]

    def visit(self, pickled_visit: bytes, rows: Sequence[int]) -> bytes:
        """Unlike the other methods, it counts rows from the vector's first."""
        visit = pickle.loads(pickled_visit)
        answer = self.call(lambda env: visit_rows(visit, env.backends(), rows, self._rows.start))
        self._assign_waiting()
        return answer

    def snapshot(self) -> bytes | TypeError:
        try:
            return cloudpickle.dumps((self._env.snapshot(), self._waiting))  # type: ignore[no-any-return]
        except TypeError as refusal:
            return TypeError(str(refusal))

    def restore(
        self, pickled: bytes, seeds: Sequence[int] | None, in_doubt: list[Place]
    ) -> Assignments:
        """Returns what is then set at the places `in_doubt`."""
        saved, self._waiting = pickle.loads(pickled)
        self._env.restore(saved, seeds)
        # An attribute that exists already keeps the value which the restore has left it.
        backends = self._env.backends() if in_doubt or self._waiting else []
        for place in read_back(self._waiting, backends, self._rows.start):
            del self._waiting[place]
        return read_back(in_doubt, backends, self._rows.start)

    def set_seed_streams(self, pickled: bytes) -> None:
        self._env.set_seed_streams(pickle.loads(pickled))

    def _start_unplayed_episodes(self, pickled_options: bytes) -> None:
        """Only after a reset of all rows can some be reset alone, or be saved in a snapshot."""
        self._share_observations(False)  # the caller may hold views of the latest ones
        self._env.reset(pickle.loads(pickled_options))
        self._share_observations(True)
        *_, bottom = self._env, *beneath(self._env)
        if isinstance(bottom, BatchedStepper):
            bottom.unplayed[:] = True

    def _share_observations(self, shared: bool) -> None:
        """Whether a stepper writes them straight into the shared buffer."""
        if isinstance(self._env, Stepper):
            tables = self._buffer.tables.items() if shared else ()
            self._env.observation_buffers = {name: table["observation"] for name, table in tables}

    def _assign_waiting(self) -> None:
        if self._waiting:
            self._waiting = assign(self._waiting, self._env.backends(), self._rows.start)

    def _publish(self, step: ArrayStep) -> list[np.ndarray]:
        self._buffer.write(step)
        self._assign_waiting()
        return self._buffer.texts

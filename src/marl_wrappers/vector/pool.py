"""A vector whose rows live in worker processes and write their steps into shared memory."""

import itertools
import os
import pickle
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.heap import Arena
from typing import Any

import cloudpickle
import numpy as np

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.errors import WorkerError
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.core.source import Actions, Source
from marl_wrappers.core.statistics import State, common_state, merge_statistics
from marl_wrappers.core.step import Block, Step, snapshot
from marl_wrappers.vector.buffer import StepBuffer, bytes_per_step
from marl_wrappers.vector.processes import Worker, WorkerLostError, answers, stop
from marl_wrappers.vector.recovery import Recovery

_SPIN_SECONDS = 0.005
_START_SECONDS = 300
"""The least time that a worker gets for its imports and for making its environments."""


class WorkerPool(Source):
    def __init__(
        self,
        recipe: Callable[[], Environment],
        model: Source,
        layout: Layout,
        num_workers: int,
        copy: bool,
        timeout: float | None,
        restart: bool,
    ) -> None:
        super().__init__(layout, model.check_masks, model.name)
        self._copy, self._timeout = copy, timeout
        self._spin = _SPIN_SECONDS if num_workers <= (os.cpu_count() or 1) else 0
        try:
            self._pickled = cloudpickle.dumps((recipe, layout))
        except Exception as error:
            raise ValueError(
                f"The factory cannot be sent to workers ({error}). Let it create all that it "
                "needs, instead of holding environments, locks or open files."
            ) from error
        # An arena has no name, so the system frees it with the last process, however that ends.
        self._arena = Arena(bytes_per_step(layout))
        self._buffer = StepBuffer(layout, self._arena.buffer)
        self._recovery = Recovery(layout, self._buffer) if restart else None
        self._blocks: list[Block] = []
        self._cut: set[int] = set()
        self._seeds: Sequence[int] | None = None
        self._restarts = itertools.count()
        self._frozen: bool | None = None
        self._lost: WorkerError | None = None
        self._workers: list[Worker] = []
        self._stop = weakref.finalize(self, stop, self._workers)
        try:
            edges = [
                len(self._buffer.arrays["moves"]) * n // num_workers for n in range(num_workers + 1)
            ]
            for start, end in itertools.pairwise(edges):
                self._workers.append(Worker(self._arena, range(start, end), self._spin))
            states = self._build(self._workers)
        except BaseException:
            self.close()
            raise
        self._has_statistics, self._shared = bool(states[0]), common_state(states)
        self._last_read = states
        """Each worker's statistics as last seen here, which one that replaces it starts from."""

    def _build(self, workers: list[Worker]) -> list[State]:
        for worker in workers:
            worker.ask("build", self._pickled)
        return self._results(workers, self._timeout and max(self._timeout, _START_SECONDS))

    def _results(self, workers: list[Worker], timeout: float | None) -> list[Any]:
        try:
            results = answers(workers, timeout, patient=False)
        except WorkerLostError as error:
            self._lost = WorkerError(
                f"{error} The vector has been shut down. Make a new one; restart=True would "
                "replace such a worker and go on."
            )
            stop(self._workers, grace=0.2)
            raise self._lost from None
        for worker in workers:
            if isinstance(results[worker], WorkerError):
                raise results[worker]
        return [results[worker] for worker in workers]

    def _ask_all(self, method: str, arguments: Callable[[range], tuple[Any, ...]]) -> None:
        if self._lost is not None or self.closed:
            raise self._lost or RuntimeError("This environment is closed. Make a new one.")
        for worker in self._workers:
            worker.ask(method, *arguments(worker.rows))

    def _call(self, method: str, arguments: Callable[[range], tuple[Any, ...]]) -> list[Any]:
        """Asks all workers, waits, and under `restart` replaces the lost and asks them again."""
        self._ask_all(method, arguments)
        if self._recovery is None:
            return self._results(self._workers, self._timeout)
        results = answers(self._workers, self._timeout, patient=True)
        for position, worker in enumerate(self._workers):
            if isinstance(results[worker], WorkerLostError):
                worker = self._replace(position, results[worker])  # noqa: PLW2901
                worker.ask(method, *arguments(worker.rows))
                (results[worker],) = self._results([worker], self._timeout)
            elif isinstance(results[worker], WorkerError):
                raise results[worker]
        return [results[worker] for worker in self._workers]

    def _forward(self, method: str, *arguments: Any) -> list[Any]:
        if self.in_flight:
            raise RuntimeError("A step that send() began is under way. Call recv() first.")
        return list(map(pickle.loads, self._call("forward", lambda _: (method, *arguments))))

    def _replace(self, position: int, cause: WorkerError) -> Worker:
        """Starts a worker for the same rows, with fresh seeds, and resets it."""
        assert self._recovery is not None
        warnings.warn(f"Restarting a worker and truncating its episodes. {cause}", stacklevel=2)
        old = self._workers[position]
        worker = self._workers[position] = Worker(self._arena, old.rows, self._spin)
        stop([old], grace=0 if isinstance(cause, WorkerLostError) else 1)
        self._build([worker])
        requests: list[tuple[Any, ...]] = []
        if self._seeds is not None:
            restart = next(self._restarts)
            seeds = [derive_seed(self._seeds[row], 2, restart) for row in worker.rows]
            requests.append(("forward", "seed", seeds))
        if self._has_statistics:
            requests.append(("forward", "load_statistics", self._last_read[position]))
        if self._frozen is not None:
            requests.append(("forward", "set_frozen", self._frozen))
        for request in (*requests, ("reset", cloudpickle.dumps(self.options))):
            worker.ask(*request)
            (texts,) = self._results([worker], self._timeout)
        self._store_texts(worker, texts)
        self._recovery.lose(worker.rows)
        return worker

    def _store_texts(self, worker: Worker, texts: list[np.ndarray]) -> None:
        for array, part in zip(self._buffer.texts, texts, strict=True):
            array[worker.rows.start : worker.rows.stop] = part

    def _read(self) -> Step:
        if self._recovery is not None:
            self._recovery.mend()
        step = self._buffer.read(self._copy)
        self._blocks = [snapshot(block) for block in step.blocks]
        return step

    def seed(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._call("forward", lambda rows: ("seed", seeds[rows.start : rows.stop]))

    def reset(self, options: dict[str, Any] | None) -> Step:
        self._cut.clear()
        pickled = cloudpickle.dumps(options)
        for worker, texts in zip(
            self._workers, self._call("reset", lambda _: (pickled,)), strict=True
        ):
            self._store_texts(worker, texts)
        if self._recovery is not None:
            self._recovery.forget()
        return self._read()

    def step(self, actions: Actions | None) -> Step:
        self.send(actions)
        return self.recv()

    def send(self, actions: Actions | None) -> None:
        assert actions is not None  # a vector's edge always gives some
        marked = (sorted(self._cut), self._recovery.abandoned if self._recovery else ())
        self._buffer.write_actions(actions, self._blocks)
        self._ask_all(
            "step",
            lambda rows: tuple([r - rows.start for r in some if r in rows] for some in marked),
        )
        self._cut.clear()

    def recv(self) -> Step:
        if self._recovery is None:
            results = self._results(self._workers, self._timeout)
        else:
            found = answers(self._workers, self._timeout, patient=True)
            results = [found[worker] for worker in self._workers]
        for position, result in enumerate(results):
            if isinstance(result, WorkerError):
                self._replace(position, result)
            elif result:
                self._store_texts(self._workers[position], result)
        return self._read()

    def cut(self, rows: Sequence[int]) -> None:
        self._cut.update(rows)

    def ask(self, question: str) -> list[Any]:
        if question == "environment":
            raise AttributeError("The backends live in worker processes. Use num_workers=0.")
        return list(itertools.chain.from_iterable(self._forward("ask", question)))

    def close(self) -> None:
        self._stop()
        del self._arena, self._buffer, self._recovery, self._blocks

    def statistics(self) -> State:
        if not self._has_statistics:
            return {}
        self._last_read = self._forward("statistics")
        return merge_statistics(self._last_read, self._shared)

    def load_statistics(self, state: Mapping[str, np.ndarray]) -> None:
        if self._has_statistics:
            self._forward("load_statistics", dict(state))
            self._shared = dict(state)
            self._last_read = [self._shared] * len(self._workers)

    def set_frozen(self, frozen: bool) -> None:
        if self._has_statistics:
            self._forward("set_frozen", frozen)
            self._frozen = frozen
            self.statistics()  # so that a restart does not change what is frozen

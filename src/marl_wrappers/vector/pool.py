"""A vector whose rows live in worker processes and write their steps into shared memory."""

import itertools
import os
import pickle
import warnings
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.heap import Arena
from operator import methodcaller
from typing import Any

import cloudpickle
import numpy as np

from marl_wrappers.core.array_env import ArrayEnv
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.errors import WorkerError
from marl_wrappers.core.kernels import joined
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import leaves
from marl_wrappers.core.rows import row_numbers
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.core.statistics import StatisticsTree
from marl_wrappers.core.step import Actions, ArrayStep
from marl_wrappers.core.types import Agent, Infos, Nest, Options, Raw, Rows
from marl_wrappers.vector.buffer import StepBuffer, bytes_per_step
from marl_wrappers.vector.processes import Worker, WorkerLostError, answers, stop
from marl_wrappers.vector.worker import Share

_SPIN_SECONDS = 0.005
_START_SECONDS = 300
"""The least time that a worker gets for its imports and for making its environments."""
_Requests = dict[int, tuple[Any, ...]]
"""By the position of a worker, the arguments of its request."""


class WorkerPool(ArrayEnv):
    """With `restart`, it replaces a worker that fails and marks that one's rows in `lost_rows`."""

    def __init__(
        self,
        recipe: Callable[[], Environment],
        layout: Layout,
        num_workers: int,
        copy: bool,
        timeout: float | None,
        restart: bool,
    ) -> None:
        try:
            self._pickled = cloudpickle.dumps((recipe, layout))
        except Exception as error:
            raise ValueError(
                f"The factory cannot be sent to workers ({error}). Let it create all that it "
                "needs, instead of holding environments, locks or open files."
            ) from error
        self.layout = layout
        self.lost_rows = np.zeros(layout.batch_shape, bool)
        self._copy = copy
        self._timeout = timeout
        self._restart = restart
        self._spin = _SPIN_SECONDS if num_workers <= (os.cpu_count() or 1) else 0
        # An arena has no name, so the system frees it with the last process, however that ends.
        self._arena = Arena(bytes_per_step(layout))
        self._buffer = StepBuffer(layout, self._arena.buffer)
        self._last_moves: set[int] = set()
        self._stepping: list[int] = []
        self._sent_rows: Rows = None
        self._seeds: Sequence[int] | None = None
        self._pickled_options = pickle.dumps(None)
        self._restarts = itertools.count()
        self._failure: Exception | None = None
        self._workers: list[Worker] = []
        self._stop = weakref.finalize(self, stop, self._workers)
        try:
            edges = [len(self.lost_rows) * n // num_workers for n in range(num_workers + 1)]
            for start, end in itertools.pairwise(edges):
                self._workers.append(Worker(self._arena, range(start, end), self._spin))
            self.translates_actions = any(self._build(self._workers))
            self._statistics = tuple(self._call_all(methodcaller("get_statistics")))
            """Each worker's as last seen here, which one that replaces it starts from."""
        except BaseException:
            self.close()
            raise

    def seed(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._call([methodcaller("seed", seeds[w.rows.start : w.rows.stop]) for w in self._workers])

    def reset(self, options: Options, rows: Rows = None) -> ArrayStep:
        self._stepping = []
        self._pickled_options = cloudpickle.dumps(options)
        self._last_moves.difference_update(row_numbers(self.layout, rows).tolist())
        requests = {n: (self._pickled_options, own) for n, own in self._shares(rows).items()}
        return self._read(self._request(Share.reset, requests), rows)

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        self._check_running()
        if actions is not None:
            self._buffer.write_actions(actions, rows)
        requests: _Requests = {}
        for position, own in self._shares(rows).items():
            share = self._workers[position].rows
            last_moves = self._last_moves and self._last_moves.intersection(share)
            requests[position] = ([row - share.start for row in last_moves], own)
            self._last_moves -= last_moves
        if self.translates_actions:  # any worker may refuse, so none moves before all have agreed
            self._ask(Share.send, requests)
            refusals = self._wait(list(requests), WorkerError)
            for refusal in filter(None, refusals.values()):
                raise refusal
            requests = dict.fromkeys(refusals, ())
        self._ask(Share.recv if self.translates_actions else Share.step, requests)
        self._stepping = list(requests)
        self._sent_rows = rows

    def recv(self) -> ArrayStep:
        stepping = self._stepping
        self._stepping = []
        return self._read(self._wait(stepping, WorkerError), self._sent_rows)

    def truncate_after_move(self, rows: Sequence[int]) -> None:
        self._last_moves.update(rows)

    def agents(self) -> list[list[Agent]]:
        return joined(self._call_all(methodcaller("agents")))

    def infos(self) -> list[Infos]:
        return joined(self._call_all(methodcaller("infos")))

    def render(self) -> list[Raw]:
        return joined(self._call_all(methodcaller("render")))

    def backends(self) -> list[Raw]:
        raise AttributeError("The backends live in worker processes. Use num_workers=0.")

    def get_statistics(self) -> StatisticsTree:
        if leaves(self._statistics):
            self._statistics = tuple(self._call_all(methodcaller("get_statistics")))
        return self._statistics

    def set_statistics(self, tree: Nest) -> None:
        if leaves(tree):
            self._call([methodcaller("set_statistics", part) for part in tree])
            self._statistics = tree

    def close(self) -> None:
        self._failure = RuntimeError("This environment is closed. Make a new one.")
        self._stop()
        del self._arena, self._buffer

    def _shares(self, rows: Rows) -> dict[int, Rows]:
        """The workers that have some of these rows, each with those counted from its first."""
        if rows is None:
            return dict.fromkeys(range(len(self._workers)))
        shares: dict[int, Rows] = {}
        for position, worker in enumerate(self._workers):
            start, stop = np.searchsorted(rows, [worker.rows.start, worker.rows.stop])
            if start < stop:
                shares[position] = rows[start:stop] - worker.rows.start
        return shares

    def _read(self, texts: dict[int, list[np.ndarray]], rows: Rows) -> ArrayStep:
        for position, parts in texts.items():
            share = self._workers[position].rows
            for array, part in zip(self._buffer.texts, parts, strict=True):
                array[share.start : share.stop] = part
        return self._buffer.read(rows, self._copy)

    def _call_all(self, function: Callable[[ArrayEnv], Any]) -> list[Any]:
        return self._call([function] * len(self._workers))

    def _call(self, functions: list[Any]) -> list[Any]:
        """Applies each function to the `ArrayEnv` of one worker."""
        if self._stepping:
            raise RuntimeError("A step that send() began is under way. Call recv() first.")
        results = self._request(Share.call, dict(enumerate(zip(functions, strict=True))))
        return [pickle.loads(results[position]) for position in sorted(results)]

    def _request(self, method: Callable[..., Any], requests: _Requests) -> dict[int, Any]:
        """Asks and waits. A worker that replaces a lost one is asked again."""
        self._ask(method, requests)
        results = self._wait(list(requests), WorkerLostError)
        for position in requests.keys() - results.keys():
            results[position] = self._insist(self._workers[position], method, *requests[position])
        return results

    def _check_running(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _ask(self, method: Callable[..., Any], requests: _Requests) -> None:
        self._check_running()
        for position, arguments in requests.items():
            self._workers[position].ask(method, *arguments)

    def _wait(self, positions: list[int], replaced: type[WorkerError]) -> dict[int, Any]:
        """The answers, less those of workers that failed in that way and have been replaced."""
        workers = [self._workers[position] for position in positions]
        if not self._restart:
            return dict(zip(positions, self._results(workers, self._timeout), strict=True))
        results = {}
        found = answers(workers, self._timeout, patient=True)
        for position, result in zip(positions, found, strict=True):
            if isinstance(result, replaced):
                self._replace(position, result)
            elif isinstance(result, WorkerError):
                raise result
            else:
                results[position] = result
        return results

    def _results(self, workers: list[Worker], timeout: float | None) -> list[Any]:
        """The answers of workers that must not fail."""
        try:
            results = answers(workers, timeout, patient=False)
        except WorkerLostError as error:
            self._failure = WorkerError(
                f"{error} The vector has been shut down. Make a new one; restart=True would "
                "replace such a worker and go on."
            )
            stop(self._workers, grace=0.2)
            raise self._failure from None
        for result in results:
            if isinstance(result, WorkerError):
                raise result
        return results

    def _insist(self, worker: Worker, method: Callable[..., Any], *arguments: Any) -> Any:
        worker.ask(method, *arguments)
        return self._results([worker], self._timeout)[0]

    def _build(self, workers: list[Worker]) -> list[bool]:
        for worker in workers:
            worker.ask(Share.build, self._pickled)
        return self._results(workers, self._timeout and max(self._timeout, _START_SECONDS))

    def _replace(self, position: int, cause: WorkerError) -> None:
        """Starts a worker for the same rows, with fresh seeds, and resets it."""
        warnings.warn(f"Restarting a worker and truncating its episodes. {cause}", stacklevel=2)
        old = self._workers[position]
        self.lost_rows[old.rows.start : old.rows.stop] = True
        worker = self._workers[position] = Worker(self._arena, old.rows, self._spin)
        stop([old], grace=0 if isinstance(cause, WorkerLostError) else 1)
        self._build([worker])
        if self._seeds is not None:
            restart = next(self._restarts)
            seeds = [derive_seed(self._seeds[row], 2, restart) for row in worker.rows]
            self._insist(worker, Share.call, methodcaller("seed", seeds))
        self._insist(worker, Share.call, methodcaller("set_statistics", self._statistics[position]))
        self._insist(worker, Share.reset, self._pickled_options, None)

"""A vector whose rows live in worker processes and write their steps into shared memory."""

import itertools
import os
import pickle
import warnings
import weakref
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import cloudpickle
import numpy as np

from marl_wrappers.arrays.errors import BackendError, WorkerError
from marl_wrappers.arrays.kernels import chained
from marl_wrappers.arrays.nests import Nest, Raw, leaves
from marl_wrappers.core.array_env import ArrayEnv
from marl_wrappers.core.attributes import Assign, Visit
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.rows import row_numbers
from marl_wrappers.core.seeding import DerivedSeed, derive_seed
from marl_wrappers.core.statistics import StatisticsTree
from marl_wrappers.core.step import Actions, ArrayStep
from marl_wrappers.core.types import Agent, Infos, Origin, ResetOptions, Rows, Saved
from marl_wrappers.vector.assignments import Assignments, differing, of_rows, with_later
from marl_wrappers.vector.buffer import StepBuffer, bytes_per_step
from marl_wrappers.vector.in_process import RowRecipe
from marl_wrappers.vector.processes import Request, Worker, WorkerLostError, stop, wait
from marl_wrappers.vector.shared_memory import SharedMemory
from marl_wrappers.vector.worker import Handover, Share

_SPIN_SECONDS = 0.005
_START_SECONDS = 300
"""The least time that a worker gets for its imports and for making its environments."""
_MOST_TRIES = 3
_NO_OPTIONS = cloudpickle.dumps(None)
_Arguments = dict[int, tuple[Any, ...]]
"""By the position of a worker, the arguments of its request."""


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerPool(ArrayEnv):
    """With `restart`, it replaces a worker that fails and marks that one's rows in `lost_rows`.

    For that it keeps what goes into a `Handover`. `Recovery` answers for the lost rows.
    """

    def __init__(
        self,
        recipes: Sequence[RowRecipe],
        layout: Layout,
        num_workers: int,
        copy: bool,
        timeout: float | None,
        restart: bool,
    ) -> None:
        try:
            self._pickled = cloudpickle.dumps((recipes, layout))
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
        self._spin = _SPIN_SECONDS if num_workers <= _usable_cores() else 0
        self._memory = SharedMemory(bytes_per_step(layout))
        self._buffer = StepBuffer(layout, self._memory.buffer)
        self._last_moves: set[int] = set()
        self._stepping: dict[int, Request] = {}
        self._sent_rows: Rows = None
        self._seeds: Sequence[int] | None = None
        self._seeds_unused = False
        """Whether nothing has been played since `_seeds` were given."""
        self._pickled_options: bytes | None = None
        """Those of the latest reset that succeeded."""
        self._assignments: Assignments = {}
        self._restarts = itertools.count()
        self._to_replace: set[int] = set()
        """A position stays here until its new worker is ready, so Ctrl-C leaves none half made."""
        self._failure: Exception | None = None
        self._workers: list[Worker] = []
        self._stop = weakref.finalize(self, stop, self._workers)
        try:
            edges = [len(self.lost_rows) * n // num_workers for n in range(num_workers + 1)]
            for start, end in itertools.pairwise(edges):
                self._workers.append(Worker(self._memory, range(start, end), self._spin))
            self.translates_actions = any(self._build(self._workers))
            pickled = self._insist(self._workers, Share.call, methodcaller("get_statistics"))
            self._statistics = tuple(map(pickle.loads, pickled))
            """Each worker's as last seen here, which one that replaces it starts from."""
        except BaseException:
            self.close()
            raise

    def seed(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._seeds_unused = True
        self._call([methodcaller("seed", seeds[w.rows.start : w.rows.stop]) for w in self._workers])

    def get_seed_streams(self) -> Saved:
        # As bytes, since they may hold classes that plain pickle cannot send back.
        arguments = dict.fromkeys(range(len(self._workers)), (methodcaller("get_seed_streams"),))
        return self._seeds, self._seeds_unused, self._request(Share.call, arguments)

    def set_seed_streams(self, saved: Saved) -> None:
        self._seeds, self._seeds_unused, shares = saved
        self._request(Share.set_seed_streams, {n: (share,) for n, share in shares.items()})

    def reset(self, reset_options: ResetOptions, rows: Rows = None) -> ArrayStep:
        return self._reset(cloudpickle.dumps(reset_options), rows)

    def reset_as_before(self, rows: Rows) -> ArrayStep:
        assert self._pickled_options is not None
        return self._reset(self._pickled_options, rows)

    def _reset(self, pickled_options: bytes, rows: Rows) -> ArrayStep:
        self._stepping = {}
        self._last_moves.difference_update(row_numbers(self.layout, rows).tolist())
        arguments = {n: (pickled_options, own) for n, own in self._shares(rows).items()}
        # A mistake in new options must not cost the workers, and no other worker would do better.
        trusted = pickled_options in (self._pickled_options, _NO_OPTIONS)
        try:
            texts = self._request(
                Share.reset, arguments, WorkerError if trusted else WorkerLostError
            )
        finally:
            self._seeds_unused = False
        self._pickled_options = pickled_options
        return self._read(texts, rows)

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        self._check_running()
        if actions is not None:
            self._buffer.write_actions(actions, rows)
        arguments: _Arguments = {}
        for position, own in self._shares(rows).items():
            share = self._workers[position].rows
            last_moves = self._last_moves and self._last_moves.intersection(share)
            arguments[position] = ([row - share.start for row in last_moves], own)
            for texts in self._buffer.action_texts:
                arguments[position] += (texts[share.start : share.stop],)
            self._last_moves -= last_moves
        if self.translates_actions:  # any worker may refuse, so none moves before all have agreed
            refusals = self._wait(self._ask(Share.send, arguments), WorkerError)
            for refusal in filter(None, refusals.values()):
                raise refusal
            arguments = dict.fromkeys(refusals, ())
        self._sent_rows = rows
        self._stepping = self._ask(Share.recv if self.translates_actions else Share.step, arguments)

    def recv(self) -> ArrayStep:
        stepping = self._stepping
        self._stepping = {}
        texts = self._wait(stepping, WorkerError)
        self._seeds_unused = False
        return self._read(texts, self._sent_rows)

    def truncate_after_move(self, rows: Sequence[int]) -> None:
        self._last_moves.update(rows)

    def agents(self) -> list[list[Agent]]:
        return chained(self._call_all(methodcaller("agents")))

    def infos(self) -> list[Infos]:
        return chained(self._call_all(methodcaller("infos")))

    def info_values(self, keys: Sequence[str]) -> np.ndarray:
        answers = self._request(
            Share.info_values, dict.fromkeys(range(len(self._workers)), (keys,))
        )
        shares = [answers[position] for position in sorted(answers)]
        for refusal in shares:
            if isinstance(refusal, BackendError):
                raise refusal
        return np.concatenate(shares)

    def info_keys(self) -> set[str]:
        return set().union(*self._call_all(methodcaller("info_keys")))

    def render(self) -> list[Raw]:
        return chained(self._call_all(methodcaller("render")))

    def backends(self) -> list[Raw]:
        raise AttributeError("The backends live in worker processes. Use num_workers=0.")

    def visit(self, visit: Visit, rows: Sequence[int]) -> list[Any]:
        try:
            pickled = cloudpickle.dumps(visit)
        except Exception as error:
            raise ValueError(
                f"That value cannot be sent to workers ({error}). Pass plain data, and let the "
                "backend create what it needs."
            ) from error
        wanted = set(rows)
        own = [sorted(wanted.intersection(worker.rows)) for worker in self._workers]
        arguments = {n: (pickled, share) for n, share in enumerate(own) if share}
        answers = self._request(Share.visit, arguments)
        if self._restart and isinstance(visit, Assign):
            assigned = {(visit.name, row): pickled for row in rows}
            self._assignments = with_later(self._assignments, assigned)
        results: dict[int, Any] = {}
        for position, answer in answers.items():
            results.update(zip(own[position], pickle.loads(answer)))
        return [results[row] for row in rows]

    def origin(self) -> Origin:
        return f"num_workers={len(self._workers)}, restart={self._restart}", *self._call_all(
            methodcaller("origin")
        )

    def snapshot(self) -> Saved:
        shares = self._request(Share.snapshot, dict.fromkeys(range(len(self._workers)), ()))
        for refusal in shares.values():
            if isinstance(refusal, TypeError):
                raise refusal
        last_moves = frozenset(self._last_moves)
        seeding = self._seeds, self._seeds_unused
        return shares, last_moves, self._pickled_options, seeding, self._assignments

    def restore(self, saved: Saved, seeds: Sequence[int] | None) -> None:
        shares, last_moves, self._pickled_options, seeding, assignments = saved
        self._last_moves = set(last_moves)
        self._stepping = {}
        self._seeds, self._seeds_unused = seeding if seeds is None else (seeds, False)
        # An adapter decides which attributes its snapshot holds, so only the backend can tell.
        in_doubt = differing(assignments, self._assignments)
        arguments = {
            position: (
                shares[position],
                seeds and seeds[worker.rows.start : worker.rows.stop],
                [(name, row) for name, row in in_doubt if row in worker.rows],
            )
            for position, worker in enumerate(self._workers)
        }
        for found in self._request(Share.restore, arguments).values():
            assignments = with_later(assignments, found)
        self._assignments = assignments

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
        del self._memory, self._buffer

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
        """Applies each function to the `ArrayEnv` of one worker, after any step under way."""
        results = self._request(Share.call, dict(enumerate(zip(functions, strict=True))))
        return [pickle.loads(results[position]) for position in sorted(results)]

    def _request(
        self,
        method: Callable[..., Any],
        arguments: _Arguments,
        replaced: type[WorkerError] = WorkerLostError,
    ) -> dict[int, Any]:
        """Asks and waits. A worker that replaces a lost one is asked again."""
        results: dict[int, Any] = {}
        for _ in range(_MOST_TRIES):
            requests = self._ask(method, arguments)
            results |= self._wait(requests, replaced)
            arguments = {n: each for n, each in arguments.items() if n not in results}
            if not arguments:
                return results
        raise WorkerError(
            f"{_MOST_TRIES} workers in a row failed in this call. Use num_workers=0 to find "
            f"the cause. {requests[min(arguments)].answer}"
        )

    def _check_running(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _ask(self, method: Callable[..., Any], arguments: _Arguments) -> dict[int, Request]:
        self._check_running()
        self._replace_lost_workers()
        return {n: self._workers[n].ask(method, *each) for n, each in arguments.items()}

    def _wait(self, requests: dict[int, Request], replaced: type[WorkerError]) -> dict[int, Any]:
        """The answers, less those of workers that failed in that way and have been replaced."""
        self._check_running()
        try:
            wait(requests.values(), self._timeout, patient=self._restart)
        except WorkerLostError as error:
            self._failure = WorkerError(
                f"{error} The vector has been shut down. Make a new one; restart=True would "
                "replace such a worker and go on."
            )
            stop(self._workers, grace=0.2)
            raise self._failure from None
        results = {}
        for position, request in requests.items():
            if not isinstance(request.answer, WorkerError):
                results[position] = request.answer
            elif self._restart and isinstance(request.answer, replaced):
                self._give_up(position, request.answer)
            else:
                raise request.answer
        self._replace_lost_workers()
        return results

    def _insist(
        self,
        workers: list[Worker],
        method: Callable[..., Any],
        *arguments: Any,
        least_seconds: float = 0,
    ) -> list[Any]:
        """The answers of new workers, whose failure is always an error."""
        requests = [worker.ask(method, *arguments) for worker in workers]
        wait(requests, self._timeout and max(self._timeout, least_seconds), patient=False)
        for request in requests:
            if isinstance(request.answer, WorkerError):
                raise request.answer
        return [request.answer for request in requests]

    def _build(self, workers: list[Worker]) -> list[bool]:
        return self._insist(workers, Share.build, self._pickled, least_seconds=_START_SECONDS)

    def _give_up(self, position: int, cause: WorkerError) -> None:
        worker = self._workers[position]
        warnings.warn(f"Restarting a worker and truncating its episodes. {cause}", stacklevel=2)
        self.lost_rows[worker.rows.start : worker.rows.stop] = True
        self._stepping.pop(position, None)
        self._to_replace.add(position)
        stop([worker], grace=0 if isinstance(cause, WorkerLostError) else 1)

    def _replace_lost_workers(self) -> None:
        failures = 0
        while self._to_replace:
            position = min(self._to_replace)
            try:
                self._replace(position)
            except WorkerError as error:
                stop([self._workers[position]], grace=1)
                failures += 1
                if failures == _MOST_TRIES:
                    raise WorkerError(
                        f"A lost worker could not be replaced in {failures} tries. Remove the "
                        f"cause and call reset(), or make a new vector. {error}"
                    ) from None
            else:
                self._to_replace.remove(position)
                failures = 0

    def _replace(self, position: int) -> None:
        old = self._workers[position]
        if not old.process.is_ours():  # two workers would write the same rows
            raise RuntimeError("A forked process cannot replace a worker. Make a new vector here.")
        stop([old], grace=0)  # Ctrl-C may have left it running
        new = Worker(self._memory, old.rows, self._spin)
        self._workers[position] = new
        self._build([new])
        self._insist([new], Share.take_over, self._handover(position))

    def _handover(self, position: int) -> Handover:
        rows = self._workers[position].rows
        given = self._seeds and self._seeds[rows.start : rows.stop]
        fresh = None
        if given and self.layout.reseeds:
            restart = next(self._restarts)
            fresh = [DerivedSeed(derive_seed(seed, 2, restart)) for seed in given]
        return Handover(
            assignments=of_rows(self._assignments, rows),
            fresh_seeds=fresh,
            unused_seeds=given if self._seeds_unused else None,
            pickled_options=self._pickled_options,
            statistics=self._statistics[position],
        )

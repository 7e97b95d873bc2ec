"""Rollout workers as Ray actors."""

import dataclasses
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.errors import WorkerError, check_timeout, require, whole_number
from marl_wrappers.core.nests import map_leaves
from marl_wrappers.core.statistics import State, checked_state, merge_statistics
from marl_wrappers.factory import Recipe
from marl_wrappers.rollouts.policies import Policies, PolicyMapping, by_name, check_known
from marl_wrappers.rollouts.sample_batch import SampleBatch
from marl_wrappers.rollouts.worker import RolloutWorker

_MOST_DEATHS = 3
_CLOSE_SECONDS = 2


def _ray() -> Any:
    return require("ray", "ray", "ray")


class _RolloutActor:
    """Each request names the current policies and statistics, so a new actor needs no history."""

    def __init__(self, arguments: dict[str, Any], policies: dict[str, Any] | None) -> None:
        self._arguments = arguments
        self._references = policies
        self._built: RolloutWorker | None = None

    @property
    def _worker(self) -> RolloutWorker:
        # Not in the constructor, where Ray would report a mistake as the actor's death.
        if self._built is None:
            policies = self._references and _fetch(self._references)
            self._built = RolloutWorker(policies=policies, **self._arguments)
        return self._built

    def _statistics(self) -> State:
        env = self._worker.env
        return env.state_dict() if isinstance(env, Environment) else {}

    def describe(self) -> tuple[list[str], State]:
        return list(self._worker._callers), self._statistics()

    def sample(self, policies: dict[str, Any], statistics: State) -> tuple[SampleBatch, State]:
        worker = self._worker
        held = self._references or {}
        worker.set_policies(_fetch({n: ref for n, ref in policies.items() if ref != held.get(n)}))
        self._references = policies
        if statistics:
            worker.env.load_state_dict(statistics)
        return worker.sample(), self._statistics()

    def close(self) -> None:
        if self._built is not None:
            self._built.close()


def _fetch(references: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _ray().get(reference) for name, reference in references.items()}


@dataclasses.dataclass(eq=False)
class _ActorSlot:
    """The place of one actor, and of those that replace it."""

    actor: Any
    request: Any = None
    loaded: State | None = None
    """The statistics that the request began with, or None if its own are not to be merged."""
    deaths: int = 0


class RayRolloutPool:
    """`RolloutWorker`s on the Ray that you have started. It never starts one.

    Each batch brings its actor's running statistics, which are merged, and each request takes the
    merged ones back. A dead actor is replaced, with a warning, by one with a fresh seed.

    Args:
        id_or_factory: As for `RolloutWorker`.
        policies: As for `RolloutWorker`. Each actor gets a copy.
        policy_mapping_fn: As for `RolloutWorker`.
        num_actors: The number of workers.
        actor_options: Ray's options for each actor. By default it reserves one CPU.
        wait_timeout: Seconds after which waiting for an actor is a `WorkerError`, or None.
        **worker_options: The other arguments of `RolloutWorker`, which apply to each actor.
    """

    def __init__(
        self,
        id_or_factory: str | Callable[..., Any],
        policies: Policies = None,
        policy_mapping_fn: PolicyMapping = None,
        *,
        num_actors: int = 2,
        actor_options: Mapping[str, Any] | None = None,
        wait_timeout: float | None = 300,
        **worker_options: Any,
    ) -> None:
        num_actors = whole_number("num_actors", num_actors)
        check_timeout("wait_timeout", wait_timeout)
        options = {"num_cpus": 1, **(actor_options or {})}
        if options.get("max_restarts") or "worker_index" in worker_options:
            raise ValueError(
                "The pool numbers and replaces its actors itself, so that episode ids stay unique. "
                "Leave out worker_index and max_restarts."
            )
        self._ray = _ray()
        self._timeout = wait_timeout
        self._closed = False
        self._check_running()
        own = inspect.signature(RolloutWorker).parameters
        recipe = Recipe.of(id_or_factory, {k: v for k, v in worker_options.items() if k not in own})
        self._arguments = {key: value for key, value in worker_options.items() if key in own}
        self._arguments |= {"id_or_factory": recipe, "policy_mapping_fn": policy_mapping_fn}
        self._named = policies is not None
        self._references = self._put(policies) if self._named else {}
        self._actor_class = self._ray.remote(**options)(_RolloutActor)
        self._indices = itertools.count()
        self._slots = [_ActorSlot(self._new_actor()) for _ in range(num_actors)]
        self._turns = list(self._slots)
        """Those that have waited longest come first, so that a fast actor starves no other."""
        self._delivered: dict[_ActorSlot, SampleBatch] = {}
        try:
            requests = [slot.actor.describe.remote() for slot in self._slots]
            self._wait(requests, num_actors)
            self._names, self._statistics = self._ray.get(requests)[0]
        except BaseException:
            self.close()
            raise

    def sample(self) -> SampleBatch:
        """Gets one batch from every actor, and returns them joined, in the order of the actors."""
        self._check_running()
        slots = [slot for slot in self._slots if slot not in self._delivered]
        self._ask(slots)
        failures = []
        for slot in slots:  # in a fixed order, so that merged statistics repeat under one seed
            try:
                self._receive([slot])
            except self._ray.exceptions.RayTaskError as error:
                failures.append(error)  # hear all out, or the next call would raise this again
        if failures:
            raise failures[0]
        return SampleBatch.concatenate([self._delivered.pop(slot) for slot in self._slots])

    def as_ready(self, num_batches: int | None = None) -> Iterator[SampleBatch]:
        """Yields each actor's batches as they come, without end if `num_batches` is None.

        The actors play on while you use a batch, so each may deliver one more from the policies
        before a `set_policies`. Batches that are under way when you stop go to the next call.
        """
        if num_batches is None:
            return self._stream(math.inf)
        return self._stream(whole_number("num_batches", num_batches, 0))

    def _stream(self, remaining: float) -> Iterator[SampleBatch]:
        while remaining:
            self._check_running()
            self._keep_busy(remaining)
            if not self._delivered:
                self._receive([slot for slot in self._turns if slot.request is not None])
            slot = next(iter(self._delivered))
            self._turns.remove(slot)
            self._turns.append(slot)
            batch = self._delivered.pop(slot)
            remaining = remaining - 1
            self._keep_busy(remaining)
            # A copy, since arrays in the object store are read-only and hold on to its memory.
            yield SampleBatch(map_leaves(np.array, dict(batch)), batch.env_steps)

    def set_policies(self, policies: Policies) -> None:
        """Replaces the policies that are named. Each goes into the object store once."""
        self._check_running()
        check_known(by_name(policies), self._names)
        self._references = self._references | self._put(policies)

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of the merged running statistics, as of the batches that have come in."""
        return {key: value.copy() for key, value in self._statistics.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the running statistics of all actors, from their next batch on."""
        self._statistics = checked_state(state, like=self._statistics)
        for slot in self._slots:
            slot.loaded = None

    def close(self) -> None:
        """Closes the environments and ends the actors. Ray itself runs on."""
        was_closed = self._closed
        self._closed = True
        if not was_closed and self._ray.is_initialized():
            requests = [slot.actor.close.remote() for slot in self._slots]
            self._ray.wait(requests, num_returns=len(requests), timeout=_CLOSE_SECONDS)
            for slot in self._slots:
                self._ray.kill(slot.actor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_running(self) -> None:
        if self._closed:
            raise RuntimeError("This pool is closed. Make a new one.")
        if not self._ray.is_initialized():  # most of Ray's functions would start one unasked
            raise RuntimeError("RayRolloutPool never starts Ray. Call ray.init() first.")

    def _put(self, policies: Policies) -> dict[str, Any]:
        return {name: self._ray.put(policy) for name, policy in by_name(policies).items()}

    def _new_actor(self) -> Any:
        arguments = self._arguments | {"worker_index": next(self._indices)}
        return self._actor_class.remote(arguments, self._references if self._named else None)

    def _keep_busy(self, wanted: float) -> None:
        idle = [s for s in self._turns if s.request is None and s not in self._delivered]
        busy = len(self._slots) - len(idle)
        self._ask(idle[: max(int(min(wanted, len(self._slots))) - busy, 0)])

    def _ask(self, slots: list[_ActorSlot]) -> None:
        for slot in slots:
            if slot.request is None:
                slot.loaded = self._statistics
                slot.request = slot.actor.sample.remote(self._references, slot.loaded)

    def _receive(self, slots: list[_ActorSlot]) -> None:
        """Waits until one of these has delivered, and replaces those that die meanwhile."""
        errors = self._ray.exceptions
        while True:
            requests = {slot.request: slot for slot in slots}
            (request,) = self._wait(list(requests), 1)
            slot = requests[request]
            slot.request = None
            try:
                self._delivered[slot], statistics = self._ray.get(request)
            except errors.RayTaskError:  # the user's own code raised, and the actor lives
                raise
            except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
                self._replace(slot, error)
                continue
            slot.deaths = 0
            if slot.loaded:
                self._statistics = merge_statistics([self._statistics, statistics], slot.loaded)
            return

    def _replace(self, slot: _ActorSlot, cause: Exception) -> None:
        self._ray.kill(slot.actor)  # it may only be out of reach
        slot.actor = self._new_actor()
        slot.deaths = slot.deaths + 1
        if slot.deaths >= _MOST_DEATHS:
            raise WorkerError(
                f"{slot.deaths} actors in a row died before their first batch. Run one "
                "RolloutWorker with the same arguments to find the cause."
            ) from cause
        warnings.warn(f"Replacing a lost actor. Its open episodes are gone. {cause}", stacklevel=4)
        self._ask([slot])

    def _wait(self, requests: list[Any], count: int) -> list[Any]:
        ready, _ = self._ray.wait(requests, num_returns=count, timeout=self._timeout)
        if len(ready) < count:
            raise WorkerError(
                f"An actor has not answered in {self._timeout} seconds. Either it is slow, and "
                "wait_timeout should be higher, or the cluster lacks what num_actors and "
                f"actor_options ask for. Free now: {self._ray.available_resources()}."
            )
        return ready  # type: ignore[no-any-return]

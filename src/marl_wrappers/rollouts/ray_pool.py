"""Rollout workers as Ray actors."""

import collections
import dataclasses
import itertools
import math
import pickle
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from marl_wrappers.arrays.errors import (
    WorkerError,
    check_timeout,
    require_extra,
    whole_number,
)
from marl_wrappers.arrays.nests import Array
from marl_wrappers.batches.sample_batch import SampleBatch
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.interrupts import deferring_ctrl_c
from marl_wrappers.core.statistics import State, checked_state, merge_statistics
from marl_wrappers.factory import Recipe, WrapperEntry
from marl_wrappers.rollouts.batch_size import BatchMode, StepUnit
from marl_wrappers.rollouts.caller import initial_memory_of
from marl_wrappers.rollouts.held_generators import reseed_held_generators
from marl_wrappers.rollouts.policy import Policies, PolicyMapping, by_name
from marl_wrappers.rollouts.roster import Matchmaker, check_known
from marl_wrappers.rollouts.worker import RolloutWorker

_MOST_ACTORS = 16_384
_MOST_DEATHS = 3
_CLOSE_SECONDS = 2
_HELD_GENERATORS = 6
"""Sets their seeds apart from the others that follow from the pool's."""
_LONGEST_SECONDS = 10**9
"""As good as for ever. An infinite timeout overflows in Ray."""


def _ray() -> Any:
    return require_extra("ray", "ray")


class _RolloutActor:
    """Each request names the current policies and statistics, so a new actor needs no history."""

    def __init__(self, arguments: bytes, index: int, policies: dict[str, Any] | None) -> None:
        self._arguments = arguments
        self._index = index
        self._references = policies
        self._forgettings: dict[str, int] = {}
        self._built: RolloutWorker | None = None
        self._unreported_since: State | None = None
        """The statistics with which a request began that has failed. Its rows are still here."""

    @property
    def _worker(self) -> RolloutWorker:
        # Not in the constructor, where Ray would report a mistake as the actor's death.
        if self._built is None:
            policies = self._references and _fetch(self._references)
            arguments = pickle.loads(self._arguments)
            self._built = RolloutWorker(policies=policies, worker_index=self._index, **arguments)
            path = (_HELD_GENERATORS, self._index)
            self._seeds = np.random.SeedSequence(arguments.get("seed"), spawn_key=path)
            self._reseed([arguments.get("matchmaker"), *(policies or {}).values()])
        return self._built

    def _reseed(self, holders: Iterable[object]) -> None:
        """Every actor gets the same generators, and gets them again with each new version."""
        for holder in holders:
            reseed_held_generators(holder, self._seeds.spawn(1)[0])

    def _statistics(self) -> State:
        env = self._worker.env
        return env.state_dict() if isinstance(env, Environment) else {}

    def describe(self) -> tuple[list[str] | None, State]:
        """The only names that policies may have, or None if any will do, and the statistics."""
        roster = self._worker._sampler.roster
        return None if roster.fixed is None else roster.names, self._statistics()

    def sample(
        self, policies: dict[str, Any], forgettings: dict[str, int], statistics: State | None
    ) -> tuple[SampleBatch, State]:
        self._forget_memories(forgettings)
        worker = self._worker
        held = self._references or {}
        changed = _fetch({n: ref for n, ref in policies.items() if ref != held.get(n)})
        worker.set_policies(changed)
        self._reseed(changed.values())
        self._references = policies
        if statistics:
            own = statistics
            if self._unreported_since:
                own = merge_statistics([statistics, self._statistics()], self._unreported_since)
            worker.env.load_state_dict(own)
        self._unreported_since = statistics
        batch = worker.sample()
        self._unreported_since = None
        return batch, self._statistics()

    def _forget_memories(self, forgettings: dict[str, int]) -> None:
        """The actor may have missed a policy without memory, since it gets only the latest."""
        roster = self._worker._sampler.roster
        for name, count in forgettings.items():
            has_memory = any(each.name == name and each.memory_form for each in roster.callers)
            if has_memory and count != self._forgettings.get(name):
                self._worker.set_policies({name: None})
                self._references = {**(self._references or {}), name: None}  # so it is set again
        self._forgettings = forgettings

    def close(self) -> None:
        if self._built is not None:
            self._built.close()


def _fetch(references: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _ray().get(reference) for name, reference in references.items()}


@dataclasses.dataclass(eq=False)
class _ActorSlot:
    """The place of one actor, and of those that replace it."""

    actor: Any
    deaths: int = 0


@dataclasses.dataclass
class _Request:
    """A request for one batch.

    Attributes:
        answer: Ray's reference to the answer.
        loaded: The statistics that it begins with, or None if its own are not to be merged.
    """

    answer: Any
    loaded: State | None


class RayRolloutPool:
    """Runs several `RolloutWorker`s as Ray actors. Call `ray.init()` first: it never starts Ray.

    The actors share their running statistics. Each sends its own with every batch, and gets the
    merged statistics with the next request. If an actor dies, the pool gives a warning and replaces
    it with one that has a new seed.

    Args:
        id_or_factory: As for `RolloutWorker`.
        policies: As for `RolloutWorker`. Each actor gets a copy, in which it reseeds the random
            generators of Python, NumPy and PyTorch.
        policy_mapping_fn: As for `RolloutWorker`.
        num_actors: The number of workers.
        actor_options: Ray's options for each actor. By default it reserves one CPU.
        wait_timeout: The seconds to wait for an actor before a `WorkerError` is raised. None waits
            for ever.
        **make_options: Passed to `make`.

    The other arguments are those of `RolloutWorker`, and apply to each actor.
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
        rollout_fragment_length: int = 200,
        batch_mode: BatchMode = "truncate_episodes",
        count_steps_by: StepUnit = "env_steps",
        num_envs: int = 1,
        num_workers: int = 0,
        seed: int | None = None,
        vector_wrappers: Sequence[WrapperEntry] | None = None,
        timeout: float | None = 60,
        restart: bool = False,
        matchmaker: Matchmaker | None = None,
        record: Collection[str] | None = None,
        info_keys: Sequence[str] | None = None,
        **make_options: Any,
    ) -> None:
        num_actors = whole_number("num_actors", num_actors)
        if num_actors > _MOST_ACTORS:
            raise ValueError(
                f"A pool has at most {_MOST_ACTORS} actors, not num_actors={num_actors}. Use "
                "fewer, and give each more environments with num_envs."
            )
        check_timeout("wait_timeout", wait_timeout)
        options = {"num_cpus": 1, **(actor_options or {})}
        if options.get("max_restarts") or "worker_index" in make_options:
            raise ValueError(
                "The pool numbers and replaces its actors itself, so that episode ids stay unique. "
                "Leave out worker_index and max_restarts."
            )
        self._ray = _ray()
        self._timeout = min(wait_timeout or math.inf, _LONGEST_SECONDS)
        self._closed = False
        self._check_running()
        arguments = {
            "id_or_factory": Recipe.of(id_or_factory, make_options),
            "policy_mapping_fn": policy_mapping_fn,
            "rollout_fragment_length": rollout_fragment_length,
            "batch_mode": batch_mode,
            "count_steps_by": count_steps_by,
            "num_envs": num_envs,
            "num_workers": num_workers,
            "seed": seed,
            "vector_wrappers": vector_wrappers,
            "timeout": timeout,
            "restart": restart,
            "matchmaker": matchmaker,
            "record": record,
            "info_keys": info_keys,
        }
        # Pickled here, since Ray would make the arrays that a factory holds read-only.
        self._arguments = self._ray.cloudpickle.dumps(arguments)
        self._named = policies is not None
        self._references = self._put(policies) if self._named else {}
        self._forgettings: collections.Counter[str] = collections.Counter()
        """By name, how often a policy without memory has been set."""
        self._actor_class = self._ray.remote(**options)(_RolloutActor)
        self._indices = itertools.count()
        self._requests: dict[_ActorSlot, _Request] = {}
        """Those whose batch has not come in."""
        self._delivered: dict[_ActorSlot, SampleBatch] = {}
        """The batches that have come in, and that the caller has not got."""
        self._slots = [_ActorSlot(self._new_actor()) for _ in range(num_actors)]
        self._turns = list(self._slots)
        """Those that have waited longest come first, so that a fast actor starves no other."""
        try:
            answers = [slot.actor.describe.remote() for slot in self._slots]
            self._wait(answers, num_actors)
            self._names, self._statistics = self._get(answers)[0]
        except BaseException:
            self.close()
            raise

    def sample(self) -> SampleBatch:
        """Gets one batch from every actor, and returns them joined, in the order of the actors."""
        self._check_running()
        slots = [slot for slot in self._slots if slot not in self._delivered]
        self._ask(slots)
        # In a fixed order, so that merged statistics repeat under one seed. All are heard before
        # a failure is raised, or the next call would raise it again.
        failures = []
        for slot in slots:
            if (failure := self._receive([slot])) is not None:
                failures.append(failure)
        if failures:
            raise failures[0]
        return self._hand_out(self._slots)

    def as_ready(self, num_batches: int | None = None) -> Iterator[SampleBatch]:
        """Yields batches in the order in which the actors finish them.

        With `num_batches=None` it never stops. The actors go on playing while you use a batch. So
        after `set_policies`, each actor may deliver one more batch from the old policies. If you
        stop early, the next call gets the batches that were under way.
        """
        if num_batches is None:
            return self._stream(math.inf)
        return self._stream(whole_number("num_batches", num_batches, 0))

    def _stream(self, remaining: float) -> Iterator[SampleBatch]:
        while remaining:
            self._check_running()
            self._keep_busy(remaining)
            if not self._delivered:
                busy = [slot for slot in self._turns if slot in self._requests]
                if (failure := self._receive(busy)) is not None:
                    raise failure
            slot = next(iter(self._delivered))
            self._turns = [*(each for each in self._turns if each is not slot), slot]
            remaining = remaining - 1
            self._keep_busy(remaining, leaving=slot)
            yield self._hand_out([slot])

    def _hand_out(self, slots: list[_ActorSlot]) -> SampleBatch:
        before = self._delivered
        # A copy, since arrays in the object store are read-only and hold on to its memory.
        batch = SampleBatch.concatenate([before[slot] for slot in slots])
        try:
            self._delivered = {slot: before[slot] for slot in before if slot not in slots}
            return batch
        except KeyboardInterrupt:  # the caller has not got it
            self._delivered = before
            raise

    def set_policies(self, policies: Policies) -> None:
        """Replaces the policies with these names. With a matchmaker, a new name adds a policy.

        Each policy is put into Ray's object store only once.
        """
        self._check_running()
        if self._names is not None:
            check_known(by_name(policies), self._names)
        self._references = self._references | self._put(policies)
        named = by_name(policies)
        self._forgettings.update(name for name in named if initial_memory_of(named[name]) is None)

    def state_dict(self) -> dict[str, Array]:
        """Returns a copy of the running statistics, merged from all batches received so far."""
        return {key: value.copy() for key, value in self._statistics.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the running statistics of all actors, from their next batch on."""
        self._statistics = checked_state(state, like=self._statistics)
        for request in self._requests.values():
            request.loaded = None

    def close(self) -> None:
        """Closes the environments and ends the actors. Ray itself runs on."""
        was_closed = self._closed
        self._closed = True
        if not was_closed and self._ray.is_initialized():
            try:
                answers = [slot.actor.close.remote() for slot in self._slots]
                self._ray.wait(answers, num_returns=len(answers), timeout=_CLOSE_SECONDS)
            finally:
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
        policies = self._references if self._named else None
        return self._actor_class.remote(self._arguments, next(self._indices), policies)

    def _keep_busy(self, wanted: float, leaving: _ActorSlot | None = None) -> None:
        """Asks for the batches that are wanted. That of `leaving` counts as handed out."""
        busy = (self._delivered.keys() - {leaving}) | self._requests.keys()
        idle = [slot for slot in self._turns if slot not in busy]
        self._ask(idle[: max(int(min(wanted, len(self._slots))) - len(busy), 0)])

    def _ask(self, slots: list[_ActorSlot]) -> None:
        for slot in slots:
            if slot not in self._requests:
                arguments = self._references, dict(self._forgettings), self._statistics
                with deferring_ctrl_c():  # or the batch would be played, and never fetched
                    answer = slot.actor.sample.remote(*arguments)
                    self._requests[slot] = _Request(answer, loaded=self._statistics)

    def _receive(self, slots: list[_ActorSlot]) -> Exception | None:
        """Waits until one of these has delivered, and replaces those that die meanwhile.

        Returns:
            What the user's own code raised instead, if anything. Its actor lives.
        """
        errors = self._ray.exceptions
        while True:
            self._ask(slots)
            requests = self._requests
            by_answer = {requests[slot].answer: slot for slot in slots}
            (answer,) = self._wait(list(by_answer), 1)
            slot = by_answer[answer]
            try:
                ((batch, statistics),) = self._get([answer])
            except (errors.RayTaskError, errors.UnserializableException) as error:
                del requests[slot]
                return error  # type: ignore[no-any-return]
            except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
                self._replace(slot, error)
            except errors.RayError:
                del requests[slot]
                raise
            else:
                self._take_in(slot, batch, statistics)
                return None

    def _take_in(self, slot: _ActorSlot, batch: SampleBatch, statistics: State) -> None:
        slot.deaths = 0
        with deferring_ctrl_c():
            loaded = self._requests.pop(slot).loaded
            self._delivered[slot] = batch
            if loaded:
                self._statistics = merge_statistics([self._statistics, statistics], loaded)

    def _replace(self, slot: _ActorSlot, cause: Exception) -> None:
        self._ray.kill(slot.actor)  # it may only be out of reach
        slot.actor = self._new_actor()
        del self._requests[slot]
        slot.deaths = slot.deaths + 1
        if slot.deaths >= _MOST_DEATHS:
            raise WorkerError(
                f"{slot.deaths} actors in a row died before their first batch. Run one "
                "RolloutWorker with the same arguments to find the cause."
            ) from cause
        warnings.warn(f"Replacing a lost actor. Its open episodes are gone. {cause}", stacklevel=4)

    def _wait(self, answers: list[Any], count: int) -> list[Any]:
        ready, _ = self._ray.wait(answers, num_returns=count, timeout=self._timeout)
        if len(ready) < count:
            raise self._silence()
        return ready  # type: ignore[no-any-return]

    def _get(self, answers: list[Any]) -> list[Any]:
        """An answer that was ready may have to be fetched again from another node."""
        try:
            return self._ray.get(answers, timeout=self._timeout)  # type: ignore[no-any-return]
        except self._ray.exceptions.GetTimeoutError as error:
            if isinstance(error, self._ray.exceptions.RayTaskError):  # from the user's own code
                raise
            raise self._silence() from None

    def _silence(self) -> WorkerError:
        return WorkerError(
            f"An actor has not answered in {self._timeout} seconds. Either it is slow, and "
            "wait_timeout should be higher, or the cluster lacks what num_actors and "
            f"actor_options ask for. Free now: {self._ray.available_resources()}."
        )

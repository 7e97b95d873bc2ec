"""The worker that turns an environment and policies into batches."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

from marl_wrappers.arrays.errors import check_timeout, whole_number
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.batches.episode_ids import MAX_WORKER_INDEX
from marl_wrappers.batches.sample_batch import SampleBatch
from marl_wrappers.core.environment import Environment, refuse_overrides, stack_of
from marl_wrappers.core.infos import checked_keys
from marl_wrappers.core.interrupts import deferring_ctrl_c
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.factory import Recipe, WrapperEntry, close_quietly, wrap
from marl_wrappers.rollouts.batch_size import BatchMode, BatchSize, StepUnit
from marl_wrappers.rollouts.external.serving import SimulatorSampler
from marl_wrappers.rollouts.external.simulator import ExternalMultiAgentEnv, mailbox_of
from marl_wrappers.rollouts.policy import Policies, PolicyMapping
from marl_wrappers.rollouts.roster import Matchmaker, Roster
from marl_wrappers.rollouts.sampler import Sampler
from marl_wrappers.rollouts.vector_sampler import VectorSampler
from marl_wrappers.vector.factory import make_vector


class RolloutWorker:
    """Lets policies play, and returns their experience in batches.

    They play in a vector that the worker makes, or in an `ExternalMultiAgentEnv`. Each policy is
    called once for each step, with all of its agents that must act.

    A policy is a function. It takes an `OLT` whose arrays have one row for each of these agents. It
    returns an action for each row, or `(actions, {name: column})` to add columns to the batch. A
    subclass of `Policy` also gets a context, and may have memory.

    Args:
        id_or_factory: As for `make`, or a factory of an `ExternalMultiAgentEnv`.
        policies: A dict of policies by name, or a single policy, which gets the name `"default"`.
            None, alone or in the dict, chooses uniformly among the legal actions. If None is given
            alone and the groups have different spaces, each group gets a random policy with the
            group's name.
        policy_mapping_fn: Returns the name of an agent's policy. It is called once for each agent.
            By default, an agent gets the only policy, or else the policy with its own name, or else
            the one with its group's name.
        rollout_fragment_length: The length of a batch, summed over all environments.
        batch_mode: With `"truncate_episodes"`, a batch has exactly that length, and unfinished
            episodes go on in the next batch. With `"complete_episodes"`, it has only whole episodes
            and at least that length.
        count_steps_by: The unit of that length: `"env_steps"` counts joint steps or moves, and
            `"agent_steps"` counts rows.
        num_envs: The number of environments in the vector.
        num_workers: The number of processes that step them. The policies run in this process.
        seed: Fixes the episodes and random play.
        vector_wrappers: `[(wrapper, kwargs or None), ...]` to put around the whole vector. There
            they keep one set of statistics for all environments.
        worker_index: Tells several workers apart. Workers with different indices use different
            episode ids, and play different episodes under the same seed.
        timeout: The seconds to wait for a simulator or a process before a `WorkerError` is raised.
            None waits for ever.
        restart: As for `make_vector`.
        matchmaker: Replaces `policy_mapping_fn`. It is called once for each episode, as
            `matchmaker(episode_id, rng, names)`, and returns a policy's name by agent or by group.
        record: The names of the policies whose rows go into the batches. By default these are all.
        info_keys: Entries of the agents' `info` that are numbers or booleans. Each becomes a column
            `"info/KEY"`, and an entry of each `EpisodeSummary.infos`.
        **make_options: As for `make`.

    Attributes:
        env: The vector with its wrappers, or the simulator.
    """

    def __init__(
        self,
        id_or_factory: str | Callable[..., Any],
        policies: Policies = None,
        policy_mapping_fn: PolicyMapping = None,
        rollout_fragment_length: int = 200,
        batch_mode: BatchMode = "truncate_episodes",
        count_steps_by: StepUnit = "env_steps",
        num_envs: int = 1,
        num_workers: int = 0,
        seed: int | None = None,
        *,
        vector_wrappers: Sequence[WrapperEntry] | None = None,
        worker_index: int = 0,
        timeout: float | None = 60,
        restart: bool = False,
        matchmaker: Matchmaker | None = None,
        record: Collection[str] | None = None,
        info_keys: Sequence[str] | None = None,
        **make_options: Any,
    ) -> None:
        size = BatchSize.of(rollout_fragment_length, batch_mode, count_steps_by)
        index = whole_number("worker_index", worker_index, 0)
        if index > MAX_WORKER_INDEX:
            raise ValueError(f"worker_index must be at most {MAX_WORKER_INDEX}, not {index}.")
        given_seed = seed
        if seed is not None and index:
            seed = derive_seed(whole_number("seed", seed, 0), 4, index)
        check_timeout("timeout", timeout)
        recipe = Recipe.of(id_or_factory, make_options)
        recorded = _names(record)
        keys = checked_keys(info_keys)

        def roster_for(layout: Layout) -> Roster:
            roster = Roster(
                layout, policies, policy_mapping_fn, seed, matchmaker=matchmaker, record=recorded
            )
            roster.env_id = recipe.name
            size.check(roster)
            return roster

        backend = recipe.backend()
        self.env: Environment | Any  # a checker takes it for the vector, which is the usual case
        self._sampler: Sampler
        with contextlib.ExitStack() as on_failure:
            if isinstance(backend, ExternalMultiAgentEnv):
                mailbox = mailbox_of(backend)
                # Each episode that may be open counts as an environment.
                layout = dataclasses.replace(mailbox.layout, num_envs=mailbox.max_open)
                on_failure.callback(backend.close)
                unfit = {"num_envs": num_envs != 1, "num_workers": num_workers, "restart": restart}
                _refuse(
                    unfit
                    | {"vector_wrappers": vector_wrappers, "info_keys": keys, **recipe.wrap_options}
                )
                self.env = backend
                self._sampler = SimulatorSampler(backend, size, roster_for(layout), index, timeout)
            else:
                unused = [backend]
                on_failure.callback(_close_all, unused)
                factory = _starting_with(unused, recipe)
                vector = make_vector(
                    factory, num_envs, num_workers, timeout=timeout, restart=restart
                )
                on_failure.enter_context(vector)
                self.env = env = wrap(vector, env_preprocess_wrappers=vector_wrappers)
                refuse_overrides(env, ["step", "reset"], "a RolloutWorker")
                refuse_overrides(env, ["infos"] if keys else [], "info_keys")
                stack = stack_of(env)
                if seed is not None and given_seed is not None:
                    env.seed(seed if stack.layout.reseeds else given_seed + index * num_envs)
                self._sampler = VectorSampler(stack, size, roster_for(stack.layout), index, keys)
            on_failure.pop_all()
        self._closed = False

    def sample(self) -> SampleBatch:
        """Plays until a batch is full, and returns it.

        If a policy or the matchmaker raises an exception or gives an invalid answer, nothing is
        lost and you can call this method again. If the environment raises one, its episodes end as
        truncated, and the next call starts new ones. All complete rows are kept.

        Ctrl-C takes effect between two steps, and loses nothing. A second one takes effect at once,
        and the worker may have to start new episodes.
        """
        if self._closed:
            raise RuntimeError("This worker is closed. Make a new one.")
        with deferring_ctrl_c() as pressed:
            while not (self._sampler.ready or pressed()):
                self._sampler.advance()
        return self._sampler.ready.pop()

    def set_policies(self, policies: Policies) -> None:
        """Replaces the policies with these names, from the next action on.

        The agents keep their memory, unless the new policy has none. With a matchmaker, a new name
        adds a policy.
        """
        self._sampler.set_policies(policies)

    def close(self) -> None:
        """Releases the environments or the simulator's thread. Closing again does nothing."""
        if not self._closed:
            self._closed = True
            self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def sampler_of(worker: RolloutWorker) -> Sampler:
    return worker._sampler


def _names(record: Raw) -> list[str] | None:
    if record is None:
        return None
    if isinstance(record, str) or not isinstance(record, Collection) or not len(record):
        raise ValueError(f"record must list one or more names of policies, not {record!r:.100}.")
    return list(record)


def _starting_with(unused: list[Raw], recipe: Recipe) -> Recipe:
    """A recipe that takes the backends that exist already, and then makes new ones."""
    return dataclasses.replace(
        recipe, factory=lambda **_: unused.pop() if unused else recipe.backend()
    )


def _close_all(backends: list[Raw]) -> None:
    for backend in backends:
        close_quietly(backend)


def _refuse(options: dict[str, Any]) -> None:
    if given := [name for name, value in options.items() if value]:
        raise ValueError(
            f"{given} cannot apply to an ExternalMultiAgentEnv, which owns its loop. Let its run() "
            "keep several episodes open and prepare its own observations."
        )

"""The worker that turns an environment and policies into batches."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

from marl_wrappers.core.environment import array_env, refuse_overrides
from marl_wrappers.core.errors import WorkerError, check_timeout, whole_number
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.core.types import Raw
from marl_wrappers.factory import Recipe, WrapperEntry, close_quietly, wrap
from marl_wrappers.rollouts.external.serving import SimulatorServer
from marl_wrappers.rollouts.external.simulator import ExternalMultiAgentEnv, mailbox_of
from marl_wrappers.rollouts.fragments import Fragments
from marl_wrappers.rollouts.pairing import BatchedPairing
from marl_wrappers.rollouts.policies import Policies, PolicyMapping, assign, by_name, check_known
from marl_wrappers.rollouts.sample_batch import SampleBatch
from marl_wrappers.rollouts.vector_sampler import VectorSampler
from marl_wrappers.vector.factory import make_vector

_EPISODES_PER_WORKER = 2**40
_MAX_WORKER_INDEX = 2**23 - 1


class RolloutWorker:
    """Plays policies in a vector environment or an outside simulator, and returns batches.

    A policy is a function from an `OLT` with one leading axis to an action for each row, or to
    `(actions, {name: column})`. It is called once a step, with all the rows that must act.

    Args:
        id_or_factory: As for `make`, or a factory of an `ExternalMultiAgentEnv`.
        policies: A dict by name, or one policy, which is named `"default"`. None, alone or in the
            dict, plays uniformly among the legal actions. Alone it is named `"default"`, or after
            each group if their spaces differ.
        policy_mapping_fn: Names an agent's policy, and is asked once for each agent. By default
            that is the only policy, or the one named after the agent or else its group.
        rollout_fragment_length: The length of a batch, summed over all environments.
        batch_mode: `"truncate_episodes"` gives exactly that length and carries episodes on.
            `"complete_episodes"` gives whole episodes and at least that length.
        count_steps_by: `"env_steps"` (joint steps or moves) or `"agent_steps"` (rows).
        num_envs: The rows of the vector.
        num_workers: Processes that step them. Policies run in this one.
        seed: Fixes the episodes and random play.
        vector_wrappers: `[(wrapper, kwargs or None), ...]` to put around the vector, where they
            pool the statistics of all environments.
        worker_index: Workers with different indices have different episode ids and, under one
            seed, different episodes.
        timeout: Seconds after which a silent simulator or process is a `WorkerError`, or None.
        restart: As for `make_vector`.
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
        batch_mode: str = "truncate_episodes",
        count_steps_by: str = "env_steps",
        num_envs: int = 1,
        num_workers: int = 0,
        seed: int | None = None,
        *,
        vector_wrappers: Sequence[WrapperEntry] | None = None,
        worker_index: int = 0,
        timeout: float | None = 60,
        restart: bool = False,
        **make_options: Any,
    ) -> None:
        self._fragments = fragments = Fragments(rollout_fragment_length, batch_mode, count_steps_by)
        index = whole_number("worker_index", worker_index, 0)
        if index > _MAX_WORKER_INDEX:
            raise ValueError(f"worker_index must be at most {_MAX_WORKER_INDEX}, not {index}.")
        if seed is not None and index:
            seed = derive_seed(whole_number("seed", seed, 0), 4, index)
        check_timeout("timeout", timeout)
        first_episode = index * _EPISODES_PER_WORKER
        recipe = Recipe.of(id_or_factory, make_options)
        backend = recipe.backend()
        self.env: Any
        self._sampler: VectorSampler | SimulatorServer
        with contextlib.ExitStack() as on_failure:
            if isinstance(backend, ExternalMultiAgentEnv):
                layout = mailbox_of(backend).layout
                on_failure.callback(backend.close)
                unfit = {"num_envs": num_envs != 1, "num_workers": num_workers, "restart": restart}
                _refuse(unfit | {"vector_wrappers": vector_wrappers, **recipe.wrap_options})
                self.env = backend
                self._callers = assign(layout, policies, policy_mapping_fn, seed)
                self._sampler = SimulatorServer(
                    backend, self._callers, fragments, first_episode, timeout
                )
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
                layout = array_env(env).layout
                self._callers = assign(layout, policies, policy_mapping_fn, seed)
                if seed is not None:
                    env.seed(seed)
                self._sampler = VectorSampler(
                    array_env(env), self._callers, fragments, first_episode
                )
            on_failure.pop_all()
        fragments.pairings = {
            name: BatchedPairing(name, caller.group, layout.state_space)
            for name, caller in self._callers.items()
        }
        self._closed = False

    def sample(self) -> SampleBatch:
        """Plays until a batch is full, and returns it.

        If a policy raises or gives an illegal action, nothing is lost and you can call again. If
        the environment raises, its episodes end as truncated and the next call starts new ones.
        So does Ctrl-C during a step, with a warning. All complete rows are kept.
        """
        if self._closed:
            raise RuntimeError("This worker is closed. Make a new one.")
        fragments = self._fragments
        while True:
            more = True
            while more and not fragments.full:
                more = self._sampler.advance()
            uncut = fragments.savepoint()
            try:
                if (batch := fragments.cut(short=not more)) is not None:
                    return batch
            except BaseException:  # the caller has not got these rows
                uncut.restore()
                raise
            if not more:
                raise WorkerError(
                    "The simulator's run() has returned, and has left no more rows. Make a new "
                    "worker, or let run() loop for ever."
                )

    def set_policies(self, policies: Policies) -> None:
        """Replaces the policies that are named, from the next action on."""
        named = by_name(policies)
        check_known(named, self._callers)
        for name, policy in named.items():
            self._callers[name].policy = policy

    def close(self) -> None:
        """Releases the environments or the simulator's thread. Closing again does nothing."""
        if not self._closed:
            self._closed = True
            self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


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

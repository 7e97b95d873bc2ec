"""Lets an executor play a single environment, and records it as a worker would."""

from collections.abc import Sequence

import numpy as np
from dm_env import specs

from marl_wrappers.arrays.nests import concatenate, map_leaves
from marl_wrappers.core.environment import Environment, refuse_overrides, stack_of
from marl_wrappers.core.stack import Stack, Status
from marl_wrappers.core.timesteps import format_for
from marl_wrappers.loops.executor import AnyExecutor, for_evaluation
from marl_wrappers.loops.transitions import RUNNING, Transitions
from marl_wrappers.rollouts.asking import AgentTimesteps, Answer
from marl_wrappers.rollouts.batch_size import BatchSize
from marl_wrappers.rollouts.roster import Roster
from marl_wrappers.rollouts.vector_sampler import VectorSampler
from marl_wrappers.vector.in_process import JoinedRows
from marl_wrappers.wrappers.base import Wrapper, wrappers_of


class ExecutorSampler(VectorSampler):
    """It plays a vector whose one row is `env` itself, which an executor may read or search in.

    The executor is asked as in an evaluation, and its rows have the names that random play's have.
    """

    _episode: Transitions
    """It only tells the executor who enters. The rows come from the recorder."""

    def __init__(
        self, env: Environment, executor: AnyExecutor, size: BatchSize, info_keys: Sequence[str]
    ) -> None:
        for wrapper in wrappers_of(env):
            refuse_overrides(wrapper, ["step", "reset"], "the recording of rows", Wrapper)
        self._single = env
        self._executor = for_evaluation(executor)
        self._format = format_for(stack_of(env).layout)
        vector = Stack(JoinedRows([stack_of(env)], 0), Status(repr(env)))
        super().__init__(vector, size, Roster(vector.layout, None), info_keys=info_keys)

    def _ask(self, timesteps: Sequence[AgentTimesteps]) -> list[Answer]:
        env = self._single
        step = stack_of(env).status.latest
        assert step is not None
        timestep = self._format.timestep(step)
        if timestep.first():
            self._episode = Transitions(env, self._executor)
        running = RUNNING.set(self._episode)
        try:
            acting = self._episode.deliver(timestep)
            chosen = self._episode.select(acting) if acting else {}
        finally:
            RUNNING.reset(running)
        if not chosen:
            return super()._ask(timesteps)  # which gives actions that nobody plays
        sequential = stack_of(env).layout.sequential
        blocks = self._format.actions(chosen[env.current_agent] if sequential else chosen, step)
        assert blocks is not None
        if sequential:
            blocks = [map_leaves(_as_one_entry, timesteps[0].kind.action_spec, blocks[0])]
        return [
            Answer(own, concatenate([blocks[position] for position in kind.blocks]), [])
            for kind, own in zip(self._kinds, timesteps, strict=True)
        ]


def _as_one_entry(spec: specs.Array, action: object) -> np.ndarray:
    return np.array([action], spec.dtype)

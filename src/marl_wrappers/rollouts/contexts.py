"""Reads a policy's context from a single environment."""

from typing import Any

import numpy as np

from marl_wrappers.arrays.nests import map_leaves
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import ArrayStep, first_flags
from marl_wrappers.core.types import Agent
from marl_wrappers.loops.transitions import RUNNING, Transitions
from marl_wrappers.rollouts.memories import Memories
from marl_wrappers.rollouts.policy import PolicyContext


class Contexts:
    """Follows the episodes by the steps on which it is asked.

    An executor is told neither the time nor, in an evaluation, the global state. So they are read
    from the environment, which need not be the one that the executor was made with.
    """

    _env: Environment | None = None
    _running: Transitions | None = None
    _step: ArrayStep | None = None

    def __init__(self, env: Environment) -> None:
        self.memories = Memories(len(env.possible_agents), 1)
        self._env = env
        self._episode_id = -1

    def __getstate__(self) -> dict[str, Any]:
        return {"memories": self.memories, "_episode_id": self._episode_id}

    def of(self, agents: list[Agent]) -> PolicyContext:
        """The context of agents that must act now, without their memory."""
        layout, step = self._latest()
        first = _just_entered(layout, step, agents)
        running = RUNNING.get(None)
        if running is not self._running or (running is None and self._restarted(step, first)):
            self._episode_id += 1
        self._running = running
        self._step = step
        count = len(agents)
        state = step.state
        return PolicyContext(
            np.zeros(count, np.int64),
            np.array([layout.seats[agent].number for agent in agents], np.int64),
            np.full(count, self._episode_id, np.int64),
            np.full(count, step.moves, np.int64),
            first,
            None if state is None else map_leaves(lambda leaf: np.stack([leaf] * count), state),
            None,
        )

    def follow_restore(self) -> None:
        """For after a policy has answered. If it searched, a copy has replaced the latest step."""
        if self._running is None and self._env is not None:
            self._step = stack_of(self._env).status.latest

    def _latest(self) -> tuple[Layout, ArrayStep]:
        running = RUNNING.get(None)
        env = self._env if running is None else running.env
        if env is None or (step := stack_of(env).status.latest) is None:
            raise RuntimeError(
                "A Policy gets its context from an episode that is under way. Run this executor in "
                "a loop, or reset and step the environment that it was made with."
            )
        return stack_of(env).layout, step

    def _restarted(self, step: ArrayStep, first: np.ndarray) -> bool:
        """Without a loop, only an agent that enters as the time goes back shows a new episode."""
        before = self._step
        if before is None:
            return True
        return step is not before and bool(first.any() and step.moves <= before.moves)


def _just_entered(layout: Layout, step: ArrayStep, agents: list[Agent]) -> np.ndarray:
    if layout.sequential:
        return np.full(len(agents), first_flags(step.blocks[0]))
    flags = {block.group: first_flags(block) for block in step.blocks}
    seats = (layout.seats[agent] for agent in agents)
    return np.array([flags[seat.group][seat.slot] for seat in seats])

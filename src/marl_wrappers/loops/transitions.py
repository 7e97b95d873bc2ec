"""Shows an executor its side of an episode: who enters, and what came of each action."""

import contextvars
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from dm_env import StepType

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.types import OLT, Agent, TimeStep
from marl_wrappers.loops.executor import Executor, actions_from
from marl_wrappers.loops.pairing import Pairing

RUNNING: contextvars.ContextVar["Transitions"] = contextvars.ContextVar("RUNNING")
"""The episode that a loop is playing in this thread."""


class Transitions:
    """One episode as an executor sees it. Call `deliver` and `select` in turn."""

    def __init__(self, env: Environment, executor: Executor) -> None:
        self.env = env
        self._executor = executor
        self._sequential = env.env_type == "sequential"
        self._pairing: Pairing[Any] = Pairing()

    def deliver(self, timestep: TimeStep) -> dict[Agent, OLT]:
        """Passes on the environment's latest timestep, and returns the agents that must act."""
        _, rewards, discounts, observations = timestep
        if self._sequential:
            agent = self.env.current_agent
            rewards = {agent: rewards}
            discounts = {agent: discounts}
            observations = {agent: observations}
        acting = {}
        entering = {}
        actions = {}
        earned = {}
        for agent, seen in observations.items():
            if not seen.terminal:
                acting[agent] = seen
            if paired := self._pairing.observe(agent, rewards[agent]):
                actions[agent], earned[agent] = paired
            elif not seen.terminal:
                entering[agent] = seen
        if actions:
            outcome = TimeStep(
                StepType.LAST if acting.keys().isdisjoint(actions) else StepType.MID,
                earned,
                {agent: discounts[agent] for agent in actions},
                {agent: observations[agent] for agent in actions},
            )
            self._executor.observe(actions, outcome, self.env.extras)
        if entering:
            nothing = dict.fromkeys(entering, np.float32(0))
            undiscounted = dict.fromkeys(entering, np.float32(1))
            first = TimeStep(StepType.FIRST, nothing, undiscounted, entering)
            self._executor.observe_first(first, self.env.extras)
        return acting

    def select(self, acting: Mapping[Agent, OLT]) -> dict[Agent, Any]:
        """Asks for the agents' actions, and remembers them until their outcomes are known."""
        actions = actions_from(self._executor, acting)
        # Copies, since an executor may reuse its arrays before an outcome is known.
        self._pairing.waiting.update(
            (agent, action if isinstance(action, (int, np.generic)) else copy.deepcopy(action))
            for agent, action in actions.items()
        )
        return actions

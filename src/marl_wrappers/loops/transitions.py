"""Pairs each action with its outcome, for one executor and one episode."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from dm_env import StepType, TimeStep

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.errors import IllegalActionError
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.loops.executor import Executor

_NOTHING, _UNDISCOUNTED = np.float32(0), np.float32(1)


class Transitions:
    """Shows an executor its side of an episode: who enters, and what came of each action."""

    def __init__(self, env: Environment, executor: Executor) -> None:
        self._env, self._executor = env, executor
        self._sequential = env._layout.sequential
        self._pending: dict[Agent, Any] = {}
        self._early_rewards: dict[Agent, Any] = {}

    def deliver(self, timestep: TimeStep) -> dict[Agent, OLT]:
        """Passes on the environment's latest timestep, and returns the agents that must act."""
        _, rewards, discounts, observations = timestep
        if self._sequential:
            agent = self._env.current_agent
            rewards, discounts = {agent: rewards}, {agent: discounts}
            observations = {agent: observations}
        acting = {agent: seen for agent, seen in observations.items() if not seen.terminal}
        entering = {agent: seen for agent, seen in acting.items() if agent not in self._pending}
        actions = {a: self._pending.pop(a) for a in observations if a in self._pending}
        if actions:
            early = self._early_rewards
            outcome = TimeStep(
                StepType.LAST if acting.keys().isdisjoint(actions) else StepType.MID,
                {a: rewards[a] + early.pop(a) if a in early else rewards[a] for a in actions},
                {agent: discounts[agent] for agent in actions},
                {agent: observations[agent] for agent in actions},
            )
            self._executor.observe(actions, outcome, self._env.extras)
        if entering:
            self._early_rewards.update((agent, rewards[agent]) for agent in entering)
            reward, discount = (
                dict.fromkeys(entering, _NOTHING),
                dict.fromkeys(entering, _UNDISCOUNTED),
            )
            first = TimeStep(StepType.FIRST, reward, discount, entering)
            self._executor.observe_first(first, self._env.extras)
        return acting

    def select(self, acting: Mapping[Agent, OLT]) -> dict[Agent, Any]:
        """Asks for the agents' actions, and remembers them until their outcomes are known."""
        chosen = self._executor.select_actions(dict(acting))
        missing = [a for a in acting if not isinstance(chosen, Mapping) or a not in chosen]
        if missing:
            raise IllegalActionError(
                f"select_actions must return a dict with an action for each of {list(acting)}, "
                f"but gave none for {missing}."
            )
        actions = {agent: chosen[agent] for agent in acting}
        # Copies, since an executor may reuse its arrays before an outcome is known.
        self._pending.update(
            (agent, action if isinstance(action, (int, np.generic)) else copy.deepcopy(action))
            for agent, action in actions.items()
        )
        return actions

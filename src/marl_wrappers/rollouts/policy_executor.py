"""Runs a worker's policies in the loops."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_wrappers.core.environment import Environment, array_env
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.loops.executor import Executor
from marl_wrappers.rollouts.policies import Policies, PolicyMapping, assign, policy_names


class PolicyExecutor(Executor):
    """Calls each policy once a step, on all its agents that act. Attached columns are dropped.

    Args:
        env: The environment, whose agents and spaces are read.
        policies: As for `RolloutWorker`.
        policy_mapping_fn: As for `RolloutWorker`.
        seed: Fixes random play.
    """

    def __init__(
        self,
        env: Environment,
        policies: Policies = None,
        policy_mapping_fn: PolicyMapping = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(env, Environment):
            raise TypeError(f"PolicyExecutor takes the environment first, not {env!r:.100}.")
        layout = array_env(env).layout
        self._seats = layout.seats
        self._callers = assign(layout, policies, policy_mapping_fn, seed)
        self._names = policy_names(layout, self._callers)

    def select_action(self, agent: Agent, observation: OLT) -> Any:
        """Returns one agent's action, from a batch of one row."""
        return self.select_actions({agent: observation})[agent]

    def select_actions(self, observations: Mapping[Agent, OLT]) -> dict[Agent, Any]:
        """Returns an action for each agent."""
        members: dict[str, list[Agent]] = {}
        for agent in observations:
            members.setdefault(self._names[agent], []).append(agent)
        actions: dict[Agent, Any] = {}
        for name, agents in members.items():
            caller = self._callers[name]
            group = caller.group
            seen = [observations[agent] for agent in agents]
            observation = group.observation_reader.many([each[0] for each in seen], (len(seen),))
            legal = group.mask_reader.many([each[1] for each in seen], (len(seen),))
            numbers = np.array([self._seats[agent].number for agent in agents])
            chosen = caller(observation, legal, numbers).action
            actions.update(zip(agents, group.checker.for_backends(chosen, 1), strict=True))
        return actions

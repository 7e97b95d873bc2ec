"""Runs a worker's policies in the loops."""

from typing import Any

import numpy as np

from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.loops.executor import Executor, Observations
from marl_wrappers.rollouts.contexts import Contexts
from marl_wrappers.rollouts.policies import (
    Policies,
    PolicyCaller,
    PolicyMapping,
    assign,
    policy_names,
)
from marl_wrappers.rollouts.sheet import Sheet


class PolicyExecutor(Executor):
    """An executor that plays the policies of a `RolloutWorker`, so that a loop can run them.

    It calls each policy once for each step, with all of the policy's agents that act. Extra columns
    that a policy returns are dropped.

    The context of a `Policy` comes from the environment of the loop that is running. Outside a loop
    it comes from `env`. Its `episode_id` counts the episodes of this executor.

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
        self._seat_callers(env, assign(stack_of(env).layout, policies, policy_mapping_fn, seed))

    def _seat_callers(self, env: Environment, callers: dict[str, PolicyCaller]) -> None:
        layout = stack_of(env).layout
        self._seats = layout.seats
        self._callers = callers
        self._names = policy_names(layout, callers)
        if any(caller.takes_context for caller in callers.values()):
            self._policy_contexts = Contexts(env)

    def select_action(self, agent: Agent, observation: OLT) -> Any:
        """Returns one agent's action, from a batch of one row."""
        return self.select_actions({agent: observation})[agent]

    def select_actions(self, observations: Observations) -> dict[Agent, Any]:
        """Returns an action for each agent."""
        members: dict[str, list[Agent]] = {}
        for agent in observations:
            members.setdefault(self._names[agent], []).append(agent)
        # Before any policy is asked, since one that searches moves the environment.
        sheets = {name: self._sheet(name, agents, observations) for name, agents in members.items()}
        actions: dict[Agent, Any] = {}
        try:
            for name, sheet in sheets.items():
                caller = self._callers[name]
                chosen = caller.group.checker.for_backends(sheet.ask_alone(caller).action, 1)
                actions.update(zip(members[name], chosen, strict=True))
        finally:
            if any(self._callers[name].takes_context for name in sheets):
                self._policy_contexts.follow_restore()
        for sheet in sheets.values():  # only now, so that a call that fails can be made again
            sheet.keep_memories()
        return actions

    def _sheet(self, name: str, agents: list[Agent], observations: Observations) -> Sheet:
        caller = self._callers[name]
        group = caller.group
        seen = [observations[agent] for agent in agents]
        observation = group.observation_reader.many([each[0] for each in seen], (len(seen),))
        legal = group.mask_reader.many([each[1] for each in seen], (len(seen),))
        numbers = np.array([self._seats[agent].number for agent in agents])
        if not caller.takes_context:
            return Sheet(observation, legal, numbers)
        contexts = self._policy_contexts
        return Sheet(observation, legal, numbers, contexts.of(agents), contexts.memories)


class SeatedPolicy(PolicyExecutor):
    """One policy, for some of the agents."""

    def __init__(self, env: Environment, caller: PolicyCaller) -> None:
        self._seat_callers(env, {caller.name: caller})

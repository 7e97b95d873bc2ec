"""Plays policies in a single environment, as an executor that a loop can run."""

from typing import Any

import numpy as np

from marl_wrappers.arrays.nests import Nest, map_leaves
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import ArrayStep, first_flags
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.loops.executor import Executor, Observations
from marl_wrappers.loops.transitions import RUNNING, Transitions
from marl_wrappers.rollouts.asking import AgentTimesteps, Memories, ask
from marl_wrappers.rollouts.policy import Policies, PolicyMapping
from marl_wrappers.rollouts.roster import Roster


class Contexts:
    """Follows a single environment's episodes, to tell a `Policy` where it is.

    An executor is told neither the time nor, in an evaluation, the global state. So they are read
    from the environment, which need not be the one that the executor was made with.
    """

    # These are not pickled.
    _env: Environment | None = None
    _running: Transitions | None = None
    _step: ArrayStep | None = None

    def __init__(self, env: Environment) -> None:
        self.memories = Memories(len(env.possible_agents), 1)
        self._env = env
        self._episode_id = -1

    def __getstate__(self) -> dict[str, object]:
        return {"memories": self.memories, "_episode_id": self._episode_id}

    def added_to(self, timesteps: AgentTimesteps, agents: list[Agent]) -> AgentTimesteps:
        """The timesteps of agents that must act now, with their episode, time and state."""
        layout, step = self._latest()
        first = _just_entered(layout, step, agents)
        running = RUNNING.get(None)
        if running is not self._running or (running is None and self._restarted(step, first)):
            self._episode_id += 1
        self._running = running
        self._step = step
        return timesteps._replace(
            first=first,
            episode_id=np.full(len(agents), self._episode_id, np.int64),
            t=np.full(len(agents), step.moves, np.int64),
            state=None if step.state is None else map_leaves(_with_first_axis, step.state),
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


def _with_first_axis(leaf: Nest) -> np.ndarray:
    return np.array([leaf], object if isinstance(leaf, str) else None)


class LineUpExecutor(Executor):
    """Plays the policies of a roster, seated as in one line-up."""

    _policy_contexts: Contexts | None = None

    def __init__(self, roster: Roster, line_up: np.ndarray, contexts: Contexts) -> None:
        self._seats = roster.layout.seats
        self._callers = {caller.name: caller for caller in roster.callers}
        names = [roster.callers[policy].name for policy in line_up.tolist()]
        self._names = dict(zip(roster.layout.agents, names, strict=True))
        if roster.takes_context:
            self._policy_contexts = contexts

    def select_action(self, agent: Agent, observation: OLT) -> Any:
        """Returns one agent's action, from a batch of one row."""
        return self.select_actions({agent: observation})[agent]

    def select_actions(self, observations: Observations) -> dict[Agent, Any]:
        """Returns an action for each agent."""
        members: dict[str, list[Agent]] = {}
        for agent in observations:
            members.setdefault(self._names[agent], []).append(agent)
        callers = [self._callers[name] for name in members]
        contexts = self._policy_contexts if any(each.takes_context for each in callers) else None
        # All before any policy is asked, since one that searches moves the environment.
        timesteps = [
            self._timesteps(policy, agents, observations, contexts)
            for policy, agents in enumerate(members.values())
        ]
        try:
            answers = ask(timesteps, callers, contexts.memories if contexts else None)
        finally:
            if contexts:
                contexts.follow_restore()
        actions: dict[Agent, Any] = {}
        for agents, answer in zip(members.values(), answers, strict=True):
            chosen = answer.timesteps.kind.checker.for_backends(answer.actions, 1)
            actions.update(zip(agents, chosen, strict=True))
            if contexts:
                contexts.memories.keep(answer, callers)
        return actions

    def _timesteps(
        self,
        policy: int,
        agents: list[Agent],
        observations: Observations,
        contexts: Contexts | None,
    ) -> AgentTimesteps:
        kind = self._callers[self._names[agents[0]]].group
        count = len(agents)
        seen = [observations[agent] for agent in agents]
        zeros = np.zeros(count, np.int64)
        numbers = np.array([self._seats[agent].number for agent in agents], np.int64)
        timesteps = AgentTimesteps(
            kind=kind,
            observation=kind.observation_reader.many([each[0] for each in seen], (count,)),
            legal_actions=kind.mask_reader.many([each[1] for each in seen], (count,)),
            terminal=np.zeros(count, bool),
            first=np.zeros(count, bool),
            env_index=zeros,
            agent_index=numbers,
            slots=numbers,
            episode_id=zeros,
            t=zeros,
            policy=np.full(count, policy),
            state=None,
        )
        return contexts.added_to(timesteps, agents) if contexts else timesteps


class PolicyExecutor(LineUpExecutor):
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
        roster = Roster(stack_of(env).layout, policies, policy_mapping_fn, seed)
        super().__init__(roster, roster.line_up(0), Contexts(env))

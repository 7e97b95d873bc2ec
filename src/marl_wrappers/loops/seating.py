"""Gives each agent its own executor."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from dm_env import StepType

from marl_wrappers.arrays.errors import suggest
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.types import OLT, Agent, TimeStep
from marl_wrappers.loops.executor import AnyExecutor, Executor, actions_from, complete

Value = TypeVar("Value")


def by_agent(layout: Layout, given: Mapping[Any, Value], subject: str) -> dict[Agent, Value]:
    """Spells out a dict by agent or by group. An agent's own entry comes before its group's."""
    for key in given:
        if key not in layout.seats and key not in layout.groups:
            known = [*map(str, layout.agents), *layout.groups]
            raise ValueError(
                f"{subject} has the key {key!r}, which is no agent or group."
                + (suggest(str(key), known) or f" Choose among {known[:20]}.")
            )
    keys = {agent: agent if agent in given else seat.group for agent, seat in layout.seats.items()}
    if missing := [agent for agent, key in keys.items() if key not in given]:
        raise ValueError(
            f"{subject} has no entry for {missing[:20]}. Give one for each agent or for its group."
        )
    return {agent: given[key] for agent, key in keys.items()}


class SeatedExecutors(Executor):
    """Shows each executor only its own agents. One that has several is called once for all."""

    def __init__(self, executors: Mapping[Agent, AnyExecutor]) -> None:
        distinct = {id(executor): executor for executor in executors.values()}
        self._executors = {key: complete(executor) for key, executor in distinct.items()}
        self._keys = {agent: id(executor) for agent, executor in executors.items()}

    def select_actions(self, observations: Mapping[Agent, OLT]) -> dict[Agent, Any]:
        actions: dict[Agent, Any] = {}
        for executor, agents in self._divide(observations):
            actions |= actions_from(executor, _only(observations, agents))
        return actions

    def observe_first(self, timestep: TimeStep, extras: dict[str, Any]) -> None:
        for executor, agents in self._divide(timestep.observation):
            fields = (_only(field, agents) for field in timestep[1:])
            executor.observe_first(TimeStep(StepType.FIRST, *fields), dict(extras))

    def observe(
        self, actions: dict[Agent, Any], next_timestep: TimeStep, next_extras: dict[str, Any]
    ) -> None:
        for executor, agents in self._divide(actions):
            over = all(next_timestep.observation[agent].terminal for agent in agents)
            fields = (_only(field, agents) for field in next_timestep[1:])
            outcome = TimeStep(StepType.LAST if over else StepType.MID, *fields)
            executor.observe(_only(actions, agents), outcome, dict(next_extras))

    def update(self) -> None:
        for executor in self._executors.values():
            executor.update()

    def _divide(self, agents: Iterable[Agent]) -> list[tuple[Executor, list[Agent]]]:
        members: dict[int, list[Agent]] = {}
        for agent in agents:
            members.setdefault(self._keys[agent], []).append(agent)
        return [(self._executors[key], own) for key, own in members.items()]


def _only(values: Mapping[Agent, Value], agents: list[Agent]) -> dict[Agent, Value]:
    return {agent: values[agent] for agent in agents}

"""`keep_all_agents`: adapters in which every possible agent is in play from FIRST to LAST."""

from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.core.adapter import JointStep, ParallelAdapter
from marl_wrappers.core.batched_adapter import BatchedParallelAdapter, BatchedStep
from marl_wrappers.core.kernels import any_in_row
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import map_leaves, select
from marl_wrappers.core.reading import read_one, reader_for
from marl_wrappers.core.spaces import Space, batched_spec, space_parts
from marl_wrappers.core.types import Agent, Nest, Options
from marl_wrappers.stepping.batched.following import BatchedFollower
from marl_wrappers.stepping.batched.reports import Outcome
from marl_wrappers.stepping.episode import AdapterType, over_at_once, unknown_agent
from marl_wrappers.stepping.forwarding import ForwardingAdapter, flagged, staying


def _first_action_only(space: Space) -> Nest:
    if isinstance(space, spaces.Discrete):
        return np.arange(space.n) == 0
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(np.arange(size) == 0 for size in space.nvec.flat)
    return np.full(space.shape or (), not isinstance(space, spaces.MultiBinary))


class _Keeping(ForwardingAdapter[AdapterType]):
    def __init__(self, inner: AdapterType, layout: Layout) -> None:
        super().__init__(inner)
        self._groups = {agent: layout.group_of(agent) for agent in layout.agents}
        self._idle_masks = {
            agent: map_leaves(_first_action_only, space_parts(group.action_space))
            for agent, group in self._groups.items()
        }


class KeepingAdapter(_Keeping[ParallelAdapter], ParallelAdapter):
    _playing: frozenset[Agent] = frozenset()

    def reset(self, seed: int | None, options: Options) -> JointStep:
        self._playing = frozenset()
        step = self._completed(JointStep(*self.inner.reset(seed, options)))
        if not self._playing:
            raise over_at_once()
        return step

    def step(self, actions: dict[Agent, Any]) -> JointStep:
        real = {agent: action for agent, action in actions.items() if agent in self._playing}
        return self._completed(JointStep(*self.inner.step(real)))

    def _completed(self, step: JointStep) -> JointStep:
        listed = step.observations if step.agents is None else step.agents
        for agent in set(listed) - self._groups.keys():
            raise unknown_agent(agent)
        terminated = flagged(step.terminations)
        truncated = flagged(step.truncations) - terminated
        before = self._playing
        self._playing = frozenset(staying(step))
        real = self._playing or before
        observations = {}
        masks = {}
        for agent, group in self._groups.items():
            lacked = agent not in real
            observations[agent] = (
                group.blank_observation if lacked else step.observations.get(agent)
            )
            mask = self._idle_masks[agent] if lacked else step.legal_actions.get(agent)
            if mask is not None:
                masks[agent] = mask
        if self._playing:
            return JointStep(observations, step.rewards, legal_actions=masks)
        cut_short = not truncated.isdisjoint(before)
        truncations = {a: a in truncated if a in before else cut_short for a in self._groups}
        terminations = {agent: not flag for agent, flag in truncations.items()}
        return JointStep(observations, step.rewards, terminations, truncations, masks, ())


class BatchedKeepingAdapter(_Keeping[Any], BatchedFollower, BatchedParallelAdapter):
    def __init__(self, inner: BatchedParallelAdapter, layout: Layout) -> None:
        super().__init__(inner, layout)
        rows = layout.batch_shape
        self._follow(*rows)
        self._readers = {
            group: reader_for(batched_spec((group.observation_spec, group.legal_spec), rows))
            for group in layout.groups.values()
        }

    def step(self, actions: dict[Agent, Any], rows: np.ndarray) -> None:
        real = {
            agent: select(self._playing[:, number], actions[agent], group.checker.filler)
            for number, (agent, group) in enumerate(self._groups.items())
        }
        super().step(real, rows)

    def _amend(self, report: Any, outcome: Outcome) -> Any:
        before = self._playing
        over = ~any_in_row(outcome.staying)[:, None]
        if over[self._started].any():
            raise over_at_once()
        real = np.where(over, before, outcome.staying)
        observations = {}
        masks = {}
        for number, (agent, group) in enumerate(self._groups.items()):
            mask = report.legal_actions.get(agent)
            if mask is None:
                mask = group.mask_reader.filled(self._moved.shape, True)
            given = (report.observations.get(agent), mask)
            seen = read_one(
                self._readers[group], given, f"The observation or mask of agent {agent!r}"
            )
            padding = (group.blank_observation, self._idle_masks[agent])
            observations[agent], masks[agent] = select(real[:, number], seen, padding)
        truncated = before & outcome.truncated & ~outcome.terminated
        truncations = over & np.where(before, truncated, truncated.any(1, keepdims=True))
        return BatchedStep(observations, outcome.rewards, over & ~truncations, truncations, masks)

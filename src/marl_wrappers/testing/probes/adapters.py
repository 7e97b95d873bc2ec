"""Probes that drive an adapter, one for each kind of adapter."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.nests import Nest, Raw, map_leaves
from marl_wrappers.arrays.spaces import blank, spec_of
from marl_wrappers.core.seeding import RowSeeds
from marl_wrappers.core.types import Agent
from marl_wrappers.stepping.adapter import JointStep, Turn
from marl_wrappers.stepping.batched.books import Orders
from marl_wrappers.stepping.batched.reports import read_movers, read_outcome
from marl_wrappers.stepping.turn_taking import PATIENCE
from marl_wrappers.testing.probes.probe import Probe
from marl_wrappers.testing.steps import JointAction, RawStep


class JointProbe(Probe):
    """A `ParallelAdapter`, which passes on its backend's values as they are."""

    def _reset(self, step: RawStep, seed: int) -> None:
        self._note(step, JointStep(*self.adapter.reset(seed, None)))

    def _step(self, step: RawStep, actions: JointAction) -> None:
        self._note(step, JointStep(*self.adapter.step(actions)))

    def _note(self, step: RawStep, joint: JointStep) -> None:
        for agent in {*joint.terminations, *joint.truncations}:
            step.flag(agent, joint.terminations.get(agent), joint.truncations.get(agent))
        unflagged = (agent for agent in joint.observations if not step.flagged(agent))
        step.agents = step.movers = tuple(unflagged if joint.agents is None else joint.agents)
        step.pay(joint.rewards)
        strangers = [agent for agent in joint.observations if agent not in self.spaces]
        for agent in dict.fromkeys([*step.before, *step.agents, *strangers]):
            step.see(agent, joint.observations.get(agent), joint.legal_actions.get(agent))


class WaitingProbe(JointProbe):
    """A `WaitingAdapter`: those who are observed act, and it steps on while nobody is."""

    def _note(self, step: RawStep, joint: JointStep) -> None:
        for _ in range(PATIENCE):
            for agent in {*joint.terminations, *joint.truncations}:
                step.flag(agent, joint.terminations.get(agent), joint.truncations.get(agent))
            step.pay(joint.rewards)
            observed = [agent for agent, seen in joint.observations.items() if seen is not None]
            for agent in observed:
                step.see(agent, joint.observations[agent], joint.legal_actions.get(agent))
            listed = observed if joint.agents is None else joint.agents
            step.agents = tuple(agent for agent in listed if not step.flagged(agent))
            if not step.agents:
                return
            asked = (agent for agent in self.layout.agents if agent in observed)
            step.movers = tuple(agent for agent in asked if not step.flagged(agent))
            if step.movers:
                return
            joint = JointStep(*self.adapter.step({}))
            step.backend_steps += 1
        raise BackendError(f"The environment has observed no agent for {PATIENCE} steps.")


class TurnProbe(Probe):
    """A `SequentialAdapter`."""

    def _reset(self, step: RawStep, seed: int) -> None:
        turn = self.adapter.reset(seed, None)
        self._note(step, turn, self.layout.agents if turn.entries is None else ())

    def _step(self, step: RawStep, actions: JointAction) -> None:
        self._note(step, self.adapter.step(*actions.values()), step.before)

    def _note(self, step: RawStep, turn: Turn, before: tuple[Agent, ...]) -> None:
        step.pay(turn.rewards)
        entries = list(turn.entries or ())
        for agent, observation, reward, truncated, mask in turn.exits:
            step.pay({agent: reward})
            step.see(agent, *copy.deepcopy((observation, mask)))
            step.flag(agent, not truncated, truncated and agent not in entries)
        step.terminated.difference_update(entries)  # those begin another life
        step.movers = () if turn.agent is None else (turn.agent,)
        staying = [agent for agent in before if not step.flagged(agent)]
        newcomers = [agent for agent in step.movers if agent not in step.gone]
        playing = tuple(dict.fromkeys([*staying, *entries, *newcomers]))
        for agent in step.movers or playing:
            if agent in self.spaces:
                step.see(agent, *self._observe(agent))
            if not step.movers:
                step.flag(agent, not turn.truncated, turn.truncated)
        step.agents = playing if step.movers else ()


class BatchedProbe(Probe):
    """A batched adapter. As a probe it has one row, and `checks.batches` gives it several."""

    def state(self) -> Any:
        return self._row_of(self.adapter.state(), 0)

    def joint(self, actions: Sequence[JointAction]) -> Any:
        """What `step` takes, from each row's actions."""
        agents = self.layout.agents
        if self.layout.sequential:
            return self._batch(agents[0], [next(iter(each.values()), None) for each in actions])
        return {
            agent: self._batch(agent, [each.get(agent) for each in actions]) for agent in agents
        }

    def note(self, steps: Sequence[RawStep], moved: np.ndarray, started: np.ndarray) -> None:
        """Fills in each row's step from the adapter's report."""
        agents = self.layout.agents
        playing = np.array([[agent in step.before for step in steps] for agent in agents])
        report = self.adapter.report()
        outcome = read_outcome(report, playing, Orders(moved | started, moved, started))
        staying = outcome.staying
        for number, agent in enumerate(agents):
            if self.layout.sequential:
                views = self.adapter.observe(np.full(len(steps), number))
            else:
                views = report.observations.get(agent), report.legal_actions.get(agent)
            for row, step in enumerate(steps):
                step.pay({agent: outcome.rewards[number, row]})
                if playing[number, row] or staying[number, row]:
                    step.see(agent, *(self._row_of(view, row) for view in views))
                    step.flag(
                        agent, outcome.terminated[number, row], outcome.truncated[number, row]
                    )
        for step, row in zip(steps, staying.T, strict=True):
            step.agents = step.movers = tuple(agents[number] for number in np.flatnonzero(row))
        if self.layout.sequential:
            movers = read_movers(report, staying, staying.any(0))
            for step, mover in zip(steps, movers, strict=True):
                step.movers = (agents[mover],) if step.agents else ()

    def _observe(self, agent: Agent) -> tuple[Any, Any]:
        seen, masks = self.adapter.observe(np.array([self.layout.seats[agent].number]))
        return self._row_of(seen, 0), self._row_of(masks, 0)

    def _reset(self, step: RawStep, seed: int) -> None:
        self.adapter.reset(np.array([True]), RowSeeds(1).seed_midway([seed]), None)
        self.note([step], moved=np.array([False]), started=np.array([True]))

    def _step(self, step: RawStep, actions: JointAction) -> None:
        self.adapter.step(self.joint([actions]), np.array([True]))
        self.note([step], moved=np.array([True]), started=np.array([False]))

    def _batch(self, agent: Agent, actions: list[Raw]) -> Nest:
        filler = blank(spec_of(self.action_space(agent)))
        given = [filler if action is None else action for action in actions]
        return map_leaves(lambda like, *rows: np.array(rows, like.dtype), filler, *given)

    def _row_of(self, batch: object, row: int) -> Raw:
        def of_leaf(values: object) -> Raw:
            array = np.asarray(values)
            if array.shape[:1] != self.layout.batch_shape:
                raise BackendError(
                    f"The simulator has {self.layout.num_envs} row(s), but gave an array of the "
                    f"shape {array.shape}. Every array needs a first axis of rows."
                )
            return copy.deepcopy(array[row])

        return None if batch is None else map_leaves(of_leaf, batch)

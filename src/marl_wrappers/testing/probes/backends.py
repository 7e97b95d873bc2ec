"""Probes that know a backend's own convention, and see what its adapter would correct."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_wrappers.adapters.base import Resetter
from marl_wrappers.adapters.conventions import EVERYONE, flags_for_all
from marl_wrappers.adapters.inspection import can_call, owner_of
from marl_wrappers.adapters.masks import MASK, MaskSplitter
from marl_wrappers.core.types import Agent
from marl_wrappers.stepping.adapter import JointStep
from marl_wrappers.stepping.building import AnyBooks
from marl_wrappers.testing.probes.adapters import JointProbe, TurnProbe, WaitingProbe
from marl_wrappers.testing.probes.probe import Probe, supported_spaces
from marl_wrappers.testing.steps import JointAction, RawStep, amount


class RLlibProbe(WaitingProbe):
    used_directly = True
    observes_terminated = False


class SeededWhenMadeProbe(JointProbe):
    """dm_env and SMAC, whose `reset` need not take a seed."""

    used_directly = True

    def __init__(self, books: AnyBooks) -> None:
        super().__init__(books)
        has_method = can_call(owner_of(self.backend, "seed"), "seed", 0)
        self.takes_seed = has_method or "seed" in inspect.signature(self.backend.reset).parameters


class SMACProbe(SeededWhenMadeProbe):
    declares_dtypes = False

    def _reset(self, step: RawStep, seed: int) -> None:
        super()._reset(step, seed)
        self.takes_seed = not self.adapter.has_lost_seed  # a wrapper's signature may promise more


class TextArenaProbe(TurnProbe):
    """Its convention is to draw from the global generators, so it gets its own, as in play."""

    can_truncate = False

    def __init__(self, books: AnyBooks) -> None:
        super().__init__(books)
        self._generators = books.generators

    def _reset(self, step: RawStep, seed: int) -> None:
        self._generators.seed(seed)
        self._generators.call(super()._reset, step, seed)

    def _step(self, step: RawStep, actions: JointAction) -> None:
        self._generators.call(super()._step, step, actions)


class _MaskFinder(MaskSplitter):
    """Finds the masks where an adapter would, but leaves all that a space declares whole."""

    def split(self, agent: Agent, observation: Any, info: Any) -> tuple[Any, Any]:
        if self.has_undeclared_mask(agent, observation):
            return observation["observation"], observation[MASK]
        mirror = self.mask_entries.get(agent, MASK)
        if mirror != MASK and isinstance(observation, Mapping) and MASK not in observation:
            return observation, observation.get(mirror)
        holders = (observation if agent in self.kept_entries else None, info)
        masks = (holder.get(MASK) for holder in holders if isinstance(holder, Mapping))
        return observation, next((mask for mask in masks if mask is not None), None)


class _ConventionalProbe(Probe):
    """PettingZoo and Gym, whose observation spaces may declare the masks too."""

    used_directly = True

    def __init__(self, books: AnyBooks) -> None:
        super().__init__(books)
        self.spaces = supported_spaces(self._spaces_with_masks())
        self.adapter.masks = _MaskFinder(self.spaces, self.adapter.action_spaces)

    def _spaces_with_masks(self) -> Mapping[Agent, Any]:
        return self.adapter.spaces_with_masks  # type: ignore[no-any-return]


class GymProbe(_ConventionalProbe, JointProbe):
    def _spaces_with_masks(self) -> Mapping[Agent, Any]:
        return self.adapter.by_agent(self.adapter.declared_space)  # type: ignore[no-any-return]


class PettingZooProbe(_ConventionalProbe, JointProbe):
    def _note(self, step: RawStep, joint: JointStep) -> None:
        # PettingZoo requires a reward for everyone who acted.
        super()._note(step, joint._replace(rewards={**dict.fromkeys(step.before), **joint.rewards}))


class AECProbe(_ConventionalProbe):
    def _observe(self, agent: Agent) -> tuple[Any, Any]:
        return self.adapter.observe(agent)  # type: ignore[no-any-return]

    def _reset(self, step: RawStep, seed: int) -> None:
        self._told: dict[Agent, float] = {}
        Resetter(self.backend)(seed, None)
        self._note(step)

    def _step(self, step: RawStep, actions: JointAction) -> None:
        self.backend.step(*actions.values())
        self._note(step)

    def _note(self, step: RawStep) -> None:
        env = self.backend
        step.pay(env.rewards)
        while env.agents:
            agent = env.agent_selection
            if step.flagged(agent) or agent not in env.agents or agent not in self.spaces:
                step.movers = (agent,)
                break
            _, reward, terminated, truncated, _ = env.last(observe=False)
            step.totals[agent] = self._told[agent] = self._told.get(agent, 0.0) + amount(reward)
            step.see(agent, *self._observe(agent))
            step.flag(agent, terminated, truncated)
            if not step.flagged(agent):
                if env.terminations.get(EVERYONE) or env.truncations.get(EVERYONE):
                    self._note_end_for_all(step)
                    return
                step.movers = (agent,)
                break
            env.step(None)
            step.pay(env.rewards)
        step.agents = tuple(env.agents)
        for agent in step.left:  # it may have been removed without a closing turn
            step.flag(agent, env.terminations.get(agent), env.truncations.get(agent))

    def _note_end_for_all(self, step: RawStep) -> None:
        env = self.backend
        terminations, truncations = flags_for_all(env.agents, env.terminations, env.truncations)
        for agent in env.agents:
            step.see(agent, *self._observe(agent))
            step.flag(agent, terminations.get(agent), truncations.get(agent))


class OpenSpielProbe(Probe):
    """Reads the state itself, and leaves only seeding, chance and tensors to the adapter."""

    can_truncate = False

    def state_space(self) -> None:
        return None

    def _observe(self, agent: Agent) -> tuple[Any, Any]:
        player = self.layout.seats[agent].number
        legal = self.adapter.position.legal_actions(player)
        if not (legal or self.layout.sequential):
            legal = [0]  # how a player without a move passes in a simultaneous game
        mask = np.zeros(max(self.adapter.num_actions, max(legal, default=0) + 1), bool)
        mask[legal] = True
        return self.adapter.read(player), mask

    def _reset(self, step: RawStep, seed: int) -> None:
        self._note(step, self.adapter.begin(seed, None))

    def _step(self, step: RawStep, actions: JointAction) -> None:
        state = self.adapter.position
        if state.is_simultaneous_node():
            state.apply_actions(list(actions.values()))
        else:
            state.apply_action(actions[self.layout.agents[state.current_player()]])
        player = self.adapter.chance.resolve(state)
        step.pay(dict(zip(self.layout.agents, state.rewards(), strict=True)))
        self._note(step, player)

    def _note(self, step: RawStep, player: int) -> None:
        state = self.adapter.position
        everyone = self.layout.agents
        if state.is_terminal():
            step.terminated = set(everyone)
            step.totals = dict(zip(everyone, state.returns(), strict=True))
        else:
            step.agents = everyone
            step.movers = (everyone[player],) if self.layout.sequential else everyone
        for agent in step.movers or everyone:
            step.see(agent, *self._observe(agent))

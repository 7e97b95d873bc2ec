"""One agent's view of an environment in which an executor plays the others."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from marl_wrappers.arrays.errors import suggest
from marl_wrappers.arrays.nests import map_leaves
from marl_wrappers.arrays.spaces import blank
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.core.types import OLT, Agent, TimeStep
from marl_wrappers.exports.driver import Driver
from marl_wrappers.loops.executor import AnyExecutor, complete
from marl_wrappers.loops.pairing import Pairing
from marl_wrappers.loops.random import RandomExecutor
from marl_wrappers.loops.transitions import Transitions

_MOST_STEPS_AFTER = 1000
"""How long the opponents play on after the agent has finished."""


class _OwnPart(NamedTuple):
    seen: OLT
    reward: float
    discount: float


class AgentView:
    """An episode here is one life of the agent."""

    def __init__(self, driver: Driver, agent: Agent | None, opponents: AnyExecutor | None) -> None:
        self._driver = driver
        self._env = driver.env
        agents = self._env.possible_agents
        if agent is None and len(agents) > 1:
            raise ValueError(f"This interface shows one agent. Choose agent= from {agents}.")
        if agent is not None and agent not in agents:
            hint = suggest(str(agent), map(str, agents))
            raise ValueError(f"agent must be one of {agents}, not {agent!r}.{hint}")
        self.agent = agents[0] if agent is None else agent
        self.group = driver.layout.group_of(self.agent)
        self._sequential = driver.layout.sequential
        self._given: Any = RandomExecutor(self._env) if opponents is None else opponents
        self._opponents = complete(self._given)
        absent = OLT(self.group.blank_observation, blank(self.group.legal_spec), np.True_)
        self._absent = _OwnPart(absent, 0.0, 0.0)
        self._acting: dict[Agent, OLT] = {}
        self._unplayed: _OwnPart | None = None
        """The result of a life without an action. An episode here needs a step to deliver it."""
        self._our_turn = False
        self._final_info: Mapping[str, Any] | None = None

    @property
    def running(self) -> bool:
        return self._our_turn and (self._unplayed is not None or self._driver.running)

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> OLT:
        self._our_turn = False
        self._final_info = None
        timestep = self._driver.reset(seed, options)
        if seed is not None and callable(getattr(self._given, "seed", None)):
            self._given.seed(derive_seed(int(seed), 3))
        self._transitions = Transitions(self._env, self._opponents)
        self._pairing: Pairing[None] = Pairing()
        first = self._play_others(timestep, born=False)
        self._unplayed = first if first.seen.terminal else None
        self._our_turn = True
        if self._unplayed is None:
            return first.seen
        everything = map_leaves(np.ones_like, first.seen.legal_actions)
        return OLT(first.seen.observation, everything, np.False_)

    def step(self, action: object) -> _OwnPart:
        if self._unplayed is not None:
            self._our_turn = False
            return copy.deepcopy(self._unplayed)  # `reset` has given out these arrays already
        if not self._sequential:
            action = {**self._their_actions(), self.agent: action}
        timestep = self._driver.step(action, only=self.agent)
        self._pairing.waiting[self.agent] = None
        self._our_turn = False  # which it stays if an opponent raises
        outcome = self._play_others(timestep, born=True)
        self._our_turn = not outcome.seen.terminal
        return outcome

    def info(self) -> Mapping[str, Any]:
        """The backend's info that goes with the agent's latest observation."""
        if self._final_info is not None:
            return copy.copy(self._final_info)
        return self._env.infos.get(self.agent, {})  # type: ignore[no-any-return]

    def _their_actions(self) -> dict[Agent, Any]:
        return self._transitions.select(self._acting) if self._acting else {}

    def _step_others(self) -> TimeStep:
        actions = self._their_actions()
        action = actions.get(self._env.current_agent) if self._sequential else actions
        return self._driver.step(action, only=self.agent)

    def _play_others(self, timestep: TimeStep, born: bool) -> _OwnPart:
        """Plays on until the agent must act, or has finished and the closing turns are over."""
        own = self._absent
        finished = False
        while True:
            latest = None if finished else self._own_part(timestep)
            if latest is not None:
                own = _OwnPart(latest.seen, own.reward + latest.reward, latest.discount)
                # In a parallel game, an agent that is not yet born is terminal too.
                finished = own.seen.terminal and (born or self._sequential)
            moving = self._show_others(timestep)
            if not own.seen.terminal or timestep.last() or (finished and moving):
                break
            timestep = self._step_others()
        if finished and not timestep.last() and self._driver.layout.refuses_late_reward:
            self._final_info = self.info()
            self._play_on(timestep)
        paired = self._pairing.observe(self.agent, own.reward)
        return own._replace(reward=paired.reward) if paired else own

    def _play_on(self, timestep: TimeStep) -> None:
        """Lets the game go on without the agent, so that a later reward for it raises its error."""
        for _ in range(_MOST_STEPS_AFTER):
            own = self._own_part(timestep)
            if timestep.last() or (own is not None and not own.seen.terminal):
                return
            timestep = self._step_others()
            self._show_others(timestep)

    def _own_part(self, timestep: TimeStep) -> _OwnPart | None:
        _, reward, discount, seen = timestep
        agent = self.agent
        if not self._sequential:
            return _OwnPart(seen[agent], float(reward[agent]), float(discount[agent]))
        ours = self._env.current_agent == agent
        return _OwnPart(seen, float(reward), float(discount)) if ours else None

    def _show_others(self, timestep: TimeStep) -> bool:
        """Gives the opponents their part of a timestep. Returns whether the game awaits a move."""
        seen = timestep.observation
        if self._sequential:
            theirs = self._env.current_agent != self.agent
            self._acting = self._transitions.deliver(timestep) if theirs else {}
            moving = not seen.terminal
        else:
            others = {agent: each for agent, each in seen.items() if agent != self.agent}
            self._acting = self._transitions.deliver(timestep._replace(observation=others))
            moving = True
        if not timestep.first() and (moving or timestep.last()):
            self._opponents.update()
        return moving

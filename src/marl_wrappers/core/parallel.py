"""The contract for agents that act together: births, deaths, truncation and padding."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dm_env import StepType

from marl_wrappers.core.adapter import JointStep, ParallelAdapter
from marl_wrappers.core.errors import BackendError
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import tuple_getter
from marl_wrappers.core.reading import reward_amount
from marl_wrappers.core.source import Episode
from marl_wrappers.core.step import (
    ABSENT,
    FIRST,
    LAST,
    MID,
    PLAYING,
    TERMINATED,
    TRUNCATED,
)
from marl_wrappers.core.types import Agent


class Changes(NamedTuple):
    """In group order: what became of each, and whether it has just entered."""

    fates: list[int]
    entered: list[bool]


# Observations and rewards in group order, masks by agent, and None if all agents just play on.
_Report = tuple[StepType, Sequence[Any], Sequence[Any], Mapping[Agent, Any], Changes | None]


class ParallelEpisode(Episode[ParallelAdapter]):
    def __init__(self, adapter: ParallelAdapter, layout: Layout) -> None:
        super().__init__(adapter, layout)
        self._order = [agent for group in layout.groups.values() for agent in group.agents]
        self._everyone = tuple_getter(self._order)
        self._blanks = [layout.group_of(agent).blank_observation for agent in self._order]
        self._in_seat_order = tuple(self._order) == layout.agents
        self._count, self._all_play = len(self._order), False
        self._playing: set[Agent] = set()
        self._seen: set[Agent] = set()
        self._owed: dict[Agent, float] = {}

    def agents(self) -> list[Agent]:
        return [agent for agent in self.layout.agents if agent in self._playing]

    def advance(self, actions: Sequence[Any]) -> _Report:
        """Takes an action for every possible agent, in group order."""
        if self.over:
            return self._start()
        joint = dict(zip(self._order, actions))
        if not (self._all_play and self._in_seat_order):
            joint = {agent: joint[agent] for agent in self.agents()}
        observations, rewards, terminations, truncations, masks, agents = self.adapter.step(joint)
        self.moves += 1
        if (
            self._all_play
            and len(observations if agents is None else agents) == self._count
            and not (self.last_move or self._owed)
            and not (any(terminations.values()) or any(truncations.values()))
        ):
            try:
                return MID, self._everyone(observations), self._everyone(rewards), masks, None
            except KeyError:
                pass
        outcome = JointStep(observations, rewards, terminations, truncations, masks, agents)
        return self._account(outcome, starting=False)

    def _start(self) -> _Report:
        self._playing, self._seen, self._owed = set(), set(), {}
        report = self._account(self.adapter.reset(*self._begin()), starting=True)
        if self.over:
            raise self._over_at_once()
        return report

    def _account(self, outcome: JointStep, starting: bool) -> _Report:
        """Works out each agent's fate, for a step on which something may have changed."""
        seen, paid, terminations, truncations, masks, agents = outcome
        listed = set(seen if agents is None else agents)
        for agent in listed.difference(self.layout.seats):
            raise self._unknown(agent)
        observations, rewards, fates, entered = [], [], [], []
        playing, known, owed = self._playing, self._seen, self._owed
        self._playing = set()
        for agent, padding in zip(self._order, self._blanks):
            reward = paid.get(agent, 0.0)
            reward = reward if type(reward) is float else reward_amount(agent, reward)
            terminated = terminations.get(agent)
            if terminated or truncations.get(agent):
                # Some environments go on flagging agents that have gone or are yet to come.
                real = agent in playing or (reward and not starting and agent not in known)
                fate = (TERMINATED if terminated else TRUNCATED) if real else ABSENT
            elif agent in listed:
                fate = TRUNCATED if self.last_move else PLAYING
            else:
                fate = self._left_unflagged(agent) if agent in playing else ABSENT
            if fate == ABSENT or starting:
                if reward and agent in known:
                    self._drop_reward(agent, reward)
                elif reward:  # it has no timestep that could carry this yet
                    owed[agent] = owed.get(agent, 0.0) + reward
                reward = 0.0
            elif owed:
                reward += owed.pop(agent, 0.0)
            observation = padding if fate == ABSENT else seen.get(agent)
            observations.append(
                self._unobserved(agent, fate) if observation is None else observation
            )
            rewards.append(reward)
            fates.append(fate)
            entered.append(fate != ABSENT and agent not in playing)
            if fate != ABSENT:
                known.add(agent)
            if fate == PLAYING:
                self._playing.add(agent)
        count = len(self._playing)
        self.over, self._all_play = count == 0, count == self._count
        self.someone_left = count < len(known)
        if self.over:
            for agent, reward in owed.items():
                self._drop_reward(agent, reward)
        step_type = FIRST if starting else LAST if self.over else MID
        return step_type, observations, rewards, masks, Changes(fates, entered)

    def _left_unflagged(self, agent: Agent) -> int:
        self.warn_once(
            "flag",
            f"Agent {agent!r} left the environment with neither flag set, and counts as "
            "terminated. Set its termination or its truncation on that step.",
        )
        return TERMINATED

    def _unobserved(self, agent: Agent, fate: int) -> Any:
        if fate == PLAYING:
            raise BackendError(f"Agent {agent!r} is in play, but was given no observation.")
        return self._no_final_observation(agent)

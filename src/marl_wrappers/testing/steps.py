"""The one view of a raw step that the checks are written against."""

import copy
import dataclasses
import math
import zlib
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from marl_wrappers.arrays.validation import Misfit
from marl_wrappers.core.types import Agent

if TYPE_CHECKING:
    from marl_wrappers.testing.probes.probe import Probe

JointAction = dict[Agent, Any]


class Place(NamedTuple):
    """The moment after the first `number` of an episode's actions."""

    seed: int
    actions: list[JointAction]
    number: int = 0

    def after(self, actions: JointAction) -> "Place":
        self.actions.append(actions)
        return self._replace(number=self.number + 1)


@dataclasses.dataclass
class RawStep:
    """What a backend said after a reset or a move, before anything was cast, copied or padded.

    In a turn-based game it includes the closing turns that follow the move.

    Attributes:
        probe: The backend, and what it declares.
        place: The seed and the actions that lead here.
        before: Who was in play before this step.
        gone: Who left on an earlier step of this episode.
        earned: The sum of each agent's rewards in this episode so far.
        backend_steps: The moves so far, and any steps on which every agent waited.
        agents: Who the backend says is in play now.
        movers: Who must act next.
        terminated: Whose termination flag is set.
        truncated: Whose truncation flag is set.
        rewards: Each payment of this step.
        totals: What the backend itself says agents have earned in this episode.
        observations: The backend's own objects.
        masks: Likewise, and None where it has no mask.
        fingerprints: Of each observation and mask, when it was handed out.
        misfits: How each observation departs from its space, once a check has asked.
        earlier: The last few steps, also from past episodes, whose values are still held.
    """

    probe: "Probe"
    place: Place
    before: tuple[Agent, ...] = ()
    gone: frozenset[Agent] = frozenset()
    earned: dict[Agent, float] = dataclasses.field(default_factory=dict)
    backend_steps: int = 0
    agents: tuple[Agent, ...] = ()
    movers: tuple[Agent, ...] = ()
    terminated: set[Agent] = dataclasses.field(default_factory=set)
    truncated: set[Agent] = dataclasses.field(default_factory=set)
    rewards: list[tuple[Agent, object]] = dataclasses.field(default_factory=list)
    totals: dict[Agent, float] = dataclasses.field(default_factory=dict)
    observations: dict[Agent, Any] = dataclasses.field(default_factory=dict)
    masks: dict[Agent, Any] = dataclasses.field(default_factory=dict)
    fingerprints: dict[tuple[str, Agent], Hashable] = dataclasses.field(default_factory=dict)
    misfits: dict[Agent, list[Misfit]] = dataclasses.field(default_factory=dict)
    earlier: tuple["RawStep", ...] = ()

    def following(self, place: Place) -> "RawStep":
        """The step after this one, before the backend has said anything of it."""
        gone = self.gone.union(self.left).difference(self.agents)
        return RawStep(
            self.probe, place, self.agents, gone, dict(self.earned), self.backend_steps + 1
        )

    def see(self, agent: Agent, observation: object, mask: object) -> None:
        self.observations[agent] = observation
        self.masks[agent] = mask
        self.fingerprints["observation", agent] = fingerprint(observation)
        self.fingerprints["action mask", agent] = fingerprint(mask)

    def pay(self, rewards: Mapping[Agent, object]) -> None:
        for agent, reward in rewards.items():
            self.rewards.append((agent, reward))
            self.earned[agent] = self.earned.get(agent, 0.0) + amount(reward)

    def flag(self, agent: Agent, terminated: object, truncated: object) -> None:
        if terminated:
            self.terminated.add(agent)
        if truncated:
            self.truncated.add(agent)

    def flagged(self, agent: Agent) -> bool:
        return agent in self.terminated or agent in self.truncated

    @property
    def left(self) -> list[Agent]:
        """Who has left on this step."""
        staying = set(self.agents)
        return [agent for agent in self.before if agent not in staying]

    @property
    def is_last(self) -> bool:
        """Whether the episode is over, also if the backend goes on listing finished agents."""
        return not self.agents or all(map(self.flagged, self.movers))

    def outcome(self) -> dict[tuple[str, Agent | None], object]:
        """All that must be equal when the step is played again, by field and agent."""
        return {
            ("agents in play", None): self.agents,
            ("agents to move", None): self.movers,
            ("terminated agents", None): self.terminated,
            ("truncated agents", None): self.truncated,
            **self.fingerprints,
            # As text, so that NaN equals itself.
            **{("return so far", agent): str(total) for agent, total in self.earned.items()},
        }

    def with_copied_values(self) -> "RawStep":
        """A copy that keeps its values, whatever the backend does to its arrays."""
        observations, masks = copy.deepcopy((self.observations, self.masks))
        return dataclasses.replace(self, observations=observations, masks=masks, earlier=())

    def without_values(self) -> "RawStep":
        """A copy that is small enough to keep, whatever the size of the observations."""
        return dataclasses.replace(self, observations={}, masks={}, earlier=())


def amount(reward: object) -> float:
    """A reward as a float, or NaN if it is not one number."""
    if isinstance(reward, (int, float)):
        return float(reward)
    try:
        array = np.asarray(reward)
    except ValueError:
        return math.nan
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else math.nan


def fingerprint(value: Any) -> Hashable:
    """A small stand-in for a value as it is now."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.shape, zlib.crc32(np.ascontiguousarray(value).data)
    if isinstance(value, Mapping):
        return frozenset((key, fingerprint(part)) for key, part in value.items())
    if isinstance(value, (list, tuple)):
        return hash(tuple(map(fingerprint, value)))
    return zlib.crc32(repr(value).encode(errors="replace"))

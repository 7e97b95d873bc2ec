"""Pairs each action with its outcome, as timesteps come. `rollouts/recorder.py` does it in bulk."""

from typing import Generic, NamedTuple, TypeVar

from marl_wrappers.arrays.nests import Array
from marl_wrappers.core.types import Agent

Note = TypeVar("Note")


class Paired(NamedTuple, Generic[Note]):
    note: Note
    reward: Array


class Pairing(Generic[Note]):
    """An action's outcome is its agent's next timestep. Earlier reward joins the first outcome.

    Attributes:
        waiting: What the caller has noted about each action that has no outcome yet. Add to it.
    """

    def __init__(self) -> None:
        self.waiting: dict[Agent, Note] = {}
        self._early_rewards: dict[Agent, Array] = {}

    def observe(self, agent: Agent, reward: Array) -> Paired[Note] | None:
        """Takes the reward of an agent's timestep. Gives None if that answers no action."""
        if agent not in self.waiting:
            self._early_rewards[agent] = reward
            return None
        if agent in self._early_rewards:
            reward = reward + self._early_rewards.pop(agent)
        return Paired(self.waiting.pop(agent), reward)

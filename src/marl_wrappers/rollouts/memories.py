"""Keeps each agent's memory from one action to the next."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.nests import Nest, map_leaves, put, take_rows
from marl_wrappers.rollouts.policies import PolicyCaller


class Recalled(NamedTuple):
    """Two copies of some slots: one for policies to work in, and one to take their answers."""

    old: Nest
    new: Nest


class Memories:
    """A slot for each agent in each environment.

    One policy at a time plays in a slot, so all whose memories have one form share a table.
    """

    def __init__(self, num_agents: int, num_envs: int) -> None:
        self._num_agents = num_agents
        self._tables: dict[str | None, Nest] = {}
        self._episodes = np.full(num_agents * num_envs, -1)
        """The episode in which each slot was last written."""

    def reserve(self, num_envs: int) -> None:
        """Makes room for at least this many environments."""
        missing = num_envs * self._num_agents - len(self._episodes)
        if missing <= 0:
            return
        added = max(missing, len(self._episodes))

        def longer(leaf: np.ndarray) -> np.ndarray:
            return np.concatenate([leaf, np.zeros((added, *leaf.shape[1:]), leaf.dtype)])

        self._tables = {form: map_leaves(longer, table) for form, table in self._tables.items()}
        self._episodes = np.append(self._episodes, np.full(added, -1))

    def slots(self, envs: np.ndarray, agents: np.ndarray) -> np.ndarray:
        return envs * self._num_agents + agents  # type: ignore[no-any-return]

    def episodes(self, slots: np.ndarray) -> np.ndarray:
        """The episode from which each slot has its memory."""
        return self._episodes.take(slots)

    def forget(self, slots: np.ndarray) -> None:
        """Whoever acts next in these slots starts from its initial memory."""
        self._episodes[slots] = -1

    def recall(self, caller: PolicyCaller, slots: np.ndarray) -> Recalled:
        """What these slots hold, in the form of a policy's memory."""
        if caller.memory_form not in self._tables:
            self._tables[caller.memory_form] = map_leaves(
                lambda leaf: np.zeros((len(self._episodes), *leaf.shape), leaf.dtype),
                caller.memory_model,
            )
        held = take_rows(self._tables[caller.memory_form], slots)
        return Recalled(held, map_leaves(np.array, held))

    def keep(
        self, by_form: Mapping[str, Recalled], slots: np.ndarray, episodes: np.ndarray
    ) -> None:
        """Stores the new memories of these slots, and then their `episodes`."""
        for form, recalled in by_form.items():
            put(self._tables[form], slots, recalled.new)
        self._episodes[slots] = episodes

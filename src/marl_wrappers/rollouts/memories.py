"""Keeps each agent's memory from one action to the next."""

from typing import NamedTuple

import numpy as np

from marl_wrappers.core.kernels import any_true
from marl_wrappers.core.nests import map_leaves, put, take_rows
from marl_wrappers.core.types import Nest
from marl_wrappers.rollouts.policies import Decisions, PolicyCaller
from marl_wrappers.rollouts.policy import PolicyContext


class NewMemory(NamedTuple):
    """What some agents are to remember, once their actions are certain to be played."""

    form: str
    slots: np.ndarray
    episode_id: np.ndarray
    values: Nest


class Memories:
    """A slot for each agent in each environment.

    One policy at a time plays in a slot, so all whose memories have one form share a table.
    """

    def __init__(self, num_agents: int, num_envs: int) -> None:
        self._num_agents = num_agents
        self._tables: dict[str, Nest] = {}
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

    def ask(
        self, caller: PolicyCaller, observation: Nest, legal: Nest, context: PolicyContext
    ) -> tuple[Decisions, NewMemory | None]:
        """Calls a policy with its agents' memory. Nothing is remembered before `keep`."""
        agents = context.agent_index.copy()
        if caller.memory_form is None:
            return caller(observation, legal, agents, context)[0], None
        slots = context.env_index * self._num_agents + agents
        episode_id = context.episode_id.copy()
        memory = take_rows(self._table(caller.memory_form, caller.memory_model), slots)
        fresh = context.first | (self._episodes[slots] != episode_id)
        if any_true(fresh):
            put(memory, fresh, caller.initial_memory())
        context = PolicyContext(*context[:-1], memory)
        decisions, values = caller(observation, legal, agents, context)
        return decisions, NewMemory(caller.memory_form, slots, episode_id, values)

    def keep(self, new: NewMemory | None) -> None:
        """Doing it twice does no harm."""
        if new is not None:
            put(self._tables[new.form], new.slots, new.values)
            self._episodes[new.slots] = new.episode_id

    def _table(self, form: str, model: Nest) -> Nest:
        if form not in self._tables:
            count = len(self._episodes)
            self._tables[form] = map_leaves(lambda x: np.zeros((count, *x.shape), x.dtype), model)
        return self._tables[form]

"""Asks policies for actions, and keeps each agent's memory from one action to the next."""

import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from marl_wrappers.arrays.errors import IllegalActionError
from marl_wrappers.arrays.kernels import any_true, new_tuple
from marl_wrappers.arrays.nests import Nest, Raw, map_leaves, put, take, take_rows, zeros
from marl_wrappers.batches.columns import Columns
from marl_wrappers.core.layout import Group
from marl_wrappers.core.types import OLT
from marl_wrappers.rollouts.caller import PolicyCaller
from marl_wrappers.rollouts.policy import PolicyContext
from marl_wrappers.rollouts.table import lengthened


class AgentTimesteps(NamedTuple):
    """The latest timesteps of agents of one kind. Each array has an entry for each timestep.

    Attributes:
        slots: Its place in a flat table with an entry for each agent in each environment.
        policy: The number of the agent's policy.
        state: The global state, or None. It has an entry for each environment instead.
    """

    kind: Group
    observation: Nest
    legal_actions: Nest
    terminal: np.ndarray
    first: np.ndarray
    env_index: np.ndarray
    agent_index: np.ndarray
    slots: np.ndarray
    episode_id: np.ndarray
    t: np.ndarray
    policy: np.ndarray
    state: Nest


class Reply(NamedTuple):
    """What one policy gave beside its actions.

    Attributes:
        places: Which of the timesteps it has answered.
        memory: The next memory of those agents, or None.
    """

    policy: int
    places: np.ndarray
    columns: Columns | None
    memory: Nest


class Answer(NamedTuple):
    """Checked actions for some timesteps. A terminal one has an action that nobody plays."""

    timesteps: AgentTimesteps
    actions: Nest
    replies: list[Reply]


class Memories:
    """The policies' memories, in a slot for each agent in each environment.

    One policy at a time plays in a slot, so all whose memories have one form share a table.
    """

    def __init__(self, num_agents: int, num_envs: int) -> None:
        self._num_agents = num_agents
        self._tables: dict[str | None, Nest] = {}
        self._episodes = np.full(num_agents * num_envs, -1)
        """The episode in which each slot was last written."""

    def reserve(self, num_envs: int) -> None:
        """Makes room for at least this many environments."""
        if num_envs * self._num_agents > len(self._episodes):
            episodes = lengthened(self._episodes, num_envs * self._num_agents, -1)
            self._tables = map_leaves(lambda leaf: lengthened(leaf, len(episodes)), self._tables)
            self._episodes = episodes

    def fresh(self, timesteps: AgentTimesteps) -> np.ndarray:
        """For each timestep, whether its agent starts from the initial memory."""
        written_in = self._episodes.take(timesteps.slots)
        fresh: np.ndarray = timesteps.first | (written_in != timesteps.episode_id)
        return fresh

    def recall(self, caller: PolicyCaller, slots: np.ndarray, fresh: np.ndarray) -> Nest:
        """A copy of the memory with which a policy acts in these slots."""
        if caller.memory_form not in self._tables:
            self._tables[caller.memory_form] = zeros(caller.memory_model, self._episodes.shape)
        memory = take_rows(self._tables[caller.memory_form], slots)
        if any_true(fresh):
            put(memory, fresh, caller.initial_memory())
        return memory

    def keep(self, answer: Answer, callers: Sequence[PolicyCaller]) -> None:
        """Stores the next memories, once the actions are certain to be played."""
        replies = [reply for reply in answer.replies if reply.memory is not None]
        if replies:
            slots = answer.timesteps.slots
            for reply in replies:
                table = self._tables[callers[reply.policy].memory_form]
                put(table, slots[reply.places], reply.memory)
            places = np.concatenate([reply.places for reply in replies])
            self._episodes[slots[places]] = answer.timesteps.episode_id[places]

    def forget(self, slots: np.ndarray) -> None:
        """Whoever acts next in these slots starts from its initial memory."""
        self._episodes[slots] = -1


def ask(
    timesteps: Sequence[AgentTimesteps], callers: Sequence[PolicyCaller], memories: Memories | None
) -> list[Answer]:
    """Calls each policy once, with all its agents that must act. It gives an answer for each kind.

    It changes nothing of ours, so after a policy's error the same timesteps can be asked again.
    `memories` is None if no policy takes a context.
    """
    questions = [_Question(each, callers, memories) for each in timesteps]
    turns = [(policy, question) for question in questions for policy in question.parts]
    turns.sort(key=itemgetter(0))  # a fixed order, since policies may draw from one generator
    for policy, question in turns:
        question.put_to(policy)
    return [question.answer() for question in questions]


class _Question:
    """The timesteps of one kind that need an action, copied and sorted by policy.

    A league may have many small policies. So they share one sort, one copy and one check, and each
    works in its own slice of the copy.

    Attributes:
        parts: By its number, each policy's slice.
    """

    def __init__(
        self, timesteps: AgentTimesteps, callers: Sequence[PolicyCaller], memories: Memories | None
    ) -> None:
        self._timesteps = timesteps
        self._callers = callers
        self._places, self.parts = _sorted_by_policy(timesteps, len(callers))
        places = self._places
        self._observation = take_rows(timesteps.observation, places)
        self._legal = take_rows(timesteps.legal_actions, places)
        self._terminal = np.zeros(len(places), bool)
        self._actions: Nest = None
        self._replies: list[Reply] = []
        if memories is not None:
            self._memories = memories
            self._slots = timesteps.slots[places]
            self._fresh = memories.fresh(timesteps)[places]
            self._context = _context(timesteps, places)

    def put_to(self, policy: int) -> None:
        caller = self._callers[policy]
        part = self.parts[policy]
        seen = (take(self._observation, part), take(self._legal, part), self._terminal[part])
        context = self._context_for(caller, part) if caller.takes_context else None
        actions, columns, memory = caller.answer(new_tuple(OLT, seen), context)
        places = self._places[part]
        self._replies.append(new_tuple(Reply, (policy, places, columns, memory)))
        if len(places) == len(self._timesteps.terminal):
            self._actions = self._check_all(caller, actions)
            return
        if self._actions is None:
            self._actions = self._idle_actions()
        if not _is_array_like(actions, self._actions, len(places)):
            actions = self._check_some(caller, actions, places)
        put(self._actions, places, actions)

    def answer(self) -> Answer:
        """For after every policy has been asked. Raises `IllegalActionError`."""
        if not self._replies:
            return Answer(self._timesteps, self._idle_actions(), [])
        first = self._replies[0]
        if len(first.places) < len(self._timesteps.terminal):
            try:
                self._check_all(self._callers[first.policy], self._actions)
            except IllegalActionError:
                for policy, places, _, _ in self._replies:  # to name the right policy and row
                    self._check_some(self._callers[policy], take(self._actions, places), places)
                raise
        return Answer(self._timesteps, self._actions, self._replies)

    def _context_for(self, caller: PolicyCaller, part: slice) -> PolicyContext:
        env_index, agent_index, episode_id, t, first, state, memory = self._context
        if state is not None:
            state = take(state, part)
        if caller.memory_form is not None:
            memory = self._memories.recall(caller, self._slots[part], self._fresh[part])
        own = env_index[part], agent_index[part], episode_id[part], t[part], first[part]
        return new_tuple(PolicyContext, (*own, state, memory))

    def _idle_actions(self) -> Nest:
        count = len(self._timesteps.terminal)
        kind = self._timesteps.kind
        return map_leaves(
            lambda spec, filler: np.full((count, *spec.shape), filler, spec.dtype),
            kind.action_spec,
            kind.checker.filler,
        )

    def _check_all(self, caller: PolicyCaller, actions: Raw) -> Nest:
        seen = self._timesteps
        return caller.check(actions, seen.legal_actions, seen.terminal, seen.agent_index)

    def _check_some(self, caller: PolicyCaller, actions: Raw, places: np.ndarray) -> Nest:
        seen = self._timesteps
        legal = take_rows(seen.legal_actions, places)
        return caller.check(actions, legal, seen.terminal[places], seen.agent_index[places])


def _is_array_like(actions: Raw, others: Nest, count: int) -> bool:
    """Whether actions can join the others as they are, and wait for the check of all."""
    return (
        type(actions) is type(others) is np.ndarray
        and actions.dtype == others.dtype
        and actions.shape == (count, *others.shape[1:])
    )


def _context(timesteps: AgentTimesteps, places: np.ndarray) -> PolicyContext:
    env_index = timesteps.env_index[places]
    return PolicyContext(
        env_index=env_index,
        agent_index=timesteps.agent_index[places],
        episode_id=timesteps.episode_id[places],
        t=timesteps.t[places],
        first=timesteps.first[places],
        state=None if timesteps.state is None else take_rows(timesteps.state, env_index),
        memory=None,
    )


def _sorted_by_policy(
    timesteps: AgentTimesteps, num_policies: int
) -> tuple[np.ndarray, dict[int, slice]]:
    """The places of the timesteps that need an action, and each policy's slice of those."""
    (places,) = (~timesteps.terminal).nonzero()
    if not len(places):
        return places, {}
    if num_policies == 1:
        return places, {0: slice(None)}
    order, parts = slices_by_policy(timesteps.policy[places], num_policies)
    return places[order], parts


def slices_by_policy(policy: np.ndarray, num_policies: int) -> tuple[np.ndarray, dict[int, slice]]:
    """The stable order that sorts these numbers of policies, and each one's slice of that order."""
    # In up to 16 bits, NumPy sorts in linear time.
    order = policy.astype(np.min_scalar_type(num_policies)).argsort(kind="stable")
    ordered = policy[order]
    changes = (ordered[1:] != ordered[:-1]).nonzero()[0] + 1
    edges = itertools.pairwise([0, *changes.tolist(), len(order)])
    return order, {ordered.item(start): slice(start, stop) for start, stop in edges if start < stop}

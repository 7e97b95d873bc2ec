"""Asks policies for the actions of one step."""

import numpy as np

from marl_wrappers.arrays.errors import IllegalActionError
from marl_wrappers.arrays.kernels import any_true, new_tuple
from marl_wrappers.arrays.nests import Nest, map_leaves, put, take
from marl_wrappers.core.types import OLT
from marl_wrappers.rollouts.memories import Memories, Recalled
from marl_wrappers.rollouts.policies import Decisions, PolicyCaller
from marl_wrappers.rollouts.policy import PolicyContext


class Sheet:
    """Rows with equal spaces that must act, in which each policy has a slice.

    What can be done for all rows at once is done so, since a league may have many small policies.

    Args:
        observation: A copy, in which the policies may work.
        context: Likewise, without memory. It may be None if no policy takes one.
    """

    def __init__(
        self,
        observation: Nest,
        legal: Nest,
        agents: np.ndarray,
        context: PolicyContext | None = None,
        memories: Memories | None = None,
    ) -> None:
        self._seen = observation, map_leaves(np.array, legal), np.zeros(len(agents), bool)
        self._legal = legal
        self._agents = agents
        self._unchecked: list[tuple[PolicyCaller, slice]] = []
        self._actions: Nest = None
        self._recalled: dict[str, Recalled] = {}
        if context is not None and memories is not None:
            self._context = context
            self._memories = memories
            self._episode_id = context.episode_id.copy()
            self._slots = memories.slots(context.env_index, agents)
            self._written_in = memories.episodes(self._slots)
            fresh = context.first | (self._written_in != self._episode_id)
            self._fresh = fresh if any_true(fresh) else None

    def ask_alone(self, caller: PolicyCaller) -> Decisions:
        """For a policy that has all the rows."""
        count = len(self._agents)
        actions, columns = self._answer(caller, new_tuple(OLT, self._seen), slice(0, count))
        return Decisions(caller.check(actions, self._legal, self._agents), columns)

    def ask(self, caller: PolicyCaller, rows: slice) -> Decisions:
        """The actions count only once `actions` has passed them."""
        observation, legal, terminal = self._seen
        seen = new_tuple(OLT, (take(observation, rows), take(legal, rows), terminal[rows]))
        actions, columns = self._answer(caller, seen, rows)
        if self._actions is None:
            self._actions = map_leaves(
                lambda spec: np.zeros((len(terminal), *spec.shape), spec.dtype),
                caller.group.action_spec,
            )
        own = take(self._actions, rows)
        arrays = type(actions) is type(own) is np.ndarray
        if arrays and actions.shape == own.shape and actions.dtype == own.dtype:
            own[...] = actions
            self._unchecked.append((caller, rows))
        else:
            put(own, ..., caller.check(actions, take(self._legal, rows), self._agents[rows]))
        return new_tuple(Decisions, (own, columns))

    def actions(self) -> Nest:
        """Those of all rows, after `ask` for each policy. Raises `IllegalActionError`."""
        if self._unchecked:
            try:
                self._unchecked[0][0].check(self._actions, self._legal, self._agents)
            except IllegalActionError:
                for caller, rows in self._unchecked:  # to name the right policy
                    caller.check(self._actions[rows], take(self._legal, rows), self._agents[rows])
                raise
        return self._actions

    def keep_memories(self) -> None:
        """For when the actions are certain to be played. Doing it twice does no harm."""
        if self._recalled:
            self._memories.keep(self._recalled, self._slots, self._written_in)

    def _answer(
        self, caller: PolicyCaller, seen: OLT, rows: slice
    ) -> tuple[Nest, dict[str, Nest] | None]:
        if not caller.takes_context:
            return caller.answer(seen, None)[:2]
        env_index, agent_index, episode_id, t, first, state, _ = self._context
        memory = recalled = None
        if (form := caller.memory_form) is not None:
            if (recalled := self._recalled.get(form)) is None:
                recalled = self._recalled[form] = self._memories.recall(caller, self._slots)
            memory = take(recalled.old, rows)
            if self._fresh is not None and any_true(fresh := self._fresh[rows]):
                put(memory, fresh, caller.initial_memory())
        state = None if state is None else take(state, rows)
        own = env_index[rows], agent_index[rows], episode_id[rows], t[rows], first[rows]
        actions, columns, new = caller.answer(seen, new_tuple(PolicyContext, (*own, state, memory)))
        if recalled is not None:
            put(recalled.new, rows, new)
            self._written_in[rows] = self._episode_id[rows]
        return actions, columns

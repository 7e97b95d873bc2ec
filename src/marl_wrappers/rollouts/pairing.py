"""Records what one policy's agents saw and did, and pairs each action with its outcome.

A step only appends arrays to lists. The pairing is done once for a whole fragment, in the same
way for parallel games, turn-based games and outside simulators.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from dm_env import specs

from marl_wrappers.arrays.nests import Array, Nest, concatenate, leaves, map_leaves, take, take_rows
from marl_wrappers.arrays.spaces import Space, spec_of
from marl_wrappers.batches.sample_batch import COLUMNS, Columns, form_of
from marl_wrappers.core.layout import Group
from marl_wrappers.rollouts.policies import Decisions
from marl_wrappers.rollouts.policy import PolicyContext


class AgentTimesteps(NamedTuple):
    """One row for each timestep of an agent, oldest first.

    The i-th row that is not terminal belongs to the i-th action.
    """

    observation: Nest
    legal_actions: Nest
    terminal: Array
    reward: Array
    discount: Array
    first: Array
    agent_index: Array
    episode_id: Array
    t: Array
    step: Array
    """Numbers the environment step whose outcome this shows. Later steps have higher numbers."""
    state: Nest

    def context(self, envs: np.ndarray, rows: np.ndarray) -> PolicyContext:
        """A policy's own copy for some rows, without memory. `envs` has an entry for every row."""
        return PolicyContext(
            envs[rows],
            self.agent_index[rows],
            self.episode_id[rows],
            self.t[rows],
            self.first[rows],
            None if self.state is None else take_rows(self.state, rows),
            None,
        )

    def only(self, rows: np.ndarray) -> "AgentTimesteps":
        return AgentTimesteps(*(None if each is None else take_rows(each, rows) for each in self))


def joined_timesteps(parts: Sequence[AgentTimesteps]) -> AgentTimesteps:
    """Field by field, which is faster than one walk over all the parts."""
    if len(parts) == 1:
        return parts[0]
    fields = zip(*parts, strict=True)
    return AgentTimesteps(*(None if each[0] is None else concatenate(each) for each in fields))


def timesteps_spec(group: Group | None, state_space: Space | None = None) -> AgentTimesteps:
    flag, amount, number = (specs.Array((), dtype) for dtype in (bool, np.float32, np.int64))
    return AgentTimesteps(
        () if group is None else group.observation_spec,
        () if group is None else group.legal_spec,
        **dict.fromkeys(("terminal", "first"), flag),
        **dict.fromkeys(("reward", "discount"), amount),
        **dict.fromkeys(("agent_index", "episode_id", "t", "step"), number),
        state=None if state_space is None else spec_of(state_space),
    )


def _no_rows(spec: Nest) -> Nest:
    return map_leaves(lambda leaf: np.zeros((0, *leaf.shape), leaf.dtype), spec)


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """Numbers from 0 in their smallest dtype. Up to 16 bits, NumPy sorts them in linear time."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def _life_numbers(seen: AgentTimesteps) -> np.ndarray:
    """Equal for the timesteps of one agent in one episode."""
    episodes = seen.episode_id.max(initial=0) - seen.episode_id
    return narrowed(episodes * (seen.agent_index.max(initial=0) + 1) + seen.agent_index)


class BatchedPairing:
    """The timesteps that no batch has used up yet. By itself it serves only to count steps."""

    def __init__(self) -> None:
        self.timesteps = [_no_rows(timesteps_spec(None))]

    def pair(self) -> tuple[np.ndarray, np.ndarray]:
        """Finds the rows whose outcome is known, and gives the step and the episode of each."""
        self.timesteps = [seen := joined_timesteps(self.timesteps)]
        lives = _life_numbers(seen)
        order = lives.argsort(kind="stable")
        earlier = order[:-1]
        later = order[1:]
        linked = ~seen.terminal[earlier] & (lives[earlier] == lives[later])
        previous = np.full(len(order), -1)
        previous[later[linked]] = earlier[linked]
        self._after = np.flatnonzero(previous >= 0)
        self._before = previous[self._after]
        return seen.step[self._after], seen.episode_id[self._after]

    def forget(self, chosen: np.ndarray) -> None:
        """Forgets the chosen ones of the rows that `pair` has just found."""
        needed = self._still_open(chosen)
        needed[self._after[~chosen]] = True
        self.timesteps = [self.timesteps[0].only(needed.nonzero()[0])]

    def truncate(self, before_step: int) -> None:
        """Forgets later steps, and ends every life at its latest timestep."""
        seen = joined_timesteps(self.timesteps)
        self.timesteps = [take(seen, seen.step < before_step)]
        self.pair()
        answered = np.zeros_like(self.timesteps[0].terminal)
        answered[self._before] = True
        self._keep_only(answered)

    def _keep_only(self, answered: np.ndarray) -> None:
        self.timesteps = [self.timesteps[0]._replace(terminal=~answered)]

    def _still_open(self, chosen: np.ndarray) -> np.ndarray:
        """Marks the timesteps whose action is in none of the chosen rows."""
        acted: np.ndarray = ~self.timesteps[0].terminal
        acted[self._before[chosen]] = False
        return acted


class RowPairing(BatchedPairing):
    """One policy's timesteps and decisions, from which it makes rows."""

    def __init__(self, name: str, group: Group, state_space: Space | None) -> None:
        self.name = name
        self.group = group
        self.timesteps = [_no_rows(timesteps_spec(group, state_space))]
        self.decisions = [Decisions(_no_rows(group.action_spec), None)]
        """Their rows answer the timesteps that are not terminal, in order. The last may wait."""
        self._model: Columns = {}
        self._form: Any = None

    def admit(self, columns: Columns | None) -> None:
        """Refuses a policy's columns if they cannot share a batch with those recorded."""
        form = form_of(columns) if columns else {}
        if columns is None or form == self._form:
            return
        if taken := [name for name in columns if name in COLUMNS or not isinstance(name, str)]:
            raise ValueError(
                f"Policy {self.name!r} cannot attach columns named {taken}. A name must be a "
                f"string other than {list(COLUMNS)}."
            )
        if any(chunk.columns is not None for chunk in self.decisions):
            raise ValueError(
                f"Policy {self.name!r} attached columns with the shapes {form}, but actions that "
                f"still await their batch have {self._form}. Attach the same columns every time."
            )
        self._model = map_leaves(lambda leaf: leaf[:0].copy(), columns)
        self._form = form

    def remove(self, chosen: np.ndarray) -> Columns:
        """Gives the chosen ones of the rows that `pair` has just found, and forgets them."""
        (seen,) = self.timesteps
        decided = self._decided()
        before = self._before[chosen]
        after = self._after[chosen]
        answers = (~seen.terminal).cumsum()[before] - 1
        in_order = np.array_equal(answers, np.arange(len(answers)))  # which needs no copy
        action, attached = (
            take(decided, slice(len(answers))) if in_order else take_rows(decided, answers)
        )
        rows = {
            "observation": take_rows(seen.observation, before),
            "legal_actions": take_rows(seen.legal_actions, before),
            "action": action,
            "reward": seen.reward[after] + np.where(seen.first[before], seen.reward[before], 0),
            "discount": seen.discount[after],
            "terminal": seen.terminal[after],
            "next_observation": take_rows(seen.observation, after),
            "next_legal_actions": take_rows(seen.legal_actions, after),
            "agent_index": seen.agent_index[before],
            "episode_id": seen.episode_id[before],
            "t": seen.t[before],
            "next_t": seen.t[after],
        }
        if seen.state is not None:
            rows["state"] = take_rows(seen.state, before)
            rows["next_state"] = take_rows(seen.state, after)
        self.decisions = [self._kept(decided, self._still_open(chosen))]
        self.forget(chosen)
        return rows | (attached or {})

    def _keep_only(self, answered: np.ndarray) -> None:
        self.decisions = [self._kept(self._decided(), answered)]
        super()._keep_only(answered)

    def _decided(self) -> Decisions:
        chunks = [self._filled(each) if each.columns is None else each for each in self.decisions]
        actions, columns = zip(*chunks, strict=True)
        joined = {name: concatenate([each[name] for each in columns]) for name in self._model}
        return Decisions(concatenate(actions), joined)

    def _filled(self, chunk: Decisions) -> Decisions:
        """Gives random or logged actions the policy's columns: NaN, or else zeros."""
        count = len(leaves(chunk.action)[0])

        def unknown(model: np.ndarray) -> np.ndarray:
            zeros = np.zeros((count, *model.shape[1:]), model.dtype)
            return zeros + np.nan if model.dtype.kind == "f" else zeros

        return Decisions(chunk.action, map_leaves(unknown, self._model))

    def _kept(self, decided: Decisions, needed: np.ndarray) -> Decisions:
        count = len(leaves(decided.action)[0])
        rows = np.flatnonzero(needed[~self.timesteps[0].terminal][:count])
        kept: Decisions = take_rows(decided, rows)
        # Where no row has columns of its own, the policy is free to attach others from now on.
        attached = np.repeat(
            [chunk.columns is not None for chunk in self.decisions],
            [len(leaves(chunk.action)[0]) for chunk in self.decisions],
        )
        return kept if attached[rows].any() else Decisions(kept.action, None)

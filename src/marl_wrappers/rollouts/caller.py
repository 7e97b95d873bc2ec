"""Calls a user's policy, and trusts nothing that it returns."""

import functools
import pprint
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_wrappers.arrays.errors import IllegalActionError
from marl_wrappers.arrays.nests import Nest, Raw, Shape, map_leaves, take_rows
from marl_wrappers.arrays.reading import cast
from marl_wrappers.batches.columns import Columns, plain_array
from marl_wrappers.core.layout import Group, Layout
from marl_wrappers.core.types import OLT
from marl_wrappers.loops.random import random_actions
from marl_wrappers.rollouts.fixed_shape import FixedRows
from marl_wrappers.rollouts.policy import AnyPolicy, Decision, Policy, PolicyContext

MEMORY = "memory"


class PolicyCaller:
    """Calls one policy, and checks and copies its answer.

    Attributes:
        policy: None plays at random.
        group: The spaces that its agents share.
        takes_context: Whether it is a `Policy`.
        memory_model: An initial memory, which shows the shapes and dtypes of all.
        memory_form: Those as text, or None if the policy has no memory.
        fixed_rows: The rows of a policy with `fixed_shape`, which the roster sets. Otherwise None.
    """

    def __init__(
        self,
        name: str,
        layout: Layout,
        group: Group,
        seed: int | None,
        policy: AnyPolicy,
    ) -> None:
        self.name = name
        self.group = group
        self.set_policy(policy)
        self._agents = layout.agents
        self._check_masks = layout.check_masks
        self._rng = np.random.default_rng(seed)

    def set_policy(self, policy: AnyPolicy) -> None:
        self.memory_model = model = initial_memory_of(policy)
        self.memory_form = None if model is None else _form(model)
        self.takes_context = isinstance(policy, Policy)
        self.fixed_rows: FixedRows | None = None
        self.policy: Any = policy

    def check_successor(self, policy: AnyPolicy) -> None:
        """Refuses a policy that could not go on from this one's memory."""
        model = initial_memory_of(policy)
        if model is not None and self.memory_form not in (None, _form(model)):
            raise ValueError(
                f"Policy {self.name!r} keeps its memory of {self.memory_form} when it is replaced, "
                f"but the new one has {_form(model)}. Add that under another name, with a "
                "matchmaker, or make a new worker."
            )

    def initial_memory(self) -> Nest:
        """It is asked for anew, since a policy may learn it."""
        return self._checked_memory(self.policy.initial_memory(), ())

    def answer(self, seen: OLT, context: PolicyContext | None) -> tuple[Raw, Columns | None, Nest]:
        """Actions that are yet to be checked, the columns, and the next memory or None.

        Random play has None for its columns, which fits in with any others in a batch.
        """
        if self.policy is None:
            return random_actions(self.group.action_space, seen[1], self._rng), None, None
        if self.fixed_rows is None or context is None:
            return self._call(seen, context)
        seen, context, places = self.fixed_rows.padded(self.group, seen, context)
        # The policy may change its arrays, so the check gets its own.
        legal, idle, agents = map_leaves(np.array, (seen[1], seen[2], context.agent_index))
        actions, columns, memory = self._call(seen, context)
        return take_rows((self.check(actions, legal, idle, agents), columns, memory), places)  # type: ignore[no-any-return]

    def _call(self, seen: OLT, context: PolicyContext | None) -> tuple[Raw, Columns, Nest]:
        count = len(seen.terminal)
        used = None
        if context is None:
            answer = self.policy(seen)
        else:
            used = None if context.memory is None else map_leaves(np.array, context.memory)
            answer = self.policy.act(seen, context)
        columns = {}
        memory = None
        if isinstance(answer, Decision):
            memory = answer.memory
            if answer.columns is not None:
                columns = self._copied(answer.columns, count)
            answer = answer.actions
        elif self._has_columns(answer):
            columns = self._copied(answer[1], count)
            answer = answer[0]
        if used is None and memory is None:
            return answer, columns, None
        memory = self._checked_memory(memory, (count,))
        if MEMORY in columns:
            raise ValueError(
                f"Policy {self.name!r} has memory, which the worker records as {MEMORY!r}. "
                "Give its own column another name."
            )
        columns[MEMORY] = used
        return answer, columns, memory

    def check(self, actions: Raw, legal: Nest, terminal: np.ndarray, agents: np.ndarray) -> Nest:
        """A checked copy of the actions of these agents. Raises `IllegalActionError`."""

        def whose(place: tuple[int, ...]) -> str:
            if not place:
                return f"group {self.name!r}"
            return f"agent {self._agents[agents[place]]!r} in row {place[0]}"

        masks = legal if self._check_masks else None
        try:
            return self.group.checker.check(actions, masks, terminal, whose)
        except IllegalActionError as error:
            raise IllegalActionError(f"Policy {self.name!r} gave a bad answer. {error}") from None

    def _checked_memory(self, memory: Raw, leading: Shape) -> Nest:
        model = self.memory_model
        arrays = type(memory) is type(model) is np.ndarray
        if arrays and memory.dtype == model.dtype and memory.shape == leading + model.shape:
            return memory.copy()  # the usual case, without a walk over the nest
        if model is None:
            raise ValueError(
                f"Policy {self.name!r} returned memory, but has none to start from. Subclass "
                "Policy, and give it an initial_memory()."
            )
        try:
            return map_leaves(functools.partial(_like, leading), model, memory)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"Policy {self.name!r} must return Decision(actions, memory=...), with a memory of "
                f"{self.memory_form} for each row, but {error}."
            ) from None

    def _has_columns(self, answer: Raw) -> bool:
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
            return False
        spec = self.group.action_spec  # an action itself can be a pair that ends in a dict
        alike = isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[1], dict)
        return not (alike and spec[1].keys() == answer[1].keys())

    def _copied(self, columns: Mapping[str, Nest], count: int) -> Columns:
        if not isinstance(columns, Mapping):
            raise TypeError(f"Policy {self.name!r} must give a dict of columns: {columns!r:.100}.")

        def copy(value: Raw) -> np.ndarray:
            try:
                array = plain_array(value).copy()
            except ValueError as error:
                raise ValueError(
                    f"One of the columns {list(columns)} of policy {self.name!r} is no plain array "
                    f"with rows of one shape. Pad the rows, or give a str for each. ({error})"
                ) from None
            if array.shape[:1] != (count,):
                raise ValueError(
                    f"Policy {self.name!r} was given {count} rows, but one of its columns "
                    f"{list(columns)} has the shape {array.shape}. Give an entry for each row."
                )
            return array

        return {name: map_leaves(copy, column) for name, column in columns.items()}


def initial_memory_of(policy: AnyPolicy) -> Nest:
    memory = policy.initial_memory() if isinstance(policy, Policy) else None
    return None if memory is None else map_leaves(_initial_array, memory)


def _initial_array(leaf: Raw) -> np.ndarray:
    """Text is held as objects, since NumPy's own strings could never grow."""
    array = np.asarray(leaf)
    return np.array(leaf, object) if array.dtype.kind == "U" else array.copy()


def _like(leading: Shape, model: np.ndarray, value: Raw) -> np.ndarray:
    """A copy with the model's dtype."""
    array = np.asarray(value, object if model.dtype == object else None)
    if value is None or array.shape != leading + model.shape:
        found = "none" if value is None else f"the shape {array.shape}"
        raise ValueError(f"it gave {found} for the shape {leading + model.shape}")
    fits = np.can_cast(array.dtype, model.dtype)
    return array.astype(model.dtype) if fits else cast(array, model.dtype)


def _form(memory: Nest) -> str:
    """Equal for memories with the same nesting, dtypes and shapes, in any order of their keys."""
    return pprint.pformat(map_leaves(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", memory))

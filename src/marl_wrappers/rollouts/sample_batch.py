"""Rows of experience, in columns, by policy."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from marl_wrappers.core.errors import suggest, whole_number
from marl_wrappers.core.nests import concatenate, leaves, map_leaves, take
from marl_wrappers.core.types import Nest
from marl_wrappers.rollouts import storage
from marl_wrappers.rollouts.returns import Lives

Columns: TypeAlias = dict[str, Nest]

COLUMNS = (
    "observation",
    "legal_actions",
    "action",
    "reward",
    "discount",
    "terminal",
    "next_observation",
    "next_legal_actions",
    "agent_index",
    "episode_id",
    "t",
    "next_t",
    "state",
    "next_state",
)
"""The names of the columns that a worker fills in."""


def form_of(columns: Columns) -> dict[str, Any]:
    """The shape of one row of each column."""
    return {
        name: map_leaves(lambda leaf: np.shape(leaf)[1:], column)
        for name, column in columns.items()
    }


def _count(policy: str, columns: Columns) -> int:
    shapes = {
        name: {np.shape(leaf)[:1] for leaf in leaves(column)} for name, column in columns.items()
    }
    lengths = set().union(*shapes.values())
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            f"The columns of policy {policy!r} must be arrays of one length, but have {shapes}."
        )
    return int(lengths.pop()[0])


class SampleBatch(Mapping[str, Columns]):
    """A dict of columns for each policy, as in `batch["default"]["reward"]`.

    A row is one action and its outcome. A column is an array or a nest of arrays, and you may add
    your own. Where a method takes `policy`, it may be left out if the batch has only one.

    Args:
        columns: `{policy: {name: column}}`.
        env_steps: The joint steps or moves that the rows come from.

    Attributes:
        env_steps: The joint steps or moves that the rows come from.
    """

    def __init__(self, columns: Mapping[str, Mapping[str, Nest]], env_steps: int) -> None:
        self._columns = {
            policy: {name: map_leaves(np.asarray, column) for name, column in own.items()}
            for policy, own in columns.items()
        }
        self.env_steps = whole_number("env_steps", env_steps, 0)
        self._counts()

    @property
    def agent_steps(self) -> int:
        """The number of rows of all policies."""
        return sum(self._counts().values())

    def _counts(self) -> dict[str, int]:
        return {policy: _count(policy, own) for policy, own in self._columns.items()}

    def __getitem__(self, policy: str) -> Columns:
        if policy not in self._columns:
            raise KeyError(
                f"This batch has the policies {list(self)}, not {policy!r}."
                f"{suggest(str(policy), self)} A column is batch[policy][name]."
            )
        return self._columns[policy]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SampleBatch):
            return NotImplemented
        forms = [{name: form_of(own) for name, own in batch.items()} for batch in (self, other)]
        if self.env_steps != other.env_steps or forms[0] != forms[1]:
            return False
        return all(
            np.array_equal(mine, theirs, equal_nan=mine.dtype.kind == theirs.dtype.kind == "f")
            for mine, theirs in zip(leaves(self._columns), leaves(other._columns), strict=True)
        )

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"SampleBatch(env_steps={self.env_steps}, rows={self._counts()})"

    @classmethod
    def concatenate(cls, batches: Iterable["SampleBatch"]) -> "SampleBatch":
        """Joins batches into a new one. Consecutive fragments of an episode become whole again."""
        env_steps = 0
        parts: dict[str, list[Columns]] = {}
        for batch in batches:
            if not isinstance(batch, SampleBatch):
                raise TypeError(f"concatenate takes a list of batches, but found {batch!r:.100}.")
            env_steps += batch.env_steps
            for policy, own in batch.items():
                parts.setdefault(policy, []).append(own)
        joined = {}
        for policy, tables in parts.items():
            # A policy that has not acted yet has not shown which columns it attaches.
            filled = [own for own in tables if _count(policy, own)] or tables[:1]
            first = form_of(filled[0])
            for form in map(form_of, filled):
                if unequal := [name for name in first | form if first.get(name) != form.get(name)]:
                    raise ValueError(
                        f"The columns {unequal} of policy {policy!r} are missing from a batch or "
                        "differ in shape. Join batches of the same environment and policies."
                    )
            joined[policy] = {name: concatenate([own[name] for own in filled]) for name in first}
        return cls(joined, env_steps)

    def trajectories(self, policy: str | None = None) -> list[Columns]:
        """Splits a policy's rows into unbroken runs of one agent's life, each in time order."""
        columns = self[self._named(policy)]
        return [_rows(columns, rows) for rows in Lives(columns).rows()]

    def minibatches(
        self, size: int, policy: str | None = None, seed: int | np.random.Generator | None = None
    ) -> Iterator[Columns]:
        """Shuffles a policy's rows, and yields each once, `size` at a time and then the rest."""
        size = whole_number("size", size)
        name = self._named(policy)
        order = np.random.default_rng(seed).permutation(_count(name, self[name]))
        return (_rows(self[name], order[n : n + size]) for n in range(0, len(order), size))

    def returns(
        self, gamma: float, next_values: ArrayLike | None = None, policy: str | None = None
    ) -> np.ndarray:
        """Each row's discounted return, as float32.

        Args:
            gamma: The discount for each action of the agent.
            next_values: The value of each row's `next_observation`, or one number for all. It is
                read only where a trajectory is truncated or goes on outside this batch, and may be
                left out if none is.
            policy: Whose rows.
        """
        columns = self[self._named(policy)]
        return Lives(columns).advantages(0, next_values, gamma, 1)[0]

    def gae(
        self,
        values: ArrayLike,
        next_values: ArrayLike | None = None,
        gamma: float = 0.99,
        lam: float = 0.95,
        policy: str | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Generalised advantage estimation.

        Args:
            values: The value of each row's `observation`.
            next_values: As for `returns`.
            gamma: The discount for each action of the agent.
            lam: 0 gives one-step errors, and 1 the return less the value.
            policy: Whose rows.

        Returns:
            Each row's advantage, and its value target (advantage plus value), as float32.
        """
        return Lives(self[self._named(policy)]).advantages(values, next_values, gamma, lam)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a versioned `.npz` file without pickle. A failure leaves an older file intact."""
        self._counts()
        storage.write(path, self._columns, self.env_steps)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "SampleBatch":
        """Reads what `save` wrote.

        Raises:
            ValueError: The file is cut off, damaged, foreign or from a newer release.
        """
        return cls(*storage.read(path))

    def _named(self, policy: str | None) -> str:
        if policy is None and len(self) != 1:
            raise ValueError(f"This batch has the policies {list(self)}. Name one with policy=.")
        return next(iter(self)) if policy is None else policy


def _rows(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: take(column, rows) for name, column in columns.items()}

"""Rows of experience, in columns, by policy."""

import copy
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, cast

import numpy as np
import optree
from numpy.typing import ArrayLike

from marl_wrappers.arrays.errors import suggest, whole_number
from marl_wrappers.arrays.nests import Array, Nest, concatenate, leaves, take
from marl_wrappers.arrays.spaces import KnownSpace
from marl_wrappers.batches import padded, storage
from marl_wrappers.batches.columns import Columns, form_of, plain_columns, without_lists
from marl_wrappers.batches.description import Description
from marl_wrappers.batches.episode_ids import Workers, check_seams, joined_workers, renumbered
from marl_wrappers.batches.summaries import EpisodeSummary, EpisodeTable
from marl_wrappers.batches.trajectories import Lives
from marl_wrappers.core.types import Agent, EnvType, MaybeNone


def _count(policy: str, columns: Columns) -> int:
    shapes = {
        name: {np.shape(leaf)[:1] for leaf in leaves(column)}
        for name, column in without_lists(columns).items()
    }
    lengths = set().union(*shapes.values())
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            f"The columns of policy {policy!r} must be arrays of one length, but have {shapes}."
        )
    return int(lengths.pop()[0])


class SampleBatch(Mapping[str, Columns]):
    """Recorded experience: a dict of columns for each policy, as in `batch["default"]["reward"]`.

    A row holds one action and its outcome. A column is an array, or dicts and tuples of arrays. You
    may add columns of your own. If the batch has only one policy, you may leave out the `policy`
    argument of its methods.

    A batch from a worker also describes its environment, in `env_type`, `possible_agents` and the
    spaces. These are None in a batch that you build yourself. `==` compares the columns and
    `env_steps`.

    Args:
        columns: `{policy: {name: column}}`.
        env_steps: The joint steps or moves that the rows come from.

    Attributes:
        env_steps: The joint steps or moves that the rows come from.
    """

    _description: Description | None = None
    _episode_sources: tuple[Iterable[EpisodeSummary], ...] = ()
    _workers: Workers | None = None
    """None if the batch was loaded, or built by a user."""

    def __init__(self, columns: Mapping[str, Mapping[str, Nest]], env_steps: int) -> None:
        self._columns = {policy: plain_columns(own) for policy, own in columns.items()}
        self.env_steps = whole_number("env_steps", env_steps, 0)
        self._counts()

    @property
    def agent_steps(self) -> int:
        """The number of rows of all policies."""
        return sum(self._counts().values())

    # These are cached, and not plain properties, so that a subclass may have attributes of its own
    # under their names.

    @functools.cached_property
    def finished_episodes(self) -> list[EpisodeSummary]:
        """A summary of each episode that this batch completes.

        An episode is listed in exactly one batch: the first one by which the episode has ended and
        all its rows have been delivered.
        """
        return [summary for source in self._episode_sources for summary in source]

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """A dict for your own data, which `save` stores with the batch.

        It may hold numbers, text, None and arrays, and lists, tuples or dicts of these.
        """
        return {}

    @functools.cached_property
    def env_type(self) -> EnvType | MaybeNone:
        """Parallel or sequential. An `ExternalMultiAgentEnv` counts as parallel."""
        return self._description.env_type if self._description else None

    @functools.cached_property
    def possible_agents(self) -> list[Agent] | MaybeNone:
        """All agents. The column `"agent_index"` holds indices into this list."""
        return list(self._description.agents) if self._description else None

    @functools.cached_property
    def observation_spaces(self) -> dict[Agent, KnownSpace] | MaybeNone:
        """Each agent's Gymnasium observation space, after all wrappers."""
        known = self._description
        return dict(zip(known.agents, known.observation_spaces, strict=True)) if known else None

    @functools.cached_property
    def action_spaces(self) -> dict[Agent, KnownSpace] | MaybeNone:
        """Each agent's Gymnasium action space, after all wrappers."""
        known = self._description
        return dict(zip(known.agents, known.action_spaces, strict=True)) if known else None

    @functools.cached_property
    def state_space(self) -> KnownSpace:
        """The space of the global state, if there is one."""
        return self._description.state_space if self._description else None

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
        ours, theirs = ({name: without_lists(b[name]) for name in b} for b in (self, other))
        return all(map(_equal_arrays, leaves(ours), leaves(theirs)))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"SampleBatch(env_steps={self.env_steps}, rows={self._counts()})"

    @classmethod
    def concatenate(cls, batches: Iterable["SampleBatch"]) -> Self:
        """Joins batches into a new one. Consecutive parts of an episode become whole again.

        The new batch has the `finished_episodes` and the `metadata` of all. If two workers have the
        same `worker_index`, the episodes of the later one get new ids, so that they stay apart.

        Raises:
            ValueError: The batches have unlike columns, or different values under one key of
                `metadata`. Or loaded batches show different games under one episode id.
        """
        batches = list(batches)
        for batch in batches:
            if not isinstance(batch, SampleBatch):
                raise TypeError(f"concatenate takes a list of batches, but found {batch!r:.100}.")
        workers = joined_workers([batch._workers or {} for batch in batches])
        batches = [batch._numbered_as(workers) for batch in batches]
        all_known = all(batch._workers for batch in batches)
        parts: dict[str, list[Columns]] = {}
        for batch in batches:
            for policy, own in batch.items():
                parts.setdefault(policy, []).append(plain_columns(own))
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
            if not all_known:
                check_seams(policy, joined[policy], [_count(policy, own) for own in filled])
        whole = cls(joined, sum(batch.env_steps for batch in batches))
        whole._workers = workers if all_known else None
        whole._description = batches[0]._description if batches else None
        for batch in batches:
            if whole._description is not None:
                other = batch._description
                whole._description = other and whole._description.joined(other)
            if batch.metadata:
                whole.metadata = _joined_metadata(whole.metadata, batch.metadata)
        whole._episode_sources = tuple(each for b in batches for each in b._episode_sources)
        return whole

    def _numbered_as(self, workers: Workers) -> Self:
        """This batch with the episode ids that its workers have among `workers`."""
        own = self._workers
        if own is None or own.items() <= workers.items():
            return self
        batch = copy.copy(self)
        batch._columns = {policy: dict(columns) for policy, columns in self.items()}
        for columns in batch._columns.values():
            if "episode_id" in columns:
                columns["episode_id"] = renumbered(columns["episode_id"], own, workers)
        episodes = self.finished_episodes
        ids = renumbered(np.array([each.episode_id for each in episodes]), own, workers).tolist()
        pairs = zip(episodes, ids, strict=True)
        batch._episode_sources = ([episode._replace(episode_id=new) for episode, new in pairs],)
        return batch

    def trajectories(self, policy: str | None = None) -> list[Columns]:
        """Splits a policy's rows into trajectories, each in the order of time.

        A trajectory holds consecutive actions of one agent. It ends where the agent finishes, or
        where its next action is not in this batch.
        """
        columns = without_lists(self[self._named(policy)])
        return [_rows(columns, rows) for rows in Lives(columns).rows()]

    def sequences(self, length: int, policy: str | None = None) -> Columns:
        """Cuts each of `trajectories()` into pieces of `length` rows, for a recurrent learner.

        Returns:
            Columns of `[sequences, length, ...]`. A short piece ends in zeros, where the column
            `"filled"` is False. `["memory"][:, 0]` is the memory with which each piece begins.
        """
        columns = plain_columns(self[self._named(policy)])
        return padded.sequences(columns, whole_number("length", length))

    def episodes(self, policy: str | None = None, *, length: int | None = None) -> Columns:
        """Arranges the rows of a parallel game by episode, time and agent.

        This is the form that a central critic or a mixing network needs. The episodes are in the
        order of their ids. Time starts at an episode's first row in this batch. The agents are
        those that the policy may play, in the order of `possible_agents`.

        Args:
            policy: The name of the policy whose rows are used.
            length: Pads the time to this length, so that all batches fit one replay buffer. A
                longer episode is a `ValueError`. By default it is that of the longest episode.

        Returns:
            Columns of `[episodes, time, agents, ...]`, with zeros where the column `"filled"` is
            False. `state` and `next_state` are `[episodes, time, ...]`.
        """
        name = self._named(policy)
        columns = plain_columns(self[name])
        known = self._description
        waited = (columns["next_t"] > columns["t"] + 1).any()
        if known.env_type is EnvType.SEQUENTIAL if known else waited:
            raise ValueError(
                "episodes() is for parallel games, and here the agents take turns. Use "
                "sequences() or trajectories()."
            )
        seats = np.array(known.seats.get(name, ()) if known else (), np.int64)
        agents = np.union1d(seats, columns["agent_index"]).tolist()
        length = None if length is None else whole_number("length", length)
        return padded.episodes(columns, agents, list(self.values()), length)

    def minibatches(
        self, size: int, policy: str | None = None, seed: int | np.random.Generator | None = None
    ) -> Iterator[Columns]:
        """Shuffles a policy's rows, and yields them in minibatches of `size` rows.

        Each row comes exactly once, so the last minibatch may be smaller.
        """
        size = whole_number("size", size)
        name = self._named(policy)
        order = np.random.default_rng(seed).permutation(_count(name, self[name]))
        columns = without_lists(self[name])
        return (_rows(columns, order[n : n + size]) for n in range(0, len(order), size))

    def returns(
        self, gamma: float, next_values: ArrayLike | None = None, policy: str | None = None
    ) -> np.ndarray:
        """Computes the discounted return of each row, as float32.

        Args:
            gamma: The discount for each action of the agent.
            next_values: The value of each row's `next_observation`, or one number for all rows. It
                is used only where a trajectory is truncated or goes on outside this batch. You may
                leave it out if that happens nowhere.
            policy: The name of the policy whose rows are used.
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
        """Computes advantages by generalised advantage estimation (GAE).

        Args:
            values: The value of each row's `observation`.
            next_values: As for `returns`.
            gamma: The discount for each action of the agent.
            lam: GAE's lambda. With 0, an advantage is the one-step error. With 1, it is the return
                minus the value.
            policy: The name of the policy whose rows are used.

        Returns:
            Each row's advantage, and its value target (advantage plus value), as float32.
        """
        return Lives(self[self._named(policy)]).advantages(values, next_values, gamma, lam)

    def save(self, path: str | os.PathLike[str], *, agents_as_text: bool = False) -> None:
        """Writes the batch to a compressed `.npz` file, with a format version and no pickle.

        If writing fails, an older file at that path stays as it was.

        Args:
            path: The file.
            agents_as_text: Stores an agent that is not text, a number or a tuple of those as its
                text. By default such an agent is refused, since it would not load as itself.
        """
        storage.write(path, parts_of(self), agents_as_text)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote.

        Raises:
            ValueError: The file is cut off, damaged, foreign or from a newer release.
        """
        return batch_from(storage.read(path), cls)  # type: ignore[return-value]

    def _named(self, policy: str | None) -> str:
        if policy is None and len(self) != 1:
            raise ValueError(f"This batch has the policies {list(self)}. Name one with policy=.")
        return next(iter(self)) if policy is None else policy


def batch_from(
    parts: storage.BatchParts, kind: type[SampleBatch] = SampleBatch, workers: Workers | None = None
) -> SampleBatch:
    batch = kind(parts.columns, parts.env_steps)
    batch._workers = workers
    batch._description = parts.description
    batch._episode_sources = (parts.episodes,)
    if parts.metadata:
        batch.metadata = parts.metadata
    return batch


def parts_of(batch: SampleBatch) -> storage.BatchParts:
    """All that is stored of a batch. It refuses columns of unequal lengths."""
    batch._counts()
    known = batch._description, batch.finished_episodes, batch.metadata
    return storage.BatchParts(batch._columns, batch.env_steps, *known)


def workers_of(batch: SampleBatch) -> Workers | None:
    return batch._workers


def episode_tables(batch: SampleBatch) -> list[EpisodeTable]:
    """The `finished_episodes` of a batch that comes straight from a worker or a pool, in arrays."""
    return cast(list[EpisodeTable], list(batch._episode_sources))


def _joined_metadata(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    if unequal := [key for key in earlier if key in later and not _same(earlier[key], later[key])]:
        raise ValueError(
            f"The batches have different values under {unequal} in their metadata, and the joined "
            "batch can hold only one. Delete those entries first, or give them different keys."
        )
    return earlier | later


def _same(first: Nest, second: Nest) -> bool:
    first_values, first_structure = optree.tree_flatten(first)
    second_values, second_structure = optree.tree_flatten(second)
    return first_structure == second_structure and all(
        map(_equal_arrays, first_values, second_values)
    )


def _equal_arrays(first: Array, second: Array) -> bool:
    """NaN equals NaN, and NaT equals NaT. Masked arrays must have equal masks too."""
    ours, theirs = np.asarray(first), np.asarray(second)
    has_nan = ours.dtype.kind == theirs.dtype.kind and ours.dtype.kind in "fcmM"
    if not np.array_equal(ours, theirs, equal_nan=has_nan):
        return False
    if isinstance(first, np.ma.MaskedArray) or isinstance(second, np.ma.MaskedArray):
        return np.array_equal(np.ma.getmaskarray(first), np.ma.getmaskarray(second))
    return True


def _rows(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: take(column, rows) for name, column in columns.items()}

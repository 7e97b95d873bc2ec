"""From a batch to the files of one part of a dataset, and back."""

import itertools
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from marl_wrappers.batches import parquet, storage
from marl_wrappers.batches.catalog import Catalog
from marl_wrappers.batches.columns import (
    Columns,
    Leaves,
    by_path,
    from_paths,
    length_of,
    plain_columns,
    without_rows,
)
from marl_wrappers.batches.dataset_folder import DatasetFolder
from marl_wrappers.batches.description import Description
from marl_wrappers.batches.episode_ids import Workers, all_workers, renumbered
from marl_wrappers.batches.sample_batch import SampleBatch, batch_from, parts_of, workers_of
from marl_wrappers.batches.shuffling import Piece

_ID = "episode_id"
_GROUPS_IN_A_RUN = 16
"""Neighbouring row groups have about as many rows, even if texts differ widely in length."""


class NewPart:
    """A batch that is about to be appended.

    Its Parquet files get the episode ids that `SampleBatch.concatenate` would give, so that a tool
    which groups by them never joins the episodes of two workers.
    """

    def __init__(self, batch: SampleBatch, agents_as_text: bool) -> None:
        if not isinstance(batch, SampleBatch):
            raise TypeError(f"append takes a SampleBatch, not {batch!r:.100}.")
        self._batch = parts_of(batch)
        self._agents_as_text = agents_as_text
        self._columns = {policy: plain_columns(own) for policy, own in batch.items()}
        self._rows = {}
        for policy, own in self._columns.items():
            for path, leaf in by_path(own).items():
                storage.check_storable(leaf, storage.place_of((policy, *path)))
                self._rows[policy] = len(leaf)
        ids = [own[_ID] for own in self._columns.values() if _has_ids(own)]
        ids.append(np.array([each.episode_id for each in self._batch.episodes], np.int64))
        self._workers = all_workers(ids, workers_of(batch) or {})
        self._description = None
        if self._batch.description is not None:  # as it will load
            data = self._batch.description.to_data(agents_as_text)
            self._description = Description.from_data(data)

    def joined_to(self, catalog: Catalog) -> Catalog:
        """Raises `ValueError` if it does not fit."""
        models = {policy: _stored_model(own) for policy, own in self._columns.items()}
        return catalog.extended(models, self._rows, self._description, self._workers)

    def append_to(self, folder: DatasetFolder) -> None:
        # Compressing takes longest, so it comes before the lock, and is redone only if need be.
        expected = self.joined_to(folder.catalog())
        files = self._encoded(expected)
        with folder.locked() as latest:
            catalog = self.joined_to(latest)
            if self._encoding(catalog) != self._encoding(expected):
                files = self._encoded(catalog)
            about = {
                "metadata": self._batch.metadata,
                "workers": self._workers,
                "files": {policy: index for policy, (_, index) in files.items()},
            }
            models = {policy: without_rows(own) for policy, own in self._columns.items()}
            record = self._batch._replace(columns=models, metadata=about)
            contents = {policy: data for policy, (data, _) in files.items()}
            folder.add_part(catalog, record, contents, self._agents_as_text)

    def _encoding(self, catalog: Catalog) -> object:
        """All that the files take from a catalog."""
        orders = [list(by_path(catalog.models[policy])) for policy in self._columns]
        return orders, [catalog.workers[name] for name in self._workers]

    def _encoded(self, catalog: Catalog) -> dict[str, tuple[memoryview, parquet.FileIndex]]:
        return {
            policy: parquet.encode(
                catalog.models[policy], _with_ids(own, self._workers, catalog.workers)
            )
            for policy, own in self._columns.items()
            if self._rows[policy]
        }


def read_batch(folder: DatasetFolder, catalog: Catalog, number: int) -> SampleBatch:
    """A part as it was appended."""
    record = folder.record(number)
    workers = record.metadata["workers"]
    stored_as = {name: catalog.workers[name] for name in workers}
    columns = dict(record.columns)
    for policy, fields in record.metadata["files"].items():
        index = parquet.FileIndex(*fields)
        model = columns[policy]
        stored = _stored_model(model)
        with folder.row_groups(catalog, number, policy, index, stored) as read:
            groups = range(len(index.rows))
            runs = (groups[n : n + _GROUPS_IN_A_RUN] for n in groups[::_GROUPS_IN_A_RUN])
            pieces = itertools.chain.from_iterable(map(read, runs))
            arrays = _gathered(stored, int(index.rows.sum()), pieces)
        own = _with_ids(from_paths(model, arrays), stored_as, workers)
        if _has_ids(model):
            own[_ID] = own[_ID].astype(model[_ID].dtype)
        columns[policy] = own
    whole = record._replace(columns=columns, metadata=record.metadata["metadata"])
    return batch_from(whole, workers=workers or None)


def read_pieces(
    folder: DatasetFolder,
    catalog: Catalog,
    policy: str,
    names: Collection[str],
    rng: np.random.Generator,
    number: int,
) -> Iterator[Piece]:
    """The row groups of a policy in one part, in a random order."""
    record = folder.record(number)
    index = parquet.FileIndex(*record.metadata["files"][policy])
    stored = _stored_model(record.columns[policy])
    wanted = {name: column for name, column in stored.items() if name in names}
    del record  # its spaces and episodes are not needed while the part is open
    with folder.row_groups(catalog, number, policy, index, wanted) as read:
        for group in rng.permutation(len(index.sizes)).tolist():
            (rows,) = read(range(group, group + 1))
            yield Piece(rows, int(index.sizes[group]))


def _gathered(model: Columns, count: int, pieces: Iterable[Leaves]) -> Leaves:
    """Joins pieces of `count` rows in all, and never holds those twice."""
    arrays = {
        path: np.empty((count, *leaf.shape[1:]), leaf.dtype)
        for path, leaf in by_path(model).items()
    }
    start = 0
    for piece in pieces:
        stop = start + length_of(piece)
        for path, leaf in piece.items():
            arrays[path][start:stop] = leaf
        start = stop
    if start != count:
        raise ValueError(f"A part has {start} rows, but its record says {count}.")
    return arrays


def _stored_model(columns: Columns) -> Columns:
    """In a file, episode ids are int64 whatever they were."""
    return _with_ids(without_rows(columns), {}, {})


def _has_ids(columns: Columns) -> bool:
    ids = columns.get(_ID)
    return isinstance(ids, np.ndarray) and ids.dtype.kind in "iu"


def _with_ids(columns: Columns, before: Workers, after: Workers) -> Columns:
    if not _has_ids(columns):
        return columns
    return columns | {_ID: renumbered(columns[_ID], before, after)}

"""Batches on disk, for offline learning."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from marl_wrappers.arrays.errors import require_extra, suggest, whole_number
from marl_wrappers.arrays.nests import map_leaves
from marl_wrappers.arrays.sizes import bytes_of, check_size
from marl_wrappers.batches.columns import Columns, by_path, from_paths
from marl_wrappers.batches.dataset_folder import DatasetFolder
from marl_wrappers.batches.parts import NewPart, read_batch, read_pieces
from marl_wrappers.batches.sample_batch import SampleBatch
from marl_wrappers.batches.shuffling import interleaved, shuffled


class Dataset:
    """A folder of batches of one game, which may be larger than memory.

    Each policy has a folder of Parquet files in it, which pandas and DuckDB can read. It needs the
    extra `datasets`.

    Args:
        path: The folder. The first `append` makes it.

    Attributes:
        path: The folder, as an absolute path.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        require_extra("pyarrow", "datasets")
        self.path = Path(path).absolute()
        if self.path.is_file():
            raise ValueError(
                f"{self.path} is a file, and a dataset is a folder. Name a folder. To read a "
                "saved batch, use SampleBatch.load."
            )
        self._folder = DatasetFolder(self.path)

    def __repr__(self) -> str:
        return f"Dataset({os.fspath(self.path)!r})"

    def append(self, batch: SampleBatch, *, agents_as_text: bool = False) -> None:
        """Adds a batch as one new part, which appears whole or not at all.

        Several processes may append at the same time.

        Args:
            batch: All that `SampleBatch.save` would store of it is kept.
            agents_as_text: As for `SampleBatch.save`.

        Raises:
            ValueError: The batch comes from another game, or a policy has other columns than in
                the earlier parts. Nothing has changed.
        """
        NewPart(batch, agents_as_text).append_to(self._folder)

    def batches(self) -> Iterator[SampleBatch]:
        """Yields each batch as it was appended, in order. It reads one at a time.

        Raises:
            ValueError: A file is missing or damaged. The message names it.
        """
        catalog = self._folder.catalog()
        numbers = self._folder.numbers(catalog)
        return (read_batch(self._folder, catalog, number) for number in numbers)

    def minibatches(
        self,
        size: int,
        policy: str | None = None,
        seed: int | np.random.Generator | None = 0,
        columns: Sequence[str] | None = None,
    ) -> Iterator[Columns]:
        """Yields every row of a policy once, shuffled across the parts, in bounded memory.

        Args:
            size: The rows in each minibatch. The last one may have fewer.
            policy: The name of the policy. You may leave it out if the dataset has only one.
            seed: Fixes the order. Give another one for each epoch, or None for a random order.
            columns: The names of the columns to read. By default these are all.

        Raises:
            ValueError: A file is missing or damaged. The message names it.
        """
        size = whole_number("size", size)
        catalog = self._folder.catalog()
        name = self._named(policy, list(catalog.models))
        model = _chosen(catalog.models[name], columns)
        row = map_leaves(lambda leaf: np.empty(leaf.shape[1:], leaf.dtype), model)
        kept = set(self._folder.numbers(catalog))
        pairs = catalog.rows[name].tolist() if name in catalog.rows else []
        parts = {number: rows for number, rows in pairs if number in kept}
        needed = min(size, sum(parts.values())) * bytes_of(row)
        check_size(f"A minibatch with size={size}", needed, "Lower it, or name fewer columns.")
        rng = np.random.default_rng(seed)
        pieces_of = functools.partial(read_pieces, self._folder, catalog, name, list(model), rng)
        pieces = interleaved(parts, pieces_of, rng)
        return (from_paths(model, rows) for rows in shuffled(pieces, size, rng))

    def _named(self, policy: str | None, known: list[str]) -> str:
        if not known:
            raise ValueError(f"There are no rows in {self.path}. Check the path, or append first.")
        if policy is None and len(known) == 1:
            return known[0]
        if policy is None or policy not in known:
            hint = "" if policy is None else suggest(str(policy), map(str, known))
            raise ValueError(f"This dataset has the policies {known}. Name one with policy=.{hint}")
        return policy


def check_fits(dataset: Dataset, batch: SampleBatch) -> None:
    """Raises the `ValueError` with which `append` would refuse the batch."""
    NewPart(batch, agents_as_text=False).joined_to(dataset._folder.catalog())


def _chosen(model: Columns, names: Sequence[str] | None) -> Columns:
    if names is None:
        return model
    if isinstance(names, str):
        raise ValueError(f"columns is a list of names, such as [{names!r}].")
    names = list(names)
    for name in names:
        if name not in model:
            hint = suggest(str(name), map(str, model))
            raise ValueError(f"There is no column {name!r}.{hint} The columns are {list(model)}.")
    chosen = {name: model[name] for name in names}
    if not by_path(chosen):
        raise ValueError(f"columns must name at least one array, out of {list(model)}.")
    return chosen

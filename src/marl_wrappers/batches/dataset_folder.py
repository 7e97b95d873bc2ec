"""The files of a dataset, and the order of writing that lets a part appear whole or not at all.

An append holds the lock, and writes all its files as drafts. Replacing the catalog then makes the
part exist, and only afterwards do its Parquet files move to where other tools look. If the process
dies in between, readers use the drafts, and the next append moves them.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import filelock

from marl_wrappers.arrays.archives import sync
from marl_wrappers.batches import parquet, storage
from marl_wrappers.batches.catalog import Catalog
from marl_wrappers.batches.columns import Columns, Leaves
from marl_wrappers.core.interrupts import deferring_ctrl_c

_CATALOG = "_catalog.npz"
_RECORDS = "_records"
_DRAFTS = "_drafts"
_LOCK = ".lock"
_DRAFT = re.compile(r"(\d+)-(\d+)\.draft")
_POLL_SECONDS = 0.005


class DatasetFolder:
    """A part has a Parquet file for each policy with rows, and a *record* of all the rest."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def catalog(self) -> Catalog:
        path = self.path / _CATALOG
        if not path.exists():
            parts = itertools.chain(*map(self.path.glob, ["part-*.parquet", "*/part-*.parquet"]))
            if (part := next(parts, None)) is None:
                return Catalog()
            if not path.exists():  # or another process has just made the first part
                raise ValueError(
                    f"{path} is missing, although there is {part}. Name the folder of a whole "
                    "dataset, or put that file back."
                )
        return Catalog.load(path)

    def numbers(self, catalog: Catalog) -> list[int]:
        """Those of the parts, without any that the user has given up."""
        return [number for number in range(catalog.parts) if not self._skip(number).exists()]

    def record(self, number: int) -> storage.BatchParts:
        with self._naming(self._record(number), number):
            record = storage.read(self._record(number))
            if "files" not in record.metadata:
                raise ValueError("it is a saved batch, and no record of a part")
            return record

    @contextlib.contextmanager
    def row_groups(
        self, catalog: Catalog, number: int, policy: str, index: parquet.FileIndex, wanted: Columns
    ) -> Iterator[Callable[[range], Iterator[Leaves]]]:
        """Yields a function that reads the `wanted` columns from row groups of a policy's file."""
        path = self._file(number, catalog.folders[policy])

        def read(groups: range) -> Iterator[Leaves]:
            with self._naming(path, number):
                yield from reader.read(groups)

        with contextlib.ExitStack() as opened:
            with self._naming(path, number):
                draft = self._draft(number, list(catalog.models).index(policy))
                file = opened.enter_context(_open_either(draft, path))
                reader = parquet.Reader(file, index, catalog.models[policy], wanted)
            yield read

    @contextlib.contextmanager
    def locked(self) -> Iterator[Catalog]:
        """Yields the catalog, which nobody else changes meanwhile. A dead process holds no lock."""
        (self.path / _DRAFTS).mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path / _LOCK).acquire(poll_interval=_POLL_SECONDS):
            catalog = self.catalog()
            self._settle_drafts(catalog)
            yield catalog

    def add_part(
        self,
        catalog: Catalog,
        record: storage.BatchParts,
        files: Mapping[str, memoryview],
        agents_as_text: bool,
    ) -> None:
        """Stores the last part of `catalog`. Call it while the folder is locked."""
        number = catalog.parts - 1
        drafts = self.path / _DRAFTS
        targets = {policy: self._file(number, catalog.folders[policy]) for policy in files}
        if taken := [path for path in targets.values() if path.exists()]:
            raise ValueError(
                f"{taken[0]} exists, but {self.path / _CATALOG} does not count it. Put the newest "
                "copy of the catalog back, or move that file away."
            )
        with deferring_ctrl_c():
            try:
                storage.write(drafts / "record", record, agents_as_text)
                for position, policy in enumerate(catalog.models):
                    if policy in files:
                        self._draft(number, position).write_bytes(files[policy])
                        sync(self._draft(number, position))
                catalog.save(drafts / "catalog")
                for path in (self._record(number), *targets.values()):
                    path.parent.mkdir(exist_ok=True)
                (drafts / "record").replace(self._record(number))
                (drafts / "catalog").replace(self.path / _CATALOG)
            except OSError as error:
                self._settle_drafts(self.catalog())
                raise OSError(
                    error.errno,
                    f"Cannot append to {self.path}: {error.strerror or error}. The dataset is as "
                    "it was. Make room or mend the cause, and append the batch again.",
                ) from error
            try:
                self._settle_drafts(catalog)
            except OSError as error:
                error.add_note(
                    f"The batch is in {self.path}, so do not append it again. Other tools will "
                    "see it after the next append."
                )
                raise

    def _settle_drafts(self, catalog: Catalog) -> None:
        """Moves those of parts that exist to their places, and removes all others."""
        folders = list(catalog.folders.values())
        for draft in list((self.path / _DRAFTS).iterdir()):
            match = _DRAFT.fullmatch(draft.name)
            if match and int(match[1]) < catalog.parts:
                draft.replace(self._file(int(match[1]), folders[int(match[2])]))
            elif not draft.is_dir():
                draft.unlink()

    @contextlib.contextmanager
    def _naming(self, path: Path, number: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, FileNotFoundError) as error:
            raise ValueError(
                f"The file {path} of this dataset is missing, damaged or changed ({error}). Put a "
                f"whole copy back. To go on without its batch, make an empty file "
                f"{self._skip(number)}."
            ) from error

    def _file(self, number: int, folder: str) -> Path:
        return self.path / folder / f"part-{number:08d}.parquet"

    def _draft(self, number: int, policy: int) -> Path:
        return self.path / _DRAFTS / f"{number}-{policy}.draft"

    def _record(self, number: int) -> Path:
        return self.path / _RECORDS / f"part-{number:08d}.npz"

    def _skip(self, number: int) -> Path:
        return self.path / f"_skip-{number:08d}"


def _open_either(draft: Path, path: Path) -> BinaryIO:
    """The draft comes first, since an append may move it at any moment."""
    try:
        return draft.open("rb")
    except FileNotFoundError:
        return path.open("rb")

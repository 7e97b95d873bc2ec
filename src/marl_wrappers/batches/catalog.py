"""What holds for a whole dataset, and so which batches may join it."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from marl_wrappers.batches import storage
from marl_wrappers.batches.columns import Columns, by_path
from marl_wrappers.batches.description import Description
from marl_wrappers.batches.episode_ids import Workers, joined_workers
from marl_wrappers.batches.parquet import form_in_words

FORMAT = "marl_wrappers.Dataset"
VERSION = 1

# Tools skip a folder that begins with `_` or `.`, and take one with `=` for a column.
_PLAIN_NAME = re.compile(r"[^\W_]([\w .-]{0,58}[\w-])?")


@dataclasses.dataclass(frozen=True)
class Catalog:
    """A part belongs to the dataset from the moment that the stored catalog counts it.

    Attributes:
        parts: How many batches have been appended.
        models: Each policy's columns without any row, in the order of the policies' arrival.
        rows: For each policy that has rows, pairs of a part's number and its rows in that part.
        workers: The workers of all parts, with the indices that keep their episodes apart.
    """

    parts: int = 0
    description: Description | None = None
    models: dict[str, Columns] = dataclasses.field(default_factory=dict)
    rows: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    workers: Workers = dataclasses.field(default_factory=dict)

    def extended(
        self,
        columns: Mapping[str, Columns],
        rows: Mapping[str, int],
        description: Description | None,
        workers: Workers,
    ) -> Self:
        """The catalog with one more part, of which `columns` has the models.

        Raises:
            ValueError: The part does not fit.
        """
        known = self.description or description
        if self.description and description:
            if difference := self.description.difference(description):
                raise ValueError(
                    f"This batch comes from another game than the dataset: {difference}. Append "
                    "it to another folder."
                )
            known = self.description.joined(description)
        models = dict(self.models)
        held = dict(self.rows)
        for policy, own in columns.items():
            # A policy that has not acted yet has not shown which columns it attaches.
            if policy not in held:
                models[policy] = own
            elif rows[policy]:
                _check_columns(policy, models[policy], own)
            if rows[policy]:
                pair = np.array([[self.parts, rows[policy]]], np.int64)
                held[policy] = np.concatenate([held[policy], pair]) if policy in held else pair
        everyone = joined_workers([self.workers, workers])
        return type(self)(self.parts + 1, known, models, held, everyone)

    @functools.cached_property
    def folders(self) -> dict[str, str]:
        """Each policy's folder. It is never read from a file, so it cannot lead elsewhere."""
        folders = {}
        taken = set()
        for number, policy in enumerate(self.models):
            name = str(policy)
            spelling = unicodedata.normalize("NFKC", name).casefold()  # as some disks compare
            if _PLAIN_NAME.fullmatch(name) and spelling not in taken:
                taken.add(spelling)
                folders[policy] = name
            else:
                folders[policy] = f"{'-'.join(re.findall('[A-Za-z0-9]+', name))[:60]}~{number}"
        return folders

    def save(self, path: Path) -> None:
        about = {
            "format": FORMAT,
            "version": VERSION,
            "parts": self.parts,
            "rows": self.rows,
            "workers": self.workers,
        }
        storage.write(path, storage.BatchParts(self.models, 0, self.description, (), about), False)

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = storage.read(path)
        about = stored.metadata
        if about.get("format") != FORMAT:
            raise ValueError(f"{path} is not the catalog of a dataset. Put the right file back.")
        if about["version"] > VERSION:
            raise ValueError(
                f"{path} has format version {about['version']}, and this release reads up to "
                f"{VERSION}. Upgrade marl-wrappers."
            )
        description = stored.description
        return cls(about["parts"], description, stored.columns, about["rows"], about["workers"])


def _check_columns(policy: str, model: Columns, columns: Columns) -> None:
    """Other tools take the types of a whole folder from one file."""
    held, given = (
        {path: form_in_words(leaf) for path, leaf in by_path(each).items()}
        for each in (model, columns)
    )
    for path in held | given:
        if held.get(path) != given.get(path):
            raise ValueError(
                f"{storage.place_of((policy, *path))} is {given.get(path, 'missing')}, and in the "
                f"dataset it is {held.get(path, 'missing')}. Give all batches of a policy the same "
                "columns, or append this one to another folder."
            )

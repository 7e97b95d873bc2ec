"""Writes the files of a run, and says what to do if that fails."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from marl_wrappers.arrays import archives

REPLACED = "-replaced-"


def place_aside(path: Path) -> Path:
    """An unused name, such as `episodes-replaced-1.csv`, for what a resumed run plays again."""
    names = (path.with_stem(f"{path.stem}{REPLACED}{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextlib.contextmanager
def replacing(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yields a draft, in `drafts` or beside `path`, which replaces `path` once it is on disk."""
    draft = (drafts or path.parent) / f".draft{path.suffix}"
    with writing(path), archives.replacing(path, draft):
        yield draft


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in an error, which the system does not do for a full disk."""
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is whole. "
            "Make room or mend the cause, and go on with --resume."
        ) from error

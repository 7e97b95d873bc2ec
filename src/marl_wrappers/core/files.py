"""Writes a file so that it is either whole or as it was."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, draft: Path) -> Iterator[Path]:
    """Yields `draft` to be written. It replaces `path` once all of it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.unlink(missing_ok=True)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())

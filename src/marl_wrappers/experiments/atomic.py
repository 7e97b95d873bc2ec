"""Writes a file so that it is either whole or as it was."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yields a draft, in `drafts` or beside `path`, which replaces `path` once it is on disk."""
    draft = (drafts or path.parent) / f".draft{path.suffix}"
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.unlink(missing_ok=True)
            yield draft
            sync(draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())

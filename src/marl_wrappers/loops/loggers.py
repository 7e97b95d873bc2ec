"""Where a loop's results go. A logger is any object with `write(row)`."""

import csv
import os
import sys
import time
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from marl_wrappers.core.files import replacing


class Logger(Protocol):
    def write(self, row: Mapping[str, Any], /) -> None: ...


class InMemoryLogger:
    """Keeps every row.

    Attributes:
        data: The rows, oldest first.
    """

    def __init__(self) -> None:
        self.data: list[dict[str, Any]] = []

    def write(self, row: Mapping[str, Any]) -> None:
        """Keeps a copy of the row."""
        self.data.append(dict(row))


class TerminalLogger:
    """Prints rows, at most one every `time_delta` seconds, each after `[label]`."""

    def __init__(self, label: str = "", time_delta: float = 0) -> None:
        self._prefix = f"[{label}] " if label else ""
        self._time_delta = time_delta
        self._printed = -float("inf")

    def write(self, row: Mapping[str, Any]) -> None:
        """Prints the row, unless one was printed too recently."""
        now = time.monotonic()
        if now - self._printed >= self._time_delta:
            self._printed = now
            cells = (f"{name} = {_short(value)}" for name, value in row.items())
            tqdm.write(self._prefix + " | ".join(cells), file=sys.stdout)


def _short(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, Real) and not isinstance(value, Integral) else value


class CSVLogger:
    """Appends rows to a CSV file, which is complete after every `write`.

    An existing file is continued. A new name adds a column, empty in earlier rows. Text that a
    spreadsheet would take for a formula gets a leading apostrophe.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._columns: list[str] | None = None

    def write(self, row: Mapping[str, Any]) -> None:
        """Appends the row."""
        cells = {_as_text(str(name)): _as_text(value) for name, value in row.items()}
        if self._columns is None or not cells.keys() <= set(self._columns):
            self._columns = self._rewrite(list(cells))
        size = self._path.stat().st_size
        try:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(cells)
        except OSError:
            os.truncate(self._path, size)  # half a row would be read as other numbers
            raise

    def _rewrite(self, names: list[str]) -> list[str]:
        """Gives the file a header with these names and a whole last line, and returns it."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        draft = self._path.with_name(f".{self._path.name}.draft")
        with replacing(self._path, draft), self._path.open(encoding="utf-8-sig", newline="") as old:
            rows = csv.reader(old)
            header = next(rows, [])
            if header and not set(header) & set(names) and self._columns is None:
                raise ValueError(
                    f"{self._path} has the columns {header[:5]}, and none of {names[:5]}. "
                    "Choose another path, or save the file again with commas and one header row."
                )
            columns = header + [name for name in names if name not in header]
            with draft.open("w", encoding="utf-8", newline="") as new:
                writer = csv.writer(new)
                writer.writerow(columns)
                writer.writerows(row + [""] * (len(columns) - len(row)) for row in rows if row)
        return columns


def _as_text(value: Any) -> Any:
    formula = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if formula else value

"""Where a loop's results go. A logger is any object with `write(row)`."""

import csv
import os
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from tqdm import tqdm

from marl_wrappers.arrays.archives import replacing
from marl_wrappers.core.labels import unused_label

_FORMULA_MARKS = tuple("=+-@\t\r\n")


class Logger(Protocol):
    def write(self, row: dict[str, Any], /) -> object: ...


Writer: TypeAlias = Callable[[dict[str, Any]], object]
Loggers: TypeAlias = Logger | Writer | Sequence[Logger | Writer] | None


def writers_of(loggers: Loggers) -> list[Writer]:
    """The function to call for each of the loggers that a user gave."""
    if loggers is None:
        return []
    several = isinstance(loggers, list | tuple) and not hasattr(loggers, "write")
    given: Any = loggers if several else [loggers]
    for each in given:
        if not (hasattr(each, "write") or callable(each)):
            raise TypeError(
                "logger must have write(row), as CSVLogger(path) does, or be a function of the "
                f"row, or a list of those: {each!r}."
            )
    return [_writer(each) for each in given]


def _writer(logger: Logger | Writer) -> Writer:
    if hasattr(logger, "write"):
        return logger.write
    return lambda row: logger(dict(row))  # a copy, since some add entries of their own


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
    """Prints each row of results on one line.

    Args:
        label: Is printed as `[label]` at the start of each line.
        time_delta: The least number of seconds between two lines. Rows in between are not printed.
    """

    def __init__(self, label: str = "", time_delta: float = 0) -> None:
        self._prefix = f"[{label}] " if label else ""
        self._time_delta = time_delta
        self._printed = -float("inf")

    def write(self, row: Mapping[str, Any]) -> None:
        """Prints the row, unless one was printed too recently."""
        now = time.monotonic()
        if now - self._printed >= self._time_delta:
            self._printed = now
            cells = (f"{name} = {_short(scalar(value))}" for name, value in row.items())
            tqdm.write(encodable(self._prefix + " | ".join(cells)), file=sys.stdout)


def _short(value: object) -> object:
    return f"{value:.5g}" if isinstance(value, Real) and not isinstance(value, Integral) else value


class CSVLogger:
    """Appends rows of results to a CSV file, which is complete after every `write`.

    If the file exists, the rows are added to it. A new name in a row adds a column, which is empty
    in the earlier rows. Text that a spreadsheet would read as a formula gets an apostrophe in
    front. An array or tensor without axes is written as a number.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._columns: list[str] | None = None
        self._format = RowFormat()

    def write(self, row: Mapping[str, Any]) -> None:
        """Appends the row."""
        self._append([self._format.cells(row)])

    def _append(self, rows: Sequence[Mapping[str, object]]) -> None:
        names = dict.fromkeys(name for cells in rows for name in cells)
        if self._columns is None or not names.keys() <= set(self._columns):
            self._columns = self._rewrite(list(names))
        size = self._path.stat().st_size
        try:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerows(rows)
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


def append_cells(logger: CSVLogger, rows: Sequence[Mapping[str, object]]) -> None:
    """Writes several rows of a `RowFormat`, and opens the file only once."""
    logger._append(rows)


class RowFormat:
    """Turns rows into cells. Names that read alike, such as 1 and "1", get a column each."""

    def __init__(self) -> None:
        self._columns: dict[Hashable, str] = {}
        self._taken: set[str] = set()

    def cells(self, row: Mapping[Any, object]) -> dict[str, object]:
        return {self._column(name): _cell(scalar(value)) for name, value in row.items()}

    def _column(self, name: Hashable) -> str:
        if name not in self._columns:
            text = _text_cell(str(name))
            if text.startswith("\ufeff"):  # which would be read as the file's byte order mark
                text = rf"\ufeff{text[1:]}"
            column = unused_label(text, self._taken)
            self._columns[name] = column
            self._taken.add(column)
        return self._columns[name]


def without_apostrophe(column: str) -> str:
    """The name that a column stands for."""
    name = column.removeprefix("'")
    return name if _is_formula(name) else column


def _cell(value: object) -> object:
    return _text_cell(value) if isinstance(value, str) else value


def _text_cell(text: str) -> str:
    return encodable(f"'{text}" if _is_formula(text) else text)


def _is_formula(text: str) -> bool:
    return text.lstrip(" ").startswith(_FORMULA_MARKS)


def encodable(text: str) -> str:
    """Spells out lone surrogates, which UTF-8 cannot hold."""
    return text.encode("utf-8", "backslashreplace").decode("utf-8")


def scalar(value: Any) -> Any:
    """The number in a 0-d array or tensor of any library. Any other value is left as it is."""
    if getattr(value, "shape", None) != ():
        return value
    # Only `item` reads a tensor that has a gradient or is on a GPU.
    if hasattr(value, "item") and not isinstance(value, np.ndarray | np.generic):
        return value.item()
    return np.asanyarray(value)[()]

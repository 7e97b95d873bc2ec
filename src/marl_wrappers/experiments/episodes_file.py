"""Reads `episodes.csv`, cuts it back to a checkpoint, and mirrors it for TensorBoard."""

import collections
import contextlib
import csv
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TextIO

from marl_wrappers.experiments.progress import Progress
from marl_wrappers.experiments.writing import place_aside, replacing, writing
from marl_wrappers.loops.loggers import without_apostrophe
from marl_wrappers.loops.tensorboard import EventFile

EPISODES = "episodes.csv"
TENSORBOARD = "tensorboard"
_PHASES = ("heatup", "train", "eval")
_REQUIRED = {"phase", "episodes", "steps"}
_COUNTS = ("episodes", "steps", "episode_length")
_MAX_TITLE_LINES = 100
_DECIMAL = re.compile(r"[-+]?\d+(?P<mark>[.,])\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def read_rows(path: Path) -> Iterator[dict[str, str]]:
    """Yields the whole rows of a run's own table."""
    advice = "as it was written: UTF-8, with commas, one header row and nothing below the episodes"
    with _opened(path, advice) as file:
        yield from _rows(file, ",", lines_above=0)


def read_resaved_rows(path: Path) -> Iterator[dict[str, str]]:
    """Also takes a spreadsheet's semicolons or tabs, and a title above."""
    with _opened(path, "as UTF-8 text, with nothing below the episodes") as file:
        delimiter, lines_above = _find_header(file)
        file.seek(0)
        yield from _rows(file, delimiter, lines_above)


def decimal_mark(path: Path) -> str | None:
    """The one that a table's numbers show, or None if they show neither or both."""
    cells = (cell.strip() for row in read_resaved_rows(path) for cell in row.values())
    with _opened(path, "as UTF-8 text") as file:
        if _find_header(file)[0] == ",":
            return "."
    decimals = (_DECIMAL.fullmatch(cell) for cell in cells if not _MAYBE_THOUSANDS.fullmatch(cell))
    marks = {match["mark"] for match in decimals if match}
    return marks.pop() if len(marks) == 1 else None


@contextlib.contextmanager
def _opened(path: Path, advice: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except (ValueError, csv.Error) as error:
        raise ValueError(
            f"Cannot read {path}: {error}. It must be a run's own table, saved {advice}."
        ) from None


def _find_header(file: TextIO) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header."""
    for number, line in enumerate(itertools.islice(file, _MAX_TITLE_LINES)):
        for delimiter in ",;\t":
            names = next(csv.reader([line], delimiter=delimiter))
            if {name.strip().lower() for name in names} >= _REQUIRED:
                return delimiter, number
    return ",", 0


def _rows(file: TextIO, delimiter: str, lines_above: int) -> Iterator[dict[str, str]]:
    """The last line may be half written, and is then left out."""
    reader = csv.reader(itertools.islice(file, lines_above, None), delimiter=delimiter)
    lines = (line for line in reader if any(cell.strip() for cell in line))
    header = _header(next(lines, []))
    for line in lines:
        number = lines_above + reader.line_num
        if len(line) != len(header):
            if len(line) < len(header) and next(lines, None) is None:
                return
            raise ValueError(f"line {number} has {len(line)} cells, not {len(header)}")
        row = dict(zip(header, line, strict=True))
        row["phase"] = row["phase"].strip()
        if row["phase"] not in _PHASES:
            raise ValueError(f"line {number} has the phase {row['phase']!r}, not one of {_PHASES}")
        yield row


def _header(names: list[str]) -> list[str]:
    # Spaces and case are part of a name, such as an agent's, unless an editor has changed ours.
    for tidy in (str.strip, str.lower):
        if not set(names) >= _REQUIRED:
            names = [tidy(name) for name in names]
    if names and not set(names) >= _REQUIRED:
        raise ValueError(f"the header should name phase, episodes and steps, but has {names[:3]}")
    for name, count in collections.Counter(names).most_common(1):
        if count > 1:
            raise ValueError(f"two columns have the same name, {name!r}")
    return names


def number_in(row: dict[str, str], column: str, path: Path, mark: str | None = ".") -> float:
    """`mark` is the table's decimal mark, if that is known."""
    cell = row[column].strip()
    is_count = column in _COUNTS
    if _MAYBE_THOUSANDS.fullmatch(cell) and (is_count or mark is None or mark not in cell):
        raise ValueError(
            f"In {path}, {column} is {cell!r} in episode {row['episodes']}, where {cell[-4]!r} may "
            "mark thousands. Save the table with a decimal point and no other marks."
        )
    with contextlib.suppress(ValueError):
        number = float(cell if mark == "." else cell.replace(",", "."))
        if not is_count or number.is_integer():
            return number
    raise ValueError(
        f"In {path}, {column} is {row[column]!r} in episode {row['episodes']}. Write numbers "
        "with a decimal point and no other marks."
    )


def cut_back(path: Path, progress: Progress) -> None:
    """Leaves the rows that a checkpoint has seen. If they are not all there, nothing changes.

    A table that has later rows too is kept under another name.
    """
    if not progress.rows:
        if path.exists():
            path.rename(place_aside(path))
        return
    rows = read_rows(path) if path.exists() else iter(())
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        kept = 0
        steps = 0.0
        for row in itertools.islice(rows, progress.rows):
            if not kept:
                writer.writerow(row.keys())
            writer.writerow(row.values())
            earlier = steps
            steps = number_in(row, "steps", path)
            if steps < earlier:
                break
            kept += 1
        last_step = progress.steps - progress.steps_since_row
        if (kept, steps) != (progress.rows, last_step):
            raise ValueError(
                f"{path} should begin with the checkpoint's {progress.rows} rows, up to step "
                f"{last_step}, but rows were removed, added or sorted. Put the file back, or "
                f"start another run with --restore {path.parent}."
            )
        if _has_more(rows):
            shutil.copyfile(path, place_aside(path))


def _has_more(rows: Iterator[dict[str, str]]) -> bool:
    try:
        return next(rows, None) is not None
    except ValueError:  # a line that is no row, such as the user's own sums
        return True


class EventLog:
    """Writes each number of a row as `phase/name`, at the row's `steps`.

    It starts the folder afresh from the rows so far, so no event of a lost episode remains.
    """

    def __init__(self, folder: Path, rows_so_far: Iterable[Mapping[str, object]]) -> None:
        self._folder = folder / TENSORBOARD
        with writing(self._folder):
            for old in self._folder.glob("events.out.tfevents.*"):
                old.unlink()
            self._file = EventFile(self._folder)
            self._file.start_afresh()
        for row in rows_so_far:
            self.write(row)

    def write(self, row: Mapping[str, object]) -> None:
        # Through text, so that a row gives the same whether it is fresh or read back.
        values = {f"{row['phase']}/{without_apostrophe(name)}": str(row[name]) for name in row}
        with writing(self._folder):
            self._file.write(int(float(str(row["steps"]))), values)

    def close(self) -> None:
        with writing(self._folder):
            self._file.close()

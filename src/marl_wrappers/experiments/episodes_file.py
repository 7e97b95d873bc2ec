"""Reads `episodes.csv`, and cuts it back to a checkpoint."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from marl_wrappers.experiments.progress import Progress
from marl_wrappers.experiments.writing import replacing

EPISODES = "episodes.csv"
_PHASES = ("heatup", "train", "eval")


def read_rows(path: Path) -> Iterator[dict[str, str]]:
    """Yields the whole rows. The last line may be half written, and is then left out."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file)
            lines = (line for line in reader if any(cell.strip() for cell in line))
            header = [name.strip() for name in next(lines, [])]
            if header and not {"phase", "episodes", "steps"} <= set(header):
                raise ValueError(f"it should name phase, episodes and steps, but has {header[:3]}")
            if len(set(header)) < len(header):
                raise ValueError("two columns have the same name, or none")
            for line in lines:
                if len(line) != len(header):
                    number = reader.line_num
                    if len(line) < len(header) and next(lines, None) is None:
                        return
                    raise ValueError(f"line {number} has {len(line)} cells, not {len(header)}")
                row = dict(zip(header, line, strict=True))
                row["phase"] = row["phase"].strip()
                if row["phase"] not in _PHASES:
                    raise ValueError(f"the phase is {row['phase']!r}, not one of {_PHASES}")
                yield row
    except (ValueError, csv.Error) as error:
        raise ValueError(
            f"Cannot read {path} as far as line {reader.line_num}: {error}. It must be a run's own "
            "table, saved as it was written: UTF-8, with commas, one header row and nothing below "
            "the episodes."
        ) from None


def number_in(row: dict[str, str], column: str, path: Path) -> float:
    try:
        return float(row[column])
    except ValueError:
        raise ValueError(
            f"In {path}, {column} is {row[column]!r} in episode {row['episodes']}. Write numbers "
            "with a decimal point and no other marks."
        ) from None


def cut_back(path: Path, progress: Progress) -> None:
    """Keeps the rows that a checkpoint has seen. If they are not all there, nothing changes."""
    if not progress.rows:
        path.unlink(missing_ok=True)
        return
    rows = itertools.islice(read_rows(path) if path.exists() else (), progress.rows)
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        kept = 0
        steps = 0.0
        for row in rows:
            if not kept:
                writer.writerow(row.keys())
            writer.writerow(row.values())
            earlier = steps
            steps = number_in(row, "steps", path)
            if steps < earlier:
                break
            kept += 1
        if (kept, steps) != (progress.rows, progress.steps):
            raise ValueError(
                f"{path} should begin with the checkpoint's {progress.rows} rows, up to step "
                f"{progress.steps}, but rows were removed, added or sorted. Put the file back, or "
                f"start another run with --restore {path.parent}."
            )

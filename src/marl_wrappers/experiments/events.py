"""TensorBoard event files, which mirror `episodes.csv`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from marl_wrappers.experiments.writing import writing
from marl_wrappers.loops.loggers import without_apostrophe
from marl_wrappers.loops.tensorboard import EventFile

TENSORBOARD = "tensorboard"


class EventLog:
    """Writes each number of a row as `phase/name`, at the row's `steps`.

    It starts the folder afresh from the rows so far, so no event of a lost episode remains.
    """

    def __init__(self, folder: Path, rows_so_far: Iterable[Mapping[str, Any]]) -> None:
        self._folder = folder / TENSORBOARD
        with writing(self._folder):
            for old in self._folder.glob("events.out.tfevents.*"):
                old.unlink()
            self._file = EventFile(self._folder)
            self._file.start_afresh()
        for row in rows_so_far:
            self.write(row)

    def write(self, row: Mapping[str, Any]) -> None:
        # Through text, so that a row gives the same whether it is fresh or read back.
        values = {f"{row['phase']}/{without_apostrophe(name)}": str(row[name]) for name in row}
        with writing(self._folder):
            self._file.write(int(float(row["steps"])), values)

    def close(self) -> None:
        with writing(self._folder):
            self._file.close()

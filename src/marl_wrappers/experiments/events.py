"""TensorBoard event files, which mirror `episodes.csv`."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from marl_wrappers.core.errors import require
from marl_wrappers.experiments.writing import writing
from marl_wrappers.loops.loggers import without_apostrophe

TENSORBOARD = "tensorboard"


def require_tensorboard() -> Any:
    return require("tensorboardX", "tensorboardX", "tensorboard")


class EventLog:
    """Writes each number of a row as `phase/name`, at the row's `steps`.

    It starts the folder afresh from the rows so far, so no event of a lost episode remains.
    """

    def __init__(self, folder: Path, rows_so_far: Iterable[Mapping[str, Any]]) -> None:
        library = require_tensorboard()
        self._events = library.proto.event_pb2
        self._folder = folder / TENSORBOARD
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            for old in self._folder.glob("events.out.tfevents.*"):
                old.unlink()
            # Not SummaryWriter, whose thread would meet a full disk without telling us.
            prefix = str(self._folder.resolve() / "events")
            self._writer = library.event_file_writer.EventsWriter(prefix)
            # A TensorBoard that is open drops what it had read before.
            start = self._events.SessionLog(status=self._events.SessionLog.START)
            self._writer.write_event(self._events.Event(wall_time=time.time(), session_log=start))
        for row in rows_so_far:
            self.write(row)

    def write(self, row: Mapping[str, Any]) -> None:
        event = self._events.Event(wall_time=time.time(), step=int(float(row["steps"])))
        for column, value in row.items():
            tag = f"{row['phase']}/{without_apostrophe(column)}"
            with contextlib.suppress(TypeError, ValueError):  # text has no curve
                # Through text, so that a row gives the same whether it is fresh or read back.
                event.summary.value.add(simple_value=float(str(value)), tag=tag)
        with writing(self._folder):
            self._writer.write_event(event)
            self._writer.flush()

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()

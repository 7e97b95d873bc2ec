"""Writes results as TensorBoard event files."""

import contextlib
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from marl_wrappers.arrays.errors import require_extra
from marl_wrappers.loops.loggers import encodable, scalar


def require_tensorboard() -> ModuleType:
    return require_extra("tensorboardX", "tensorboard")


class EventFile:
    """A new event file in a folder. It is complete after every call."""

    def __init__(self, folder: Path) -> None:
        library = require_tensorboard()
        self._events = library.proto.event_pb2
        folder.mkdir(parents=True, exist_ok=True)
        # Not SummaryWriter, whose thread would meet a full disk without telling us. Without the
        # suffix, two files of the same second would have one name.
        prefix = str(folder.resolve() / "events")
        self._writer = library.event_file_writer.EventsWriter(prefix, f".{uuid.uuid4().hex}")

    def start_afresh(self) -> None:
        """Makes a TensorBoard that is open drop what it had read before."""
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        self._writer.write_event(self._events.Event(wall_time=time.time(), session_log=start))

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        event = self._events.Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            with contextlib.suppress(TypeError, ValueError):  # text has no curve
                event.summary.value.add(simple_value=float(value), tag=tag)
        self._writer.write_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class TensorBoardLogger:
    """Writes results as curves for TensorBoard. It needs the extra `tensorboard`.

    Each number in a row becomes one point of a curve. Its x value is the row's entry `steps`.
    Without that entry, the rows are numbered from 0. Text and arrays are left out. The file is
    complete after every `write`, and earlier files in the folder are kept.

    Args:
        path: The folder for `tensorboard --logdir`.
        label: With a label, each curve is named `label/name`.
    """

    def __init__(self, path: str | os.PathLike[str], label: str = "") -> None:
        self._file = EventFile(Path(path))
        self._prefix = f"{label}/" if label else ""
        self._rows = 0

    def write(self, row: Mapping[str, Any]) -> None:
        """Adds the row's points."""
        numbers = {
            encodable(f"{self._prefix}{name}"): scalar(value)
            for name, value in row.items()
            if not isinstance(value, str | bytes) and not getattr(value, "shape", ())
        }
        self._file.write(int(scalar(row.get("steps", self._rows))), numbers)
        self._rows += 1

    def close(self) -> None:
        """Closes the file."""
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""The checkpoint file, and the folder that keeps the newest few.

A checkpoint is an `.npz` without object arrays. `header` is JSON with the version, the counters
and the names of the other entries, which are `executor/...` and `statistics/...`.
"""

import dataclasses
import json
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from marl_wrappers.experiments.progress import Progress
from marl_wrappers.experiments.writing import replacing

VERSION = 1
CHECKPOINTS = "checkpoints"
DAMAGED = "damaged"
_PARTS = ("executor", "statistics")


class DamagedCheckpointError(ValueError):
    """The file is not as it was written, so an older one may be tried."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    executor_name: str
    executor_form: str
    executor: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]


def save(checkpoint: Checkpoint, folder: Path, keep: int) -> None:
    """Adds a checkpoint to a run's folder, and only then removes the oldest."""
    arrays: dict[str, Any] = {
        f"{part}/{key}": value for part in _PARTS for key, value in vars(checkpoint)[part].items()
    }
    header = {
        "version": VERSION,
        "progress": checkpoint.progress.model_dump(),
        "executor_name": checkpoint.executor_name,
        "executor_form": checkpoint.executor_form,
        "entries": list(arrays),
    }
    path = folder / CHECKPOINTS / f"step-{checkpoint.progress.steps:012d}.npz"
    with replacing(path, drafts=folder) as draft:
        np.savez(draft, allow_pickle=False, header=np.bytes_(json.dumps(header)), **arrays)
    for old in newest_first(folder / CHECKPOINTS)[keep:]:
        old.unlink()


def load(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if (entry := archive.testzip()) is not None:
                    raise ValueError(f"{entry} fails its checksum")
            file.seek(0)
            stored = np.load(file, allow_pickle=False)
            header = json.loads(stored["header"].item())
            if header["version"] <= VERSION:
                parts: dict[str, dict[str, np.ndarray]] = {part: {} for part in _PARTS}
                for entry in header["entries"]:
                    part, _, key = entry.partition("/")
                    parts[part][key] = stored[entry]
                progress = Progress.model_validate(header["progress"])
                return Checkpoint(
                    progress, header["executor_name"], header["executor_form"], **parts
                )
        except MemoryError:
            raise
        except Exception as error:  # broken archives raise a dozen kinds
            raise DamagedCheckpointError(
                f"The checkpoint {path} is damaged, or is no checkpoint ({error})."
            ) from error
    raise ValueError(
        f"{path} has format version {header['version']}, and this release reads up to {VERSION}. "
        "Upgrade marl-wrappers."
    )


def newest_first(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"step-{'[0-9]' * 12}.npz"), reverse=True)


def newest_whole(paths: list[Path]) -> tuple[Path, Checkpoint]:
    """The first of these that loads. Those before it are reported."""
    for path in paths:
        try:
            return path, load(path)
        except DamagedCheckpointError as error:
            warnings.warn(f"{error} Looking for an older one.", stacklevel=2)
    raise ValueError(
        f"Every checkpoint in {paths[0].parent} is damaged. Put a whole copy there, or remove "
        "them and --resume plays the run again from its start."
    )


def to_resume_from(folder: Path) -> Checkpoint | None:
    """A run's newest whole checkpoint. Damaged ones move aside, so as not to count as newer."""
    paths = newest_first(folder / CHECKPOINTS)
    if not paths:
        return None
    path, checkpoint = newest_whole(paths)
    for damaged in paths[: paths.index(path)]:
        (folder / DAMAGED).mkdir(exist_ok=True)
        damaged.replace(folder / DAMAGED / damaged.name)
    return checkpoint


def locate(path: Path) -> Path:
    """The file that a path stands for: itself, or the newest whole checkpoint in a folder."""
    if path.is_file():
        return path
    paths = newest_first(path / CHECKPOINTS) or newest_first(path)
    if not paths:
        raise ValueError(
            f"There is no checkpoint at {path}. Give --restore a checkpoint, or the folder of one "
            "run, which holds its episodes.csv."
        )
    return newest_whole(paths)[0]

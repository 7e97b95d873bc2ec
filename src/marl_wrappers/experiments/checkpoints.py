"""The checkpoint file, and the folder that keeps the newest few.

A checkpoint is an `.npz` without object arrays. `header` is JSON with the version, the counters
and the names of the other entries, which are `executor/...`, `statistics/...`, `opponent/...` and
`opponent_statistics/...`. An entry whose name a zip file cannot hold is stored under a number,
which the header gives in `renamed`.
"""

import dataclasses
import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any, get_args

import numpy as np

from marl_wrappers.arrays.archives import json_bytes, read_array, write_arrays
from marl_wrappers.experiments.progress import Progress
from marl_wrappers.experiments.settings import Role
from marl_wrappers.experiments.writing import replacing

VERSION = 3
CHECKPOINTS = "checkpoints"
DAMAGED = "damaged"
# The forms in which an executor is stored.
ARRAYS = "arrays"
NEST = "nest"
PICKLED_STATE = "pickled state"
ATTRIBUTES = "attributes"
PICKLED_EXECUTOR = "pickled executor"
PICKLED_FORMS = (PICKLED_STATE, PICKLED_EXECUTOR)
WHOLE_FORMS = (ATTRIBUTES, PICKLED_EXECUTOR)
"""Those of an executor without `state_dict`."""
_PARTS = ("executor", "statistics", "opponent", "opponent_statistics")
# A zip file cuts a name at NUL, turns a backslash into a slash on Windows, and needs valid UTF-8.
_ZIP_NAME = re.compile(r"[^\x00\\\ud800-\udfff]{1,10000}")


class DamagedCheckpointError(ValueError):
    """The file is not as it was written, so an older one may be tried."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    executor_name: str
    executor_form: str
    executor: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]
    settings: dict[str, object] | None
    """Those that made the environment and the executor. The header calls them `origin`."""
    opponent_header: dict[str, Any] | None = None
    """The evaluation opponent's `role`, `name` and `arguments`, and the `form` of its state."""
    opponent: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    opponent_statistics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    specs: dict[str, str] | None = None
    role: Role = "executor"
    """Whose name, form and state the `executor` fields hold."""


def save(checkpoint: Checkpoint, folder: Path, keep: int) -> None:
    """Adds a checkpoint to a run's folder, and only then removes the oldest."""
    arrays: dict[str, np.ndarray] = {
        f"{part}/{key}": value for part in _PARTS for key, value in vars(checkpoint)[part].items()
    }
    renamed = {name: str(n) for n, name in enumerate(arrays) if not _ZIP_NAME.fullmatch(name)}
    stored = {renamed.get(name, name): array for name, array in arrays.items()}
    header = {
        "version": VERSION,
        "progress": checkpoint.progress.model_dump(),
        "executor_name": checkpoint.executor_name,
        "executor_form": checkpoint.executor_form,
        "entries": list(arrays),
        "renamed": renamed,
        "origin": checkpoint.settings,
        "opponent": checkpoint.opponent_header,
        "specs": checkpoint.specs,
        "role": checkpoint.role,
    }
    path = folder / CHECKPOINTS / f"step-{checkpoint.progress.steps:012d}.npz"
    with replacing(path, drafts=folder) as draft:
        write_arrays(draft, {"header": np.array(json_bytes(header))} | stored)
    for old in newest_first(folder / CHECKPOINTS)[keep:]:
        old.unlink()


def load(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            header = json.loads(read_array(archive, "header").item())
            if header["version"] <= VERSION:
                return _build(header, archive)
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


def _build(header: dict[str, Any], archive: zipfile.ZipFile) -> Checkpoint:
    renamed = header.get("renamed", {})
    parts: dict[str, dict[str, np.ndarray]] = {part: {} for part in _PARTS}
    for entry in header["entries"]:
        part, _, key = entry.partition("/")
        parts[part][key] = read_array(archive, renamed.get(entry, entry))
    opponent = header.get("opponent")
    return Checkpoint(
        progress=Progress.model_validate(header["progress"]),
        executor_name=header["executor_name"],
        executor_form=header["executor_form"],
        settings=header.get("origin"),
        opponent_header=opponent and _with_role(opponent),
        specs=header.get("specs"),
        role=_with_role(header)["role"],
        **parts,
    )


def _with_role(header: dict[str, Any]) -> dict[str, Any]:
    """Older files have only executors, and do not say so."""
    role = header.get("role", "executor")
    if role not in get_args(Role):
        raise ValueError(f"it has the unknown role {role!r}")
    return header | {"role": role}


def newest_first(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"step-{'[0-9]' * 12}.npz"), reverse=True)


def newest_whole(paths: list[Path]) -> tuple[Path, Checkpoint, list[DamagedCheckpointError]]:
    """The first of these that loads, and what is wrong with those before it."""
    faults: list[DamagedCheckpointError] = []
    for path in paths:
        try:
            return path, load(path), faults
        except DamagedCheckpointError as error:
            faults.append(error)
    raise ValueError(
        f"{faults[0]} Every checkpoint in {paths[0].parent} is damaged. Put a whole copy there, "
        "or remove them and --resume plays the run again from its start."
    )


def to_resume_from(folder: Path) -> Checkpoint | None:
    """A run's newest whole checkpoint. Damaged ones move aside, so as not to count as newer."""
    paths = newest_first(folder / CHECKPOINTS)
    if not paths:
        return None
    _, checkpoint, faults = newest_whole(paths)
    for damaged, fault in zip(paths, faults, strict=False):
        warnings.warn(f"{fault} The run goes on from an older one.", stacklevel=2)
        (folder / DAMAGED).mkdir(exist_ok=True)
        damaged.replace(folder / DAMAGED / damaged.name)
    return checkpoint


def locate(path: Path, taker: str) -> Path:
    """The file that a path stands for: itself, or the newest checkpoint in a folder."""
    if path.is_file():
        return path
    paths = newest_first(path / CHECKPOINTS) or newest_first(path)
    if not paths:
        raise ValueError(
            f"There is no checkpoint at {path}. Give {taker} a checkpoint, or the folder of one "
            "run, which holds its episodes.csv."
        )
    whole, _, faults = newest_whole(paths)
    if faults:
        raise ValueError(f"{faults[0]} To use an older one, give {taker} the file {whole}.")
    return whole

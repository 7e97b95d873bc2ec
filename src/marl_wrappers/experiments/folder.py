"""An experiment's folder: its name, its lock and its `settings.json`."""

import contextlib
import importlib.metadata
import json
import os
import platform
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

import marl_wrappers
from marl_wrappers.experiments.checkpoints import CHECKPOINTS, DAMAGED
from marl_wrappers.experiments.episodes_file import EPISODES, TENSORBOARD
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.experiments.videos import VIDEOS
from marl_wrappers.experiments.writing import REPLACED, replacing

VERSION = 3
SETTINGS = "settings.json"
_FORMAT = "marl-wrappers run"
_LOCK = ".lock"
_PACKAGES = ("numpy", "pettingzoo", "open_spiel", "gymnasium")


def folder_for(output_dir: Path, run_id: str) -> Path:
    folder = output_dir / run_id
    plain = run_id.isprintable() and run_id.strip(". ") and not set(run_id) & set("/\\")
    if not plain or folder.resolve().parent != output_dir.resolve():
        raise ValueError(
            f"The run id {run_id!r} must name one folder inside {output_dir}, and not be a path "
            "or a link to another place. Use --output-dir to put the run elsewhere."
        )
    return folder


def run_folders(folder: Path, num_runs: int) -> list[Path]:
    return [folder] if num_runs == 1 else [folder / f"run-{index}" for index in range(num_runs)]


def read_record(folder: Path) -> dict[str, Any] | None:
    """A run's `settings.json`, or None if nothing has been written there yet."""
    if not folder.exists() or set(os.listdir(folder)) <= {_LOCK, ".draft.json"}:
        return None
    mend = ""
    try:
        record = json.loads((folder / SETTINGS).read_bytes())
    except json.JSONDecodeError as error:
        record, mend = None, f", or mend that file ({error})"
    except (FileNotFoundError, ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        raise ValueError(
            f"{folder} has files but no readable {SETTINGS} of a run, so it is left alone, even "
            f"with --force. Choose another --run-id{mend}."
        )
    _check_entry(record, "version", int, folder)
    if record["version"] > VERSION:
        raise ValueError(
            f"{folder} has format version {record['version']}, and this release reads up to "
            f"{VERSION}. Upgrade marl-wrappers."
        )
    record.setdefault("versions", {})  # they only serve a warning
    _check_entry(record, "versions", dict, folder)
    _check_entry(record, "settings", dict, folder)
    _check_entry(record["settings"], "num_runs", int, folder)
    return record


def _check_entry(entries: dict[str, object], key: str, kind: type, folder: Path) -> None:
    if not isinstance(entries.get(key), kind):
        raise ValueError(
            f"In {folder / SETTINGS}, {key!r} is missing or is no {kind.__name__}. Put the file "
            "back as the run wrote it, or choose another --run-id."
        )


def write_record(folder: Path, settings: Settings, earlier: dict[str, Any] | None) -> None:
    """Stores the settings, with the versions under which the run began."""
    now = {"marl-wrappers": marl_wrappers.__version__}
    now |= {name: importlib.metadata.version(name) for name in _PACKAGES}
    now["python"] = platform.python_version()
    versions = earlier["versions"] if earlier else now
    if changed := [f"{name} {old}" for name, old in versions.items() if now.get(name, old) != old]:
        warnings.warn(
            f"This run began under {', '.join(changed)}. Other versions may give other rows.",
            stacklevel=2,
        )
    record = {
        "format": _FORMAT,
        "version": VERSION,
        "versions": versions,
        "settings": settings.model_dump(),
    }
    with replacing(folder / SETTINGS) as draft:
        draft.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder for this process. The system lets go when the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"{folder} is in use by another process. Wait for it, or choose another --run-id."
        ) from None
    with held:
        yield


def clear(folder: Path, num_runs: int) -> None:
    """Removes what runs wrote, and leaves any files of the user's beside it."""
    for run in run_folders(folder, num_runs):
        for name in (CHECKPOINTS, DAMAGED, VIDEOS, TENSORBOARD):
            if (run / name).exists():
                shutil.rmtree(run / name)
        for videos in run.glob(f"{VIDEOS}{REPLACED}[0-9]*/"):
            shutil.rmtree(videos)
        for table in (run / EPISODES, *run.glob(f"episodes{REPLACED}[0-9]*.csv")):
            table.unlink(missing_ok=True)
        if run != folder:
            (run / _LOCK).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                run.rmdir()

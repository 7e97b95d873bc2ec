"""What a checkpoint was learned in, and how a run that restores it differs from that."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

from marl_wrappers.experiments import folder
from marl_wrappers.experiments.building import plain_name
from marl_wrappers.experiments.checkpointed_executor import PICKLED_EXECUTOR
from marl_wrappers.experiments.checkpoints import Checkpoint
from marl_wrappers.experiments.settings import Settings

_FLAGS = {"env": "ENV", "env_args": "--env-args", "wrappers": "--wrapper"}


def origin_of(settings: Settings) -> dict[str, Any]:
    """The settings that a checkpoint stores."""
    return settings.model_dump(include={*_FLAGS, "executor_args"})


def warn_of_differences(settings: Settings, checkpoint: Checkpoint, path: Path) -> None:
    earlier = earlier_settings(settings, checkpoint, path)
    if earlier:
        differences = [
            f"{flag} was {getattr(earlier, name)!r}, and is now {getattr(settings, name)!r}"
            for name, flag in _FLAGS.items()
            if _meaning(earlier, name) != _meaning(settings, name)
        ]
        if differences:
            warnings.warn(
                f"The checkpoint {path} comes from another environment: {'; '.join(differences)}. "
                "What was learned there may not fit here. Unless you mean to transfer it, give "
                "the earlier values.",
                stacklevel=1,
            )
    if checkpoint.executor_form == PICKLED_EXECUTOR:
        stored = earlier.executor_args if earlier else {}
        given = settings.executor_args
        dropped = [key for key in given if key not in stored or stored[key] != given[key]]
        if dropped:
            warnings.warn(
                f"The checkpoint {path} holds the whole executor, so --set has no effect on "
                f"{dropped}. Give the executor state_dict() and load_state_dict().",
                stacklevel=1,
            )


def earlier_settings(settings: Settings, checkpoint: Checkpoint, path: Path) -> Settings | None:
    """Not every checkpoint has an origin. The `settings.json` of its run says the same."""
    if checkpoint.origin:
        return Settings.checked({**checkpoint.origin, "seed": settings.seed}, str(path))
    run = path.parent.parent
    for home in (run, run.parent):  # one of several runs lies a level deeper
        with contextlib.suppress(OSError, ValueError):
            if record := folder.read_record(home):
                return Settings.checked(record["settings"], str(home))
    return None


def _meaning(settings: Settings, name: str) -> Any:
    if name == "wrappers":
        return [(plain_name(wrapper), given or {}) for wrapper, given in settings.wrappers]
    return getattr(settings, name)

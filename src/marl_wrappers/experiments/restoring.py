"""What a checkpoint was learned in, and whether it fits the run that takes it."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

from marl_wrappers.core.environment import Environment
from marl_wrappers.experiments import folder
from marl_wrappers.experiments.building import options_for_make, plain_name
from marl_wrappers.experiments.checkpoints import WHOLE_FORMS, Checkpoint
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.experiments.trust import Trust, code_in_settings
from marl_wrappers.factory import make
from marl_wrappers.loops.specs import misfit, specs_as_text

_FLAGS = {"env": "ENV", "env_args": "--env-args", "wrappers": "--wrapper"}


def settings_to_store(settings: Settings) -> dict[str, object]:
    """The part of the settings that a checkpoint stores."""
    return settings.model_dump(include={*_FLAGS, "executor_args"})


def check_fit(
    settings: Settings, env: Environment, checkpoint: Checkpoint, path: Path, trust: Trust
) -> None:
    """Refuses other specs. Another environment with equal specs is a transfer."""
    earlier = earlier_settings(settings, checkpoint, path)
    differences = "; ".join(
        f"{flag} was {getattr(earlier, name)!r}, and is now {getattr(settings, name)!r}"
        for name, flag in _FLAGS.items()
        if earlier and _meaning(earlier, name) != _meaning(settings, name)
    )
    learned = checkpoint.specs
    if learned is None and earlier and differences:  # before version 3, none were stored
        trust.check(code_in_settings(earlier, _FLAGS), path)
        options = options_for_make(earlier.env, earlier.env_args, earlier.wrappers)
        with make(earlier.env, **options) as made:
            learned = specs_as_text(made)
    if learned and (cause := misfit(learned, specs_as_text(env))):
        raise ValueError(
            f"The checkpoint {path} does not fit this environment: {cause}. Give the values that "
            f"it was learned with{': ' if differences else ''}{differences}."
        )
    if differences:
        warnings.warn(
            f"The checkpoint {path} comes from another environment with equal specs: "
            f"{differences}. Unless you mean to transfer it, give the earlier values.",
            stacklevel=1,
        )


def refuse_overruled_arguments(settings: Settings, checkpoint: Checkpoint, path: Path) -> None:
    if checkpoint.executor_form not in WHOLE_FORMS:
        return
    earlier = earlier_settings(settings, checkpoint, path)
    stored = earlier.executor_args if earlier else {}
    given = settings.executor_args
    if overruled := [key for key in given if key not in stored or stored[key] != given[key]]:
        raise ValueError(
            f"The checkpoint {path} holds the whole executor, so --set cannot change {overruled}. "
            f"Give only the earlier values, {stored}. For later runs, give the executor "
            "state_dict() and load_state_dict()."
        )


def earlier_settings(settings: Settings, checkpoint: Checkpoint, path: Path) -> Settings | None:
    """Not every checkpoint has settings. The `settings.json` of its run says the same."""
    if checkpoint.settings:
        return Settings.checked({**checkpoint.settings, "seed": settings.seed}, str(path))
    run = path.parent.parent
    for home in (run, run.parent):  # one of several runs lies a level deeper
        with contextlib.suppress(OSError, ValueError):
            if record := folder.read_record(home):
                return Settings.checked(record["settings"], str(home))
    return None


def wrapper_meanings(settings: Settings) -> list[tuple[str, dict[str, Any]]]:
    """The same for every way to spell the wrappers."""
    return [(plain_name(wrapper), given or {}) for wrapper, given in settings.wrappers]


def _meaning(settings: Settings, name: str) -> object:
    return wrapper_meanings(settings) if name == "wrappers" else getattr(settings, name)

"""`load_run`."""

import os
import re
from pathlib import Path
from typing import Any

from marl_wrappers.core.environment import Environment
from marl_wrappers.experiments import checkpoints, folder
from marl_wrappers.experiments.run import Run
from marl_wrappers.experiments.scheduled_environment import globals_kept
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.experiments.trust import Trust, code_in_settings, code_in_state
from marl_wrappers.factory import closed_on_failure


def load_run(path: str | os.PathLike[str], *, trust: bool = False) -> tuple[Environment, Any]:
    """Makes a run's environment and executor as they were at its newest checkpoint.

    It writes nothing.

    Args:
        path: The folder of one run, which holds its `episodes.csv`, or one of its checkpoints.
        trust: Lets the run import, call and unpickle what its files name, such as your own
            executor. Without it, only our own executors and wrappers and plain ids are loaded.

    Returns:
        The environment, with its wrappers, running statistics and lesson, and the executor.

    Raises:
        ValueError: The run names other code and is not trusted, or its checkpoint is damaged.
    """
    given = Path(path).resolve()
    source = checkpoints.locate(given, "load_run()")
    own = source.parent.parent
    numbered = re.fullmatch(r"run-(\d+)", own.name)
    one_of_several = numbered and not (own / folder.SETTINGS).exists()
    home = own.parent if one_of_several else own
    if not (home / folder.SETTINGS).exists() or not (record := folder.read_record(home)):
        raise ValueError(
            f"{home} has no {folder.SETTINGS}, which says how to make the environment of {source}. "
            "Put the checkpoint back into its run's folder."
        )
    settings = Settings.checked(record["settings"], str(home / folder.SETTINGS))
    checkpoint = checkpoints.load(source)
    trusted = Trust(trust)
    pickled = code_in_state(checkpoint.executor_form, checkpoint.executor)
    # No opponent is made.
    named = code_in_settings(settings, Settings.model_fields.keys() - {"eval_opponent"})
    trusted.check([*named, *pickled], home)
    with globals_kept():
        run = Run(settings, int(numbered[1]) if numbered and one_of_several else 0, own, trusted)
        with closed_on_failure(run):
            return run.as_saved(checkpoint)

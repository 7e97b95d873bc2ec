"""Random legal play, recorded to a file."""

import os
from collections.abc import Mapping
from pathlib import Path

from marl_wrappers.arrays.errors import whole_number
from marl_wrappers.batches.sample_batch import SampleBatch
from marl_wrappers.experiments.building import NamedWrappers
from marl_wrappers.experiments.text_arguments import typed_options_for_make
from marl_wrappers.factory import Recipe
from marl_wrappers.rollouts.worker import RolloutWorker


def collect(
    env: str,
    output: str | os.PathLike[str],
    *,
    steps: int,
    num_envs: int = 1,
    num_workers: int = 0,
    seed: int | None = None,
    env_args: Mapping[str, object] | None = None,
    wrappers: NamedWrappers = (),
) -> SampleBatch:
    """Plays random legal actions, and saves the batch to a file that `SampleBatch.load` reads.

    Args:
        env: An id, as for `make`, or `"module:factory"`.
        output: The path of the file. An existing file is replaced only when the new one is
            complete.
        steps: The number of joint steps or moves, summed over all environments.
        num_envs: The number of environments that play side by side.
        num_workers: The number of processes that step them.
        seed: The same seed gives the same batch, with any `num_workers`.
        env_args: Keywords for `make`.
        wrappers: As for `run_experiment`.

    Returns:
        The batch.
    """
    path = Path(output)
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file, such as {path / 'batch.npz'}.")
    recipe = Recipe.of(env, typed_options_for_make(env, env_args or {}, wrappers))
    with RolloutWorker(
        recipe,
        rollout_fragment_length=whole_number("steps", steps),
        num_envs=num_envs,
        num_workers=num_workers,
        seed=seed,
    ) as worker:
        path.parent.mkdir(parents=True, exist_ok=True)
        batch = worker.sample()
    batch.save(path)
    return batch

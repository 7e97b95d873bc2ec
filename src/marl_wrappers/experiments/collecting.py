"""Random play or that of a trained run, recorded to a dataset or to a file."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from marl_wrappers.arrays.errors import whole_number
from marl_wrappers.batches.columns import by_path, row_bytes
from marl_wrappers.batches.dataset import Dataset, check_fits
from marl_wrappers.batches.sample_batch import SampleBatch
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.infos import checked_keys
from marl_wrappers.core.interrupts import deferring_ctrl_c
from marl_wrappers.experiments.building import NamedWrappers
from marl_wrappers.experiments.experiment import open_run
from marl_wrappers.experiments.learners import WorkerOptions, policies_of
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.experiments.text_arguments import typed_options_for_make
from marl_wrappers.experiments.trust import Code, Trust
from marl_wrappers.factory import Recipe
from marl_wrappers.rollouts.batch_size import BatchSize
from marl_wrappers.rollouts.executor_sampler import ExecutorSampler
from marl_wrappers.rollouts.held_generators import reseeded_for_a_while
from marl_wrappers.rollouts.sampler import Sampler
from marl_wrappers.rollouts.worker import RolloutWorker, sampler_of

_PART_BYTES = 2**26
# A part is sampled in fragments, which show the progress and the real size of the rows.
_FRAGMENT_BYTES = 2**22
_FRAGMENT_STEPS = 2**9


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
    from_run: str | os.PathLike[str] | None = None,
    trust: bool = False,
    on_progress: Callable[[int], object] | None = None,
    on_stored: Callable[[SampleBatch], object] | None = None,
) -> Any:
    """Records random legal play, or that of a trained run, as `marl-wrappers collect` does.

    Args:
        env: An id, as for `make`, or `"module:factory"`.
        output: A name that ends in `.npz` is the file of one batch. An existing file is replaced
            only when the new one is complete. Any other name is the folder of a `Dataset`, to
            which the rows are added. After Ctrl-C or an error, it keeps what was recorded.
        steps: The number of joint steps or moves, summed over all environments.
        num_envs: The number of environments that play side by side.
        num_workers: The number of processes that step them.
        seed: The same seed gives the same rows, with any `num_workers`.
        env_args: Keywords for `make`.
        wrappers: As for `run_experiment`.
        from_run: The folder of one run of `env`, or one of its checkpoints. Its executor or learner
            plays as in an evaluation, with the run's arguments, wrappers and frozen statistics.
        trust: As for `load_run`.
        on_progress: A function that gets the number of steps so far, while a dataset is filled.
        on_stored: A function that gets each batch, once it is on disk.

    Returns:
        The `SampleBatch` for a file, and the `Dataset` for a folder.
    """
    path = Path(output)
    steps = whole_number("steps", steps)
    is_file = path.suffix.lower() == ".npz"
    if is_file and path.is_dir():
        raise ValueError(f"{path} is a folder, but a name with .npz means a file. Choose another.")
    if not is_file and path.is_file():
        raise ValueError(
            f"{path} is a file, but a name without .npz means the folder of a dataset. Add .npz, "
            "or choose another name."
        )
    on_stored = on_stored or _ignore
    dataset = None if is_file else Dataset(path)
    with contextlib.ExitStack() as opened:
        if from_run is None:
            recipe = Recipe.of(env, typed_options_for_make(env, env_args or {}, wrappers))
            worker = RolloutWorker(
                recipe,
                rollout_fragment_length=1,
                num_envs=num_envs,
                num_workers=num_workers,
                seed=seed,
            )
            sampler = sampler_of(opened.enter_context(worker))
        elif env_args or list(wrappers):
            raise ValueError(
                "--from-run takes the arguments and wrappers of that run. Leave out --env-args and "
                "--wrapper."
            )
        else:
            sampler = opened.enter_context(
                _trained(env, from_run, trust, num_envs, num_workers, seed)
            )
        if dataset is not None:
            _fill(dataset, sampler, steps, num_envs, on_progress or _ignore, on_stored)
            return dataset
        sampler.resize(steps)
        path.parent.mkdir(parents=True, exist_ok=True)
        batch = sampler.next_batch()
    batch.save(path)
    on_stored(batch)
    return batch


def _ignore(_: object) -> None:
    pass


def _fill(
    dataset: Dataset,
    sampler: Sampler,
    steps: int,
    length: int,
    on_progress: Callable[[int], object],
    on_stored: Callable[[SampleBatch], object],
) -> None:
    """Appends exactly so many steps. The first fragment has the given `length`."""
    held: list[SampleBatch] = []
    held_bytes = 0
    done = 0

    def append() -> None:
        with deferring_ctrl_c():
            part = SampleBatch.concatenate(held)
            held.clear()
            dataset.append(part)
            on_stored(part)

    try:
        while done < steps:
            sampler.resize(min(length, steps - done))
            fragment = sampler.next_batch()
            if not done:
                check_fits(dataset, fragment)  # now, and not after a whole part has been played
            size = sum(int(row_bytes(leaf).sum()) for leaf in by_path(dict(fragment)).values())
            if size < _FRAGMENT_BYTES and length < _FRAGMENT_STEPS:
                length *= 2
            done += fragment.env_steps
            held_bytes += size
            held.append(fragment)
            on_progress(done)
            if held_bytes >= _PART_BYTES:
                append()
                held_bytes = 0
    finally:
        if held:
            append()


@contextlib.contextmanager
def _trained(
    env_id: str,
    run: str | os.PathLike[str],
    trust: bool,
    num_envs: int,
    num_workers: int,
    seed: int | None,
) -> Iterator[Sampler]:
    """Yields a sampler in which a run's executor or learner plays, and nothing is learned."""
    seed = None if seed is None else whole_number("seed", seed, 0)
    trusted = Trust(trust, frozenset([Code("the environment", env_id)]))
    settings, (env, player) = open_run(run, trusted, "--from-run")
    # With the generators of its checkpoint, it would play the same episodes every time.
    with env, reseeded_for_a_while(player, np.random.SeedSequence(seed)):
        if settings.env != env_id:
            raise ValueError(
                f"The run {run} played {settings.env!r}, not {env_id!r}. Give that as ENV."
            )
        if hasattr(player, "set_phase"):
            player.set_phase("eval")
        if settings.role == "learner":
            with _worker_for(player, settings, env, num_envs, num_workers, seed) as worker:
                yield sampler_of(worker)
            return
        if (num_envs, num_workers) != (1, 0):
            raise ValueError(
                f"The run {run} has an executor, which plays one environment. Leave out --num-envs "
                "and --num-workers. To go faster, let several commands fill one folder."
            )
        env.freeze()
        if seed is not None:
            env.seed(seed)
        sampler = ExecutorSampler(env, player, BatchSize(1), checked_keys(settings.info))
        sampler.roster.env_id = env_id
        yield sampler


@contextlib.contextmanager
def _worker_for(
    learner: object,
    settings: Settings,
    saved: Environment,
    num_envs: int,
    num_workers: int,
    seed: int | None,
) -> Iterator[RolloutWorker]:
    """A worker like that of the learner's run, with the statistics of `saved`."""
    options = WorkerOptions.of(learner)
    keywords = options.for_vector(settings) | options.sampling
    keywords.update(
        rollout_fragment_length=1,
        batch_mode="truncate_episodes",
        count_steps_by="env_steps",
        num_envs=num_envs,
        num_workers=num_workers,
        seed=seed,
        restart=False,  # which would need worker processes
        info_keys=options.info_keys(settings),
    )
    with RolloutWorker(options.recipe(settings), policies_of(learner), **keywords) as worker:
        worker.env.load_state_dict(saved.state_dict())
        worker.env.freeze()
        yield worker

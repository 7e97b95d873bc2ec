"""What a rollout worker adds to bare vector stepping, and what two Ray actors gain."""

import json
from collections.abc import Iterator

import numpy as np

import marl_wrappers as mw
from benchmarks.isolated_ray import local_cluster, run_isolated
from benchmarks.null import NullEnv
from benchmarks.timing import Race, Row, race

SPREAD = "pettingzoo:mpe/simple_spread-v4"


def stand_still(seen: mw.OLT) -> np.ndarray:
    return np.zeros(len(seen.terminal), np.int64)


def _overhead(factory: object, num_envs: int, length: int) -> Race:
    """The bare side has its actions ready, so calling the policy counts as the worker's cost."""
    with (
        mw.make_vector(factory, num_envs) as vector,
        mw.RolloutWorker(factory, stand_still, None, length, num_envs=num_envs, seed=0) as worker,
    ):
        timestep = vector.reset(seed=0)
        actions = {name: np.zeros(r.shape, np.int64) for name, r in timestep.reward.items()}

        def bare() -> int:
            kinds = [vector.step(actions).step_type for _ in range(length // num_envs)]
            return int(np.count_nonzero(kinds))  # as in a batch, FIRST is no step

        return race({"bare": bare, "worker": lambda: worker.sample().env_steps})


def rows() -> Iterator[Row]:
    for work, factory, num_envs, length, limit in (
        ("simple_spread, 1 environment", SPREAD, 1, 200, 1.25),
        ("simple_spread, 8 environments", SPREAD, 8, 200, 1.25),
        ("64 null environments", NullEnv, 64, 2048, 3),
    ):
        result = _overhead(factory, num_envs, length)
        ratio, detail = result.ratio("worker", "bare"), result.microseconds()
        yield Row(
            f"RolloutWorker over bare stepping: {work}", ratio, limit, None, detail, cost=True
        )


def ray_rows() -> Iterator[Row]:
    output = run_isolated("-m", "benchmarks.rollouts")
    result = Race(next(json.loads(line) for line in output.splitlines() if line.startswith('{"')))
    work = "Two Ray actors over one local worker: simple_spread"
    yield Row(work, result.ratio("local", "ray"), 1.6, None, result.microseconds())


def _race_ray() -> Race:
    options = {"rollout_fragment_length": 1000, "num_envs": 8, "seed": 0}

    with (
        local_cluster(num_cpus=2),
        mw.RayRolloutPool(SPREAD, stand_still, num_actors=2, **options) as pool,
        mw.RolloutWorker(SPREAD, stand_still, **options) as worker,
    ):
        sides = {"local": lambda: worker.sample().env_steps, "ray": lambda: pool.sample().env_steps}
        return race(sides, rounds=9, seconds=0.5)


if __name__ == "__main__":
    print(json.dumps(_race_ray().rounds), flush=True)

"""What a rollout worker adds to bare vector stepping, and what two Ray actors gain."""

import json
import time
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


class Remembering(mw.Policy):
    """Stands still with 64 floats of memory, and adds up the time of its own calls."""

    seconds = 0.0

    def initial_memory(self) -> np.ndarray:
        return np.zeros(64, np.float32)

    def act(self, seen: mw.OLT, context: mw.PolicyContext) -> mw.Decision:
        started = time.perf_counter()
        decision = mw.Decision(stand_still(seen), context.memory)
        self.seconds += time.perf_counter() - started
        return decision


def league_options(policy: mw.Policy) -> dict:
    """Every seat draws one of 20 policies, so that each of them acts on every step."""
    agents = NullEnv().possible_agents
    return {
        "policies": {f"policy_{number}": policy for number in range(20)},
        "matchmaker": lambda _, rng, names: dict(
            zip(agents, rng.choice(names, len(agents)), strict=True)
        ),
    }


def _league() -> Row:
    options = {"rollout_fragment_length": 2048, "num_envs": 64, "seed": 0}
    policy = Remembering()
    with (
        mw.RolloutWorker(NullEnv, stand_still, **options) as plain,
        mw.RolloutWorker(NullEnv, **league_options(policy), **options) as league,
    ):
        steps = []

        def play_league() -> int:
            steps.append(league.sample().env_steps)
            return steps[-1]

        result = race({"plain": lambda: plain.sample().env_steps, "league": play_league})
    own = policy.seconds / sum(steps)
    result = Race({**result.rounds, "league": [each - own for each in result.rounds["league"]]})
    work = "20 policies with memory and a matchmaker, less their calls, over one plain: 64 null"
    return Row(work, result.ratio("league", "plain"), 2, None, result.microseconds(), cost=True)


def _info_key() -> Row:
    options = {"rollout_fragment_length": 2048, "num_envs": 64, "seed": 0, "scores": True}
    with (
        mw.RolloutWorker(NullEnv, stand_still, **options) as plain,
        mw.RolloutWorker(NullEnv, stand_still, info_keys=["score"], **options) as keyed,
    ):
        sides = {"none": lambda: plain.sample().env_steps, "one": lambda: keyed.sample().env_steps}
        result = race(sides)
    work = "One info key over none: 64 null environments in a RolloutWorker"
    return Row(work, result.ratio("one", "none"), 1.15, None, result.microseconds(), cost=True)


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
    yield _league()
    yield _info_key()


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

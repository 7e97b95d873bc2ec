"""A Ray actor beside a local worker. test_ray.py runs it, cut off from the network."""

import marl_wrappers as mw
from benchmarks.isolated_ray import local_cluster
from tests.simulators.playing import assert_close

IDS = ["pgx:kuhn_poker", "jaxmarl:switch_riddle", "vmas:balance"]
OPTIONS = {"rollout_fragment_length": 60, "num_envs": 4, "seed": 3}

if __name__ == "__main__":
    with local_cluster(num_cpus=1):
        for env_id in IDS:
            with (
                mw.RayRolloutPool(env_id, num_actors=1, **OPTIONS) as pool,
                mw.RolloutWorker(env_id, **OPTIONS) as worker,
            ):
                assert_close(dict(pool.sample()), dict(worker.sample()), 0)
            print(env_id, "is equal")

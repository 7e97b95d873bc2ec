"""What a worker holds while it records."""

import tracemalloc

import numpy as np

import marl_wrappers as mw
from tests.rollouts.games import Clock, always


def peak_and_batch(**options):
    with mw.RolloutWorker(Clock, agents=200, with_state="observations", **options) as worker:
        tracemalloc.start()
        try:
            batch = worker.sample()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    return peak, sum(column.nbytes for rows in batch.values() for column in rows.values())


def test_a_global_state_is_held_once_for_each_step():
    peak, batch = peak_and_batch(policies=always(0), rollout_fragment_length=30)
    assert peak < 1.2 * batch


def test_whole_episodes_are_the_same_rows_while_many_others_stay_open():
    def vector_of_clocks():
        lengths = iter(range(3, 43))
        return lambda: Clock(agents=2, length=next(lengths))

    def with_time(seen):
        return seen.observation[:, 0].astype(int) % 5, {
            "time": seen.observation[:, 0],
            "no": {"x": None},
        }

    with mw.RolloutWorker(
        vector_of_clocks(), with_time, None, 5, "complete_episodes", num_envs=40
    ) as worker:
        batches = [worker.sample() for _ in range(90)]
    for batch in batches:
        rows = batch["default"]
        lengths = {each.episode_id: each.length for each in batch.finished_episodes}
        assert batch.env_steps == sum(lengths.values())
        for life in batch.trajectories():
            time = np.arange(lengths[life["episode_id"][0]])
            assert life["t"].tolist() == life["time"].tolist() == time.tolist()
            assert life["action"].tolist() == (time % 5).tolist()
        np.testing.assert_allclose(rows["reward"], rows["next_t"] + rows["action"] / 10, rtol=1e-6)

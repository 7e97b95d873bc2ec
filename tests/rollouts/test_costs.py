"""What a worker holds while it records."""

import tracemalloc

import numpy as np
from gymnasium import spaces

import marl_wrappers as mw
from tests.rollouts.games import Clock, always


def peak_and_batch(game, **options):
    with mw.RolloutWorker(game, **options) as worker:
        tracemalloc.start()
        try:
            batch = worker.sample()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    return peak, sum(column.nbytes for rows in batch.values() for column in rows.values())


def test_a_global_state_is_held_once_for_each_step():
    peak, batch = peak_and_batch(
        Clock, policies=always(0), rollout_fragment_length=30, agents=200, with_state="observations"
    )
    assert peak < 1.2 * batch


def test_no_state_is_kept_of_an_episode_without_a_recorded_policy():
    def rarely(episode_id, rng, names):
        return {"agent": "mine" if episode_id % 20 == 19 else "other"}

    class Mapped(Clock):
        def state_space(self):
            return spaces.Box(0, 1, (50_000,))

        def state(self):
            return np.zeros(50_000, np.float32)

    peak, batch = peak_and_batch(
        Mapped,
        policies={"mine": None, "other": None},
        rollout_fragment_length=40,
        count_steps_by="agent_steps",
        matchmaker=rarely,
        record=["mine"],
        with_state=True,
    )
    assert peak < 1.3 * batch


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

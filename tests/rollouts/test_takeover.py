"""A worker plays on from wherever the user has moved its environment."""

import numpy as np
import pytest

import marl_wrappers as mw
from tests.rollouts.counting import Counting, assert_counts_each_life
from tests.rollouts.games import TIC_TAC_TOE, Clock, first_legal
from tests.support.playing import play
from tests.support.scripted import FORMS


class SavedClock(Clock):
    def snapshot(self):
        return self.time

    def restore(self, snapshot, seed):
        self.time = snapshot


@pytest.mark.parametrize("num_workers", [0, 1])
def test_play_goes_on_from_a_restored_position(num_workers):
    options = {"agents": 1, "length": 5, "num_workers": num_workers}
    with mw.RolloutWorker(SavedClock, Counting(), None, 2, **options) as worker:
        batches = [worker.sample()]
        snapshot = worker.env.snapshot()
        batches.append(worker.sample())
        worker.env.restore(snapshot)
        batches += [worker.sample(), worker.sample()]
    batch = mw.SampleBatch.concatenate(batches)
    rows = batch["default"]
    assert rows["observation"][:, 0].tolist() == [0, 1, 2, 3, 2, 3, 4, 0]
    assert rows["reward"].tolist() == [1, 2, 3, 4, 3, 4, 5, 1]
    assert rows["episode_id"].tolist() == [0, 0, 0, 0, 1, 1, 1, 2]
    assert rows["t"].tolist() == [0, 1, 2, 3, 0, 1, 2, 0]
    assert rows["memory"]["count"].tolist() == [5, 6, 7, 8, 5, 6, 7, 5]
    summaries = [(each.length, each.returns["agent_0"]) for each in batch.finished_episodes]
    assert summaries == [(4, 10), (3, 12)]


def test_an_opening_that_was_stepped_by_hand_is_played_out():
    with mw.RolloutWorker(TIC_TAC_TOE, first_legal, None, 1, "complete_episodes") as worker:
        worker.env.reset()
        for square in (4, 8, 1):
            worker.env.step([square])
        batch = worker.sample()
    rows = batch["default"]
    assert rows["action"][np.argsort(rows["t"])].tolist() == [0, 2, 3, 5, 6]
    assert batch.finished_episodes[0][1:3] == (5, {"player_0": -1, "player_1": 1})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("steps", [1, 4, 7, 12])
@pytest.mark.parametrize("league", [False, True])
@pytest.mark.sweep_except(lambda steps: steps == 7)
def test_the_new_episodes_hold_what_plain_steps_give(form, steps, league):
    def matchmaker(episode_id, rng, names):
        return {"red": "default", "blue": "default"}

    options = {"num_envs": 6, "matchmaker": matchmaker if league else None}
    with mw.RolloutWorker(FORMS[form], Counting(), None, 50, **options) as worker:
        env = worker.env
        *_, (timestep, _) = play(env, steps, seed=steps)
        snapshot = env.snapshot()
        going = ~timestep.last()
        started = going.copy()
        returns = np.zeros(6)
        while going.any():
            seen = timestep.observation
            if form == "parallel":
                timestep = env.step({name: first_legal(each) for name, each in seen.items()})
                returns += going * sum(each.sum(1) for each in timestep.reward.values())
            else:
                timestep = env.step(first_legal(seen))
                returns += going * timestep.reward
            going &= ~timestep.last()
        env.restore(snapshot)
        batch = mw.SampleBatch.concatenate(worker.sample() for _ in range(5))
    assert_counts_each_life(batch)
    assert batch.env_steps == 250
    rows = batch["default"]
    assert set(rows["episode_id"][rows["episode_id"] < 6]) <= set(np.flatnonzero(started))
    taken_over = [each for each in batch.finished_episodes if each.episode_id < 6]
    assert {each.episode_id for each in taken_over} == set(rows["episode_id"]) & set(range(6))
    for each in taken_over:
        own = rows["episode_id"] == each.episode_id
        assert np.unique(rows["t"][own]).tolist() == list(range(each.length))
        assert sum(each.returns.values()) == returns[each.episode_id]


def test_a_position_outlasts_a_matchmaker_that_fails():
    answers = iter([None])

    def matchmaker(episode_id, rng, names):
        return next(answers, {"agent": "default"})

    with mw.RolloutWorker(Clock, None, None, 1, agents=1, matchmaker=matchmaker) as worker:
        list(play(worker.env, 3))
        with pytest.raises(TypeError, match="matchmaker"):
            worker.sample()
        assert worker.sample()["default"]["observation"].tolist() == [[3, 0]]


def test_what_an_evaluation_leaves_is_not_played_on():
    with mw.RolloutWorker(Clock, None, None, 1, agents=1) as worker:
        mw.evaluate(worker.env, episodes=1)
        assert not worker.env.env_done().any()
        assert worker.sample()["default"]["observation"].tolist() == [[0, 0]]

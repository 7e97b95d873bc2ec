import json
import os
from pathlib import Path

import numpy as np
import pytest

import marl_wrappers as mw
from tests.rollouts.games import SPREAD, TIC_TAC_TOE, Clock, Nested, always

STORED = Path(__file__).with_name("batch_v1.npz")


def sample(game, length, count=1, **options):
    with mw.RolloutWorker(game, rollout_fragment_length=length, seed=0, **options) as worker:
        batches = [worker.sample() for _ in range(count)]
    return batches[0] if count == 1 else batches


def one_agent(length, count=1, **options):
    """Rewards 1, 2, 3 in each episode."""
    return sample(lambda: Clock(1, 3, **options), length, count, policies=always(0))


def test_returns_stop_at_termination_and_bootstrap_elsewhere():
    assert one_agent(3).returns(0.5).tolist() == [2.75, 3.5, 3]
    assert one_agent(3).returns(0.5, [np.nan, np.nan, -np.inf]).tolist() == [2.75, 3.5, 3]
    assert one_agent(3, truncate=True).returns(0.5, 8).tolist() == [3.75, 5.5, 7]
    assert one_agent(5).returns(0.5, 8).tolist() == [2.75, 3.5, 3, 4, 6]
    with pytest.raises(ValueError, match="1 trajectories are truncated or go on"):
        one_agent(5).returns(0.5)


def test_fragments_join_in_any_order_but_a_gap_is_not_bridged():
    first, second, third = one_agent(1, 3)
    assert mw.SampleBatch.concatenate([third, first, second]).returns(1).tolist() == [3, 6, 5]
    assert mw.SampleBatch.concatenate([first, third]).returns(1, 100).tolist() == [101, 3]
    with pytest.raises(ValueError, match="worker_index"):
        mw.SampleBatch.concatenate([first, first]).returns(1, 0)


@pytest.mark.parametrize(("game", "options"), [(TIC_TAC_TOE, {}), (SPREAD, {"max_cycles": 6})])
def test_gae_is_the_weighted_mean_of_n_step_returns(game, options):
    batch, gamma, lam = sample(game, 50, num_envs=3, **options), 0.9, 0.7
    rows = batch["default"]
    value, next_value = (
        np.sin(rows[name].reshape(batch.agent_steps, -1) @ np.arange(rows[name][0].size))
        for name in ("observation", "next_observation")
    )
    expected = []
    for row in range(batch.agent_steps):
        own = [rows[name] == rows[name][row] for name in ("episode_id", "agent_index")]
        later = np.flatnonzero(own[0] & own[1] & (rows["t"] >= rows["t"][row]))
        n = np.arange(len(later))
        ahead = gamma ** (n + 1) * rows["discount"][later] * next_value[later]
        weights = (1 - lam) * lam**n
        weights[-1] = lam ** n[-1]
        expected.append(weights @ (np.cumsum(gamma**n * rows["reward"][later]) + ahead))
    advantages, targets = batch.gae(value[:, None], next_value, gamma, lam)
    np.testing.assert_allclose(targets, expected, atol=1e-5)
    np.testing.assert_allclose(advantages, expected - value, atol=1e-5)


def test_minibatches_shuffle_whole_rows():
    batch = sample(Nested, 6)
    batch["default"]["row"] = np.arange(10)
    parts = list(batch.minibatches(4, seed=0))
    order = np.concatenate([part["row"] for part in parts]).tolist()
    assert [len(part["t"]) for part in parts] == [4, 4, 2]
    assert order != sorted(order) == list(range(10))
    assert order[:4] == next(batch.minibatches(4, seed=0))["row"].tolist()
    for part in parts:
        assert (part["observation"]["pair"][0] == batch["default"]["t"][part["row"]]).all()


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda b: b["reward"], KeyError, r"batch\[policy\]\[name\]"),
        (lambda b: b.gae([1, 2], 0), ValueError, "each of the 3 rows"),
        (lambda b: b.returns(1.5), ValueError, "gamma"),
        (lambda b: b.minibatches(0), ValueError, "size"),
        (lambda b: b.concatenate(b), TypeError, "list of batches"),
        (lambda b: b.concatenate([b, sample(TIC_TAC_TOE, 1)]), ValueError, "'observation'"),
        (lambda b: mw.SampleBatch({"p": {"x": [1], "y": [1, 2]}}, 1), ValueError, "one length"),
        (
            lambda b: mw.SampleBatch(dict.fromkeys("pq", b["default"]), 3).returns(1),
            ValueError,
            "policy=",
        ),
    ],
)
def test_misuse_is_clear(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(one_agent(3))


@pytest.mark.parametrize("game", [Nested, "openspiel:tarok", "pettingzoo:mpe/simple_tag-v4"])
def test_a_saved_batch_comes_back_without_pickle(game, tmp_path):
    batch, path = sample(game, 5), tmp_path / "new" / "no suffix"
    next(iter(batch.values()))["a/b"] = {7: next(iter(batch.values()))["reward"] * np.nan}
    batch.save(path)
    loaded = mw.SampleBatch.load(path)
    assert loaded == batch
    assert repr(dict(loaded)) == repr(dict(batch))  # dtypes and order too
    with np.load(path, allow_pickle=False) as arrays:
        assert not any(array.dtype.hasobject for array in arrays.values())


def test_version_1_opens():
    batch = mw.SampleBatch.load(STORED)
    assert (batch.env_steps, batch.agent_steps, list(batch)) == (3, 5, ["a", "b"])
    rows = batch["b"]
    assert rows["next_observation"]["say"].tolist() == [Nested.TEXT * n for n in (1, 2, 3)]
    assert rows["observation"]["pair"][0].tolist() == rows["t"].tolist() == [0, 1, 2]
    assert rows["action"][1]["aim"].dtype == np.float32
    assert rows["discount"].tolist() == [1, 1, 0]
    assert batch.returns(1, policy="b")[0] == rows["action"][0].sum() > 0


def test_damage_is_a_clear_error_or_changes_nothing(tmp_path):
    batch, path = one_agent(3), tmp_path / "batch.npz"
    batch.save(path)
    whole = path.read_bytes()
    for place in range(0, len(whole), 23):
        path.write_bytes(whole[:place])
        with pytest.raises(ValueError, match="cut off"):
            mw.SampleBatch.load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            assert mw.SampleBatch.load(path) == batch
        except ValueError as error:
            assert "Cannot load" in str(error)


def test_foreign_and_newer_files(tmp_path):
    path = tmp_path / "batch.npz"
    np.savez(path, weights=np.ones(3))
    with pytest.raises(ValueError, match="something else"):
        mw.SampleBatch.load(path)
    header = json.dumps({"format": "marl_wrappers.SampleBatch", "version": 4})
    np.savez(path, header=np.frombuffer(header.encode(), np.uint8))
    with pytest.raises(ValueError, match=r"version 4.*Upgrade"):
        mw.SampleBatch.load(path)
    np.save(tmp_path / "one.npy", np.ones(3))
    with pytest.raises(ValueError, match=r"no \.npz file"):
        mw.SampleBatch.load(tmp_path / "one.npy")
    with pytest.raises(FileNotFoundError):
        mw.SampleBatch.load(tmp_path / "absent.npz")


def test_a_failed_save_leaves_the_older_file(tmp_path, monkeypatch):
    old, new, path = one_agent(3), one_agent(2), tmp_path / "batch.npz"
    old.save(path)

    def full(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        new.save(path)
    new["default"]["info"] = np.array([{}, None])
    with pytest.raises(ValueError, match=r"batch\['default'\]\['info'\] without pickle"):
        new.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert mw.SampleBatch.load(path) == old


def test_workers_with_one_index_are_kept_apart():
    """Their observations are equal, so only the actions show which game a row is from."""
    ones, twos = (sample(lambda: Clock(1, 4), 2, 2, policies=always(n)) for n in (1, 2))
    join = mw.SampleBatch.concatenate

    def actions(batch):
        return [life["action"].tolist() for life in batch.trajectories()]

    assert actions(join([ones[0], twos[1]])) == [[1, 1], [2, 2]]
    for whole in (join(ones + twos), join([join([ones[0], twos[1]]), join([twos[0], ones[1]])])):
        assert actions(whole) == [[1] * 4, [2] * 4]
        ids = whole.episodes()["episode_id"][:, 0, 0].tolist()
        returns = {each.episode_id: each.returns["agent_0"] for each in whole.finished_episodes}
        assert [returns[each] for each in ids] == pytest.approx([10.4, 10.8])
    assert twos[1]["default"]["episode_id"].tolist() == [0, 0]
    assert twos[1].finished_episodes[0].episode_id == 0


def test_loaded_batches_of_different_games_are_not_joined(tmp_path):
    def stored(batch):
        batch.save(tmp_path / "batch.npz")
        return mw.SampleBatch.load(tmp_path / "batch.npz")

    first, second = map(stored, sample(SPREAD, 5, 2))
    with mw.RolloutWorker(SPREAD, rollout_fragment_length=5, seed=1) as worker:
        other = [stored(worker.sample()) for _ in range(2)][1]
    assert len(mw.SampleBatch.concatenate([second, first]).trajectories()) == 3
    with pytest.raises(ValueError, match="add another number to the column 'episode_id'"):
        mw.SampleBatch.concatenate([first, other])
    other["default"]["episode_id"] += 1000
    assert len(mw.SampleBatch.concatenate([first, other]).trajectories()) == 6

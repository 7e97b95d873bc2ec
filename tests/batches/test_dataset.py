"""A dataset gives back what was appended, to us and to other tools."""

import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import marl_wrappers as mw
from marl_wrappers.batches import parquet, shuffling
from tests.batches.test_described import METADATA, about, rare_spaces, sample
from tests.experiments.games import Counting
from tests.experiments.test_stored_files import ODD_NAMES
from tests.rollouts.games import TIC_TAC_TOE, Clock, Nested, always
from tests.support.scripted import ScriptedParallel

STORED = Path(__file__).with_name("dataset_v1")
TEXTS = ["", "\0", "a\0", "\r\n", "\U0001f600", "\ud83d\ude00", "\udfff", "\uffffd800", "é" * 2**20]


def filled(folder, *batches):
    data = mw.Dataset(folder)
    for batch in batches:
        data.append(batch)
    return data


def numbered(start, stop, policy="p", **columns):
    return mw.SampleBatch({policy: {"n": np.arange(start, stop), **columns}}, stop - start)


def streamed(data, name="n", size=7, **options):
    return np.concatenate([rows[name] for rows in data.minibatches(size, **options)]).tolist()


def sql(query, folder):
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as database:
        return database.execute(query, [f"{folder}/*.parquet"]).fetchall()


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 5)
    monkeypatch.setattr(shuffling, "_POOL_ROWS", 100)


@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize(
    ("game", "options"),
    [
        (Nested, {}),
        (rare_spaces, {}),
        ("openspiel:kuhn_poker", {"observation_type": "string", "policies": Counting()}),
        ("pettingzoo:mpe/simple_tag-v4", {"with_state": True, "max_cycles": 3}),
        ("gymnasium:FrozenLake-v1", {"info_keys": ["prob"]}),
    ],
)
def test_batches_come_back_as_they_were(game, options, tmp_path):
    batches = [sample(game, length, **options) for length in (12, 1, 9)]
    batches[0].metadata.update(METADATA)
    filled(tmp_path, *batches)
    loaded = list(mw.Dataset(tmp_path).batches())
    assert loaded == batches
    for ours, theirs in zip(loaded, batches, strict=True):
        assert about(ours) == about(theirs)
        assert repr(dict(ours)) == repr(dict(theirs))  # dtypes and order too


def test_every_column_that_a_batch_saves_comes_back(tmp_path):
    kinds = ["?", "i1", ">i4", "u8", "f2", "g", "c8", "M8[s]", "m8[ms]", "U3", "S2", "i2,f4"]
    columns = {kind: np.arange(6).reshape(3, 2).astype(kind) for kind in kinds}
    columns |= {f"{kind} alone": column[:, 1] for kind, column in columns.items()}
    columns |= {name: np.arange(3) + n for n, name in enumerate([*ODD_NAMES, "", "a.b", 7, "7"])}
    columns |= {"a": {"b": np.ones(3), 1: (), "1": {"": np.zeros((3, 0))}}, "nothing": {}}
    columns |= {"odd": np.array([np.nan, -np.inf, -0.0]), "large": np.full(3, 2**64 - 1, "u8")}
    columns |= {"episode_id": np.array([-1, 0, 5], np.int32), "list": [[1], [2], [3]]}
    batch = mw.SampleBatch({"p": columns}, 0)
    data = filled(tmp_path, batch, batch)
    assert [repr(dict(each)) for each in data.batches()] == [repr(dict(batch))] * 2
    assert sorted(streamed(data, "a.b", columns=["a.b"])) == sorted([*columns["a.b"]] * 2)
    frame = pd.read_parquet(tmp_path / "p")
    assert len(frame) == len(sql("from read_parquet(?)", tmp_path / "p")) == 6


def test_any_text_comes_back_and_ordinary_text_is_plain_for_other_tools(tmp_path):
    texts = np.array(TEXTS, object)
    batch = numbered(0, len(texts), said=texts, pairs={"both": np.stack([texts, texts[::-1]], 1)})
    data = filled(tmp_path, batch)
    assert list(data.batches()) == [batch]
    assert streamed(data, "said") == texts[streamed(data)].tolist()
    plain = [*TEXTS[:5], "\uffffd83d\uffffde00", "\uffffdfff", "\uffffffffd800", TEXTS[-1]]
    assert pd.read_parquet(tmp_path / "p")["said"].tolist() == plain
    assert [said for (said,) in sql("select said from read_parquet(?)", tmp_path / "p")] == plain


def test_pandas_and_duckdb_see_columns_of_numbers(tmp_path):
    with mw.RolloutWorker(TIC_TAC_TOE, rollout_fragment_length=20, seed=0) as worker:
        batches = [worker.sample() for _ in range(3)]
    filled(tmp_path / "board", *batches)
    filled(tmp_path / "nested", nested := sample(Nested))
    rows = mw.SampleBatch.concatenate(batches)["default"]
    frame = pd.read_parquet(tmp_path / "board/default")
    assert list(frame) == list(rows)
    for name, column in rows.items():
        found = np.stack(frame[name].to_numpy()).reshape(column.shape)
        np.testing.assert_array_equal(found, column, strict=True)
    query = "select observation, legal_actions[5], reward from read_parquet(?)"
    expected = rows["observation"].reshape(60, -1), rows["legal_actions"][:, 4], rows["reward"]
    found = sql(query, tmp_path / "board/default")
    assert found == list(zip(*(each.tolist() for each in expected), strict=True))
    aims = nested["default"]["action"][1]["aim"].tolist()
    found = sql('select action."1".aim from read_parquet(?)', tmp_path / "nested/default")
    assert [aim for (aim,) in found] == aims
    actions = pd.read_parquet(tmp_path / "nested/default")["action"]
    assert [action["1"]["aim"].tolist() for action in actions] == aims


@pytest.mark.usefixtures("small_groups")
def test_minibatches_give_every_row_once_and_mix_the_parts(tmp_path):
    parts = [numbered(n, n + 30, twice=2 * np.arange(n, n + 30)) for n in range(0, 600, 30)]
    data = filled(tmp_path, *parts)
    minibatches = list(data.minibatches(32))
    assert [len(rows["n"]) for rows in minibatches] == [32] * 18 + [24]
    for rows in minibatches:
        assert (rows["twice"] == 2 * rows["n"]).all()
        assert len(set(rows["n"] // 30)) >= 5
        rows["twice"][:] = 0  # they are the caller's own
    order = streamed(data, size=32, columns=["n"])
    assert order == np.concatenate([rows["n"] for rows in minibatches]).tolist()
    assert sorted(order) == list(range(600))
    assert order != streamed(data, size=32, seed=1)
    assert list(next(data.minibatches(10**9, columns=["twice"]))) == ["twice"]


def test_a_part_of_many_uneven_row_groups_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 200)
    rng = np.random.default_rng(0)
    texts = np.array(["x" * n for n in rng.choice([0, 1, 300], 300, p=[0.5, 0.4, 0.1])], object)
    flags = rng.random((300, 3)) < 0.5
    batch = numbered(0, 300, text=texts, flag=flags[:, 0], nested={"flags": flags})
    assert list(filled(tmp_path, batch).batches()) == [batch]


@pytest.mark.usefixtures("small_groups")
def test_a_large_part_is_spread_among_many_small_ones(tmp_path):
    data = filled(tmp_path, numbered(0, 500), *(numbered(n, n + 5) for n in range(500, 700, 5)))
    places = [np.flatnonzero(np.array(streamed(data, seed=seed)) >= 500) for seed in range(3)]
    assert np.mean(places) == pytest.approx(350, abs=70)


def test_streaming_holds_a_pool_and_not_the_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffling, "_POOL_BYTES", 2**21)
    texts = np.array(["x" * 10_000] * 100, object)
    data = filled(tmp_path, *(numbered(0, 100, text=texts) for _ in range(20)))  # 20 MB
    tracemalloc.start()
    count = sum(len(rows["text"]) for rows in data.minibatches(10))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000
    assert peak < 6e6


def test_only_the_named_columns_are_read(tmp_path):
    noise = np.random.default_rng(0).random((50, 100))
    data = filled(tmp_path, numbered(0, 50, noise=noise))
    (path,) = tmp_path.glob("p/*")
    whole = path.read_bytes()
    path.write_bytes(whole[:10_000] + bytes(100) + whole[10_100:])
    assert sorted(streamed(data, columns=["n"])) == list(range(50))
    with pytest.raises(ValueError, match="checksum"):
        streamed(data)


@pytest.mark.parametrize("saved_first", [False, True])
def test_the_episodes_of_different_workers_stay_apart(saved_first, tmp_path):
    """Their ids and observations are equal, so only the actions show which game a row is from."""
    batches = []
    for action in (1, 2):
        with mw.RolloutWorker(lambda: Clock(1, 4), always(action), None, 2) as worker:
            batches += [worker.sample(), worker.sample()]
    batches = [batches[n] for n in (0, 3, 1, 2)]
    if saved_first:  # so nothing shows which continues which
        for number, batch in enumerate(batches):
            batch.save(tmp_path / "batch.npz")
            batches[number] = mw.SampleBatch.load(tmp_path / "batch.npz")
    data = filled(tmp_path / "data", *batches)
    assert list(data.batches()) == batches
    expected = [[1, 1]] * 2 + [[2, 2]] * 2 if saved_first else [[1] * 4, [2] * 4]
    whole = mw.SampleBatch.concatenate(data.batches())
    assert sorted(life["action"].tolist() for life in whole.trajectories()) == expected
    frame = pd.read_parquet(tmp_path / "data/default")
    assert sorted(frame.groupby("episode_id")["action"].agg(list)) == expected
    ids = whole["default"]["episode_id"].tolist()
    assert frame["episode_id"].tolist() == ids
    assert sorted(streamed(data, "episode_id")) == sorted(ids)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (Clock, lambda: Clock(2), "another game.*agents"),
        (Clock, Nested, "another game"),
        ("openspiel:matrix_pd", "openspiel:matrix_sh", "has the id 'openspiel:matrix_sh'"),
    ],
)
def test_another_game_is_refused(first, second, cause, tmp_path):
    data = filled(tmp_path / "data", batch := sample(first))
    sample(second).save(tmp_path / "other.npz")
    with pytest.raises(ValueError, match=cause):
        data.append(mw.SampleBatch.load(tmp_path / "other.npz"))
    assert list(data.batches()) == [batch]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, r"batch\['p'\]\['x'\] is missing, and in the dataset it is float64"),
        ({"x": np.ones(2, np.float32)}, "is float32"),
        ({"x": np.ones((2, 3))}, r"of the shape \(3,\)"),
        ({"x": np.ones(2), "y": np.ones(2)}, "in the dataset it is missing"),
        ({"x": np.array([{}, 1])}, "without pickle"),
        ({"x": np.ma.ones(2)}, "masked"),
        ({"x": np.ones(3)}, "one length"),
    ],
)
def test_unfit_columns_are_refused(columns, message, tmp_path):
    data = filled(tmp_path, first := numbered(0, 2, x=np.ones(2)))
    second = numbered(2, 4)
    second["p"].update(columns)
    with pytest.raises(ValueError, match=message):
        data.append(second)
    assert list(data.batches()) == [first]


def test_a_policy_may_come_late_or_have_no_rows(tmp_path):
    batches = [numbered(0, 0), numbered(0, 2, "q"), numbered(2, 4, x=np.ones(2)), numbered(0, 0)]
    data = filled(tmp_path, *batches[:2])
    assert not list(data.minibatches(1, "p"))
    filled(tmp_path, *batches[2:], empty := mw.SampleBatch({}, 3))
    assert list(data.batches()) == [*batches, empty]
    assert streamed(data, "x", policy="p") == [1, 1]


def test_a_name_never_becomes_a_path(tmp_path):
    names = ["Plain v1.2", "plain V1.2", "../up", str(tmp_path / "absolute"), "..", ".", "", "a=b"]
    names += ["_records", "_catalog.npz", "a/b", "a-b", "long" * 99, *ODD_NAMES]
    columns = {name: {"n": np.array([number])} for number, name in enumerate(names)}
    data = filled(tmp_path / "in/data", batch := mw.SampleBatch(columns, 1))
    assert list(data.batches()) == [batch]
    assert streamed(data, policy="../up") == [2]
    files = list(tmp_path.rglob("*.parquet"))
    assert {path.parent.parent for path in files} == {data.path}
    assert len({path.parent.name.casefold() for path in files}) == len(columns)
    for folder, number in {"Plain v1.2": 0, "up~2": 2, "a-b": 11}.items():
        assert pd.read_parquet(data.path / folder)["n"].tolist() == [number]


def test_odd_agents_need_agents_as_text(tmp_path):
    batch = sample(ScriptedParallel, 3, lives={frozenset([1]): (0, 2, False)})
    data = mw.Dataset(tmp_path)
    with pytest.raises(ValueError, match="agents_as_text=True"):
        data.append(batch)
    for _ in range(2):
        data.append(batch, agents_as_text=True)
    assert [each.possible_agents for each in data.batches()] == [["frozenset({1})"]] * 2


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda data: data.minibatches(0, "p"), "size must be"),
        (lambda data: data.minibatches(1), r"\['p', 'other'\]. Name one with policy="),
        (lambda data: data.minibatches(1, "othr"), "Did you mean 'other'"),
        (lambda data: data.minibatches(1, "p", columns=["nn"]), "Did you mean 'n'"),
        (lambda data: data.minibatches(1, "p", columns="n"), r"such as \['n'\]"),
        (lambda data: data.minibatches(1, "p", columns=[]), "at least one"),
        (lambda data: mw.Dataset(data.path / "typo").minibatches(1), "no rows in"),
        (lambda data: mw.Dataset(data.path / "p").batches(), "folder of a whole dataset"),
        (lambda data: mw.Dataset(data.path / "_catalog.npz"), "is a file"),
    ],
)
def test_misuse_is_clear_at_once(misuse, message, tmp_path):
    data = filled(tmp_path, numbered(0, 2), numbered(0, 2, "other"))
    with pytest.raises(ValueError, match=message):
        misuse(data)
    assert not (tmp_path / "typo").exists()


def test_a_minibatch_keeps_the_rule_on_sizes(tmp_path, monkeypatch):
    data = filled(tmp_path, numbered(0, 100, wide=np.ones((100, 100))))
    monkeypatch.setattr("marl_wrappers.arrays.sizes.MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match=r"size=100 .*name fewer columns"):
        data.minibatches(100)
    assert len(streamed(data, size=100, columns=["n"])) == 100


def test_without_pyarrow_the_error_names_the_extra():
    code = "import sys; sys.modules['pyarrow'] = None; import marl_wrappers as mw; mw.Dataset('a')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert b"pip install '.[datasets]'" in result.stderr


def test_version_1_opens_and_grows(tmp_path):
    """Never write these files again."""
    data = mw.Dataset(shutil.copytree(STORED, tmp_path / "data"))
    first, second = data.batches()
    assert (first.env_steps, first.possible_agents, first.metadata) == (3, ["a", "b"], METADATA)
    assert first["b"]["next_observation"]["say"].tolist() == [Nested.TEXT * n for n in (1, 2, 3)]
    assert first["b"]["own"].tolist() == ["", "\ud800", "\uffff"]
    assert first["b"]["discount"].tolist() == [1, 1, 0]
    assert first.finished_episodes[0].returns["b"] == first["b"]["action"][0].sum()
    assert second["b"]["episode_id"].tolist() == [0, 0, 0]
    data.append(second)
    assert len(set(streamed(data, "episode_id", policy="b"))) == 2
    assert len(pd.read_parquet(data.path / "a")) == 6


def test_a_saved_batch_and_a_dataset_are_compressed(tmp_path):
    batch = sample("openspiel:chess", 200)
    batch.save(tmp_path / "batch.npz")
    filled(tmp_path / "data", batch)
    limit = sum(column.nbytes for column in batch["default"].values()) / 20
    assert (tmp_path / "batch.npz").stat().st_size < limit
    assert sum(path.stat().st_size for path in tmp_path.glob("data/**/*.*")) < limit

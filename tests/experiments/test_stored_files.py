"""A batch or a checkpoint loads exactly as it was saved, or is refused with its name."""

import dataclasses
import io
import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.experiments import checkpoints
from marl_wrappers.experiments.progress import Progress
from marl_wrappers.experiments.upgrade import UpgradingUnpickler
from tests.experiments.reading import rows, scalars

ODD_NAMES = [
    *("red", "red ", " red", "", "a\0b", "a\0c", "a\\b", "a/b", "=a", "'=a", "red.npy", "é\n"),
    *("file", "allow_pickle", "header", "0", "\ud800", "\ud83d\ude00", "\U0001f600"),
]


def saved_batch(folder, arrays):
    mw.SampleBatch({"default": arrays}, 1).save(folder / "batch.npz")
    return folder / "batch.npz", lambda path: mw.SampleBatch.load(path)["default"]


def saved_checkpoint(folder, arrays):
    checkpoint = checkpoints.Checkpoint(Progress(steps=7), "mine", "arrays", arrays, {}, None)
    checkpoints.save(checkpoint, folder, keep=1)

    def load(path):
        loaded = checkpoints.load(path)
        assert dataclasses.replace(loaded, executor={}) == dataclasses.replace(
            checkpoint, executor={}
        )
        return loaded.executor

    return folder / "checkpoints/step-000000000007.npz", load


both_kinds = pytest.mark.parametrize("save", [saved_batch, saved_checkpoint])


def exactly(arrays):
    return [(name, each.dtype, each.shape, each.tobytes()) for name, each in arrays.items()]


def batch_as_older_versions_stored_it(folder, arrays):
    path, load = saved_batch(folder, arrays)
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return path, load


@pytest.mark.parametrize("save", [saved_batch, batch_as_older_versions_stored_it, saved_checkpoint])
def test_a_flipped_bit_or_a_cut_is_refused_or_changes_nothing(tmp_path, save):
    # Longer than one read of zipfile, which would reach the checksum by chance.
    arrays = {"large": np.arange(3000.0).reshape(3, 1000), "small": np.arange(3)}
    path, load = save(tmp_path, arrays)
    whole = path.read_bytes()
    rng = random.Random(0)
    with zipfile.ZipFile(path) as archive:
        start = max(archive.infolist(), key=lambda entry: entry.file_size).header_offset
    places = [*range(start, start + 150), *range(len(whole) - 300, len(whole))]
    flips = [(place, rng.randrange(8)) for place in places + rng.sample(range(len(whole)), 100)]
    if save is not saved_batch:  # which compresses the shape too
        flips.append((whole.index(b"(3, 1000)") + 4, 0))  # to (3, 0000)
    for place, bit in flips:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        try:
            assert exactly(load(path)) == exactly(arrays)
        except ValueError as error:
            assert str(path) in str(error)
    for length in [0, len(whole) - 1, *rng.sample(range(len(whole)), 50)]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=path.name):
            load(path)


@both_kinds
def test_a_small_file_that_declares_a_huge_array_is_refused(tmp_path, save):
    path, load = save(tmp_path, {"a": np.arange(3)})
    declared = {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}
    np.lib.format.write_array_header_1_0(huge := io.BytesIO(), declared)
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name) if name == "header.npy" else huge.getvalue())
    with pytest.raises(ValueError, match=f"{path.name}.*declares"):
        load(path)


@both_kinds
@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_any_key_comes_back(tmp_path, save):
    arrays = {name: np.array([n]) for n, name in enumerate([*ODD_NAMES, "x" * 70_000])}
    arrays["fields"] = np.ones(1, [(f"名{n}", "i1") for n in range(1000)])
    path, load = save(tmp_path, arrays)
    assert exactly(load(path)) == exactly(arrays)


@pytest.mark.parametrize("text", [np.array(ODD_NAMES, object), np.empty((0, 3), object)])
def test_text_in_a_batch_comes_back(tmp_path, text):
    path, load = saved_batch(tmp_path, {1: text, "1": text[::-1]})
    loaded = load(path)
    assert list(loaded) == [1, "1"]
    np.testing.assert_array_equal(loaded[1], text, strict=True)


def test_any_agent_survives_two_resumes(run):
    settings = {
        "env": "tests.experiments.games:Named",
        "env_args": {"names": ODD_NAMES},
        "executor": "q-learning",
        "wrappers": [("StandardizeReward", {"per_agent": True})],
    }
    run(episodes=2, **settings)
    run(episodes=4, resume=True, **settings)
    resumed = rows(run(episodes=6, resume=True, **settings))
    assert resumed == rows(run("whole", episodes=6, **settings))
    assert sum(name.startswith("return/") for name in resumed[0]) == len(ODD_NAMES)
    assert "return/red " in resumed[0]


def test_the_kept_checkpoint_with_renamed_entries_opens():
    """Never write this file again."""
    checkpoint = checkpoints.load(Path(__file__).parent / "stored" / "v1_renamed.npz")
    entries = {name: array.item() for name, array in checkpoint.executor.items()}
    assert entries == {"plain": 0, "a\0b": 1, "a\\b": 2, "\ud800": 3}
    assert checkpoint.settings["wrappers"] == [["FrameStack", {"n": 2}]]


def test_events_mirror_the_table_before_and_after_a_resume(run):
    run(executor="tests.experiments.games:Reporter", episodes=1, tensorboard=True)
    folder = run(resume=True, episodes=2, trust=True)
    assert scalars(folder, "train/-loss") == [(3, 0.25), (6, 0.25)]
    assert scalars(folder, r"train/\ud800") == [(3, 1), (6, 1)]


@pytest.mark.parametrize(
    ("key", "value"), [("version", None), ("version", "1"), ("settings", None), ("versions", [])]
)
def test_a_faulty_settings_file_is_named(run, key, value):
    path = run(episodes=1) / "settings.json"
    record = json.loads(path.read_text()) | {key: value}
    path.write_text(json.dumps({name: each for name, each in record.items() if each is not None}))
    with pytest.raises(ValueError, match=rf"settings\.json, '{key}' is missing or"):
        run(resume=True)


def test_a_public_class_is_unpickled_from_a_module_that_has_gone():
    stored = io.BytesIO(b"cmarl_wrappers.an_earlier_module\nRandomExecutor\n.")
    assert UpgradingUnpickler(stored).load() is mw.RandomExecutor

"""Kills, a full disk, rival writers and damage lose nothing that a dataset had."""

import errno
import itertools
import multiprocessing
import os
import re
import resource
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import marl_wrappers as mw
from marl_wrappers.batches import catalog

# A clean process that has done the imports, from which each writer starts at once.
CONTEXT = multiprocessing.get_context("forkserver")


def part(number, rows=3):
    noise = np.random.default_rng(number).random((rows, 4))
    columns = {"n": np.full(rows, number), "episode_id": np.zeros(rows, np.int64), "noise": noise}
    return mw.SampleBatch({"p": columns, "q": columns}, rows)


def run_all(*jobs):
    CONTEXT.set_forkserver_preload([__name__, "pyarrow.parquet", "marl_wrappers.batches.dataset"])
    processes = [CONTEXT.Process(target=target, args=arguments) for target, *arguments in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def seen_by_pandas(folder, policy):
    return pd.read_parquet(folder / policy)["n"].tolist()[::3]


def striking(strike, moment):
    """Replacements for the system calls that change a dataset. One of those calls strikes first."""
    calls = itertools.count()

    def guarded(original):
        def call(*arguments):
            if next(calls) == moment:
                strike()
            return original(*arguments)

        return call

    return {name: guarded(getattr(os, name)) for name in ("replace", "fsync")}


def append_until_killed(folder, moment):
    vars(os).update(striking(lambda: os.kill(os.getpid(), signal.SIGKILL), moment))
    mw.Dataset(folder).append(part(1))


@pytest.mark.parametrize("before", [[], [0]])
def test_after_a_kill_at_any_moment_a_part_is_whole_or_absent(before, tmp_path):
    outcomes = set()
    for moment in itertools.count():
        data = mw.Dataset(tmp_path / str(moment))
        for number in before:
            data.append(part(number))
        if run_all((append_until_killed, data.path, moment)) == [0]:
            break
        batches = list(data.batches())
        numbers = [*before, 1][: len(batches)]
        assert len(batches) >= len(before)
        assert batches == list(map(part, numbers))
        assert len(list(data.path.glob("p/*"))) <= len(batches)
        outcomes.add(1 in numbers)
        data.append(part(2))
        assert list(data.batches()) == list(map(part, [*numbers, 2]))
        assert seen_by_pandas(data.path, "p") == seen_by_pandas(data.path, "q") == [*numbers, 2]
        assert not list(data.path.glob("_drafts/*"))
    assert outcomes == {False, True}


def test_an_error_at_any_moment_says_whether_the_batch_is_in(tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    data, numbers, said = mw.Dataset(tmp_path), [], set()
    for moment in itertools.count():
        with monkeypatch.context() as patch:
            for name, call in striking(full, moment).items():
                patch.setattr(os, name, call)
            try:
                data.append(part(moment))
                break
            except OSError as error:
                is_in = "do not append it again" in str(getattr(error, "__notes__", ""))
                assert is_in or "The dataset is as it was" in str(error)
        said.add(is_in)
        numbers += [moment] * is_in
        assert list(data.batches()) == list(map(part, numbers))
        data.append(part(99))
        numbers.append(99)
    assert said == {False, True}
    assert seen_by_pandas(tmp_path, "q") == [*numbers, moment]


def append_without_room(folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(OSError, match=r"Cannot append to .* as it was"):
        mw.Dataset(folder).append(part(1, rows=5000))


def test_a_write_that_the_system_cuts_short_leaves_nothing(tmp_path):
    data = mw.Dataset(tmp_path)
    data.append(part(0))
    files = set(tmp_path.rglob("*"))
    assert run_all((append_without_room, tmp_path)) == [0]
    assert set(tmp_path.rglob("*")) == files
    assert list(data.batches()) == [part(0)]


def test_ctrl_c_waits_for_the_part(tmp_path, monkeypatch):
    for name, call in striking(lambda: signal.raise_signal(signal.SIGINT), 2).items():
        monkeypatch.setattr(os, name, call)
    with pytest.raises(KeyboardInterrupt):
        mw.Dataset(tmp_path).append(part(0))
    assert seen_by_pandas(tmp_path, "q") == [0]


def append_and_read(folder, numbers, barrier):
    data = mw.Dataset(folder)
    barrier.wait()
    for number in numbers:
        data.append(part(number))
        assert part(number) in data.batches()


def test_four_processes_append_and_read_at_once(tmp_path):
    barrier = CONTEXT.Barrier(4)
    jobs = [(append_and_read, tmp_path / "new", range(n, 16, 4), barrier) for n in range(4)]
    assert run_all(*jobs) == [0] * 4
    batches = list(mw.Dataset(tmp_path / "new").batches())
    numbers = [batch["p"]["n"][0] for batch in batches]
    assert batches == list(map(part, numbers))
    for writer in range(4):
        assert [n for n in numbers if n % 4 == writer] == list(range(writer, 16, 4))
    frame = pd.read_parquet(tmp_path / "new/q")
    assert frame.groupby("episode_id")["n"].nunique().tolist() == [1] * 16


@pytest.mark.parametrize(
    "name", ["p/part-00000000.parquet", "_records/part-00000000.npz", "_catalog.npz"]
)
def test_damage_names_its_file_or_changes_nothing(name, tmp_path):
    data, path = mw.Dataset(tmp_path), tmp_path / name
    data.append(part(0))
    whole = path.read_bytes()
    places = range(0, len(whole), len(whole) // 60)
    refused = 0
    for place in places:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        try:
            assert list(data.batches()) == [part(0)]
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > len(places) / 2
    for damage in (lambda: path.write_bytes(whole[:-9]), lambda: path.write_text(""), path.unlink):
        damage()
        for read in (data.batches, lambda: data.minibatches(2, "p")):
            with pytest.raises(ValueError, match=re.escape(str(path))):
                list(read())


def test_the_way_past_a_damaged_part_works(tmp_path):
    data = mw.Dataset(tmp_path)
    for number in range(3):
        data.append(part(number))
    (tmp_path / "q/part-00000001.parquet").write_bytes(
        (tmp_path / "q/part-00000002.parquet").read_bytes()
    )
    with pytest.raises(ValueError, match=r"part-00000001\.parquet") as refusal:
        list(data.batches())
    Path(re.search(r"make an empty file (.*)\.$", str(refusal.value))[1]).touch()
    assert list(data.batches()) == [part(0), part(2)]
    assert sorted(next(data.minibatches(9, "q"))["n"]) == [0] * 3 + [2] * 3


def test_a_saved_batch_is_taken_for_neither_a_record_nor_a_catalog(tmp_path):
    data = mw.Dataset(tmp_path)
    data.append(part(0))
    for name in ("_records/part-00000000.npz", "_catalog.npz"):
        part(0).save(tmp_path / name)
        with pytest.raises(ValueError, match=name):
            list(data.batches())


def test_an_older_catalog_does_not_lead_to_overwriting(tmp_path):
    data, path = mw.Dataset(tmp_path), tmp_path / "_catalog.npz"
    data.append(part(0))
    older = path.read_bytes()
    data.append(part(1))
    newest = path.read_bytes()
    path.write_bytes(older)
    with pytest.raises(ValueError, match="does not count it"):
        data.append(part(2))
    path.write_bytes(newest)
    assert list(data.batches()) == [part(0), part(1)]


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(catalog, "VERSION", 2)
        mw.Dataset(tmp_path).append(part(0))
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        mw.Dataset(tmp_path).append(part(1))


def test_stray_files_do_no_harm(tmp_path):
    data = mw.Dataset(tmp_path)
    (tmp_path / "README.md").write_text("mine")
    data.append(part(0))
    for folder in (tmp_path, *tmp_path.glob("*/")):
        for name in (".DS_Store", "._part-00000000.parquet", "Thumbs.db", "copy.parquet"):
            (folder / name).write_text("junk")
        (folder / ".ipynb_checkpoints").mkdir()
    data.append(part(1))
    assert list(data.batches()) == [part(0), part(1)]
    assert len(next(data.minibatches(9, "p"))["n"]) == 6
    assert (tmp_path / "README.md").read_text() == "mine"


def test_reading_unpickles_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    data, path = mw.Dataset(tmp_path), tmp_path / "_records/part-00000000.npz"
    data.append(part(0))
    with np.load(path) as stored:
        arrays = dict(stored)
    np.savez(path, **arrays | {"0": np.array([Trap()])})
    with pytest.raises(ValueError, match="damaged"):
        list(data.batches())
    assert not (tmp_path / "sprung").exists()

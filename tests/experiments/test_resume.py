import io
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.experiments import load_run
from tests.experiments.reading import GUESS, PERFECT, checkpoints, column, contents, rewrite, rows
from tests.experiments.test_opponents import Bets

GAMES = "tests.experiments.games"
STORED = Path(__file__).parent / "stored" / "v1"
EVERYTHING = {
    "executor": "q-learning",
    "heatup_steps": 7,
    "eval_every": 3,
    "eval_episodes": 2,
    "wrappers": [("StandardizeReward", None), ("FrameStack", {"n": 2})],
    "sampler": {
        "resampling-interval": 7,
        "prize": {"sampler-type": "gaussian", "mean": 1, "st_dev": 0.1},
    },
    "curriculum": {
        "measure": "return",
        "thresholds": [1.5, 2.5],
        "min_lesson_length": 3,
        "signal_smoothing": True,
        "parameters": {"length": [3, 4, 5]},
    },
}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (GUESS, EVERYTHING),
        (GUESS, {"executor": f"{GAMES}:Habit"}),
        (GUESS, {"executor": f"{GAMES}:Nested"}),
        (GUESS, {"executor": f"{GAMES}:Keeper"}),
        (GUESS, {"executor": PERFECT, "env_args": {"extra": {1: (2, b"3")}}}),
        ("openspiel:leduc_poker", {"executor": "q-learning", "eval_every": 4}),
        ("gymnasium:Pendulum-v1", {"wrappers": [("TimeLimit", {"max_steps": 4})]}),
    ],
)
@pytest.mark.sweep_except(lambda settings: settings is EVERYTHING or "Keeper" in str(settings))
def test_every_checkpoint_leads_to_the_same_rows(run, env, settings):
    folder = run(env=env, episodes=16, checkpoint_secs=1e-9, keep_checkpoints=99, **settings)
    expected = rows(folder)
    for kept in reversed(range(16)):
        for path in checkpoints(folder)[kept:]:
            path.unlink()
        run(env=env, resume=True, checkpoint_secs=300, **settings)
        assert rows(folder) == expected


def test_a_larger_total_extends_a_run(run):
    run(episodes=5, **EVERYTHING)
    extended = run(steps=90, resume=True, **EVERYTHING)
    assert rows(extended) == rows(run("whole", steps=90, **EVERYTHING))
    assert set(column(extended, "lesson")) == {0, 1, 2}


def test_a_half_written_row_is_cut_wherever_it_ends(run):
    folder = run(episodes=3, save_freq=6, env_args={"name": "é"})
    expected, whole = rows(folder), (folder / "episodes.csv").read_bytes()
    for missing in range(1, len(whole.splitlines()[-1]), 7):
        checkpoints(folder)[-1].unlink()
        (folder / "episodes.csv").write_bytes(whole[:-missing])
        assert rows(run(resume=True)) == expected


def test_an_executor_that_cannot_be_saved_is_refused_unless_no_checkpoint_is_kept(run, tmp_path):
    with pytest.raises(ValueError, match=r"cannot be saved.*state_dict.*--keep-checkpoints 0"):
        run(executor=f"{GAMES}:Locked", episodes=6)
    assert not list(tmp_path.iterdir())
    expected = rows(run("whole", executor=f"{GAMES}:Habit", episodes=6))
    unsaved = run(executor=f"{GAMES}:Locked", episodes=6, keep_checkpoints=0)
    assert rows(unsaved) == expected
    assert not (unsaved / "checkpoints").exists()
    assert rows(run("with a state", executor=f"{GAMES}:Nested", episodes=6)) == expected


class LocksLater(Bets):
    def update(self):
        self.lock = threading.Lock()


def test_a_run_does_not_finish_without_its_checkpoint(run):
    with pytest.raises(ValueError, match="cannot be saved"):
        run(executor=f"{__name__}:LocksLater", episodes=2)


@pytest.mark.parametrize("kept", [0, 1])
def test_the_rows_and_videos_of_deleted_checkpoints_are_kept_under_another_name(run, kept):
    folder = run(episodes=20, save_freq=3, keep_checkpoints=20, dump_gifs=True)
    table = (folder / "episodes.csv").read_bytes()
    videos = {path.name for path in folder.glob("videos/*")}
    assert len(videos) > 1
    for path in checkpoints(folder)[kept:]:
        path.unlink()
    assert len(rows(run(resume=True, episodes=1))) == 1
    assert (folder / "episodes-replaced-1.csv").read_bytes() == table
    assert {path.name for path in folder.glob("videos*/*")} == videos
    run(resume=True, episodes=3)
    assert len(list(folder.glob("*.csv"))) == 2
    shutil.rmtree(folder / "checkpoints")
    run(resume=True, episodes=1)
    assert (folder / "episodes-replaced-1.csv").read_bytes() == table
    assert len((folder / "episodes-replaced-2.csv").read_text().splitlines()) == 1 + 3
    assert not list(run(force=True).glob("*replaced*"))


def flipped(data):
    middle = data.index(b"episodes")
    return data[:middle] + b"E" + data[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: b"", flipped])
def test_a_damaged_checkpoint_is_reported_and_the_older_one_loads(run, damage):
    folder = run(executor="q-learning", episodes=9, save_freq=12)
    expected, newest = rows(folder), checkpoints(folder)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match=f"{newest.name} is damaged"):
        run(resume=True)
    assert rows(folder) == expected
    assert (folder / "damaged" / newest.name).exists()


def test_without_a_whole_checkpoint_the_rows_are_kept(run):
    folder = run(episodes=2)
    checkpoints(folder)[0].write_bytes(b"")
    before = contents(folder)
    with pytest.raises(ValueError, match=r"Every checkpoint.*remove them"):
        run(resume=True)
    assert contents(folder) == before
    checkpoints(folder)[0].unlink()
    assert len(rows(run(resume=True))) == 2


def test_only_resume_takes_an_older_checkpoint_without_being_asked(run):
    game = {"env": "openspiel:kuhn_poker", "executor": "q-learning"}
    folder = run(episodes=9, save_freq=12, **game)
    *_, older, newest = checkpoints(folder)
    newest.write_bytes(newest.read_bytes()[:-40])
    for opening in (
        load_run,
        lambda path: run("restored", restore=path, episodes=1, **game),
        lambda path: run("opposed", eval_opponent=path, evaluate=True, episodes=1, **game),
    ):
        with pytest.raises(ValueError, match=f"{newest.name} is damaged.* the file {older}"):
            opening(folder)
        assert opening(older)


def test_a_newer_format_is_refused_and_not_taken_for_damage(run):
    folder = run(episodes=4, save_freq=3)
    rewrite(checkpoints(folder)[-1], {"version": 4})
    before = contents(folder)
    with pytest.raises(ValueError, match=r"version 4.*Upgrade"):
        run(resume=True)
    assert contents(folder) == before


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("form", ["arrays", "pickled state", "pickled executor"])
@pytest.mark.parametrize("saver", ["q-learning", PERFECT])
def test_a_built_in_executor_runs_no_code_from_a_checkpoint(run, tmp_path, form, saver):
    path, code = checkpoints(run(executor="q-learning", episodes=1))[0], Touch(tmp_path / "ran")
    entry = np.array([code]) if form == "arrays" else np.frombuffer(pickle.dumps(code), np.uint8)
    header = {"executor_form": form, "executor_name": saver, "entries": ["executor/pickle"]}
    rewrite(path, header, **{"executor/pickle": entry})
    for trust in (False, True):
        with pytest.raises(ValueError, match="checkpoint"):
            run("b", executor="q-learning", restore=path, trust=trust)
    assert not (tmp_path / "ran").exists()


def test_restore_names_the_executor_that_it_needs(run):
    with pytest.raises(ValueError, match="Use --executor q-learning"):
        run("b", restore=run(executor="q-learning", episodes=1))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: ["\ufeff" + lines[0], "", *lines[1:], ",,,"], None),
        (lambda lines: lines[:2] + lines[3:], "removed, added or sorted"),
        (lambda lines: [lines[0], lines[2], lines[1], lines[3]], "removed, added or sorted"),
        (lambda lines: [line.replace(",", ";") for line in lines], "with commas"),
        (lambda lines: [f"{line},note,note" for line in lines], "same name"),
        (lambda lines: ["My results", *lines], "one header row"),
    ],
)
def test_a_table_that_was_saved_again_resumes_or_is_left_as_it_is(run, edit, message):
    path = run(episodes=3) / "episodes.csv"
    path.write_text("\n".join(edit(path.read_text().splitlines())), encoding="utf-8")
    if message is None:
        assert rows(run(resume=True, episodes=5)) == rows(run("whole", episodes=5))
        return
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        run(resume=True, episodes=5)
    assert path.read_bytes() == before


@pytest.mark.filterwarnings("ignore:This run began under")
def test_a_stored_run_of_version_1_resumes_to_the_rows_it_had(run, tmp_path):
    """Its only checkpoint is from half way. Never write this folder again."""
    shutil.copytree(STORED, tmp_path / "runs/a")
    resumed = run(env="openspiel:kuhn_poker", resume=True)
    assert len(checkpoints(resumed)) == 2
    assert rows(resumed) == rows(STORED)


def test_q_learning_carries_its_state_through_a_file():
    env = mw.make("openspiel:tic_tac_toe")
    first, second = mw.QLearningExecutor(env, seed=0), mw.QLearningExecutor(env, seed=1)
    mw.make_loop(env, first).run(num_episodes=30)
    np.savez(file := io.BytesIO(), **first.state_dict())
    second.load_state_dict(np.load(io.BytesIO(file.getvalue())))
    for executor in (first, second):
        mw.make_loop(env, executor).run(num_episodes=30)
    np.testing.assert_equal(first.state_dict(), second.state_dict())
    with pytest.raises(ValueError, match="another kind of executor"):
        mw.RandomExecutor(env).load_state_dict(first.state_dict())


def test_seeding_an_executor_again_restarts_its_choices():
    env = mw.make("openspiel:tic_tac_toe")
    executor = mw.RandomExecutor(env, seed=0)
    mw.make_loop(env, executor).run_episode()
    executor.seed(5)
    np.testing.assert_equal(executor.state_dict(), mw.RandomExecutor(env, seed=5).state_dict())


@pytest.mark.filterwarnings("ignore:This run began under")
def test_a_policy_executor_that_version_1_pickled_resumes_to_the_rows_it_had(run, tmp_path):
    """Its only checkpoint is from half way. Never write this folder again."""
    stored = STORED.with_name("v1_pickled")
    shutil.copytree(stored, tmp_path / "runs/a")
    assert rows(run(env="openspiel:kuhn_poker", resume=True, trust=True)) == rows(stored)


@pytest.mark.filterwarnings("ignore:This run began under")
def test_a_policy_executor_that_version_2_pickled_has_its_policies_and_their_chance(run, tmp_path):
    """Its only checkpoint is from half way. Never write this folder again."""
    stored = STORED.with_name("v2_pickled")
    env, executor = load_run(stored, trust=True)
    assert type(executor) is mw.PolicyExecutor
    # The policy has had 8 calls, so it bets at once. A new one would pass, and then call the bet.
    loop = mw.make_loop(env, {"player_0": executor, "player_1": Bets()})
    assert [loop.run_episode()["episode_length"] for _ in range(2)] == [2, 3]
    shutil.copytree(stored, tmp_path / "runs/a")
    assert rows(run(env="openspiel:kuhn_poker", resume=True, trust=True)) == rows(stored)


@pytest.mark.filterwarnings("ignore:This run began under")
def test_a_stored_run_of_version_3_resumes_to_the_rows_it_had(run, tmp_path):
    """Its executor is a nest. Its opponent is attributes, with statistics. Never write it again."""
    stored = STORED.with_name("v3")
    shutil.copytree(stored, tmp_path / "runs/a")
    assert rows(run(resume=True, trust=True)) == rows(stored)

import json
import random
import sys
from typing import ClassVar

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.experiments import run_experiment
from tests.experiments.games import Guess
from tests.experiments.reading import GUESS, PERFECT, checkpoints, column, contents, rows

STANDARDIZED = [("StandardizeObservation", None)]


@pytest.mark.parametrize(
    ("limits", "episodes"),
    [({"episodes": 4}, 4), ({"steps": 10}, 4), ({"episodes": 9, "steps": 6}, 2), ({}, 100)],
)
def test_a_run_ends_at_its_first_total(run, limits, episodes):
    folder = run(**limits)
    assert column(folder, "episodes") == list(range(1, episodes + 1))
    assert column(folder, "steps") == list(range(3, 3 * episodes + 1, 3))


def test_each_phase_makes_only_its_own_calls(run):
    schedule = {"heatup_steps": 4, "eval_every": 2, "eval_episodes": 1, "episodes": 4}
    folder = run(executor=PERFECT, wrappers=STANDARDIZED, **schedule)
    assert column(folder, "phase", str) == ["heatup", "heatup", "train", "train", "eval"]
    assert column(folder, "episodes") == [1, 2, 3, 4, 4]
    assert column(folder, "selected") == [0, 0, 6, 12, 18]
    assert column(folder, "observed") == [3, 6, 9, 12, 12]
    assert column(folder, "updated") == [0, 0, 3, 6, 6]
    assert column(folder, "seen") == [8, 16, 24, 32, 32]
    assert column(folder, "executor/steps") == [-1] * 5


@pytest.mark.parametrize("executor", ["random", "q-learning"])
def test_evaluations_leave_training_as_it_would_be(run, executor):
    settings = {"executor": executor, "episodes": 20, "wrappers": [("StandardizeReward", None)]}
    evaluated = rows(run("evaluated", eval_every=3, **settings))
    assert len(evaluated) == 20 + 6 * 5
    assert [row for row in evaluated if row["phase"] == "train"] == rows(run(**settings))


class Explorer(mw.RandomExecutor):
    def observe_first(self, timestep, extras):
        self.start = next(iter(timestep.observation.values())).observation.tobytes().hex()

    def get_metrics(self):
        return {"start": self.start}


@pytest.mark.parametrize("game", ["gymnasium:CartPole-v1", "openspiel:hearts"])
def test_no_episode_is_played_again_after_an_evaluation_or_a_resume(run, game):
    settings = {"env": game, "executor": f"{__name__}:Explorer", "eval_every": 2}
    run(episodes=4, eval_episodes=2, **settings)
    starts = column(run(episodes=8, resume=True, **settings), "start", str)
    assert len(set(starts)) == len(starts) == 16


def test_stop_at_ends_a_run_once_it_has_learned(tmp_path):
    settings = {"executor": "q-learning", "eval_every": 5, "stop_at": 3, "seed": 0}
    (summary,) = run_experiment(GUESS, output_dir=tmp_path, env_args={"digits": 5}, **settings)
    found = rows(summary.folder)
    returns = [float(row["mean_raw_return"]) for row in found if row["phase"] == "eval"]
    assert (summary.status, summary.evaluation_return) == ("reached stop-at", 3)
    assert returns[-10:] == [3] * 10
    assert min(returns[-15:-5]) < 3
    run_experiment(GUESS, output_dir=tmp_path, resume=True)
    assert rows(summary.folder) == found


def test_restore_and_evaluate_play_what_was_learned_and_learn_nothing(run):
    settings = {"executor": "q-learning", "wrappers": [("StandardizeReward", None)]}
    trained = run(episodes=200, **settings)
    judged = run("judged", restore=trained, evaluate=True, episodes=7, **settings)
    assert column(judged, "phase", str) == ["eval"] * 7
    assert column(judged, "mean_raw_return") == [3] * 7
    with np.load(checkpoints(trained)[-1]) as before, np.load(checkpoints(judged)[-1]) as after:
        learned = [key for key in before if key.startswith(("statistics/", "executor/table"))]
        assert len(learned) == 5
        assert all(np.array_equal(before[key], after[key]) for key in learned)


def test_restored_runs_keep_their_own_chance_and_outlive_their_source(run):
    game = {"env": "openspiel:tic_tac_toe", "executor": "q-learning"}
    source = run(episodes=2, **game)
    folder = run("b", restore=source, num_runs=2, episodes=9, **game)
    assert rows(folder / "run-0") != rows(folder / "run-1")
    checkpoints(source)[0].unlink()
    run("b", restore=source, resume=True, episodes=10, **game)
    assert len(rows(folder / "run-1")) == 10


def test_a_drawn_seed_is_recorded_and_repeats_the_run(run):
    drawn = run(seed=None, episodes=20)
    record = json.loads((drawn / "settings.json").read_text())
    assert record["versions"]["numpy"] == np.__version__
    assert rows(run("b", seed=record["settings"]["seed"], episodes=20)) == rows(drawn)
    assert rows(run("c", seed=None, episodes=20)) != rows(drawn)


def test_the_callers_global_generators_are_left_alone(run):
    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    run(episodes=1)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before  # noqa: NPY002


def test_checkpoints_follow_steps_and_seconds_and_the_oldest_go(run):
    def steps(folder):
        return [int(path.stem.removeprefix("step-")) for path in checkpoints(folder)]

    assert steps(run(episodes=11, save_freq=10)) == [12, 21, 30, 33]
    assert steps(run("b", episodes=11, save_freq=10, keep_checkpoints=2)) == [30, 33]
    assert steps(run("c", episodes=7, checkpoint_secs=1e-9)) == [9, 12, 15, 18, 21]


def test_names_and_notes_stay_text(run):
    folder = run(episodes=1, executor=PERFECT, executor_args={"note": "=1+1"})
    run(episodes=2, executor=PERFECT, resume=True)
    assert column(folder, "note", str) == ["'=1+1"] * 2


def test_force_replaces_a_run_and_keeps_the_users_files(run):
    folder = run(episodes=5, num_runs=2)
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    for settings, message in (
        ({}, "--resume.*--force"),
        ({"force": True, "executor": "q-lerning"}, "q-learning"),
        ({"force": True, "resume": True}, "Choose one"),
        ({"force": True, "restore": folder / "run-0"}, "would delete"),
        ({"resume": True, "seed": 2}, "seed=1, so it cannot resume with 2"),
        ({"resume": True, "env_args": {"prize": 2}}, "env_args={}"),
    ):
        with pytest.raises(ValueError, match=message):
            run(**settings)
        assert contents(folder) == before
    with pytest.raises(ValueError, match=r"no run in .* Did you mean 'a'"):
        run("aa", resume=True)
    run(episodes=2, force=True)
    kept = {path.name for path in folder.iterdir()} - {".lock"}
    assert kept == {"notes.txt", "settings.json", "episodes.csv", "checkpoints"}
    assert len(rows(folder)) == 2


@pytest.mark.parametrize("name", ["episodes.csv", "settings.json"])
def test_a_folder_that_is_no_run_is_left_alone(run, tmp_path, name):
    (tmp_path / "runs/a").mkdir(parents=True)
    (tmp_path / "runs/a" / name).write_text("{}")
    with pytest.raises(ValueError, match="left alone"):
        run(force=True)
    assert contents(tmp_path) == {tmp_path / "runs/a" / name: b"{}"}


@pytest.mark.parametrize("run_id", ["..", ".", "", "../b", "a/../../b", "a\\b", "link", "absolute"])
def test_a_run_id_cannot_leave_the_output_folder(run, tmp_path, run_id):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/link").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ValueError, match="must name one folder"):
        run(str(tmp_path / "b") if run_id == "absolute" else run_id, force=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["link", "runs"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "openspiel:kuhn_pokr"}, "Did you mean 'kuhn_poker'"),
        ({"episode": 3}, "Did you mean 'episodes'"),
        ({"num_runs": 10**9}, "num_runs: .* 1000"),
        ({"episodes": 0}, "episodes: .* greater than 0"),
        ({"env_args": {"prise": 2}}, "Did you mean 'prize'"),
        ({"env_args": {"prize": object()}}, "must be a number, text"),
        ({"executor": "q-learning", "executor_args": {"epsilom": 0}}, "Did you mean 'epsilon'"),
        ({"executor": "q-learning", "executor_args": {"epsilon": 2}}, "between 0 and 1"),
        ({"executor": "tests.experiments.games:Perfekt"}, "Did you mean 'Perfect'"),
        ({"executor": "no_such_module:make"}, "No module named"),
        ({"wrappers": [("FrameStak", {})]}, "Did you mean 'FrameStack'"),
        ({"wrappers": [("frame-stack", {})]}, r"missing .* \['n', "),
        ({"wrappers": [("TimeLimit", {"max_step": 2})]}, "Did you mean 'max_steps'"),
        ({"stop_at": 1}, "add --eval-every"),
        ({"evaluate": True, "eval_every": 2}, "never trains"),
        ({"lesson": 1}, "needs --curriculum"),
        ({"restore": "nowhere"}, "no checkpoint at"),
        ({"env": "tests.experiments.games:Blind", "dump_gifs": True}, "renders None"),
    ],
)
def test_bad_settings_are_refused_before_any_file(run, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        run(**settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "module", "extra"),
    [
        ("tensorboard", "tensorboardX", "tensorboard"),
        ("dump_gifs", "PIL", "video"),
        ("dump_mp4", "imageio_ffmpeg", "video"),
    ],
)
def test_a_missing_extra_is_named_before_any_file(run, tmp_path, monkeypatch, flag, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install '\.\[{extra}\]'"):
        run(**{flag: True})
    assert not list(tmp_path.iterdir())


def test_what_a_wrapper_has_worked_out_does_not_reach_the_next_lesson(run):
    lessons = {"measure": "progress", "thresholds": [0.3, 0.6], "parameters": {"length": [1, 2, 3]}}
    folder = run(
        episodes=3,
        curriculum=lessons,
        executor="tests.experiments.games:Perfect",
        wrappers=[("tests.experiments.games:PaidByLength", None)],
    )
    assert [float(row["mean_episode_return"]) for row in rows(folder)] == [1, 4, 9]


class FewSeeds(Guess):
    given: ClassVar = []

    def reset(self, seed=None, options=None):
        if seed not in (None, *range(10)):
            raise ValueError("The seeds are 0 to 9.")
        self.given.append(seed)
        return super().reset(seed)


def test_without_reseed_the_backend_gets_only_the_seed_of_each_run(run):
    settings = {"env": f"{__name__}:FewSeeds", "env_args": {"reseed": "no"}, "num_runs": 2}
    run(seed=3, episodes=2, **settings)
    run(seed=3, episodes=3, resume=True, **settings)
    assert FewSeeds.given == [3, None, 4, None, None, None]


def test_a_module_that_cannot_be_imported_names_the_way_out(tmp_path, monkeypatch):
    (tmp_path / "far_away.py").write_text("from marl_wrappers import RandomExecutor")
    settings = {"output_dir": tmp_path, "episodes": 1, "executor": "far_away:RandomExecutor"}
    with pytest.raises(ValueError, match="on PYTHONPATH"):
        run_experiment("openspiel:kuhn_poker", **settings)
    monkeypatch.syspath_prepend(tmp_path)
    assert run_experiment("openspiel:kuhn_poker", **settings)[0].status == "finished"

"""A learner's run, against what its batches hold and what the game must pay."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.experiments import load_run, run_experiment
from tests.experiments.learners import MADE
from tests.experiments.reading import GUESS, PERFECT, checkpoints, column, contents, rows, scalars

SCORED = "tests.experiments.games:Scored"
STUDENT = "tests.experiments.games:Student"
LEARNERS = "tests.experiments.learners"
WATCHED = f"{LEARNERS}:Watched"
STANDARDIZED = [("StandardizeObservation", None)]
MOMENTS = "v1/observation.0/group:walker/"


def in_phase(folder, phase):
    return [row for row in rows(folder) if row["phase"] == phase]


@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
def test_the_rows_are_the_episodes_of_the_batches(run, mode):
    settings = {
        "env": SCORED,
        "env_args": {"prize": 4, "length": 5},
        "wrappers": [("ClipReward", None)],
        "info": ["total", "first"],
        "tensorboard": True,
    }
    arguments = {"options": {"batch_mode": mode}}
    folder = run(learner=WATCHED, executor_args=arguments, num_envs=4, steps=100, **settings)
    found, batches = rows(folder), MADE[-1].kept
    of_executor = rows(run("executor", episodes=1, **settings))[0]
    assert list(found[0]) == [*of_executor, "batches", "paid", "learner/steps"]
    played = mw.SampleBatch.concatenate(batches)["default"]
    ends = np.cumsum([batch.env_steps for batch in batches])
    assert ends[-2] < 100 <= ends[-1]
    ended = [(n, each) for n, batch in enumerate(batches) for each in batch.finished_episodes]
    for number, (row, (batch, episode)) in enumerate(zip(found, ended, strict=True), 1):
        own = played["episode_id"] == episode.episode_id
        clipped = [played["reward"][own & (played["agent_index"] == n)].sum() for n in (0, 1)]
        assert [float(row[f"return/walker_{n}"]) for n in (0, 1)] == clipped
        assert float(row["mean_episode_return"]) == np.mean(clipped)
        assert float(row["mean_raw_return"]) == float(row["info/total"]) == 4 * np.mean(clipped)
        counts = [int(row[name]) for name in ("episodes", "steps", "batches", "episode_length")]
        assert counts == [number, ends[batch], batch + 1, 5]
    assert float(found[0]["mean_raw_return"]) < float(found[-1]["mean_raw_return"]) == 20
    assert scalars(folder, "train/batches") == [(int(r["steps"]), int(r["batches"])) for r in found]


def test_a_seed_fixes_the_rows_with_any_workers(run):
    settings = {"learner": STUDENT, "num_envs": 4, "steps": 60, "wrappers": STANDARDIZED}
    settings |= {"executor_args": {"slow": "99"}, "eval_every": 8, "num_runs": 2}
    folders = run("a", **settings), run("b", env_workers=1, num_workers=2, **settings)
    alone, shared = ([rows(folder / f"run-{n}") for n in (0, 1)] for folder in folders)
    assert alone == shared
    assert alone[0] != alone[1]
    assert rows(run("c", seed=2, **settings) / "run-0") != alone[0]


def test_phases_begin_at_the_end_of_a_batch(run):
    folder = run(
        learner=WATCHED, num_envs=2, heatup_steps=13, episodes=20, eval_every=6, eval_episodes=3
    )
    batch = [("heatup", 12)] * 4 + [("heatup", 24)] * 4 + [("train", 36)] * 4 + [("train", 48)] * 4
    expected = batch + [("eval", 48)] * 3 + [("train", 60)] * 4 + [("eval", 60)] * 3
    assert [(row["phase"], int(row["steps"])) for row in rows(folder)] == expected
    calls = MADE[-1].calls
    assert (calls["learned in heatup"], calls["learned in train"]) == (2, 3)
    assert calls["acted in eval"] > calls["acted in heatup"] == calls["learned in eval"] == 0
    assert {row["batches"] for row in in_phase(folder, "eval")} == {""}


def test_evaluation_has_the_training_statistics_frozen_and_leaves_training_alone(run):
    settings = {"learner": WATCHED, "executor_args": {"slow": 0}, "wrappers": STANDARDIZED}
    settings |= {"num_envs": 3, "steps": 48, "env_args": {"length": 5}}
    plain = run("plain", **settings)
    undisturbed = MADE[-1]
    evaluated = run(eval_every=3, **settings)
    learner = MADE[-1]
    assert learner.kept == undisturbed.kept
    assert in_phase(evaluated, "train") == rows(plain)
    seen = [(batches, values) for phase, batches, values in learner.seen if phase == "eval"]
    assert len({batches for batches, _ in seen}) > 1
    for batches, values in seen:
        count, mean, m2 = (
            learner.statistics[batches - 1][MOMENTS + name] for name in ("count", "mean", "m2")
        )
        digits = values * np.sqrt(m2 / count) + mean
        np.testing.assert_allclose(digits * (1 - digits), 0, atol=1e-5)


def test_a_fixed_shape_holds_in_training_and_in_evaluation(run):
    game = {"env": "openspiel:tic_tac_toe", "learner": f"{LEARNERS}:FirstLegal", "num_envs": 5}
    run(executor_args={"fixed": True}, episodes=12, eval_every=5, eval_episodes=2, **game)
    shapes = {(phase, len(values)) for phase, _, values in MADE[-1].seen}
    assert shapes == {("train", 5), ("eval", 5)}


def test_a_resumed_run_has_the_learner_the_statistics_and_the_counters(run, tmp_path):
    settings = {"learner": WATCHED, "num_envs": 4, "wrappers": STANDARDIZED, "save_freq": 30}
    folder = run(steps=60, env_args={"length": 7, "digits": 50}, **settings)
    before, first = rows(folder), MADE[-1]
    assert [path.stem[-3:] for path in checkpoints(folder)] == ["036", "060"]
    assert int(column(folder, "steps")[-1]) == 60
    checkpoints(folder)[-1].unlink()
    shutil.copytree(folder, tmp_path / "runs/b")
    run(steps=108, resume=True, **settings)
    second = MADE[-1]
    assert rows(folder)[:4] == before[:4]
    assert column(folder, "episodes") == list(range(1, 13))
    assert sorted(set(column(folder, "batches"))) == [3, 6, 8]
    # At its start, and then in 3 steps, each of 8 agents has made an observation.
    counts = [each.statistics[n][MOMENTS + "count"] for each, n in ((first, 2), (second, 0))]
    assert counts[1] == counts[0] + 8 * 4
    openings = [each.kept[0]["default"]["observation"].argsort(0) for each in (first, second)]
    assert not np.array_equal(*openings)
    assert rows(run("b", steps=108, resume=True, **settings)) == rows(folder)


def test_a_run_resumes_from_a_batch_in_which_no_episode_ended(run):
    settings = {"learner": STUDENT, "env_args": {"length": 20}}
    run(steps=12, **settings)
    run(steps=48, resume=True, **settings)
    folder = run(steps=72, resume=True, **settings)
    assert (column(folder, "steps"), column(folder, "batches")) == ([36, 72], [3, 6])


def test_load_run_restore_and_evaluate_take_the_learner_but_only_with_trust(run):
    settings = {"learner": STUDENT, "wrappers": STANDARDIZED}
    folder = run(num_envs=2, steps=36, **settings)
    before = contents(folder)
    for opening in (lambda: load_run(folder), lambda: run(resume=True)):
        with pytest.raises(ValueError, match=f"the learner '{STUDENT}'.*--trust"):
            opening()
    env, learner = load_run(folder, trust=True)
    with env:
        assert (learner.batches, env.num_envs) == (3, 2)
        assert env.state_dict()[MOMENTS + "count"] == 12 * 4 * 2
        assert mw.evaluate(env, learner, 4)["default"].mean_return == 3
    assert contents(folder) == before
    tested = run("b", restore=folder, evaluate=True, episodes=7, num_envs=3, **settings)
    assert [(row["phase"], float(row["mean_raw_return"])) for row in rows(tested)] == [
        ("eval", 3)
    ] * 7
    assert column(tested, "steps") == list(range(3, 22, 3))
    with pytest.raises(ValueError, match=f"Use --learner {STUDENT}"):
        run("c", restore=folder, wrappers=STANDARDIZED)


def test_stop_at_ends_a_learners_run(tmp_path):
    (summary,) = run_experiment(
        GUESS, output_dir=tmp_path, learner=STUDENT, stop_at=3, eval_every=4, eval_episodes=10
    )
    assert (summary.status, summary.steps) == ("reached stop-at", 24)
    with pytest.raises(ValueError, match="zero-sum"):
        game = "openspiel:kuhn_poker"
        run_experiment(game, output_dir=tmp_path, learner=STUDENT, stop_at=0, eval_every=4)


@pytest.mark.parametrize("league", [False, True])
def test_an_object_with_policies_is_asked_for_them_after_each_batch(run, league):
    settings = {"learner": f"{LEARNERS}:Pair", "executor_args": {"league": league}, "steps": 12}
    folder = run(eval_every=4, **settings)
    assert column(folder, "return/walker_0") == [0, 0, 3, 3] + [3] * 5
    assert min(column(folder, "return/walker_1")) < 3
    opposed = in_phase(run("b", eval_every=4, eval_opponent="random", **settings), "eval")
    returns = [float(row["mean_raw_return"]) for row in opposed]
    assert returns[::2] == [3] * 3
    assert (returns[1::2] == [3] * 2) == league  # there, the recorded policy takes every seat


@pytest.mark.parametrize("player", [{"learner": STUDENT}, {"executor": "random"}])
def test_learners_and_executors_are_opponents_of_each_other(run, player):
    game = {"env": SCORED, "wrappers": STANDARDIZED, "steps": 36}
    rivals = {
        "learner": run("learner", learner=STUDENT, **game),
        "executor": run("executor", executor=PERFECT, **game),
        "factory": f"{LEARNERS}:Forgetful",
    }
    for name, rival in rivals.items():
        settings = {"eval_opponent": rival, "eval_every": 4, "eval_episodes": 4, **game, **player}
        if name == "executor" or (name == "learner" and "executor" in player):
            with pytest.raises(ValueError, match=f"the {name} .*--trust"):
                run(f"against {name}", **settings)
            settings["trust"] = True
        run(f"against {name}", info=["total"], **settings)
        folder = run(f"against {name}", resume=True, **settings | {"steps": 48})
        found = in_phase(folder, "eval")
        assert [row["seat"] for row in found] == ["walker_0", "walker_1"] * 8
        theirs = [float(row[f"return/walker_{1 - n % 2}"]) for n, row in enumerate(found)]
        assert (set(theirs) == {3}) == (name != "factory")
        assert all(float(row["info/total"]) == float(row["mean_raw_return"]) for row in found)
        assert "executor" in player or float(found[-1]["mean_raw_return"]) == 3


def test_an_opponent_must_have_the_wrappers_of_its_own_options(run):
    scaled = {"learner": f"{LEARNERS}:Scaled", "steps": 1, "eval_every": 1}
    folder = run("scaled", **scaled)
    assert rows(run("same", eval_opponent=folder, **scaled))
    with pytest.raises(ValueError, match="in its worker_options"):
        run("other", eval_opponent=run("plain", learner=STUDENT), trust=True, **scaled)


def test_without_env_workers_a_learner_that_asks_for_restarts_plays(run):
    options = {"num_workers": 2, "restart": True}
    assert rows(run(learner=WATCHED, executor_args={"options": options}, env_workers=0, steps=1))


def test_a_slip_in_an_edited_settings_file_is_shown(run):
    path = run(learner=STUDENT, steps=1) / "settings.json"
    whole = path.read_text()
    path.write_text(whole.replace("{", "{,", 1))
    with pytest.raises(ValueError, match=r"mend that file \(.*line 1 column 2"):
        run(learner=STUDENT, resume=True)
    path.write_text(whole)
    assert rows(run(learner=STUDENT, resume=True))


def test_a_flag_goes_before_the_learners_own_option(run):
    options = {"num_envs": 3, "length": 2, "with_state": "observations", "info_keys": ["first"]}
    settings = {"env": SCORED, "learner": WATCHED, "executor_args": {"options": options}}
    own = run(steps=1, **settings)
    assert (MADE[-1].env.num_envs, set(column(own, "episode_length"))) == (3, {2})
    assert {"state", "info/first"} <= MADE[-1].kept[0]["default"].keys()
    flagged = run("b", steps=1, num_envs=2, env_args={"length": 3}, **settings)
    assert (MADE[-1].env.num_envs, set(column(flagged, "episode_length"))) == (2, {3})


def with_options(**options):
    return {"learner": WATCHED, "executor_args": {"options": options}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner": f"{LEARNERS}:Idle"}, r"needs a method learn\(batch\)"),
        ({"learner": f"{LEARNERS}:Mute"}, "cannot act"),
        ({"learner": f"{LEARNERS}:Forgetful"}, r"needs state_dict\(\).*--keep-checkpoints 0"),
        ({"learner": f"{LEARNERS}:Unreturned"}, "returned None.*Return its state"),
        ({"learner": PERFECT}, "goes with --executor"),
        ({"executor": STUDENT}, "Give it with --learner"),
        ({"learner": "mappo.py"}, "no learner 'mappo.py'.*'module:factory'"),
        ({"learner": STUDENT, "executor": "random"}, "Give one of the two"),
        ({"learner": STUDENT, "executor_args": {"slo": 1}}, "Did you mean 'slow'"),
        ({"learner": STUDENT, "dump_gifs": True}, "Leave out --dump-gifs"),
        ({"learner": STUDENT, "lesson": 0}, "Leave out --lesson"),
        ({"learner": STUDENT, "num_envs": 10**9}, "at most 16384"),
        ({"learner": STUDENT, "info": "total"}, "info"),
        ({"num_envs": 2, "env_workers": 0}, "Leave out --num-envs and --env-workers"),
        ({"ray_actors": 2}, "Leave out --ray-actors"),
        (with_options(seed=1), r"chooses \['seed'\] itself"),
        (with_options(batch_mod="complete_episodes"), "Did you mean 'batch_mode'"),
        (with_options(batch_mode="whole"), "batch_mode must be"),
        (with_options(rollout_fragment_length=10**12), "the limit is 4 GiB"),
        (with_options(record=["other"]), "No agent plays a policy 'other'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(run, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        run(**settings)
    assert not (tmp_path / "runs").exists()


def test_a_learner_without_a_state_runs_without_checkpoints(run):
    assert len(rows(run(learner=f"{LEARNERS}:Forgetful", keep_checkpoints=0, steps=1))) == 66


def test_random_policies_play_groups_with_unequal_spaces(run):
    settings = {"learner": f"{LEARNERS}:Watching", "keep_checkpoints": 0, "steps": 400}
    folder = run(env="pettingzoo:mpe/simple_adversary-v3", **settings)
    assert column(folder, "policies") == [2] * 16


@pytest.mark.parametrize(("value", "message"), [(0.5, "a dict of numbers"), ({"a": [1]}, "'a'")])
def test_learn_must_return_numbers_by_name(run, value, message):
    with pytest.raises(ValueError, match=message):
        run(learner=f"{LEARNERS}:Returning", executor_args={"value": value})


@pytest.mark.parametrize(
    "player", [{}, {"learner": STUDENT}, {"learner": STUDENT, "evaluate": True}]
)
def test_info_columns_and_a_misspelt_key(run, player):
    folder = run(env=SCORED, info=["total", "first"], episodes=3, **player)
    assert column(folder, "info/total") == column(folder, "mean_raw_return")
    assert set(column(folder, "info/first")) == {1}
    with pytest.raises(ValueError, match="Did you mean 'total'"):
        run("b", env=SCORED, info=["totl"], episodes=3, **player)


def test_without_reseeding_the_rows_get_only_the_given_seeds(run):
    settings = {"learner": WATCHED, "num_envs": 2, "steps": 1, "num_runs": 2}
    run(env_args={"reseed": False, "digits": 1000}, **settings)
    first = [each.seen[0][2][::2, 0].tolist() for each in MADE[-2:]]
    expected = [np.random.default_rng(seed).integers(1000) for seed in range(1, 5)]
    assert first == [expected[:2], expected[2:]]


def test_memory_does_not_grow_with_the_runs_length(run):
    folder = run(learner=f"{LEARNERS}:Measuring", num_envs=4, eval_every=100, steps=12 * 400)
    early, *_, late = (int(row["blocks"]) for row in rows(folder) if row["blocks"])
    assert late - early < 300  # less than one object for each batch between the two


@pytest.mark.filterwarnings("ignore:This run began under")
def test_a_stored_learners_run_opens_and_resumes(run, tmp_path):
    """Its opponent is a learner too. Never write this folder again."""
    stored = Path(__file__).parent / "stored" / "v3_learner"
    env, learner = load_run(stored, trust=True)
    with env:
        assert (learner.batches, env.num_envs) == (3, 2)
        assert env.state_dict()[MOMENTS + "count"] > 0
    settings = json.loads((stored / "settings.json").read_text())["settings"]
    assert (settings["learner"], settings["info"]) == (STUDENT, ["total"])
    shutil.copytree(stored, tmp_path / "runs/a")
    resumed = rows(run(env=SCORED, resume=True, trust=True, steps=60))
    assert resumed[: len(rows(stored))] == rows(stored)
    assert [resumed[-1][name] for name in ("phase", "steps", "info/total")] == ["eval", "60", "3.0"]

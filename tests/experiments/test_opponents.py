"""`eval_opponent` and `load_run`."""

import shutil
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.experiments import load_run, plot_runs, run_experiment
from tests.experiments.reading import checkpoints, contents, rewrite, rows

KUHN = "openspiel:kuhn_poker"
NIM = {"env": "openspiel:nim", "env_args": {"pile_sizes": "1;3"}}
LEARNS = {"executor": "q-learning", "eval_every": 10, "eval_episodes": 3}
STORED = Path(__file__).parent / "stored"


class Wanderer:
    """Its play depends on all that it has played, and it has no `state_dict`."""

    def __init__(self, seed, stride=(1,)):
        self.rng = np.random.default_rng(seed)
        assert type(stride) is tuple

    def select_action(self, agent, observation):
        return self.rng.choice(np.flatnonzero(observation.legal_actions))


class Folds:
    def select_action(self, agent, observation):
        return 0


class Bets:
    def select_action(self, agent, observation):
        return 1


def evaluations(folder):
    return [row for row in rows(folder) if row["phase"] == "eval"]


def test_the_return_is_the_executors_own_from_each_seat(run):
    """Who bets wins one chip from who folds, whatever the cards."""
    players = {"executor": f"{__name__}:Bets", "eval_opponent": f"{__name__}:Folds"}
    wrappers = [("ClipReward", {"lower_bound": -0.5, "upper_bound": 0.5})]
    found = rows(run(env=KUHN, evaluate=True, episodes=4, wrappers=wrappers, **players))
    assert [row["seat"] for row in found] == ["player_0", "player_1"] * 2
    assert {(row["mean_raw_return"], row["mean_episode_return"]) for row in found} == {
        ("1.0", "0.5")
    }


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")  # an old matplotlib has some
def test_it_drives_the_summary_the_stop_the_plot_and_the_videos(tmp_path):
    (summary,) = run_experiment(
        "openspiel:tic_tac_toe",
        output_dir=tmp_path,
        seed=0,
        executor="q-learning",
        episodes=3000,
        eval_every=100,
        eval_episodes=25,
        eval_opponent="random",
        stop_at=0.5,
    )
    found = evaluations(summary.folder)
    returns = [float(row[f"return/{row['seat']}"]) for row in found]
    assert (summary.status, summary.best_return) == ("reached stop-at", 1)
    assert summary.evaluation_return == fmean(returns[-26:]) >= 0.5
    assert summary.mean_return == fmean(returns[-100:])
    curve = plot_runs(summary.folder, smooth=26).axes[0].lines[1]
    assert curve.get_ydata()[-1] == pytest.approx(summary.evaluation_return)


def test_only_evaluations_are_filmed_and_training_is_as_without_an_opponent(run):
    folder = run(env=KUHN, episodes=40, eval_opponent="random", dump_gifs=True, **LEARNS)
    best, records = -np.inf, []
    for number, row in enumerate(rows(folder), 1):
        if row["phase"] == "eval" and float(row["mean_raw_return"]) > best:
            best = float(row["mean_raw_return"])
            records.append(f"episode-{number:09d}.gif")
    assert sorted(path.name for path in (folder / "videos").iterdir()) == records
    alone = rows(run("alone", env=KUHN, episodes=40, **LEARNS))
    training = [row for row in rows(folder) if not row.pop("seat")]
    assert training == [row for row in alone if row["phase"] == "train"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "opponent", ["random", f"{__name__}:Wanderer", "q-learning run", "own run"]
)
def test_a_resumed_run_has_the_same_opponent_though_its_folder_is_gone(run, opponent):
    trust = opponent == "own run"  # whose executor only its checkpoint names
    if opponent == "q-learning run":
        opponent = run("other", env=KUHN, executor="q-learning")
    elif opponent == "own run":
        own = {"executor": f"{__name__}:Wanderer", "executor_args": {"stride": (1, 2)}}
        opponent = run("other", env=KUHN, **own)
    settings = {"env": KUHN, "eval_opponent": opponent, "save_freq": 7, "trust": trust, **LEARNS}
    whole = rows(run("whole", episodes=60, **settings))
    folder = run(episodes=30, **settings)
    checkpoints(folder)[-1].unlink()
    shutil.rmtree(folder.with_name("other"), ignore_errors=True)
    assert rows(run(episodes=60, resume=True, **settings)) == whole


def test_a_trained_run_is_a_stronger_opponent_and_loads_back(run):
    trained = run("trained", executor="q-learning", episodes=300, **NIM)
    before = contents(trained)

    def mean_against(opponent, name):
        folder = run(name, evaluate=True, episodes=200, eval_opponent=opponent, **NIM)
        return fmean(float(row["mean_raw_return"]) for row in rows(folder))

    assert mean_against(str(trained), "hard") < -0.4 < -0.2 < mean_against("random", "easy")
    env, executor = load_run(trained)
    assert isinstance(executor, mw.QLearningExecutor)
    assert mw.evaluate(env, {"player_0": executor, "player_1": None}, 50)["player_0"].wins == 50
    assert contents(trained) == before


def test_load_run_has_the_statistics_and_the_lesson_of_one_of_several_runs(run):
    curriculum = {"measure": "progress", "thresholds": [0.5], "parameters": {"length": [2, 5]}}
    wrappers = [("StandardizeObservation", None)]
    folder = run(episodes=4, num_runs=2, curriculum=curriculum, wrappers=wrappers)
    for path in (folder / "run-1", checkpoints(folder / "run-1")[-1]):
        env, executor = load_run(path, trust=True)
        assert env.state_dict()["v1/observation.0/group:walker/count"] == 2 * (3 + 3 + 6 + 6)
        assert mw.make_loop(env, executor).run_episode()["episode_length"] == 5
    with pytest.raises(ValueError, match="the folder of one run"):
        load_run(folder)
    (folder / "settings.json").unlink()
    with pytest.raises(ValueError, match=r"has no settings\.json"):
        load_run(folder / "run-1")


def test_load_run_opens_version_1():
    env, executor = load_run(STORED / "v1")
    assert (
        executor.get_metrics()["table_rows"]
        > 0
        < env.state_dict()["v1/reward.0/group:player/count"]
    )


def test_a_stored_run_of_version_2_resumes_to_the_rows_it_had(run, tmp_path):
    """Its only checkpoint is from half way, and its opponent's run is gone. Never rewrite it."""
    shutil.copytree(STORED / "v2", tmp_path / "runs/a")
    assert rows(run(env=KUHN, resume=True)) == rows(STORED / "v2")


class Watcher:
    """Notes the digit that the game shows, and what it observes of that."""

    seen: ClassVar = {"mine": [], "theirs": []}

    def __init__(self, env, side):
        self.env = env
        self.side = side

    def select_action(self, agent, observation):
        self.seen[self.side].append((self.env.environment.shown, observation.observation.item()))
        return 0


@pytest.mark.parametrize("form", ["parallel", "sequential"])
@pytest.mark.parametrize("per_agent", [False, True])
def test_an_opponent_observes_through_its_own_frozen_statistics(run, form, per_agent):
    game = {
        "env_args": {"digits": 9, "env_type": form},
        "wrappers": [("StandardizeObservation", {"per_agent": per_agent})],
        "executor": f"{__name__}:Watcher",
    }

    def check_scaled(side, folder):
        state = load_run(folder, trust=True)[0].state_dict()
        count, mean, m2 = (state[key].item() for key in list(state)[:3])  # alike for both agents
        shown, observed = np.array(Watcher.seen[side][-4 * 3 :]).T
        assert observed == pytest.approx((shown - mean) / np.sqrt(m2 / count), abs=1e-5)
        return mean

    other = run("other", episodes=1, executor_args={"side": "theirs"}, **game)
    kept = shutil.copytree(other, other.with_name("kept"))
    game |= {"executor_args": {"side": "mine"}, "eval_every": 5, "eval_episodes": 4, "seed": 2}
    for episodes in (5, 10):
        folder = run(episodes=episodes, eval_opponent=other, resume=episodes > 5, **game)
        assert abs(check_scaled("mine", folder) - check_scaled("theirs", kept)) > 0.1
        shutil.rmtree(other, ignore_errors=True)


def test_a_checkpoint_of_version_2_takes_the_statistics_from_its_opponents_file(run):
    game = {"wrappers": [("StandardizeObservation", None)], "env_args": {"digits": 5}}
    other = run("other", executor="tests.experiments.games:Threshold", episodes=1, **game)
    game |= {"eval_opponent": other, "eval_every": 2, "trust": True}
    whole = rows(run("whole", episodes=8, **game))
    path = checkpoints(run(episodes=2, **game))[-1]
    with np.load(path) as stored:
        entries = [name for name in stored if not name.startswith(("header", "opponent_stat"))]
    rewrite(path, {"version": 2, "entries": entries})
    moved = other.rename(other.with_name("moved"))
    with pytest.raises(ValueError, match="Put that file back"):
        run(episodes=8, resume=True, **game)
    moved.rename(other)
    assert rows(run(episodes=8, resume=True, **game)) == whole


def test_an_opponent_with_statistics_of_the_shared_state_is_refused(run):
    def duel(name, **options):
        game = {
            "env_args": {"with_state": "observations"},
            "wrappers": [("StandardizeObservation", options)],
            "episodes": 2,
        }
        return run(name, eval_every=1, eval_opponent=run(f"{name}'s opponent", **game), **game)

    with pytest.raises(ValueError, match="Train both without include_state"):
        duel("a", include_state=True)
    assert evaluations(duel("b"))


def test_an_opponent_needs_the_wrappers_that_shaped_its_observations(run):
    wrappers = [("StandardizeObservation", None)]
    settings = {"evaluate": True, "episodes": 1, "eval_opponent": run("other", wrappers=wrappers)}
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="Give the same --wrapper"):
        run(**settings)
    assert len(rows(run(wrappers=wrappers, **settings))) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_opponent": "random", "eval_every": None}, "add --eval-every"),
        ({"eval_opponent": "randm"}, "Give --eval-opponent random, module:factory, a checkpoint"),
        ({"eval_opponent": "absent:make"}, "Cannot import"),
        ({"eval_opponent": "random", "env": "gymnasium:CartPole-v1"}, "has one agent"),
    ],
)
def test_a_bad_opponent_is_refused_before_anything_is_written(run, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        run(**{"eval_every": 1} | settings)
    assert not (tmp_path / "runs").exists()

"""What was learned is used only where it fits."""

import shutil
from pathlib import Path

import pytest

import marl_wrappers as mw
from tests.experiments.reading import PERFECT, checkpoints, column, rows
from tests.experiments.test_opponents import Bets, Folds

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KUHN = "openspiel:kuhn_poker"
STORED = Path(__file__).parent / "stored" / "v1"
STACKED = {"env": KUHN, "wrappers": [("FrameStack", {"n": 2})], "executor": "q-learning"}


@pytest.mark.parametrize("use", ["restore", "eval_opponent"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"env": "openspiel:tic_tac_toe"}, "ENV was .*kuhn_poker', and is now .*tic_tac_toe"),
        ({"wrappers": None}, r"--wrapper was .*FrameStack.*, and is now \(\)"),
        ({"env_args": {"observation_type": "observation"}}, "--env-args was {}"),
    ],
)
def test_other_specs_are_refused(run, tmp_path, use, change, message):
    alone = shutil.copy(checkpoints(run(episodes=2, **STACKED))[0], tmp_path)
    settings = STACKED | {use: alone, "episodes": 2, "evaluate": True}
    with pytest.raises(ValueError, match=f"does not fit.*{message}"):
        run("b", **settings | change)
    assert len(rows(run("b", **settings))) == 2


def test_another_game_with_equal_specs_is_a_transfer(run):
    source = run(executor="q-learning", episodes=100)
    settings = {"executor": "q-learning", "evaluate": True, "episodes": 2, "num_runs": 2}
    with pytest.warns(UserWarning, match="--env-args was {}") as caught:
        folder = run("b", restore=source, env_args={"length": 20}, **settings)
    assert len(caught) == 1
    assert column(folder / "run-1", "mean_raw_return") == [20, 20]


def test_the_same_environment_in_another_spelling_is_no_difference(run):
    source = run(episodes=2, **STACKED)
    respelled = STACKED | {"wrappers": [("frame-stack", {"n": 2})]}
    assert len(rows(run("b", restore=source, episodes=2, **respelled))) == 2


@pytest.mark.parametrize("run_folder", ["", "run-0"])
def test_a_checkpoint_without_an_origin_is_compared_by_its_settings_file(run, tmp_path, run_folder):
    source = tmp_path / "old" / run_folder
    shutil.copytree(STORED / "checkpoints", source / "checkpoints")
    shutil.copy(STORED / "settings.json", tmp_path / "old")
    settings = {"executor": "q-learning", "wrappers": [("StandardizeReward", None)], "episodes": 1}
    run(env=KUHN, restore=source, **settings)
    with pytest.raises(ValueError, match=r"does not fit.*ENV was 'openspiel:kuhn_poker'"):
        run("b", env="openspiel:leduc_poker", restore=source, **settings)


def test_a_q_table_loads_only_for_its_own_specs():
    state = mw.QLearningExecutor(mw.make(KUHN)).state_dict()
    with pytest.raises(ValueError, match=r"player_0 has .*\[3, 3, 3\] and actions 0 to 8"):
        mw.QLearningExecutor(mw.make("openspiel:tic_tac_toe")).load_state_dict(state)
    mw.QLearningExecutor(mw.make("openspiel:misere(game=kuhn_poker())")).load_state_dict(state)


def pickled(env, note):
    executor = mw.PolicyExecutor(env, seed=0)
    executor.note = note
    return executor


@pytest.mark.parametrize("executor", [PERFECT, f"{__name__}:pickled"])
def test_set_cannot_change_an_executor_that_was_saved_whole(run, executor):
    settings = {"executor": executor, "episodes": 1, "trust": True}
    source = run(executor_args={"note": "old"}, **settings)
    with pytest.raises(ValueError, match=r"cannot change \['note'\].*{'note': 'old'}"):
        run("b", restore=source, executor_args={"note": "new"}, **settings)
    assert rows(run("b", restore=source, executor_args={"note": "old"}, **settings))


def either(bets=False):
    return Bets() if bets else Folds()


def test_the_attributes_of_one_class_are_not_given_to_another(run):
    settings = {"executor": f"{__name__}:either", "episodes": 1}
    source = run(executor_args={"bets": True}, **settings)
    with pytest.raises(ValueError, match=r"holds a Bets.*made a Folds.*--set"):
        run("b", restore=source, **settings)
    assert rows(run("b", restore=source, executor_args={"bets": True}, **settings))

"""A setting that cannot do what it was given for is warned of, and the run goes on."""

import shutil
from pathlib import Path

import pytest

from tests.experiments.reading import PERFECT, checkpoints, rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
GAMES = "tests.experiments.games"
KUHN = "openspiel:kuhn_poker"
STORED = Path(__file__).parent / "stored" / "v1"
STACKED = {"env": KUHN, "wrappers": [("FrameStack", {"n": 2})], "executor": "q-learning"}
LESSONS = {"measure": "progress", "thresholds": [0.5], "parameters": {"prize": [1, 2]}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"env": "openspiel:leduc_poker"}, "ENV was .*kuhn_poker', and is now .*leduc_poker"),
        ({"wrappers": None}, r"--wrapper was .*FrameStack.*, and is now \(\)"),
        ({"env_args": {"observation_type": "observation"}}, "--env-args was {}"),
    ],
)
def test_restoring_into_another_environment(run, tmp_path, change, message):
    alone = shutil.copy(checkpoints(run(episodes=2, **STACKED))[0], tmp_path)
    with pytest.warns(UserWarning, match=message) as caught:
        run("b", restore=alone, episodes=2, num_runs=2, **STACKED | change)
    assert len(caught) == 1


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
    with pytest.warns(UserWarning, match="ENV was 'openspiel:kuhn_poker'"):
        run("b", env="openspiel:leduc_poker", restore=source, **settings)


def test_set_cannot_change_an_executor_that_was_saved_whole(run):
    settings = {"executor": PERFECT, "episodes": 1}
    source = run(executor_args={"note": "old"}, **settings)
    run("same", restore=source, executor_args={"note": "old"}, **settings)
    with pytest.warns(UserWarning, match=r"--set has no effect on \['note'\]"):
        run("other", restore=source, executor_args={"note": "new"}, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": KUHN, "stop_at": 0, "eval_every": 1}, "mean tells --stop-at nothing"),
        ({"env": f"{GAMES}:Balanced", "stop_at": 0, "evaluate": True}, "add up to 0"),
        (
            {
                "env": KUHN,
                "curriculum": LESSONS | {"measure": "return", "parameters": {"players": [2, 2]}},
            },
            "mean tells the curriculum nothing",
        ),
        ({"eval_episodes": 2}, "without --eval-every"),
        ({"num_workers": 2}, "no effect on one run"),
        ({"curriculum": LESSONS | {"signal_smoothing": True}}, "signal_smoothing has no effect"),
        ({"curriculum": LESSONS, "env_args": {"prize": 5}}, r"\['prize'\], which the curriculum"),
    ],
)
def test_a_setting_without_effect(run, settings, message):
    with pytest.warns(UserWarning, match=message):
        assert rows(run(episodes=2, **settings))


def test_stop_at_in_a_game_without_a_constant_sum(run):
    assert len(rows(run(executor=PERFECT, stop_at=3, evaluate=True))) == 10


def test_looking_for_a_constant_sum_leaves_a_game_with_masks_as_it_is(run):
    game = "pettingzoo:classic/tictactoe-v3"
    watched = run("watched", game, episodes=3, evaluate=True, stop_at=9)
    assert rows(watched) == rows(run("plain", game, episodes=3, evaluate=True))

"""Opening a run or a checkpoint runs nothing that only its files name."""

import json
import pickle
import shutil
import sys

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.experiments import load_run
from tests.experiments.reading import GUESS, PERFECT, checkpoints, contents, rewrite, rows
from tests.experiments.test_resume import STORED, Touch

KUHN = "openspiel:kuhn_poker"
GAMES = "tests.experiments.games"
STRANGER = """
import marl_wrappers as mw

def game():
    return mw.make("openspiel:kuhn_poker")

def wrapper(env):
    return env

class Player(mw.RandomExecutor):
    pass

def masks(backend, agent):
    return [True, True]
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Tells whether someone else's module has been imported."""
    (tmp_path / "stranger.py").write_text(STRANGER)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: "stranger" in sys.modules
    sys.modules.pop("stranger", None)


def edit_settings(folder, **settings):
    record = json.loads((folder / "settings.json").read_text())
    record["settings"].update(settings)
    (folder / "settings.json").write_text(json.dumps(record))


def lessons(**parameters):
    return {"measure": "progress", "thresholds": [0.5], "parameters": parameters}


@pytest.mark.parametrize(
    "named",
    [
        {"executor": "stranger:Player"},
        {"wrappers": [("stranger:wrapper", None)]},
        {"env_args": {"legal_actions_fn": "stranger:masks"}},
        {"curriculum": lessons(legal_actions_fn=["stranger:masks"] * 2)},
    ],
    ids=list,
)
def test_code_in_the_settings_needs_trust_or_the_same_command(run, imported, named):
    folder = run(env=KUHN, episodes=2, trust=True, **named)
    del sys.modules["stranger"]
    before = contents(folder)
    for opening in (lambda: load_run(folder), lambda: run(env=KUHN, resume=True)):
        with pytest.raises(ValueError, match=r"only its files name: .*'stranger:.*--trust"):
            opening()
    assert not imported()
    assert contents(folder) == before
    assert len(rows(run(env=KUHN, resume=True, episodes=3, **named))) == 3
    assert len(rows(run(env=KUHN, resume=True, episodes=4, trust=True))) == 4
    assert mw.make_loop(*load_run(folder, trust=True)).run_episode()["episode_length"] > 1


@pytest.mark.parametrize(
    "env", ["stranger:game", "gymnasium:stranger:CartPole-v1", " gym:stranger:CartPole-v1"]
)
def test_an_id_that_imports_a_module_needs_trust(run, imported, env):
    folder = run(env=KUHN, episodes=1)
    edit_settings(folder, env=env)
    with pytest.raises(ValueError, match=f"the environment '{env}'"):
        load_run(folder)
    with pytest.raises(ValueError, match="cannot resume with"):
        run(env=KUHN, resume=True)
    assert not imported()


def test_a_stored_opponent_is_not_imported_by_a_resume_or_by_load_run(run, imported):
    settings = {"env": KUHN, "episodes": 1, "eval_every": 1}
    folder = run(eval_opponent="stranger:Player", **settings)
    del sys.modules["stranger"]
    with pytest.raises(ValueError, match="the executor 'stranger:Player'"):
        run(resume=True, **settings)
    edit_settings(folder, eval_opponent="random")  # so that only the checkpoint names it
    with pytest.raises(ValueError, match="the executor 'stranger:Player'"):
        run(resume=True, **settings)
    load_run(folder)
    assert not imported()


def test_a_function_that_is_named_as_the_executor_is_not_called(run, tmp_path):
    folder = run(env=KUHN, episodes=1)
    arguments = {"path": str(tmp_path / "made")}
    edit_settings(folder, executor="os:mkdir", executor_args=arguments, trust=True)
    origin = {"env": KUHN, "executor_args": arguments}
    rewrite(checkpoints(folder)[0], {"executor_name": "os:mkdir", "origin": origin, "trust": True})
    with pytest.raises(ValueError, match="unknown key 'trust'"):
        load_run(folder)
    record = json.loads((folder / "settings.json").read_text())
    record["trust"] = record["settings"].pop("trust")
    (folder / "settings.json").write_text(json.dumps(record))
    for opening in (
        lambda: load_run(folder),
        lambda: run(env=KUHN, resume=True),
        lambda: run("b", KUHN, restore=folder),
        lambda: run("b", KUHN, eval_opponent=folder, evaluate=True),
    ):
        with pytest.raises(ValueError, match=r"os:mkdir.*trust"):
            opening()
    assert {path.name for path in tmp_path.glob("**/")} == {
        tmp_path.name,
        "runs",
        "a",
        "checkpoints",
    }


@pytest.mark.parametrize("num_runs", [1, 2])
def test_a_pickle_needs_trust_though_the_caller_names_its_executor(run, tmp_path, num_runs):
    settings = {"executor": f"{GAMES}:Nested", "episodes": 1}
    folder = run(num_runs=num_runs, **settings)
    path = checkpoints(folder / "run-1" if num_runs > 1 else folder)[0]
    entry = np.frombuffer(pickle.dumps(Touch(tmp_path / "ran")), np.uint8)
    header = {"executor_form": "pickled state", "entries": ["executor/pickle"]}
    rewrite(path, header, **{"executor/pickle": entry})
    for opening in (
        lambda: load_run(path),
        lambda: run(resume=True, **settings),
        lambda: run(resume=True, num_workers=2 * (num_runs - 1), **settings),
        lambda: run("b", restore=path, **settings),
        lambda: run("b", eval_opponent=path, evaluate=True, **settings),
    ):
        with pytest.raises((ValueError, mw.WorkerError), match=r"a pickle that imports.*touch"):
            opening()
    assert not (tmp_path / "ran").exists()


def test_trust_is_not_stored(run):
    settings = {"env": KUHN, "executor": f"{GAMES}:random_policies", "episodes": 1}
    folder = run(**settings)
    run(resume=True, trust=True, **settings | {"episodes": 2})
    assert b"trust" not in b"".join(contents(folder).values())
    with pytest.raises(ValueError, match="a pickle that imports"):
        run(resume=True, **settings)


def test_trust_is_true_or_false(run):
    with pytest.raises(TypeError, match="True or False, not 'no'"):
        load_run(run(executor=PERFECT, episodes=1), trust="no")


def test_a_name_is_allowed_only_in_the_role_that_the_caller_gave_it(run):
    folder = run(episodes=1)
    edit_settings(folder, executor=GUESS)
    with pytest.raises(ValueError, match=f"the executor '{GUESS}'"):
        run(resume=True)


def test_the_environment_of_an_old_checkpoint_is_not_made_without_trust(run, tmp_path, imported):
    """It has no specs, so they are read from the environment that its settings name."""
    old = shutil.copytree(STORED, tmp_path / "old")
    edit_settings(old, env="stranger:game")
    settings = {"executor": "q-learning", "wrappers": [("StandardizeReward", None)], "episodes": 1}
    with pytest.raises(ValueError, match="the environment 'stranger:game'"):
        run(env=KUHN, restore=old, **settings)
    assert not imported()
    with pytest.warns(UserWarning, match="equal specs"):
        assert rows(run(env=KUHN, restore=old, trust=True, **settings))


@pytest.mark.parametrize("game", [KUHN, "pettingzoo:classic/tictactoe-v3", "gymnasium:Taxi"])
def test_our_own_executors_and_wrappers_and_plain_ids_need_no_trust(run, game):
    wrappers = [("frame-stack", {"n": 2}), ("marl_wrappers:StandardizeReward", None)]
    folder = run(env=game, executor="marl_wrappers:QLearningExecutor", wrappers=wrappers, steps=1)
    run(env=game, resume=True, episodes=2)
    assert load_run(folder)[1].get_metrics()["table_rows"] > 0

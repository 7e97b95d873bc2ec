"""Text gets the type of its parameter, or is refused."""

import json

import gymnasium
import pytest

from marl_wrappers.experiments import collect, load_run
from tests.experiments.games import Guess
from tests.experiments.reading import PERFECT, column, rows
from tests.experiments.test_configs import lessons_file

LAKE = "gymnasium:FrozenLake-v1"


def annotated(flag: bool | None = None, size: "int | None" = None, rate=0.5, mode="a", **others):
    return Guess(extra=(flag, size, rate, mode, others))


ANNOTATED = {"env": f"{__name__}:annotated", "executor": PERFECT, "episodes": 2}


@pytest.mark.parametrize(("text", "meant"), [("no", False), ("Off", False), ("yes", True)])
def test_a_word_for_a_boolean_reaches_the_backend_as_one(run, tmp_path, text, meant):
    settings = {"env": LAKE, "env_args": {"is_slippery": text}, "episodes": 1}
    run(**settings)
    env, _ = load_run(run(resume=True, **settings))
    assert (
        env.environment.unwrapped.P
        == gymnasium.make("FrozenLake-v1", is_slippery=meant).unwrapped.P
    )
    batches = [
        collect(LAKE, tmp_path / "a.npz", steps=20, seed=0, env_args={"is_slippery": each})
        for each in (text, meant, not meant)
    ]
    assert batches[0] == batches[1] != batches[2]


def test_lessons_get_the_types_of_annotations_and_defaults(run, tmp_path):
    lines = [
        'flag: ["false", n]',
        'size: ["20", "null"]',
        'rate: ["1", "1e-3"]',
        'mode: [no, "20"]',
    ]
    path = lessons_file(tmp_path, "\n  ".join([*lines, "level: [hard, easy]"]))
    assert column(run(curriculum=path, **ANNOTATED), "extra", str) == [
        "(False, 20, 1.0, 'no', {'level': 'hard'})",
        "(False, None, 0.001, '20', {'level': 'easy'})",
    ]


@pytest.mark.parametrize(
    ("name", "text", "message", "mended"),
    [
        ("flag", "maybe", "must be true or false", "true"),
        ("size", "'2.5'", "must be an integer", "2"),
        ("rate", "'0,5'", "must be a number", "0.5"),
        ("level", "no", "its type does not tell", "false"),
        ("level", "'20'", "its type does not tell", "20"),
        ("level", "'[1, 2'", "Check its brackets", "[1, 2]"),
    ],
)
def test_other_text_is_refused_with_its_file(run, tmp_path, name, text, message, mended):
    path = lessons_file(tmp_path, f"{name}: [{mended}, {text}]")
    with pytest.raises(ValueError, match=rf"lessons\.yaml, {name} is the text '.*{message}"):
        run(curriculum=path, **ANNOTATED)
    assert not (tmp_path / "runs").exists()
    assert rows(
        run(curriculum=lessons_file(tmp_path, f"{name}: [{mended}, {mended}]"), **ANNOTATED)
    )


@pytest.mark.parametrize(
    ("env", "texts", "values"),
    [
        (LAKE, {"max_episode_steps": "1"}, {"max_episode_steps": 1}),
        ("openspiel:kuhn_poker", {"players": "3"}, {"players": 3}),
        ("openspiel:leduc_poker", {"suit_isomorphism": "no"}, {"suit_isomorphism": False}),
        ("pettingzoo:classic/rps-v2", {"max_cycles": "2"}, {"max_cycles": 2}),
        (
            LAKE,
            {"with_state": "no", "check_actions": "off"},
            {"with_state": False, "check_actions": False},
        ),
        (
            LAKE,
            {"keep_all_agents": "no", "multi_agent": "no"},
            {"keep_all_agents": False, "multi_agent": False},
        ),
        (LAKE, {"backend_time_limit": "no"}, {"backend_time_limit": False}),
        (LAKE, {"keep_all_agents": "none"}, {"keep_all_agents": None}),
        ("openspiel:kuhn_poker", {"with_history": "no"}, {"with_history": False}),
        (LAKE, {"backend_time_limit": "5"}, {"backend_time_limit": 5}),
        (LAKE, {"with_state": "observations", "env_type": "sequential"}, None),
    ],
)
def test_backends_and_make_tell_their_types(run, env, texts, values):
    stored = (run(env=env, env_args=texts, episodes=1) / "settings.json").read_text()
    assert repr(json.loads(stored)["settings"]["env_args"]) == repr(values or texts)


def test_wrappers_and_executors_get_their_types_too(run):
    wrappers = [("StandardizeObservation", {"per_agent": "no"}), ("TimeLimit", {"max_steps": "2"})]
    folder = run(executor=PERFECT, executor_args={"fail": "no"}, wrappers=wrappers, episodes=1)
    assert column(folder, "episode_length") == [2]
    assert "v1/observation.0/group:walker/count" in load_run(folder, trust=True)[0].state_dict()

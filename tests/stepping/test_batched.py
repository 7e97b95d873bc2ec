"""The batched steppers against the one-at-a-time ones, step for step, on the random scripts."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest

import marl_wrappers as mw
from examples.batched_simulator import Rendezvous
from marl_wrappers.core.environment import stack_of
from marl_wrappers.testing import check_environment
from tests.core.test_array_env import joint_actions, row_of_step
from tests.support.batched import ALONE, BATCHED, BatchedParallel, BatchedSequential
from tests.support.playing import assert_same, history, play, random_action
from tests.support.rows import assert_rows_match

both_forms = pytest.mark.parametrize("form", BATCHED)
pytestmark = pytest.mark.filterwarnings("error")


def stack(env):
    return mw.ValidateSpecs(mw.FrameStack(mw.AppendPreviousAction(mw.TimeLimit(env, 4)), 2))


def rows_alone(form, count, **options):
    return [mw.make(functools.partial(ALONE[form], row), **options) for row in range(count)]


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("parallel", {"unequal": True}),
        ("parallel", {"keep_all_agents": True}),
        ("sequential", {}),
        ("sequential", {"groups": {"all": ["red_2", "blue_0", "red_0", "blue_1", "red_1"]}}),
    ],
)
@pytest.mark.parametrize("wrapper", [mw.Wrapper, stack])
@pytest.mark.sweep_except(
    lambda options, wrapper: "groups" in options if wrapper is stack else "unequal" in options
)
def test_each_row_is_what_the_other_stepper_gives(form, options, wrapper):
    options = {"nested": True, "with_state": True, **options}
    vector = wrapper(mw.make_vector(BATCHED[form], 6, **options))
    singles = list(map(wrapper, rows_alone(form, 6, **options)))
    assert_rows_match(vector, singles, 80)
    assert vector.agents == [single.agents for single in singles]
    (alone,) = rows_alone(form, 1, **options)
    assert_same(
        history(wrapper(mw.make(BATCHED[form], **options)), 80), history(wrapper(alone), 80)
    )


@pytest.mark.parametrize(
    ("form", "options"),
    [("parallel", {}), ("parallel", {"keep_all_agents": True}), ("sequential", {})],
)
@pytest.mark.sweep_except(lambda options: not options)
def test_some_rows_move_while_the_others_stand_still(form, options):
    rng, vector = np.random.default_rng(0), mw.make_vector(BATCHED[form], 5, **options)
    singles = rows_alone(form, 5, **options)
    latest = [single.reset() for single in singles]
    vector.reset()
    for _ in range(150):
        rows = np.sort(rng.choice(5, rng.integers(1, 6), replace=False))
        if rng.random() < 0.06:
            step = stack_of(vector).reset(None, rows)
            expected = [singles[row].reset() for row in rows]
        else:
            actions = [random_action(singles[row], latest[row], rng) for row in rows]
            step = stack_of(vector).step(joint_actions(vector, actions), rows)
            expected = [singles[row].step(a) for row, a in zip(rows, actions, strict=True)]
        for place, (row, timestep) in enumerate(zip(rows, expected, strict=True)):
            assert step.step_type[place] == timestep.step_type
            assert_same(row_of_step(vector, step, place), list(timestep[1:]))
            latest[row] = timestep


@both_forms
def test_finished_episodes_infos_and_pictures(form):
    vector, count = mw.make_vector(BATCHED[form], 3), 0
    plays = vector.environment[0].plays
    for _ in play(vector, 60):
        assert [info["red_0"]["time"] for info in vector.infos] == [each.time for each in plays]
        assert [picture[0, 0, 0] for picture in vector.render()] == [each.time for each in plays]
        for row, length, returns in vector.finished_episodes:
            assert (length, returns) == (plays[row].time, plays[row].returns)
            count += 1
    assert count > 6


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.sweep_except(lambda workers: not workers)
def test_a_row_under_its_seed_is_the_single_environment_in_every_episode(workers):
    with mw.make_vector(Rendezvous, 5, workers, env_preprocess_wrappers=[(stack, None)]) as vector:
        assert_rows_match(vector, [stack(mw.make(Rendezvous)) for _ in range(5)], 40)
    starts = [
        t.observation["walker_0"].observation
        for t in history(stack(mw.make(Rendezvous)), 99)
        if t.first()
    ]
    assert len(np.unique(starts, axis=0)) > 4


def test_the_example_and_all_that_takes_an_environment(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/batched_simulator.py", run_name="__main__")
    assert "towards each other: 100%" in capsys.readouterr().out
    assert check_environment(Rendezvous, max_steps=200).passed
    export = mw.to_pettingzoo(mw.make(Rendezvous))
    assert export.reset(seed=0)[0]["walker_0"].tolist() == [0, 8]
    behaviors = mw.to_behaviors(mw.make_vector(Rendezvous, 4))
    behaviors.reset()
    assert len(behaviors.get_steps("walker")[0]) == 8


@both_forms
def test_an_illegal_action_moves_no_row(form):
    vector = mw.make_vector(BATCHED[form], 3)
    action = random_action(vector, vector.reset(), np.random.default_rng(0))
    (action if form == "sequential" else action["red"])[2] = 9
    with pytest.raises(mw.IllegalActionError, match="in row 2"):
        vector.step(action)
    assert [each.time for each in vector.environment[0].plays] == [0, 0, 0]


@both_forms
def test_reward_before_an_entry_is_kept_and_after_an_exit_is_never_lost_by_default(form):
    class Generous(BATCHED[form]):
        def tables(self):
            return super().tables() | {"rewards": np.ones(len(self.plays))}

    lives = {"a": (0, 6, False), "late": (3, 6, False), "early": (0, 2, True)}

    def returns(**options):
        vector = mw.make_vector(Generous, 2, lives=lives, groups={"all": list(lives)}, **options)
        return next(vector.finished_episodes for t, _ in play(vector, 20) if t.last().any())[
            0
        ].returns

    with pytest.raises(
        mw.BackendError, match=r"'early'.*keep_all_agents=True.*keep_all_agents=False"
    ):
        returns()
    assert returns(keep_all_agents=True) == {"a": 6, "late": 6, "early": 6}
    assert returns(keep_all_agents=False) == {"a": 6, "late": 6, "early": 2}


@pytest.mark.parametrize("seed", range(3))
def test_kept_agents_that_take_turns_are_what_each_row_would_give_alone(seed):
    venv = mw.make_vector(BatchedSequential, 5, keep_all_agents=True)
    streams = iter(range(5))
    rows = mw.make_vector(lambda: ALONE["sequential"](next(streams)), 5, keep_all_agents=True)
    for timestep, action in play(venv, 80, seed):
        assert_same(timestep, rows.reset() if action is None else rows.step(action))
        assert_same(venv.current_agent, rows.current_agent)


@pytest.mark.parametrize(
    ("base", "change", "message"),
    [
        (
            BatchedParallel,
            {"rewards": np.zeros((5, 3))},
            r"rewards.*\(3, 5\) or \(3,\), found \(5, 3\)",
        ),
        (BatchedParallel, {"terminations": [2, 0, 0]}, "terminations.*cannot hold 2"),
        (BatchedParallel, {"observations": {}}, "observation of agent 'red_0'"),
        (BatchedParallel, {"legal_actions": {"red_1": np.ones(4)}}, "mask of agent 'red_1'"),
        (BatchedParallel, {"in_play": False}, "over before any move"),
        (BatchedSequential, {"agent": [0, 7, 0]}, "row 1.*number 7"),
        (BatchedSequential, {"agent": 0}, "3 whole numbers"),
    ],
)
def test_a_report_that_does_not_fit_names_its_cause(base, change, message):
    class Broken(base):
        def report(self):
            return super().report()._replace(**change)

    with pytest.raises(mw.BackendError, match=message):
        mw.make_vector(Broken, 3).reset()


def test_a_simulator_that_has_its_rows_already():
    def make():
        simulator = Rendezvous()
        simulator.num_envs = 4
        return simulator

    assert mw.wrap(make()).reset().step_type.shape == (4,)
    assert mw.make_vector(make, 4).num_envs == 4
    with pytest.raises(ValueError, match="exists already with 4 rows"):
        mw.make_vector(make, 8)


def test_other_refusals_and_warnings():
    class Restless(Rendezvous):
        holds_rows_still = False

    vector = mw.make_vector(Restless, 2)
    vector.reset()
    with pytest.raises(ValueError, match="all its rows at once"):
        stack_of(vector).step([np.ones((1, 2), int)], np.array([0]))
    with pytest.raises(ValueError, match="needs equal spaces"):
        mw.make(BatchedSequential, unequal=True)
    with pytest.warns(UserWarning, match="far slower"):
        mw.make_vector(lambda: mw.ClipReward(mw.make(Rendezvous)), 2)

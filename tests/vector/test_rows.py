"""A vector against single environments, step for step."""

import functools

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import assert_same, history, play, random_action
from tests.support.rows import assert_rows_match
from tests.support.scripted import FORMS, Fixed, ScriptedParallel

both_forms = pytest.mark.parametrize("form", FORMS)


def inside(env):
    env = mw.PadActions(mw.PadObservations(mw.FlattenObservation(mw.TimeLimit(env, 7))))
    return mw.StandardizeReward(mw.StandardizeObservation(env, include_state=True))


def outside(env):
    return mw.TimeLimit(mw.FrameStack(mw.AppendPreviousAction(mw.ClipReward(env)), 2), 6)


@both_forms
@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.sweep_except(
    lambda form, workers, wrapped: (
        (form, workers, wrapped)
        in {
            ("parallel", 0, False),
            ("sequential", 0, True),
            ("parallel", 1, True),
            ("sequential", 3, False),
        }
    )
)
def test_rows_match_single_environments(form, workers, wrapped):
    def make():
        raw = FORMS[form](nested=True, unequal=wrapped or form == "parallel")
        env = mw.wrap(raw, with_state=True)
        return inside(env) if wrapped else env

    with mw.make_vector(make, 5, workers) as vector:
        assert_rows_match(outside(vector), [outside(make()) for _ in range(5)], 40)
        if not wrapped:
            assert_rows_match(vector, [make() for _ in range(5)], 40)


@pytest.mark.parametrize(
    ("name", "workers", "options"),
    [
        ("openspiel:leduc_poker", 0, {}),
        ("openspiel:kuhn_poker", 2, {"observation_type": "string", "with_state": True}),
        ("openspiel:goofspiel(num_cards=4)", 0, {}),
        ("pettingzoo:classic/go", 0, {"board_size": 3}),
        ("pettingzoo:mpe/simple_tag-v4", 2, {"max_cycles": 4, "continuous_actions": True}),
        ("gymnasium:Blackjack-v1", 0, {}),
    ],
)
@pytest.mark.sweep_except(lambda name: "mpe" not in name)
def test_real_backends(name, workers, options):
    with mw.make_vector(name, 3, workers, **options) as vector:
        assert_rows_match(vector, [mw.make(name, **options) for _ in range(3)], 30)


def test_one_seed_gives_different_rows_and_the_same_data_at_any_worker_count():
    with mw.make_vector(ScriptedParallel, 4, 2) as remote:
        local = history(mw.make_vector(ScriptedParallel, 4), 30)
        assert_same(history(remote, 30), local)
    starts = local[0].observation["red"].observation[:, 0]
    assert len(np.unique(starts, axis=0)) == 4
    other = mw.make_vector(ScriptedParallel, 4).reset(seed=1).observation["red"].observation[:, 0]
    assert len(np.unique([*starts, *other], axis=0)) == 8


@both_forms
def test_finished_episodes_have_raw_returns(form):
    vector, count = mw.RewardLambda(mw.make_vector(FORMS[form], 3), lambda r: 9), 0
    for timestep, _ in play(vector, 60):
        assert [each.row for each in vector.finished_episodes] == list(*timestep.last().nonzero())
        for row, length, returns in vector.finished_episodes:
            raw = vector.environment[row]
            assert (length, returns) == (raw.time, raw.returns)
            count += 1
    assert count > 6


@both_forms
@pytest.mark.sweep_except(lambda form: form == "parallel")
def test_statistics_around_a_vector_pool_what_those_inside_merge_to(form):
    around = mw.StandardizeObservation(mw.make_vector(FORMS[form], 4))
    entries = [(mw.StandardizeObservation, None)]
    for workers in (0, 2):
        with mw.make_vector(FORMS[form], 4, workers, env_preprocess_wrappers=entries) as within:
            within.load_state_dict(around.state_dict())  # which must count once, not once per row
            for env in (around, within):
                history(env, 20, seed=workers)
            assert_same(within.state_dict(), around.state_dict(), 1e-10)
            within.freeze()
            history(within, 5)
            assert_same(within.state_dict(), around.state_dict(), 1e-10)


def test_final_observations_are_standardised_like_any_other():
    plain, vector = mw.make_vector(Fixed, 2), mw.StandardizeObservation(mw.make_vector(Fixed, 2))
    seen = np.array([timestep.observation["agent"].observation for timestep in history(plain, 5)])
    last = history(vector, 5)[-1]
    assert last.last().all()
    expected = (seen[-1] - seen.mean((0, 1, 2))) / seen.std((0, 1, 2))
    assert_same(last.observation["agent"].observation, expected, 1e-4)


@pytest.mark.parametrize("workers", [0, 2])
def test_send_recv_infos_render_options_and_bad_actions(workers):
    class Told(ScriptedParallel):
        def begin(self, seed, options):
            super().begin(seed, options)
            self.infos["red_0"]["options"] = options

    make = functools.partial(Told, lives={"red_0": (0, 2, True)})
    rng = np.random.default_rng(0)
    with mw.make_vector(make, 3, workers) as vector:
        vector.send(None)
        assert vector.recv().first().all()
        timestep = vector.reset(seed=0, options={"level": 3})
        action = random_action(vector, timestep, rng)
        for bad in (9, -1, 0.5, np.nan):
            with pytest.raises(mw.IllegalActionError, match="'red_0' in row 2"):
                vector.step({"red": np.array([*action["red"][:2], [bad]])})
        for bad in ({"red": action["red"][:, 0]}, {"red_0": action["red"]}, action["red"], {}):
            with pytest.raises(mw.IllegalActionError, match="red"):
                vector.step(bad)
        assert [info["red_0"]["time"] for info in vector.infos] == [0, 0, 0]
        vector.send(action)
        for early in (lambda: vector.step(action), lambda: vector.infos):
            with pytest.raises(RuntimeError, match=r"recv\(\)"):
                early()
        timestep = vector.recv()
        with pytest.raises(RuntimeError, match=r"send\(actions\)"):
            vector.recv()
        assert [picture[0, 0, 0] for picture in vector.render()] == [1, 1, 1]
        assert vector.step(random_action(vector, timestep, rng)).last().all()
        assert (vector.agents, vector.num_agents) == ([[], [], []], [0, 0, 0])
        vector.send(None)
        assert vector.recv().first().all()
        assert vector.infos[2]["red_0"]["options"] == {"level": 3}
        vector.send(random_action(vector, vector.reset(seed=0), rng))
        assert vector.reset(seed=0).first().all()


def test_a_masked_move_names_its_row_and_closing_turns_take_anything():
    vector = mw.make_vector("pettingzoo:classic/go", 3, board_size=3)
    vector.reset()
    vector.step([9, 0, 0])
    with pytest.raises(mw.IllegalActionError, match="'white_0' in row 2 is illegal: it is masked"):
        vector.step([9, 1, 0])
    assert vector.step([9, 1, 1]).observation.terminal.tolist() == [True, False, False]
    assert vector.step([None, 2, 2]).last().tolist() == [True, False, False]
    assert vector.step([-5, 5, 5]).first().tolist() == [True, False, False]


def test_views_on_request():
    with mw.make_vector(Fixed, 2, 1, copy=False) as vector:
        first, second = (timestep.observation["agent"] for timestep, _ in play(vector, 1))
        assert np.shares_memory(first.observation, second.observation)
    assert_same(second.observation, history(mw.make_vector(Fixed, 2), 1)[1][3]["agent"][0])


def test_refusals():
    with pytest.raises(ValueError, match="PadObservations and PadActions"):
        mw.make_vector(FORMS["sequential"], 2, unequal=True)
    shared, sizes = Fixed(), iter(range(2, 9))
    with pytest.raises(ValueError, match="twice"):
        mw.make_vector(lambda: shared, 2)
    with pytest.raises(ValueError, match="Row 1 differs"):
        mw.make_vector(lambda: Fixed(spaces.Discrete(next(sizes))), 2)
    with pytest.raises(ValueError, match="2 seeds for 3 rows"):
        mw.make_vector(Fixed, 3).reset(seed=[1, 2])
    with pytest.raises(ValueError, match="at most 16384"):
        mw.make_vector(Fixed, 10**9)
    with pytest.raises(ValueError, match="GiB"):
        mw.make_vector(lambda: Fixed(spaces.Box(0, 1, (500, 500))), 16_000)
    ours = mw.wrap(Fixed())
    with pytest.raises(ValueError, match="cannot be sent to workers"):
        mw.make_vector(lambda: ours and Fixed(), 2, 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_statistics_that_the_factory_loads_count_once(workers):
    def make(state=None):
        env = mw.StandardizeObservation(mw.wrap(Fixed()))
        env.load_state_dict(state or env.state_dict())
        env.reset()
        return env

    key, trained = "v1/observation.0/group:agent/count", make()
    history(trained, 48)
    with mw.make_vector(make, 8, workers, state=trained.state_dict()) as vector:
        assert (trained.state_dict()[key], vector.state_dict()[key]) == (100, 116)


def test_a_reset_after_send_is_the_same_at_any_worker_count():
    def starts(workers):
        with mw.make_vector(Fixed, 2, workers) as vector:
            history(vector, 5)
            vector.send(None)
            return vector.reset()

    assert_same(starts(0), starts(1))

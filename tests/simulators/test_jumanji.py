import jumanji
import numpy as np
import pytest
from gymnasium import spaces
from jumanji import wrappers
from jumanji.environments.logic.minesweeper.generator import UniformSamplingGenerator
from jumanji.environments.routing.cleaner.generator import RandomGenerator as Rooms
from jumanji.environments.routing.connector.generator import UniformRandomGenerator

import marl_wrappers as mw
from marl_wrappers.adapters.registry import known_ids
from marl_wrappers.testing import reproduce
from tests.simulators.playing import assert_refuses_reset_options, play
from tests.simulators.raw_jax import compare_with_jumanji
from tests.simulators.twins import Twins
from tests.support.futures import future
from tests.support.playing import assert_same, differ

SEEDS = list(range(12))
SNAKE = "jumanji:Snake-v1"
SMALL = {"num_rows": 3, "num_cols": 3, "time_limit": 4}


def cleaner(time_limit=3):
    """Its grid has as many rows as it has agents."""
    return jumanji.make("Cleaner-v0", generator=Rooms(3, 3, 3), time_limit=time_limit)


def small_snake():
    return jumanji.make("Snake-v1", **SMALL)


def test_a_limit_that_the_game_calls_termination_truncates_but_a_real_end_on_that_step_does_not():
    raw = cleaner(time_limit=6)
    twins = Twins(lambda: raw, 32, with_state="observations")
    endings = compare_with_jumanji(twins, raw, list(range(32)), 8)
    assert len(endings) == 32
    assert {discounts[0] for length, discounts in endings if length == 6} == {0, 1}
    for timestep in play(twins.vector, 0, 30)[0]:
        grids = timestep.observation["agent"].observation["grid"]
        dirty = (grids == 0).any((2, 3))
        assert (timestep.discount["agent"] == dirty).all()


def test_agents_that_finish_early_are_kept_and_paid():
    raw = jumanji.make("Connector-v3", generator=UniformRandomGenerator(4, 3), time_limit=6)
    venv = mw.make_vector(lambda: raw, len(SEEDS))
    assert len(compare_with_jumanji(venv, raw, SEEDS, 8)) == len(SEEDS)
    seen = [t.observation["agent"] for t in play(venv, 0, 6)[0]][4]
    finished = ~seen.observation["grid"].any((2, 3)) & ~seen.terminal
    assert finished.any()
    assert (seen.legal_actions[finished] == [1, 0, 0, 0, 0]).all()


def test_each_agent_gets_its_own_view():
    raw = jumanji.make("LevelBasedForaging-v0", time_limit=3)
    venv = mw.make_vector(lambda: raw, 2)
    assert venv.observation_spaces["agent_1"]["agents_view"].shape == (12,)
    assert compare_with_jumanji(venv, raw, SEEDS[:2], 5) == [(3, [1, 1])] * 2


def test_a_mask_of_combinations_makes_one_discrete_action():
    raw = jumanji.make("Minesweeper-v0", generator=UniformSamplingGenerator(3, 4, 2))
    twins = Twins(lambda: raw, len(SEEDS))
    assert twins.action_spaces == {"agent_0": spaces.Discrete(12)}
    endings = compare_with_jumanji(twins, raw, SEEDS, 12)
    assert [discounts for _, discounts in endings] == [[0]] * len(SEEDS)


def test_a_mask_that_could_mean_two_things_is_refused():
    with pytest.raises(ValueError, match=r"not clear.*\(2, 2\).*BatchedParallelAdapter"):
        mw.make("jumanji:Minesweeper-v0", generator=UniformSamplingGenerator(2, 2, 1))


def test_one_agent_in_make_and_a_new_seed_for_a_snapshot():
    env = mw.make("jumanji:Game2048-v1", board_size=3)
    timestep = env.reset(seed=0)
    snapshot = env.snapshot()
    expected = future(env, timestep, 4)
    assert differ(future(env, env.restore(snapshot, seed=1), 4), expected)
    assert_same(future(env, env.restore(snapshot), 4), expected)
    assert_refuses_reset_options(env)


def test_a_rollout_worker_samples_with_infos():
    with mw.RolloutWorker(cleaner, None, None, 60, num_envs=4, info_keys=["num_dirty_tiles"]) as w:
        rows = w.sample()["default"]
    dirty = (rows["next_observation"]["grid"] == 0).sum((1, 2))
    assert (rows["info/num_dirty_tiles"] == dirty).all()


@pytest.mark.parametrize("check", ["time_limit_is_truncation", "rows_are_independent"])
def test_the_conformance_checks_take_it(check):
    assert reproduce(small_snake, check, max_steps=40).status == "passed"


def test_its_own_wrappers_work_unless_they_reset_or_batch():
    class Generous(wrappers.Wrapper):
        def step(self, state, action):
            state, timestep = super().step(state, action)
            return state, timestep.replace(reward=7.0)

    class Impatient(wrappers.Wrapper):
        def step(self, state, action):
            state, timestep = super().step(state, action)
            return state, timestep.replace(discount=0.5)

    raw = jumanji.make("Snake-v1", **SMALL | {"time_limit": 1})
    timestep = play(mw.make_vector(lambda: Generous(raw), 1), 0, 1)[0][1]
    assert timestep.last() and timestep.reward["agent"] == 7 and timestep.discount["agent"] == 1
    assert np.isnan(play(mw.make_vector(lambda: Impatient(raw), 1), 0, 1)[0][1].reward["agent"])
    for unfit in (wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper):
        wrapped = Generous(unfit(raw))
        with pytest.raises(
            ValueError, match=f"Leave {unfit.__name__} out, or pass its `unwrapped`"
        ):
            mw.wrap(wrapped)
    assert mw.wrap(wrapped.unwrapped).possible_agents == ["agent_0"]


@pytest.mark.parametrize("wrapper", [wrappers.JumanjiToGymWrapper, wrappers.JumanjiToDMEnvWrapper])
def test_the_game_is_taken_out_of_its_gym_and_dm_env_wrappers(wrapper):
    wrapped = wrapper(cleaner())
    with pytest.raises(mw.BackendError, match=r"stand for 3.*Jumanji, pass its `unwrapped`"):
        mw.wrap(wrapped).reset()
    assert len(mw.wrap(wrapped.unwrapped).possible_agents) == 3


def test_ids_and_their_errors():
    assert SNAKE in known_ids()
    with pytest.raises(ValueError, match="Did you mean 'Snake-v1'"):
        mw.make("jumanji:Snake")
    with pytest.raises(TypeError, match=r"reset\(seed=3\)"):
        mw.make(SNAKE, seed=3)
    with pytest.raises(ValueError, match="with_state='observations'"):
        mw.make(SNAKE, with_state=True)


def test_no_id_starts_a_download(monkeypatch):
    monkeypatch.setattr(jumanji, "make", None)
    assert "jumanji:Sokoban-v0" not in known_ids()
    with pytest.raises(ValueError, match=r"downloads.*jumanji\.make\(\)"):
        mw.make("jumanji:Sokoban-v0")

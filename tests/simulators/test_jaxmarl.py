import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.adapters.jaxmarl import jaxmarl
from marl_wrappers.adapters.registry import known_ids
from tests.simulators.playing import (
    assert_close,
    assert_refuses_reset_options,
    assert_same_future,
    of_agent,
    play,
)
from tests.simulators.raw_jax import compare_with_jaxmarl, counted_compilations, key_of
from tests.simulators.twins import Twins

SEEDS = [11, 12, 13, 14, 15, 16]
SPREAD = "jaxmarl:MPE_simple_spread_v3"
RIDDLE = "jaxmarl:switch_riddle"


@pytest.fixture(scope="module")
def spread():
    with mw.make_vector(SPREAD, len(SEEDS), max_steps=5) as made:
        yield made


@pytest.fixture(scope="module")
def riddle():
    with mw.make_vector(RIDDLE, len(SEEDS)) as made:
        yield made


def test_a_time_limit_is_a_truncation_with_the_final_observation(spread):
    raw = jaxmarl.make("MPE_simple_spread_v3", max_steps=5)
    endings = compare_with_jaxmarl(spread, raw, SEEDS, 8)
    assert endings == [dict.fromkeys(raw.agents, 1)] * len(SEEDS)


def test_a_true_end_on_the_last_step_is_a_termination(riddle):
    raw = jaxmarl.make("switch_riddle")
    wait = np.full((len(SEEDS), raw.num_agents), raw.game_actions["NOTHING"])
    riddle.reset(seed=0)
    for _ in range(raw.max_steps - 1):
        assert riddle.step({"agent": wait}).mid().all()
    wait[:2] = raw.game_actions["TELL"]
    timestep = riddle.step({"agent": wait})
    assert timestep.last().all()
    assert timestep.discount["agent"][:, 0].tolist() == [0, 0, 1, 1, 1, 1]


class Tightrope(jaxmarl.environments.multi_agent_env.MultiAgentEnv):
    """It ends as MABrax does, which needs Brax: by a fall, or on time with an info that says so."""

    episode_length = 3

    def __init__(self):
        super().__init__(1)
        self.agents = ["walker"]
        self.observation_spaces = {"walker": jaxmarl.environments.spaces.Box(0, 3, (1,))}
        self.action_spaces = {"walker": jaxmarl.environments.spaces.Discrete(2)}

    def reset(self, key):
        return {"walker": jnp.zeros(1)}, jnp.zeros(())

    def step_env(self, key, time, actions):
        time += 1
        fell, late = actions["walker"] == 1, time >= self.episode_length
        dones = dict.fromkeys(["walker", "__all__"], fell | late)
        infos = {"truncation": jnp.float32(late & ~fell)}
        return {"walker": time[None]}, time, {"walker": jnp.ones(())}, dones, infos


def test_the_truncation_that_brax_reports_is_heeded():
    with mw.make_vector(Tightrope, 2) as venv:
        venv.reset(seed=0)
        for actions in ([[0], [0]], [[0], [0]], [[0], [1]]):
            timestep = venv.step({"walker": np.array(actions)})
        assert timestep.last().tolist() == [True, True]
        assert of_agent(venv, timestep.discount, "walker").tolist() == [1, 0]


def test_jaxnav_has_all_its_discrete_actions_and_an_info_for_each_agent():
    small = {"lidar_num_beams": 4, "map_params": {"map_size": (7, 7), "fill": 0.1}}
    raw = jaxmarl.make("jaxnav", act_type="Discrete", **small)
    env = mw.wrap(raw)
    seen = env.reset(seed=3).observation
    assert [each.legal_actions.tolist() for each in seen.values()] == [[True] * 15] * 2
    actions = {"agent_0": 12, "agent_1": 2}
    timestep = env.step(actions)
    _, state = jax.jit(raw.reset)(key_of(3, 0))
    seen, _, _, _, infos = jax.jit(raw.step_env)(key_of(3, 1), state, actions)
    assert infos["Return"][0] != infos["Return"][1]
    for number, agent in enumerate(raw.agents):
        assert_close(timestep.observation[agent].observation, seen[agent])
        assert_close(env.infos[agent], {name: both[number] for name, both in infos.items()})


def test_a_real_mask_of_the_wrong_length_is_refused():
    class Miscounts(Tightrope):
        def get_avail_actions(self, time):
            return {"walker": jnp.ones(3) * (time < 1)}

    with pytest.raises(mw.BackendError, match="walker"):
        mw.make(Miscounts).reset()


class Stroll(Tightrope):
    """Its limit is `max_steps`, and its clock has no name."""

    max_steps = 2

    def step_env(self, key, time, actions):
        seen, time, rewards, _, _ = super().step_env(key, time, actions)
        over = (actions["walker"] == 1) | (time >= self.max_steps)
        return seen, time, rewards, dict.fromkeys(["walker", "__all__"], over), {}

    def set_limit(self, steps):
        self.max_steps = steps


def test_a_time_limit_is_found_whatever_the_clock_is_called():
    venv = mw.make_vector(Stroll, 2)
    venv.reset(seed=0)
    for actions in ([[0], [0]], [[0], [1]]):
        timestep = venv.step({"walker": np.array(actions)})
    assert timestep.last().all()
    assert of_agent(venv, timestep.discount, "walker").tolist() == [1, 0]


def test_a_setting_that_cannot_reach_the_compiled_step_is_refused(spread):
    with pytest.raises(ValueError, match=r"'max_steps' would have no effect.*as a keyword"):
        spread.set_attr("max_steps", 3)
    assert spread.call("max_steps")[0] == 5  # the fixture gave it as a keyword
    assert play(spread, 0, 6)[0][6].last().all()
    env = mw.make(Stroll)
    with pytest.raises(ValueError, match=r"set_limit\(\) sets would have no effect"):
        env.call("set_limit", 1)
    assert env.call("max_steps") == 2
    assert env.call("action_space", "walker").n == 2


def test_a_subclass_must_override_step_env_and_not_step():
    def doubled(result):
        seen, state, rewards, dones, infos = result
        return seen, state, {"walker": 2 * rewards["walker"]}, dones, infos

    class InStep(Tightrope):
        def step(self, *arguments):
            return doubled(super().step(*arguments))

    class InStepEnv(Tightrope):
        def step_env(self, *arguments):
            return doubled(super().step_env(*arguments))

    with pytest.raises(ValueError, match=r"Override step_env\(\)"):
        mw.make(InStep)
    env = mw.make(InStepEnv)
    env.reset()
    assert env.step({"walker": 0}).reward == {"walker": 2}


def test_smax_has_masks_and_a_state_and_pays_dead_units():
    raw = jaxmarl.make("HeuristicEnemySMAX", num_allies=2, num_enemies=3, max_steps=14)
    twins = Twins(lambda: raw, len(SEEDS), with_state=True)
    endings = compare_with_jaxmarl(twins, raw, SEEDS, 17)
    assert len(endings) == len(SEEDS)
    assert {max(ending.values()) for ending in endings} == {0, 1}  # defeats and time limits
    assert "battle_won" in twins.infos[0]["ally_0"]
    paid_while_dead = [
        timestep.reward["ally"][~timestep.observation["ally"].observation.any(-1)].sum()
        for timestep in play(twins.vector, 0, 200)[0]
    ]
    assert sum(paid_while_dead) > 0


def test_spaces_are_those_of_the_real_arrays():
    raw = jaxmarl.make("overcooked")
    space = mw.wrap(raw).observation_spaces["agent_0"]
    assert (space.shape, space.dtype) == ((4, 5, 26), np.uint8)
    assert raw.observation_space("agent_0").shape != space.shape


def test_a_row_is_what_one_environment_gives_alone(riddle):
    timesteps, actions = play(riddle, SEEDS, 30)
    assert sum(timestep.last()[2] for timestep in timesteps) >= 3
    env = mw.make(RIDDLE)
    alone = env.reset(seed=SEEDS[2])
    for timestep, joint in zip(timesteps, actions, strict=False):
        assert timestep.step_type[2] == alone.step_type
        for agent in env.possible_agents:
            seen = of_agent(riddle, timestep.observation, agent).observation[2]
            assert_close(seen, alone.observation[agent].observation, 0)
            assert of_agent(riddle, timestep.reward, agent)[2] == alone.reward[agent]
        own = {agent: of_agent(riddle, joint, agent)[2] for agent in env.possible_agents}
        alone = env.reset() if alone.last() else env.step(own)


def test_a_vector_compiles_once():
    venv = mw.make_vector(RIDDLE, 3)
    with counted_compilations() as compilations:
        timesteps, _ = play(venv, 0, 30)
        play(venv, 1, 30)
    assert len(compilations) == 1
    assert type(timesteps[-1].observation["agent"].observation) is np.ndarray


def test_an_illegal_action_is_refused_before_any_row_moves(spread):
    def refused_step(good):
        bad = good["agent"].copy()
        bad[-1, -1] = 5
        with pytest.raises(mw.IllegalActionError):
            spread.step({"agent": bad})

    assert_same_future(spread, 0, refused_step)


def test_a_worker_plays_as_this_process_does(riddle):
    with mw.make_vector(RIDDLE, len(SEEDS), num_workers=2) as split:
        assert_close(play(split, 3, 20), play(riddle, 3, 20), 0)


def test_a_rollout_worker_samples():
    with mw.RolloutWorker(RIDDLE, None, None, 200, num_envs=8, seed=0) as worker:
        rows = worker.sample()["default"]
    assert rows["reward"][rows["terminal"]].any()
    assert not rows["reward"][~rows["terminal"]].any()


def test_importing_prints_nothing_and_keeps_the_streams():
    code = (
        "import io, sys, marl_wrappers as mw; own = sys.stderr = io.StringIO(); "
        f"mw.make({RIDDLE!r}); print(sys.stderr is own)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


def test_an_environment_that_resets_itself_is_refused():
    raw = jaxmarl.make("switch_riddle")
    raw.auto_reset = True  # as in MABrax, which needs Brax
    with pytest.raises(ValueError, match="auto_reset=False"):
        mw.wrap(raw)


def test_reset_options_are_refused(riddle):
    assert_refuses_reset_options(riddle)


def test_ids_and_their_errors():
    assert SPREAD in known_ids()
    with pytest.raises(TypeError, match=r"reset\(seed=3\)"):
        mw.make(SPREAD, seed=3)
    with pytest.raises(ValueError, match="Did you mean 'MPE_simple_spread_v3'"):
        mw.make("jaxmarl:simple_spread_v3")
    with pytest.raises(ValueError, match="not a dict with an entry for each of its agents"):
        mw.make("jaxmarl:storm_2p")

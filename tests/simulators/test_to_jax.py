import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest
from dm_env import StepType
from gymnasium import spaces
from pgx.tic_tac_toe import TicTacToe

import marl_wrappers as mw
from marl_wrappers.adapters.jaxmarl import jaxmarl
from tests.simulators.playing import assert_close, of_row
from tests.simulators.raw_jax import (
    compare_with_pgx,
    counted_compilations,
    key_of,
)
from tests.simulators.test_jaxmarl import Stroll, Tightrope
from tests.simulators.test_pgx import ThreeMoves
from tests.simulators.twins import Twins, keys_of

SEEDS = list(range(8))
KEY = jax.random.PRNGKey(3)
BOARD = "pgx:tic_tac_toe"


class Patrol(jaxmarl.environments.multi_agent_env.MultiAgentEnv):
    """A scout falls at random, and is paid all the same. The base has a nest of actions."""

    max_steps = 4

    def __init__(self):
        super().__init__(3)
        kinds = jaxmarl.environments.spaces
        self.agents = ["scout_0", "base", "scout_1"]
        self.observation_spaces = dict.fromkeys(self.agents, kinds.Box(1, 9, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, kinds.Discrete(3))
        parts = {"aim": kinds.Box(-1, 1, (2,)), "dials": kinds.MultiDiscrete([2, 3])}
        self.action_spaces["base"] = kinds.Dict(parts)

    def reset(self, key):
        return self.get_obs((1.0, jnp.ones(3, bool))), (1.0, jnp.ones(3, bool))

    def get_obs(self, state):
        seen = {agent: jnp.array([state[0], 1 + n]) for n, agent in enumerate(self.agents)}
        return seen | {"world_state": state[1]}

    def get_avail_actions(self, state):
        return dict.fromkeys(self.agents, jnp.array([1, 1, state[0] > 1]))

    def step_env(self, key, state, actions):
        time, alive = state[0] + 1, state[1] & (jax.random.uniform(key, 3) < 0.7)
        paid = 1 + actions["scout_0"] + actions["base"]["aim"][0] + actions["base"]["dials"][1]
        dones = dict(zip(self.agents, ~alive, strict=True))
        dones["__all__"] = ~alive.any() | (time > self.max_steps)
        rewards = dict.fromkeys(self.agents, paid)
        return self.get_obs((time, alive)), (time, alive), rewards, dones, {"alive": alive}


def patrol_actions(scouts=(0, 0), aim=(0.0, 0.0), dials=(0, 0)):
    return {"scout": np.array(scouts), "base": {"aim": np.array([aim]), "dials": np.array([dials])}}


@pytest.fixture(scope="module")
def board():
    return mw.to_jax(BOARD)


@pytest.fixture(scope="module")
def patrol():
    return mw.to_jax(Patrol, with_state=True)


@pytest.mark.parametrize(
    ("game", "options"),
    [
        (lambda: pgx.make("kuhn_poker"), {"with_state": "observations"}),
        (ThreeMoves, {"keep_all_agents": True}),
    ],
)
def test_pgx_equals_the_vector_and_the_raw_game(game, options):
    twins = Twins(game, len(SEEDS), **options)
    assert compare_with_pgx(twins, game(), SEEDS, 8) == len(SEEDS)


@pytest.mark.parametrize(
    "options",
    [
        {"with_state": True},
        {"keep_all_agents": False, "with_state": "observations"},
        {"backend_time_limit": 3, "groups": {"a": ["scout_1", "scout_0"], "b": ["base"]}},
    ],
)
def test_deaths_and_time_limits_equal_those_of_the_vector(options):
    twins = Twins(Patrol, 32, **options)
    timesteps = twins.play(list(range(32)), 5)
    assert twins.ended.all()
    scouts = next(iter(twins.groups))
    assert set(np.concatenate([t.discount[scouts][t.last()] for t in timesteps]).flat) == {0, 1}


def test_specs_are_those_of_a_vector_without_its_rows(board, patrol):
    for env, venv in [
        (board, mw.make_vector(BOARD, 2)),
        (patrol, mw.make_vector(Patrol, 2, with_state=True)),
    ]:
        state, timestep = jax.device_get(env.reset(KEY))
        values = {
            "observation": timestep.observation,
            "reward": timestep.reward,
            "discount": timestep.discount,
            "extra": jax.device_get(env.extras(state)),
        }
        for name in (*values, "action"):
            ours, theirs = (getattr(each, f"{name}_spec")() for each in (env, venv))
            own = jax.tree.map(lambda spec: (spec.shape, spec.dtype), ours)
            assert own == jax.tree.map(lambda spec: (spec.shape[1:], spec.dtype), theirs)
            if name in values:
                jax.tree.map(lambda spec, value: spec.validate(value), ours, values[name])
    assert patrol.action_spaces["scout_1"] == spaces.Discrete(3)
    with pytest.raises(AttributeError, match="no current_agent"):
        patrol.current_agent(state)


def rollout(env, keys, steps):
    """Each row plays its first legal action. Gives the timesteps and the agents, by time."""

    def play(carry, _):
        state, timestep = carry
        action = timestep.observation.legal_actions.argmax(1)
        return jax.vmap(env.step)(state, action), (timestep, env.current_agent(state))

    return jax.lax.scan(play, jax.vmap(env.reset)(keys), length=steps)[1]


def test_a_scan_plays_episode_after_episode_as_the_raw_game_does(board):
    timesteps, agents = jax.device_get(
        jax.jit(lambda keys: rollout(board, keys, 45))(keys_of(SEEDS))
    )
    # The first player takes 0, 2, 4 and 6, and wins with the seventh move.
    episode = [StepType.FIRST, *[StepType.MID] * 7, StepType.LAST]
    assert (episode * 5 == timesteps.step_type.T).all()
    assert (timesteps.observation.terminal.T == ([False] * 7 + [True] * 2) * 5).all()
    init = jax.jit(pgx.make("tic_tac_toe").init)
    for row, seed in enumerate(SEEDS):
        for number in range(5):
            first = init(key_of(seed, 8 * number)).current_player
            own = slice(9 * number, 9 * number + 9)
            assert agents[own, row][0] == first
            assert timesteps.reward[own, row][-2:].tolist() == ([-1, 1] if first else [1, -1])
    assert len({tuple(firsts) for firsts in agents[::9].T}) > 4


def test_a_row_is_the_same_alone_in_nested_batches_and_with_a_typed_key(patrol):
    def episodes(key):
        def play(state, _):
            state, timestep = patrol.step(state, patrol_actions(aim=(0.5, 0.0)))
            return state, (timestep, state)

        return jax.lax.scan(play, patrol.reset(key)[0], length=12)[1]

    timesteps, states = jax.vmap(jax.vmap(episodes))(keys_of(range(6)).reshape(2, 3, 2))
    alone, its_states = episodes(jax.random.key(5))
    assert alone.first().sum() >= 2
    assert_close(of_row(timesteps, (1, 2)), alone, 0)
    for part in (patrol.extras, patrol.infos):  # which take the leading axes as they are
        assert_close(of_row(part(states), (1, 2, 3)), part(of_row(its_states, 3)), 0)


def test_a_gradient_flows_through_a_step(patrol):
    def reward(aim):
        actions = patrol_actions()
        actions["base"]["aim"] = aim
        return patrol.step(patrol.reset(KEY)[0], actions)[1].reward["base"][0]

    assert jax.vmap(jax.grad(reward))(jnp.zeros((2, 1, 2))).tolist() == [[[1, 0]]] * 2


def test_rows_can_be_sharded_over_two_devices():
    code = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tests.simulators.test_to_jax import *

mesh, by_row = Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows")
board, patrol = mw.to_jax(BOARD), mw.to_jax(Patrol)

def patrols(key):
    play = lambda state, _: patrol.step(state, patrol_actions())
    return jax.lax.scan(play, patrol.reset(key)[0], length=12)[1]

for play in (jax.vmap(patrols), lambda keys: rollout(board, keys, 12)[1].T):
    expected = jax.jit(play)(keys_of(SEEDS))
    sharded = jax.jit(play)(jax.device_put(keys_of(SEEDS), NamedSharding(mesh, by_row)))
    assert len({str(shard.index) for shard in jax.tree.leaves(sharded)[0].addressable_shards}) == 2
    assert_close(sharded, expected, 0)
    by_device = jax.pmap(play)(keys_of(SEEDS).reshape(2, -1, 2))
    assert_close(jax.tree.map(np.concatenate, jax.device_get(by_device)), expected, 0)
"""
    two_cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | two_cpus, check=True)


@pytest.mark.parametrize("illegal", [4, 9, -1, 0.5, np.nan, None])
def test_an_illegal_move_changes_nothing_and_pays_nan(board, illegal):
    state, before = board.step(board.reset(KEY)[0], 4)
    after, timestep = board.step(state, illegal)
    assert np.isnan(timestep.reward) and timestep.mid()
    assert_close(timestep.observation, before.observation, 0)
    assert_close(jax.tree.leaves(after), jax.tree.leaves(state), 0)


def test_the_action_of_a_closing_turn_and_of_last_is_ignored(board):
    state, timestep = board.reset(KEY)
    for action in (0, 3, 1, 4, 2, 99, None):
        state, timestep = board.step(state, action)
        assert np.isfinite(timestep.reward)
    assert timestep.first()


def test_without_the_check_pgx_ends_the_game_on_a_masked_move():
    env = mw.to_jax(BOARD, check_actions=False)
    state, _ = env.step(env.reset(KEY)[0], 4)
    assert np.isnan(env.step(state, 9)[1].reward)
    assert env.step(state, 4)[1].observation.terminal


@pytest.mark.parametrize(
    "illegal", [{"scouts": (0, 2)}, {"scouts": (3, 0)}, {"aim": (0, np.nan)}, {"dials": (2, 0)}]
)
def test_one_illegal_action_stops_the_joint_step(patrol, illegal):
    state, first = patrol.reset(KEY)
    after, timestep = patrol.step(state, patrol_actions(**illegal))
    assert timestep.mid() and np.isnan(np.concatenate(jax.tree.leaves(timestep.reward))).all()
    assert_close(timestep.observation, first.observation, 0)
    beyond_bounds = patrol_actions(aim=(5.0, 0.0))
    assert_close(patrol.step(after, beyond_bounds)[1], patrol.step(state, beyond_bounds)[1], 0)
    assert patrol.step(after, beyond_bounds)[1].reward["base"] == 6


def test_a_seed_for_a_key_and_a_pair_for_a_state_are_refused(board):
    with pytest.raises(TypeError, match=r"jax\.random\.key\(3\)"):
        board.reset(3)
    pair = state, timestep = board.reset(jax.random.key(3))
    for wrong in (pair, timestep):
        with pytest.raises(TypeError, match=r"state, timestep = env\.reset"):
            board.step(wrong, 0)
    assert board.step(state, 0)[1].mid()


def test_actions_of_another_form_are_refused(board, patrol):
    with pytest.raises(mw.IllegalActionError, match=r"shape \(\).*jax\.vmap"):
        board.step(board.reset(KEY)[0], np.zeros(4, int))
    state, _ = patrol.reset(KEY)
    with pytest.raises(mw.IllegalActionError, match=r"by group \(\['scout', 'base'\]\)"):
        patrol.step(state, {"scout_0": 0})
    with pytest.raises(mw.IllegalActionError, match=r"group 'scout'.*\(2,\)"):
        patrol.step(state, patrol_actions((0,)))
    with pytest.raises(mw.IllegalActionError, match="group 'base'"):
        patrol.step(state, patrol_actions() | {"base": [0]})


def test_a_mask_of_the_wrong_length_is_refused():
    class Miscounts(Tightrope):
        def get_avail_actions(self, time):
            return {"walker": jnp.ones(3) * (time < 1)}

    with pytest.raises(mw.BackendError, match="walker"):
        mw.to_jax(Miscounts).reset(KEY)


def test_it_takes_a_backends_object_and_an_unwrapped_environment():
    for given in (Stroll(), mw.make(Stroll)):
        assert mw.to_jax(given).reset(KEY)[1].first()


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (lambda: "gymnasium:CartPole-v1", {}, r"not JAX functions.*make_vector.*fixed_shape"),
        (lambda: mw.ClipReward(mw.make(BOARD)), {}, "wrappers.*run in NumPy"),
        (lambda: mw.Wrapper(mw.make(BOARD)), {}, "wrappers.*run in NumPy"),
        (lambda: BOARD, {"env_preprocess_wrappers": [(mw.FrameStack, {"n": 2})]}, "run in NumPy"),
        (lambda: mw.make_vector(BOARD, 2), {}, r"one environment.*jax\.vmap"),
        (lambda: BOARD, {"legal_actions_fn": print}, "legal_actions_fn"),
        (lambda: BOARD, {"reseed": False}, "Leave reseed out"),
        (lambda: BOARD, {"env_type": "parallel"}, "no parallel form"),
        (lambda: BOARD, {"with_state": True}, "with_state='observations'"),
    ],
)
def test_what_no_pure_function_can_honour_is_refused(given, options, message):
    with pytest.raises(ValueError, match=message):
        mw.to_jax(given(), **options)


class Remembers(TicTacToe):
    """Its view is made from the previous one, so the frame has to keep that."""

    def _observe(self, state, player_id):
        return state.observation | super()._observe(state, player_id)


def test_a_view_that_reads_the_previous_one_is_that_of_the_raw_game():
    env, raw = mw.to_jax(Remembers), Remembers()
    state, theirs = env.reset(KEY)[0], raw.init(key_of(3, 0))
    for action in (0, 1, 2):
        (state, timestep), theirs = env.step(state, action), jax.jit(raw.step)(theirs, action)
    assert theirs.observation.sum() > 3
    assert_close(timestep.observation.observation, theirs.observation, 0)


def test_a_jitted_policy_with_a_fixed_shape_compiles_once():
    def compilations(fixed):
        first_legal = jax.jit(lambda legal: legal.argmax(1))

        class Jitted(mw.Policy):
            fixed_shape = fixed

            def act(self, seen, context):
                return np.asarray(first_legal(seen.legal_actions))

        players = {"player_0": Jitted(), "player_1": None}
        with (
            mw.RolloutWorker(
                "openspiel:tic_tac_toe", players, lambda agent: agent, 200, num_envs=8, seed=0
            ) as worker,
            counted_compilations() as durations,
        ):
            worker.sample()
        return len(durations)

    assert compilations(True) == 1
    assert compilations(False) > 3

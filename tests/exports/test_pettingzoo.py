import functools
import pickle

import numpy as np
import optree
import pyspiel
import pytest
import supersuit
from gymnasium import spaces
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test

import marl_wrappers as mw
from marl_wrappers.adapters.openspiel.games import known_ids
from marl_wrappers.arrays.errors import UnknownOptionsError
from tests.adapters.test_openspiel import ONE_OF_EACH_KIND
from tests.adapters.unity_scene import respawning
from tests.exports.scripted import Echo, Generations, Turns, hybrid

# PettingZoo's tests advise on style, such as unbounded Boxes, with warnings.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIC_TAC_TOE, SPREAD = "openspiel:tic_tac_toe", "pettingzoo:mpe/simple_spread-v4"
ENVIRONMENTS = {
    "classic": lambda: mw.make("pettingzoo:classic/tictactoe-v3"),
    "discrete observations": lambda: mw.make("pettingzoo:classic/rps-v2", max_cycles=3),
    "spread": lambda: mw.make(SPREAD, max_cycles=4, with_state=True),
    "spread in turns": lambda: mw.make(
        SPREAD, max_cycles=3, env_type="sequential", continuous_actions=True, with_state=True
    ),
    "taxi": lambda: mw.make("gymnasium:Taxi", max_episode_steps=8),
    "wrapped turns": lambda: mw.RewardLambda(
        mw.TimeLimit(mw.FrameStack(mw.make("openspiel:leduc_poker", with_state=True), 2), 3),
        lambda reward: reward + 0.1,
    ),
    "padded": lambda: mw.PadActions(
        mw.PadObservations(mw.make("pettingzoo:mpe/simple_speaker_listener-v4", max_cycles=4))
    ),
    "births and deaths": lambda: mw.make(Generations),
    "hybrid": lambda: mw.make(hybrid),
    "exit and entry": lambda: mw.wrap(
        Turns(
            mw.Turn("a", {"a": 1}, entries=["a"]),
            mw.Turn("b", {"b": 2}, exits=[mw.Exit("a", [1], 3, truncated=True)], entries=["b"]),
            mw.Turn(None, {"b": 4}),
        )
    ),
}


def assert_same(found, expected):
    assert optree.tree_structure(found) == optree.tree_structure(expected)
    for pair in zip(optree.tree_leaves(found), optree.tree_leaves(expected), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def assert_replays(factory, steps, seed=5, **options):
    """Plays the environment beside its round trip, and returns how many episodes ended."""
    direct = factory()
    back = mw.wrap(mw.to_pettingzoo(factory(), **options), with_state=bool(direct.extra_spec()))
    assert back.observation_spec() == direct.observation_spec()
    assert back.action_spec() == direct.action_spec()
    executor, ended = mw.RandomExecutor(direct, seed=1), 0
    expected, found = direct.reset(seed=seed), back.reset(seed=seed)
    for _ in range(steps):
        assert_same((found, back.extras), (expected, direct.extras))
        assert back.agents == direct.agents
        if direct.env_type == "sequential":
            assert back.current_agent == direct.current_agent
            action = executor.select_action(direct.current_agent, expected.observation)
        else:
            action = executor.select_actions(expected.observation)
        ended += expected.last()
        expected, found = direct.step(action), back.step(action)
    return ended


def pass_upstream_tests(factory, cycles, **options):
    def export():
        # The tests of the parallel form ignore a mask in info.
        return mw.to_pettingzoo(factory(), replace_masked=not sequential, **options)

    sequential = factory().env_type == "sequential"
    first = export()
    (api_test if sequential else parallel_api_test)(first, cycles)
    (seed_test if sequential else parallel_seed_test)(export, cycles)


@pytest.mark.parametrize("name", ENVIRONMENTS)
@pytest.mark.sweep_except(lambda name: "spread" not in name)
def test_it_passes_pettingzoos_tests_and_replays(name):
    for mask_in in ["info"] if name == "hybrid" else ["info", "observation"]:
        pass_upstream_tests(ENVIRONMENTS[name], 20, mask_in=mask_in)
        assert assert_replays(ENVIRONMENTS[name], 40, mask_in=mask_in) >= 2


def declares_a_tensor(kind):
    return kind.provides_observation_tensor or kind.provides_information_state_tensor


# `coop_to_1p` loads though it is unlisted, and `chat_game` offers more actions than it declares.
PLAYABLE = {*known_ids(), "coop_to_1p"} - {"chat_game"}
GAMES = [k.short_name for k in pyspiel.registered_games() if declares_a_tensor(k)]
# Solving a deal of bridge takes seconds: one game plays it out, and the other is cut before.
PARAMETERS = {"bridge": {"use_double_dummy_result": False}}
MOVES = {"bridge_uncontested_bidding": 1}


@pytest.mark.parametrize("name", sorted(PLAYABLE.intersection(GAMES)))
@pytest.mark.sweep_except(lambda name: name in ONE_OF_EACH_KIND)
def test_every_openspiel_game_with_a_tensor(name):
    game = pyspiel.load_game(name, PARAMETERS.get(name, {}))

    def factory():
        return mw.TimeLimit(mw.wrap(game), MOVES.get(name, 60))

    pass_upstream_tests(factory, 70)
    assert assert_replays(factory, 80) >= 1


@pytest.mark.parametrize("seed", [0, np.int64(3), 2**40])
@pytest.mark.parametrize("name", ["openspiel:kuhn_poker", "pettingzoo:classic/leduc_holdem-v4"])
def test_one_seed_replays_many_episodes(name, seed):
    assert assert_replays(functools.partial(mw.make, name), 50, seed) >= 5


def test_all_results_show_right_after_the_winning_move():
    env = mw.to_pettingzoo(mw.make(TIC_TAC_TOE))
    env.reset()
    assert env.last()[4]["action_mask"].tolist() == [1] * 9
    for move in (0, 3, 1, 4, 2):
        env.step(move)
    assert env.rewards == {"player_0": 1, "player_1": -1}
    assert env.terminations == {"player_0": True, "player_1": True}
    returns = {}
    for agent in env.agent_iter():
        returns[agent] = env.last()[1]
        env.step(None)
    assert returns == {"player_0": 1, "player_1": -1}
    with pytest.raises(RuntimeError, match="reset"):
        env.step(0)


def test_only_agents_in_play_are_reported():
    env = mw.to_pettingzoo(Generations)
    assert list(env.reset()[0]) == ["early_0", "steady_0"]
    steps = [env.step(dict.fromkeys(env.agents, 0)) for _ in range(5)]
    assert steps[1][2] == {"early_0": True, "steady_0": False, "late_0": False}
    assert steps[3][2:4] == (
        {"steady_0": False, "late_0": False},
        {"steady_0": True, "late_0": True},
    )
    assert steps[4] == ({}, {}, {}, {}, {})


def test_supersuit_changes_the_observations_of_a_game_with_masks():
    env = mw.to_pettingzoo(mw.make(TIC_TAC_TOE))
    env = supersuit.frame_stack_v2(supersuit.dtype_v0(supersuit.flatten_v0(env), np.float64), 2)
    api_test(env, 20)
    back = mw.wrap(env)
    back.reset()
    seen = back.step(4).observation
    assert (seen.observation.shape, seen.observation.dtype) == ((54,), np.float64)
    assert np.flatnonzero(~seen.legal_actions).tolist() == [4]


def test_supersuit_pads_actions_and_hides_deaths():
    env = mw.to_pettingzoo("pettingzoo:mpe/simple_speaker_listener-v4")
    parallel_api_test(supersuit.pad_action_space_v0(supersuit.pad_observations_v0(env)), 30)
    parallel_api_test(supersuit.black_death_v3(mw.to_pettingzoo(SPREAD)), 30)


def test_supersuit_copies_an_export_of_a_factory():
    env = mw.to_pettingzoo(lambda: mw.make(SPREAD, max_cycles=2))
    venv = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(env), 2)
    venv.reset(seed=0)
    truncations = [venv.step(np.zeros(6, int))[3].tolist() for _ in range(3)]
    assert truncations == [[0] * 6, [1] * 6, [0] * 6]
    with pytest.raises(TypeError, match="function that makes it"):
        pickle.dumps(mw.to_pettingzoo(mw.make(SPREAD)))


def test_agents_sample_from_their_own_spaces():
    space = spaces.Box(0, 1, (4,), seed=0)
    env = mw.to_pettingzoo(mw.wrap(Echo(space)))
    assert (env.action_space("echo_0").sample() != env.action_space("echo_1").sample()).any()


def test_a_trainer_that_reads_masks_only_from_observations_is_told_how():
    env = mw.to_pettingzoo(TIC_TAC_TOE)
    env.reset()
    env.step(4)
    with pytest.raises(mw.IllegalActionError, match=r"player_1.*mask_in='observation'"):
        env.step(4)
    env = mw.to_pettingzoo(TIC_TAC_TOE, mask_in="observation")
    env.reset()
    for _ in range(7):
        env.step(env.last()[0]["action_mask"].argmax())
    assert env.rewards == {"player_0": 1, "player_1": -1}


def test_only_options_that_the_backend_does_not_take_are_left_out():
    class Levels(Echo):
        def reset(self, seed, options):
            if unknown := [key for key in options or () if key != "level"]:
                raise UnknownOptionsError(unknown, "It takes only a level.")
            self.started = seed, options
            return super().reset(seed, options)

    game = Levels(spaces.Discrete(2))
    env = mw.to_pettingzoo(mw.wrap(game))
    env.reset(seed=3, options={"level": 2, "options": 1})
    assert game.started == (3, {"level": 2})
    env.reset(seed=4, options={"options": 1})
    assert game.started == (4, None)
    for export in (mw.to_dm_env, mw.to_behaviors, lambda env: mw.to_gymnasium(env, "echo_0")):
        with pytest.raises(ValueError, match="only a level"):
            export(mw.wrap(game)).reset(options={"options": 1})


def test_what_pettingzoo_cannot_show_is_refused():
    with pytest.raises(ValueError, match="no agent return"):
        mw.to_pettingzoo(mw.wrap(respawning()))
    with pytest.raises(ValueError, match="mask_in='info'"):
        mw.to_pettingzoo(hybrid, mask_in="observation")
    with pytest.raises(ValueError, match="mask_in must be"):
        mw.to_pettingzoo(TIC_TAC_TOE, mask_in="obs")
    with pytest.raises(RuntimeError, match="reset"):
        mw.to_pettingzoo(SPREAD).step({})
    again = mw.Turn("a", exits=[mw.Exit("a", [1])], entries=["a"])
    env = mw.to_pettingzoo(mw.wrap(Turns(mw.Turn("a"), again)))
    env.reset()
    with pytest.raises(mw.BackendError, match="no agent return"):
        env.step(0)

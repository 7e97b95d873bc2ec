"""Snapshots of the real backends."""

import gc
import pickle

import numpy as np
import pyspiel
import pytest
from open_spiel.python import rl_environment

import marl_wrappers as mw
from examples.search import against_random
from marl_wrappers.adapters.openspiel.games import known_ids
from tests.adapters.test_openspiel import ONE_OF_EACH_KIND
from tests.support.futures import assert_a_restore_reseeds, assert_restores, future
from tests.support.playing import assert_same, differ, history
from tests.support.scripted import Fixed

HIDDEN_CHANCE = ["bridge_uncontested_bidding", "negotiation", "stones_and_gems", "tarok"]
# The observer of python_dynamic_routing shows what it saw in other states, with or without us.
GAMES = sorted(set(known_ids()) - {"chat_game", "python_dynamic_routing", *HIDDEN_CHANCE})


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.sweep_except(lambda name: name in ONE_OF_EACH_KIND)
def test_every_openspiel_game_here_and_through_a_pipe(name):
    env = mw.make(f"openspiel:{name}")
    timestep = history(env, 3)[-1]
    snapshot = env.snapshot()
    expected = future(env, timestep, 6)
    env = mw.make(f"openspiel:{name}")  # so that the first, and all that it held, is gone
    gc.collect(1)
    assert_same(future(env, env.restore(snapshot), 6), expected)
    assert_same(future(env, env.restore(pickle.loads(pickle.dumps(snapshot))), 6), expected)


@pytest.mark.parametrize("name", [*HIDDEN_CHANCE, "misere(game=negotiation())"])
def test_a_game_with_a_hidden_generator_is_refused(name):
    env = mw.make(f"openspiel:{name}")
    env.reset()
    with pytest.raises(TypeError, match="keeps hidden"):
        env.snapshot()


@pytest.mark.parametrize(
    "env_id",
    [
        "openspiel:kuhn_poker",
        "openspiel:goofspiel(num_cards=3)",
        "pettingzoo:classic/tictactoe-v3",
        "pettingzoo:classic/chess-v6",
        "pettingzoo:classic/hanabi-v5",
        "pettingzoo:classic/leduc_holdem-v4",
        "pettingzoo:mpe/simple_spread-v4",
        "gymnasium:CartPole-v1",
        "gymnasium:FrozenLake-v1",
        "gym:CartPole-v1",
    ],
)
def test_real_environments(env_id):
    assert_restores(lambda: mw.make(env_id), positions=6, steps=8)


@pytest.mark.parametrize("env_id", ["openspiel:leduc_poker", "pettingzoo:mpe/simple_spread-v4"])
@pytest.mark.sweep_except(lambda env_id: "openspiel" in env_id)
def test_real_environments_in_workers(env_id):
    assert_restores(lambda: mw.make_vector(env_id, 2, 1), positions=2, steps=8)


def test_the_backend_stays_the_same_object():
    env = mw.make("gymnasium:CartPole-v1")
    outer, inner = env.environment, env.environment.unwrapped
    timestep = env.reset(seed=0)
    before = inner.state.copy()
    snapshot = env.snapshot()
    future(env, timestep, 3)
    env.restore(snapshot)
    assert env.environment is outer
    assert outer.unwrapped is inner
    assert_same(inner.state, before)


def test_views_and_closures_are_copied_with_what_they_share():
    class Sharing(Fixed):
        def reset(self, seed=None, options=None):
            self.board = np.zeros((2, 2))
            self.row = self.board[1]
            moves = []
            self.note = lambda: moves.append(0) or len(moves)
            return super().reset(seed, options)

        def observe(self, agent):
            self.board += self.note() / 1000
            return self.row

    assert_restores(lambda: mw.make(Sharing), positions=2, steps=2)


def test_a_seed_redraws_the_future_and_keeps_the_hidden_cards():
    env = mw.make("openspiel:leduc_poker", with_history=True)
    env.reset(seed=0)
    dealt = env.infos["player_0"]["history"]
    snapshot = env.snapshot()
    public = set()
    for seed in range(40):
        env.restore(snapshot, seed=seed)
        env.step(1)
        env.step(1)
        *start, card = env.infos["player_0"]["history"]
        assert start == [*dealt, 1, 1]
        public.add(card)
    assert public == set(range(6)) - set(dealt)


def test_the_sampler_of_an_rl_environment_is_part_of_a_snapshot():
    sampler = rl_environment.ChanceEventSampler(0)
    env = mw.wrap(rl_environment.Environment("backgammon", chance_event_sampler=sampler))
    timestep = env.reset()
    snapshot = env.snapshot()
    expected = future(env, timestep, 9)
    assert differ(future(env, env.restore(snapshot, seed=1), 9), expected)
    assert_same(future(env, env.restore(snapshot), 9), expected)


def complete_games(env, timestep):
    if timestep.observation.terminal:
        return 1
    snapshot = env.snapshot()
    count = 0
    for move in timestep.observation.legal_actions.nonzero()[0].tolist():
        env.restore(snapshot)
        count += complete_games(env, env.step(move))
    return count


@pytest.mark.sweep
def test_tic_tac_toe_has_255168_complete_games():
    env = mw.make("openspiel:tic_tac_toe")
    corner, edge, centre = (
        complete_games(env, env.reset(options={"history": [n]})) for n in (0, 1, 4)
    )
    assert 4 * corner + 4 * edge + centre == 255_168


@pytest.mark.parametrize("name", ["leduc_poker", "goofspiel", "backgammon", "python_kuhn_poker"])
def test_a_history_starts_where_play_had_got_to(name):
    env = mw.make(f"openspiel:{name}", with_history=True)
    played = history(env, 1)[-1]
    actions = env.infos["player_0"]["history"]
    for other in (mw.make(f"openspiel:{name}"), env):
        timestep = other.reset(options={"history": np.array(actions)})
        assert timestep.first()
        assert_same(timestep.observation, played.observation)


def test_chance_goes_on_after_a_history_and_each_row_starts_there():
    venv = mw.make_vector("openspiel:kuhn_poker", 16, with_history=True)
    venv.reset(seed=0, options={"history": [2]})
    assert {tuple(row["player_0"]["history"]) for row in venv.infos} == {(2, 0), (2, 1)}


@pytest.mark.parametrize(
    ("name", "actions", "message"),
    [
        ("tic_tac_toe", [4, 0, 4, 4], r"action 4 at index 2 .* Allowed: \[1, 2, 3, 5"),
        ("tic_tac_toe", [4, 0.5], "action 0.5 at index 1"),
        ("tic_tac_toe", [0, 3, 1, 4, 2, 5], "index 5 .* over by then"),
        ("tic_tac_toe", [0, 3, 1, 4, 2], "ends the game"),
        ("tic_tac_toe", "408", "list of action numbers"),
        ("kuhn_poker", [1, 1], "index 1 .* chance"),
        ("matrix_rps", [0], "within a joint move"),
        ("matrix_rps", [0, 3], "action 3 at index 1"),
    ],
)
def test_an_illegal_history_names_its_first_bad_action(name, actions, message):
    env = mw.make(f"openspiel:{name}")
    with pytest.raises((ValueError, TypeError), match=message):
        env.reset(options={"history": actions})
    assert env.reset().first()


def test_a_game_in_extensive_form_that_begins_with_chance():
    game = pyspiel.load_efg_game(pyspiel.get_kuhn_poker_efg_data())
    result = mw.evaluate(mw.wrap(game), episodes=2000, seed=0, policy_mapping_fn=str)
    assert result["player_0"].mean_return == pytest.approx(1 / 8, abs=0.08)


@pytest.mark.parametrize(
    ("env_id", "games", "simulations"),
    [("openspiel:connect_four", 20, 50), ("pettingzoo:classic/connect_four-v3", 6, 25)],
)
@pytest.mark.sweep_except(lambda env_id: "openspiel" in env_id)
def test_the_search_example_beats_random_play(env_id, games, simulations):
    assert against_random(env_id, games, simulations)["search"].wins >= games - 1


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64, np.random.Philox])
def test_the_seed_of_a_restore_reaches_every_kind_of_numpys_generators(bits):
    # The reset draws one normal number of a pair, and the other must not survive the seed.
    assert_a_restore_reseeds(np.random.RandomState(bits(0)), lambda rng: rng.normal())
    assert_a_restore_reseeds(np.random.Generator(bits(0)), lambda rng: rng.normal())
    assert_a_restore_reseeds(bits(0), lambda rng: float(rng.random_raw()))

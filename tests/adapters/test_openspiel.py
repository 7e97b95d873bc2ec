import numpy as np
import open_spiel.python.games  # noqa: F401
import pyspiel
import pytest
from open_spiel.python import rl_environment

import marl_wrappers as mw
from marl_wrappers.adapters.openspiel.adapter import adapt
from marl_wrappers.adapters.openspiel.games import known_ids
from tests.support.playing import (
    assert_fits_specs,
    assert_same,
    by_agent,
    differ,
    episode,
    history,
    play,
    returns,
)

# coop_to_1p loads with its defaults although it says that it does not.
GAMES = [name for name in known_ids() if name != "chat_game"] + ["coop_to_1p"]
ONE_OF_EACH_KIND = (
    "tic_tac_toe",  # turns
    "dots_and_boxes",  # several moves in a row
    "leduc_poker",  # chance and hidden cards
    "goofspiel",  # simultaneous moves
    "matrix_rps",  # one joint move
    "negotiation",  # chance that the game draws itself
    "cliff_walking",  # one player, and rewards on the way
    "python_kuhn_poker",  # written in Python
)
COMPARED_STEPS = 60


def test_all_playable_games_are_listed():
    assert len([*GAMES, "chat_game"]) == 119


def provided(game):
    kind = game.get_type()
    tensors = [
        name
        for name in ("information_state", "observation")
        if getattr(kind, f"provides_{name}_tensor") and getattr(game, f"{name}_tensor_size")()
    ]
    perfect = kind.information == pyspiel.GameType.Information.PERFECT_INFORMATION
    return [*(tensors[::-1] if perfect else tensors), "string"]


def raw_observation(game, state, player, kind):
    if kind != "string":
        shape = getattr(game, f"{kind}_tensor_shape")()
        return np.float32(getattr(state, f"{kind}_tensor")(player)).reshape(shape)
    flags = game.get_type()
    perfect = flags.information == pyspiel.GameType.Information.PERFECT_INFORMATION
    if flags.provides_information_state_string and not (
        perfect and flags.provides_observation_string
    ):
        return state.information_state_string(player)
    return state.observation_string(player)


def replay(name, kind, given, steps):
    """Plays our environment, and mirrors each move and each chance outcome on a raw state."""
    env = mw.make(f"openspiel:{name}", with_history=True, **given)
    game = pyspiel.load_game(name)
    if "rng_seed" in game.get_parameters():
        game = pyspiel.load_game(name, {"rng_seed": 5})
    state, totals = game.new_initial_state(), np.zeros(game.num_players())
    specs = env.reward_spec(), env.discount_spec(), env.observation_spec()
    acted, paid = False, np.zeros_like(totals)
    for step, (timestep, action) in enumerate(play(env, steps, seed=5)):
        if acted and state.is_simultaneous_node():
            state.apply_actions([int(each) for each in action.values()])
        elif acted:
            state.apply_action(int(action))
        while state.is_chance_node():
            state.apply_action(env.infos["player_0"]["history"][len(state.history())])
        paid += state.rewards() if acted else 0
        for agent, (seen, reward, discount) in by_agent(env, timestep).items():
            player, acted = int(agent.split("_")[1]), not seen.terminal
            totals[player] += reward
            assert totals[player] == pytest.approx(paid[player], rel=1e-5, abs=1e-4)
            assert (seen.terminal, discount) == (state.is_terminal(), not state.is_terminal())
            assert seen.legal_actions.nonzero()[0].tolist() == sorted(
                set(state.legal_actions(player))
            )
            if step < COMPARED_STEPS or seen.terminal:
                assert_same(seen.observation, raw_observation(game, state, player, kind))
                assert_fits_specs(env, timestep, specs)
        if timestep.last():
            return totals, state.returns()
    return None


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.sweep_except(lambda name: name in ONE_OF_EACH_KIND)
def test_replay_beside_the_raw_game(name):
    default, *others = provided(pyspiel.load_game(name))
    totals, raw_returns = replay(name, default, {}, steps=100_000)
    assert totals == pytest.approx(raw_returns, rel=1e-5, abs=1e-4)
    for kind in others:  # stopping short of a bridge hand's end, which is slow to score
        replay(name, kind, {"observation_type": kind}, steps=1 if "bridge" in name else 25)


@pytest.mark.parametrize(
    "name",
    ["kuhn_poker", "negotiation", "tarok", "hanabi", "backgammon"],
)
def test_one_seed_fixes_chance(name):
    def constant_play(env, seed):
        """The same choices under every seed, so that any difference is chance's."""
        timestep, seen = env.reset(seed=seed), []
        for step in range(120):
            (legal,) = timestep.observation.legal_actions.nonzero()
            timestep = (
                env.reset() if step % 40 == 39 else env.step(legal[-1] if len(legal) else None)
            )
            seen.append(timestep)
        return seen

    env = mw.make(f"openspiel:{name}")
    first = constant_play(env, 0)
    assert_same(constant_play(env, 0), first)
    assert_same(constant_play(mw.make(f"openspiel:{name}"), 0), first)
    assert differ(constant_play(env, 1), first)
    assert differ(first[40:79], first[80:119])


def test_cliff_walking_pays_steps_not_the_running_total():
    env = mw.make("openspiel:cliff_walking")
    env.reset()
    assert [env.step(action).reward for action in (1, 0, 0)] == [-1, -1, -1]


def test_backgammon_starts_with_the_dice_rolled():
    env = mw.make("openspiel:backgammon", with_history=True)
    assert env.reset(seed=0).observation.legal_actions.any()
    assert env.current_agent in env.possible_agents
    assert len(env.infos["player_0"]["history"]) == 1


@pytest.mark.parametrize("name", ["kuhn_poker", "goofspiel"])
def test_infos_show_no_hidden_cards_unless_asked(name):
    env, vector = mw.make(f"openspiel:{name}"), mw.make_vector(f"openspiel:{name}", 2)
    for _ in episode(env):
        assert not any(env.infos.values())
    vector.reset()
    assert not any(info for row in vector.infos for info in row.values())
    told = mw.wrap(pyspiel.load_game(name), with_history=True)
    told.reset(options={"history": [2]})
    assert told.infos["player_1"]["history"][0] == 2


def test_kuhn_poker_equilibrium_is_worth_minus_one_eighteenth():
    bets = {"0": 0, "1": 0, "2": 0, "0pb": 0, "1pb": 1 / 3, "2pb": 1}
    bets |= {"0p": 1 / 3, "1p": 0, "2p": 1, "0b": 0, "1b": 1 / 3, "2b": 1}
    env, rng = mw.make("openspiel:kuhn_poker", observation_type="string"), np.random.default_rng(0)
    timestep, total, games = env.reset(seed=0), 0.0, 0
    while games < 20_000:
        seen = timestep.observation
        timestep = env.step(None if seen.terminal else int(rng.random() < bets[seen.observation]))
        total += float(timestep.reward) * (env.current_agent == "player_0")
        games += timestep.last()
    assert total / games == pytest.approx(-1 / 18, abs=0.025)


def test_random_tic_tac_toe_has_the_known_odds():
    env = mw.make("openspiel:tic_tac_toe")
    results = np.array([returns(env, seed)["player_0"] for seed in range(4000)])
    odds = [(results == outcome).mean() for outcome in (1, -1, 0)]
    assert odds == pytest.approx([0.585, 0.288, 0.127], abs=0.025)


def test_parameters_in_the_id_or_as_keywords():
    for env in (
        mw.make("openspiel:go(board_size=9)"),
        mw.make("openspiel:go", board_size=np.int64(9), komi=7),
        mw.make("openspiel:go(board_size=5, komi=6.5)", board_size=9),
        mw.wrap(pyspiel.load_game("go", {"board_size": 9})),
    ):
        assert env.action_spec()["player_0"].num_values == 82
    nested = mw.make("openspiel:turn_based_simultaneous_game(game=goofspiel(num_cards=3))")
    assert sum(returns(nested).values()) == 0


@pytest.mark.parametrize(("kind", "size"), [("OBSERVATION", 7), ("INFORMATION_STATE", 11)])
def test_an_rl_environment_keeps_its_observation_type(kind, size):
    raw = rl_environment.Environment(
        "kuhn_poker", observation_type=rl_environment.ObservationType[kind]
    )
    env = mw.wrap(raw)
    assert env.reset().observation.observation.shape == (size,)
    assert env.environment is raw


def test_the_state_stacks_all_players_tensors():
    env = mw.make("openspiel:kuhn_poker", with_state=True)
    for timestep, _ in episode(env):
        own = env.extras["state"][env.possible_agents.index(env.current_agent)]
        assert_same(own, timestep.observation.observation)


@pytest.mark.parametrize(
    ("game", "options", "message"),
    [
        ("mfg_crowd_modelling", {}, "mean-field"),
        ("crossword", {}, "structured actions"),
        ("chat_game", {}, "declares 2 actions"),
        ("nim(pile_sizes=0;0)", {}, "over before any move"),
        ("kuhn_pokr", {}, "Did you mean 'kuhn_poker'"),
        ("go", {"boardsize": 9}, "Did you mean 'board_size'"),
        ("go", {"board_size": "big"}, "Cannot load"),
        ("go(board_size=9", {}, "brackets"),
        ("connect_four(rows=0)", {}, "crashes with"),
        ("hanabi", {"players": 9}, "crashes with"),
        ("hearts", {"observation_type": "observation"}, "must be one of"),
        ("tic_tac_toe", {"env_type": "parallel"}, "no parallel form"),
    ],
)
def test_refusals(game, options, message):
    with pytest.raises(ValueError, match=message):
        history(mw.make(f"openspiel:{game}", **options), 3)


def test_a_simultaneous_game_offers_no_pass_once_it_is_over():
    adapter = adapt(pyspiel.load_game("laser_tag(horizon=1)"))
    adapter.reset(0, None)
    last = adapter.step({"player_0": 0, "player_1": 0})
    assert adapter.position.is_terminal()
    for player, mask in enumerate(last.legal_actions.values()):
        assert mask.nonzero()[0].tolist() == adapter.position.legal_actions(player) == []

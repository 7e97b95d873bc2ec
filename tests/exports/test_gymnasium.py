import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import marl_wrappers as mw
from tests.adapters.unity_scene import respawning
from tests.exports.scripted import Echo, Generations, Plays, Turns, hybrid

TIC_TAC_TOE = "openspiel:tic_tac_toe"


def episode(env, action=0):
    """The first number seen at reset, then each step's, with its reward and flags."""
    found = [env.reset()[0][0]]
    while len(found) == 1 or not any(found[-1][2:]):
        observation, *rest, _ = env.step(action)
        found.append((observation[0], *rest))
    return found


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("factory", "agent"),
    [
        ("gymnasium:CartPole-v1", None),
        ("gymnasium:Taxi", None),
        ("gymnasium:Blackjack-v1", None),
        (TIC_TAC_TOE, "player_1"),
        ("openspiel:kuhn_poker", "player_1"),
        ("openspiel:goofspiel", "player_0"),
        ("openspiel:tarok", "player_2"),
        ("openspiel:catch", None),
        ("pettingzoo:classic/chess-v6", "player_1"),
        ("pettingzoo:classic/texas_holdem-v4", "player_0"),
        ("pettingzoo:mpe/simple_spread-v4", "agent_1"),
        (lambda: mw.make("gymnasium:FrozenLake-v1", render_mode="ansi"), None),
        (lambda: mw.FrameStack(mw.make("openspiel:leduc_poker"), 3), "player_1"),
        (lambda: mw.wrap(Turns(mw.Turn("a"), mw.Turn(None))), "b"),
        (Generations, "late_0"),
        (hybrid, "echo_1"),
        (respawning, "ball_0"),
    ],
)
def test_it_passes_check_env(factory, agent):
    check_env(mw.to_gymnasium(mw.make(factory), agent, replace_masked=True))


def test_one_agent_alone_is_the_raw_environment():
    raw, env = gymnasium.make("CartPole-v1"), mw.to_gymnasium(mw.make("gymnasium:CartPole-v1"))
    np.testing.assert_array_equal(env.reset(seed=3)[0], raw.reset(seed=3)[0], strict=True)
    over = False
    while not over:
        found, expected = env.step(1), raw.step(1)
        np.testing.assert_array_equal(found[0], expected[0], strict=True)
        assert found[1:4] == expected[1:4]
        over = expected[2]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(1)


@pytest.mark.parametrize("game", [TIC_TAC_TOE, "pettingzoo:classic/tictactoe-v3"])
def test_the_loser_and_the_winning_opponent_both_see_the_result(game):
    ours, opponent = mw.make(game), Plays(0, 1, 2)
    winner, loser = ours.possible_agents
    env = mw.to_gymnasium(ours, loser, opponent)
    _, info = env.reset()
    assert info["action_mask"].dtype == np.int8
    assert info["action_mask"].tolist() == env.action_masks().tolist() == [0] + [1] * 8
    assert [env.step(move)[1:4] for move in (3, 4)] == [(0, False, False), (-1, True, False)]
    assert opponent.entered == [winner]
    assert opponent.outcomes == [(winner, 0, 0, 1), (winner, 1, 0, 1), (winner, 2, 1, 0)]
    assert opponent.updates == 5


def test_a_losing_opponent_sees_its_closing_turn():
    opponent = Plays(3, 4)
    env = mw.to_gymnasium(mw.make(TIC_TAC_TOE), "player_0", opponent)
    env.reset()
    assert [env.step(move)[1] for move in (0, 1, 2)] == [0, 0, 1]
    assert opponent.outcomes[-1] == ("player_1", 4, -1, 0)


def test_rewards_before_and_between_turns_add_up():
    script = [mw.Turn(agent, {"b": 2**t}) for t, agent in enumerate("abaab")]
    env = mw.to_gymnasium(mw.wrap(Turns(*script, mw.Turn(None, {"b": 32}, truncated=True))), "b")
    assert episode(env) == episode(env) == [1, (4, 31, False, False), (5, 32, False, True)]


def test_a_game_that_ends_before_the_first_move_pays_on_one_idle_step():
    game = Turns(mw.Turn("a"), mw.Turn(None, {"a": -1, "b": 1}))
    env = mw.to_gymnasium(mw.wrap(game), "b")
    assert episode(env) == [1, (1, 1, True, False)]
    assert env.reset()[1]["action_mask"].all()


def test_an_episode_is_one_life():
    def life(agent):
        return episode(mw.to_gymnasium(mw.make(Generations), agent))

    assert life("early_0") == [0, (1, 1, False, False), (2, 1, True, False)]
    assert life("late_0") == [2, (3, 2, False, False), (4, 1, False, True)]
    unity = mw.to_gymnasium(mw.wrap(respawning()), "ball_0")
    assert episode(unity) == [0, (1, 1, False, False), (2, 1, True, False)]
    unborn = mw.to_gymnasium(mw.make(respawning, max_agents=3, max_steps=4), "ball_2")
    assert episode(unborn) == [0, (0, 0, True, False)]


def test_the_default_opponent_is_uniform_and_seeded():
    env = mw.to_gymnasium(mw.make(TIC_TAC_TOE), "player_1")

    def results(seed, count):
        env.action_space.seed(seed)
        found = []
        for number in range(count):
            _, info = env.reset(seed=None if number else seed)
            over = False
            while not over:
                _, reward, over, _, info = env.step(env.action_space.sample(info["action_mask"]))
            found.append(reward)
        return found

    assert results(1, 20) == results(1, 20) != results(2, 20)
    assert np.mean(np.equal(results(0, 1500), 1)) == pytest.approx(0.288, abs=0.04)


def test_masks_of_branches():
    env = mw.to_gymnasium(
        mw.wrap(Echo(spaces.MultiDiscrete([3, 2]), mask=[0, 0, 1, 1, 0])), "echo_0"
    )
    assert env.action_space.sample(env.reset()[1]["action_mask"]).tolist() == [2, 0]
    assert env.action_masks().tolist() == [False, False, True, True, False]
    env = mw.to_gymnasium(mw.wrap(Echo(spaces.MultiBinary(3))), "echo_0")
    assert "action_mask" not in env.reset()[1]
    assert env.action_masks().tolist() == [True] * 6


def test_the_episode_goes_on_after_a_masked_action():
    env = mw.to_gymnasium(mw.make(TIC_TAC_TOE), "player_1", Plays(4, 8))
    env.reset()
    with pytest.raises(mw.IllegalActionError, match="player_1"):
        env.step(4)
    assert np.flatnonzero(env.step(0)[4]["action_mask"] == 0).tolist() == [0, 4, 8]


@pytest.mark.parametrize("replace_masked", [False, True])
def test_an_opponents_masked_action_is_never_replaced(replace_masked):
    env = mw.to_gymnasium(TIC_TAC_TOE, "player_0", Plays(4), replace_masked=replace_masked)
    env.reset()
    with pytest.raises(mw.IllegalActionError, match="player_1") as caught:
        env.step(4)
    assert "replace_masked" not in str(caught.value)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_an_unclear_agent_or_opponent_is_refused():
    env = mw.make(TIC_TAC_TOE)
    with pytest.raises(ValueError, match=r"agent= from \['player_0', 'player_1'\]"):
        mw.to_gymnasium(env)
    with pytest.raises(ValueError, match="Did you mean"):
        mw.to_gymnasium(env, "player0")
    with pytest.raises(TypeError, match="select_action"):
        mw.to_gymnasium(env, "player_0", opponents="random")

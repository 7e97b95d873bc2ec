"""OpenSpiel's bots and solvers, against known values of games."""

import numpy as np
import pyspiel
import pytest
from open_spiel.python import rl_agent_policy, rl_environment
from open_spiel.python.algorithms import cfr, exploitability, mcts, tabular_qlearner
from open_spiel.python.bots.uniform_random import UniformRandomBot

import marl_wrappers as mw
from tests.core.test_snapshots import StepsLived
from tests.support.playing import assert_same, history, random_action

KUHN = "openspiel:kuhn_poker"


def uniform(agent, olt):
    return olt.legal_actions / olt.legal_actions.sum()


def test_uniform_play_in_kuhn_poker_has_exploitability_11_24():
    env = mw.make(KUHN)
    policy = mw.to_openspiel_policy(env, uniform)
    assert exploitability.exploitability(env.environment, policy) == pytest.approx(11 / 24)
    assert exploitability.nash_conv(env.environment, policy) == pytest.approx(11 / 12)


def test_an_equilibrium_that_reads_wrapped_observations_is_not_exploitable():
    bets = {"0": 0, "1": 0, "2": 0, "0pb": 0, "1pb": 1 / 3, "2pb": 1}
    bets |= {"0p": 1 / 3, "1p": 0, "2p": 1, "0b": 0, "1b": 1 / 3, "2b": 1}

    def probabilities(agent, olt):
        seen = -olt.observation
        assert agent == f"player_{seen[:2].argmax()}"
        moves = "".join("pb"[each.argmax()] for each in seen[5:].reshape(3, 2) if each.any())
        bet = bets[f"{seen[2:5].argmax()}{moves}"]
        return [1 - bet, bet]

    env = mw.ObservationLambda(mw.make(KUHN), np.negative)
    policy = mw.to_openspiel_policy(env, probabilities)
    assert exploitability.nash_conv(env.environment, policy) == pytest.approx(0, abs=1e-9)


def test_a_simultaneous_game():
    env = mw.make("openspiel:matrix_rps")
    rock = mw.to_openspiel_policy(env, lambda agent, olt: [1, 0, 0])
    assert exploitability.nash_conv(env.environment, rock) == pytest.approx(2)


def test_a_policy_moves_no_statistics_and_leaves_the_episode_as_it_was():
    def make():
        return mw.StandardizeReward(mw.StandardizeObservation(mw.make("openspiel:leduc_poker")))

    env, untouched = make(), make()
    history(untouched, 20)
    timestep = history(env, 20)[-1]
    policy = mw.to_openspiel_policy(env, uniform)
    state = env.environment.new_initial_state()
    for card in (0, 3):
        state.apply_action(card)
    assert policy.action_probabilities(state) == {1: 0.5, 2: 0.5}
    assert_same(env.state_dict(), untouched.state_dict())
    for _ in range(20):
        action = random_action(env, timestep, np.random.default_rng(0))
        timestep = env.step(action)
        assert_same(timestep, untouched.step(action))


def test_a_policy_leaves_a_new_environment_new():
    env = mw.make(KUHN)
    env.seed(4)
    exploitability.exploitability(env.environment, mw.to_openspiel_policy(env, uniform))
    assert_same(env.step(None), mw.make(KUHN).reset(seed=4))


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda env: mw.FrameStack(env, 2),
        lambda env: mw.DelayObservation(env, 1),
        lambda env: mw.StickyActions(env, 0.5),
        lambda env: mw.ClipReward(mw.AppendPreviousAction(env)),
        StepsLived,
    ],
)
def test_wrappers_with_memory_are_refused(wrapper):
    with pytest.raises(ValueError, match="remembers"):
        mw.to_openspiel_policy(wrapper(mw.make(KUHN)), uniform)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([0.5, 0.5], "9 numbers"),
        ([1 / 9] * 9, r"illegal actions \[4\]"),
        ([1, 1, 1, 1, 0, 1, 1, 1, 1], "add up to 8"),
        ([2, -1, 0, 0, 0, 0, 0, 0, 0], "negative"),
        ([np.nan] * 9, "NaN"),
    ],
)
def test_bad_probabilities_are_refused(answer, message):
    env = mw.make("openspiel:tic_tac_toe")
    policy = mw.to_openspiel_policy(env, lambda agent, olt: answer)
    with pytest.raises(ValueError, match=f"player_1.*{message}"):
        policy.action_probabilities(env.environment.new_initial_state().child(4))


@pytest.mark.parametrize("solver", [cfr.CFRPlusSolver, pyspiel.CFRPlusSolver])
@pytest.mark.sweep
def test_a_cfr_policy_played_through_a_loop_earns_minus_one_eighteenth(solver):
    env = mw.make(KUHN)
    solved = solver(env.environment)
    for _ in range(100):
        solved.evaluate_and_update_policy()
    logger = mw.InMemoryLogger()
    env.seed(0)
    executor = mw.OpenSpielExecutor(env, solved.average_policy(), seed=0)
    mw.make_loop(env, executor, logger=logger).run(num_episodes=15_000)
    mean = np.mean([row["return/player_0"] for row in logger.data])
    assert mean == pytest.approx(-1 / 18, abs=0.03)


def test_a_searching_bot_never_loses_at_tic_tac_toe():
    env = mw.make("openspiel:tic_tac_toe")
    bot = pyspiel.MCTSBot(
        env.environment, pyspiel.RandomRolloutEvaluator(1, 0), 2, 2000, 100, True, 0, False
    )
    players = {"bot": mw.OpenSpielExecutor(env, bot), "random": None}
    result = mw.evaluate(env, players, 20, rotate_seats=True, seed=0)["bot"]
    assert result.losses == 0
    assert result.wins > 12


def test_a_bot_that_keeps_its_own_state_is_told_every_move():
    """OpenSpiel's stateful bot raises as soon as its state differs from the game's."""
    env = mw.make("openspiel:leduc_poker")
    bots = {
        agent: mw.OpenSpielExecutor(env, pyspiel.make_stateful_random_bot(env.environment, n, n))
        for n, agent in enumerate(env.possible_agents)
    }
    assert mw.evaluate(env, bots, 200, seed=0)["player_0"].episodes == 200


def test_a_python_bot_is_restarted_and_told_of_joint_moves():
    class Copycat(pyspiel.Bot):
        def restart_at(self, state):
            self.heard = []

        def inform_action(self, state, player, action):
            self.heard.append(action)

        def inform_actions(self, state, actions):
            self.heard += actions

        def step(self, state):
            assert self.heard == state.history()
            action = state.legal_actions(0)[0]
            state.apply_actions([action, state.legal_actions(1)[0]])  # on a copy
            return action

    env = mw.make("openspiel:goofspiel", num_cards=4)
    players = {"player_0": mw.OpenSpielExecutor(env, Copycat()), "player_1": None}
    assert mw.evaluate(env, players, 10, seed=0)["player_0"].episodes == 10


class Diarist(pyspiel.Bot):
    """Plays by the move's number, and notes every call with the state that it got."""

    def __init__(self, player):
        super().__init__()
        self.player, self.calls = player, []

    def restart(self):
        self.calls.append("restart")

    def restart_at(self, state):
        self.calls.append("restart_at")

    def inform_action(self, state, player, action):
        self.calls.append((str(state), player, action))

    def step(self, state):
        self.calls.append(str(state))
        legal = state.legal_actions(self.player)
        return legal[(7 * state.move_number() + 1) % len(legal)]


@pytest.mark.parametrize(
    "name",
    [
        "tarok(rng_seed={})",
        "negotiation(rng_seed={})",
        "misere(game=negotiation(rng_seed={}))",
        "stones_and_gems(rng_seed={})",
        "matrix_rps",
        "tic_tac_toe",
    ],
)
def test_bots_get_the_calls_of_evaluate_bots(name):
    env = mw.wrap(pyspiel.load_game(name.format(0)))
    bots, expected = ([Diarist(n) for n in range(len(env.possible_agents))] for _ in range(2))
    loop = mw.make_loop(env, mw.OpenSpielExecutor(env, bots.__getitem__))
    for seed in range(1, 6):
        env.seed(seed)
        loop.run_episode()
        pyspiel.evaluate_bots(pyspiel.load_game(name.format(seed)).new_initial_state(), expected, 0)
    assert [bot.calls for bot in bots] == [bot.calls for bot in expected]


@pytest.mark.parametrize("name", ["tarok", "negotiation"])
def test_seated_bots_play_games_that_hide_their_chance(name):
    env = mw.make(f"openspiel:{name}")
    bots = mw.OpenSpielExecutor(env, lambda player: pyspiel.make_uniform_random_bot(player, 0))
    players = dict.fromkeys(env.possible_agents) | {"player_0": bots}
    assert mw.evaluate(env, players, 12, rotate_seats=True, seed=0)["player_0"].episodes == 12


def test_a_bot_hears_of_the_real_deal_after_a_start_from_a_history():
    env = mw.make("openspiel:tarok")
    env.reset(seed=1, options={"history": [0, 0]})
    bot = Diarist(env.possible_agents.index(env.current_agent))
    mw.OpenSpielExecutor(env, bot).select_action(env.current_agent, None)
    env.reset(seed=1)
    assert bot.calls[2] == (env.render(), 1, 0)


def test_a_bot_does_not_hear_of_the_trials_of_a_search():
    env = mw.make("openspiel:nim", pile_sizes="1;1;1")
    bot = Diarist(0)
    executor = mw.OpenSpielExecutor(env, bot)
    timestep = env.step(executor.select_action("player_0", env.reset().observation))
    snapshot = env.snapshot()
    while not timestep.last():
        timestep = env.step(timestep.observation.legal_actions.argmax())
    env.step(env.restore(snapshot).observation.legal_actions.argmax())
    env.step(executor.select_action("player_0", None))
    assert [len(call) == 3 for call in bot.calls] == [False, False, True, False]


def learner_that_bets(env):
    learner = tabular_qlearner.QLearner(0, 2)
    raw = rl_environment.Environment(env.environment)
    for _ in range(50):
        learner._q_values[str(raw.reset().observations["info_state"][0])][1] = 1
    return learner


def first_moves(env, player):
    executor = mw.OpenSpielExecutor(env, player)
    return {executor.select_action("player_0", env.reset(seed=n).observation) for n in range(10)}


def test_a_policy_with_a_step_for_timesteps_is_no_bot():
    class LikePSRO(rl_agent_policy.RLAgentPolicy):
        def step(self, time_step, is_evaluation=False):
            return self._agents[0].step(time_step, is_evaluation)

    env = mw.make(KUHN)
    policy = LikePSRO(env.environment, learner_that_bets(env), 0, use_observation=False)
    policy.player_ids = 0  # as PSRO's `RLPolicy` has it
    assert first_moves(env, policy) == {1}
    with pytest.raises(ValueError, match="another player than 1"):
        mw.make_loop(env, mw.OpenSpielExecutor(env, policy)).run_episode()


def test_a_learner_is_refused_with_the_way_to_a_policy():
    env = mw.make(KUHN)
    learner = learner_that_bets(env)
    with pytest.raises(TypeError, match=r"RLAgentPolicy\(game, agent, player, use_observation\)"):
        mw.OpenSpielExecutor(env, learner)
    assert first_moves(env, rl_agent_policy.RLAgentPolicy(env.environment, learner, 0, False)) == {
        1
    }


SEATED_BOTS = {
    "uniform": lambda game, player: pyspiel.make_uniform_random_bot(player, 0),
    "stateful": lambda game, player: pyspiel.make_stateful_random_bot(game, player, 0),
    "fixed": lambda game, player: pyspiel.load_bot(
        "fixed_action_preference", game, player, {"actions": "4:0:1:2:3:5:6:7:8"}
    ),
    "python": lambda game, player: UniformRandomBot(player, np.random.RandomState(0)),
}


@pytest.mark.parametrize("kind", SEATED_BOTS)
@pytest.mark.parametrize("names", [("bot", "random"), ("random", "bot")])
def test_a_bot_of_one_seat_needs_a_function_to_rotate(kind, names):
    env = mw.make("openspiel:tic_tac_toe")

    def play(bot):
        players = dict.fromkeys(names) | {"bot": mw.OpenSpielExecutor(env, bot)}
        return mw.evaluate(env, players, 40, rotate_seats=True, seed=0)["bot"]

    with pytest.raises(ValueError, match="function that makes a bot for each seat"):
        play(SEATED_BOTS[kind](env.environment, 0))
    seats = []
    result = play(lambda player: seats.append(player) or SEATED_BOTS[kind](env.environment, player))
    assert sorted(seats) == [0, 1]
    assert result.wins > 5


def test_a_bot_of_one_seat_is_refused_in_a_simultaneous_game_too():
    env = mw.make("openspiel:goofspiel", num_cards=4)
    executor = mw.OpenSpielExecutor(env, pyspiel.make_uniform_random_bot(0, 0))
    with pytest.raises(ValueError, match="another player than 1"):
        mw.make_loop(env, executor).run_episode()
    executor = mw.OpenSpielExecutor(env, lambda player: pyspiel.make_uniform_random_bot(player, 0))
    assert mw.make_loop(env, executor).run_episode()["episode_length"] == 3


def test_mistakes():
    env = mw.make(KUHN)
    for bad in (cfr.CFRSolver(env.environment), mcts.MCTSBot):
        with pytest.raises(TypeError, match="average_policy"):
            mw.OpenSpielExecutor(env, bad)
    with pytest.raises(TypeError, match="returns one, not 0"):
        mw.make_loop(env, mw.OpenSpielExecutor(env, lambda player: player)).run_episode()
    for other in (mw.make("pettingzoo:classic/tictactoe-v3"), mw.make_vector(KUHN, 2)):
        with pytest.raises(TypeError, match="single environment of an OpenSpiel game"):
            mw.to_openspiel_policy(other, uniform)
    with pytest.raises(ValueError, match="ActionLambda changes"):
        mw.OpenSpielExecutor(mw.ActionLambda(env, lambda action: 1 - action), uniform)
    executor = mw.OpenSpielExecutor(env, pyspiel.UniformRandomPolicy(env.environment))
    with pytest.raises(ValueError, match="very environment"):
        mw.make_loop(mw.make(KUHN), executor).run_episode()

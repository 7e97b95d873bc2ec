"""What an `AECEnv` shows of the agents that wait for their turn."""

import numpy as np
import pyspiel
import pytest

import marl_wrappers as mw
from tests.exports.scripted import Turns
from tests.support.playing import assert_same

TIC_TAC_TOE, KUHN = "openspiel:tic_tac_toe", "openspiel:kuhn_poker"


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: mw.TimeLimit(mw.ClipReward(env), 9)])
def test_an_agent_can_be_observed_out_of_turn(wrap):
    env = mw.to_pettingzoo(wrap(mw.make(TIC_TAC_TOE)), mask_in="observation")
    state = pyspiel.load_game("tic_tac_toe").new_initial_state()
    env.reset()
    for move in (4, 0, 8):
        env.step(move)
        state.apply_action(move)
        for player, agent in enumerate(env.agents):
            seen = env.observe(agent)
            assert seen["observation"].ravel().tolist() == state.observation_tensor(player)
            assert np.flatnonzero(seen["action_mask"]).tolist() == state.legal_actions(player)


def test_under_observation_wrappers_a_waiting_agent_shows_its_latest_turn():
    env = mw.to_pettingzoo(mw.FrameStack(mw.make(TIC_TAC_TOE), 2))
    env.reset()
    before = env.last()[0]
    env.step(4)
    assert_same(env.observe("player_0"), before)


def test_before_its_first_turn_an_agent_sees_its_card_through_the_wrappers():
    doubled = mw.ObservationLambda(mw.make(KUHN), lambda seen: 2 * seen)
    env = mw.to_pettingzoo(mw.FrameStack(doubled, 2))
    state = pyspiel.load_game("kuhn_poker").new_initial_state()
    for card in (0, 2):
        state.apply_action(card)
    env.reset(options={"history": [0, 2]})
    expected = [2 * number for number in state.information_state_tensor(1)]
    assert env.observe("player_1").reshape(2, -1).tolist() == [expected] * 2


def test_looking_at_a_waiting_agent_changes_nothing():
    def play(looks):
        env = mw.make("pettingzoo:mpe/simple_tag-v4", env_type="sequential", max_cycles=2)
        env = mw.FrameStack(mw.AppendPreviousAction(mw.PadObservations(env)), 3)
        export = mw.to_pettingzoo(mw.StandardizeObservation(env))
        found = []
        for seed in (0, 1):
            export.reset(seed=seed)
            for _ in export.agent_iter():
                for agent in export.agents if looks else ():
                    assert export.observation_space(agent).contains(export.observe(agent))
                found.append(export.last()[:4])
                export.step(None if found[-1][3] else 1)
        return found, export.environment.state_dict()

    assert_same(play(looks=True), play(looks=False))


def test_an_observation_that_nobody_knows_is_an_error():
    class Negated(mw.Wrapper):
        def step(self, action):
            timestep = super().step(action)
            seen = timestep.observation
            return timestep._replace(observation=seen._replace(observation=-seen.observation))

    class NegatedByHook(mw.ObservationWrapper):
        def transform(self, observation, block):
            return -observation

    env = mw.to_pettingzoo(Negated(mw.make(TIC_TAC_TOE)))
    env.reset()
    with pytest.raises(RuntimeError, match=r"Negated overrides step.*ObservationWrapper"):
        env.observe("player_1")
    env = mw.to_pettingzoo(NegatedByHook(mw.make(TIC_TAC_TOE)))
    env.reset()
    assert env.observe("player_1").sum() == -9

    env = mw.to_pettingzoo(mw.wrap(Turns(mw.Turn("a", entries=["a"]))))
    env.reset()
    with pytest.raises(ValueError, match=r"'b' has not entered.*\['a'\]"):
        env.observe("b")
    assert env.observe("a").tolist() == [0]


@pytest.mark.parametrize("game", ["classic/hanabi-v5", "mpe/simple_spread-v4"])
def test_the_reward_of_a_move_shows_right_after_it(game):
    """Tianshou credits a move with the mover's entry in `rewards`, and with nothing else."""
    env = mw.to_pettingzoo(f"pettingzoo:{game}", env_type="sequential", mask_in="observation")
    raw = mw.make(f"pettingzoo:{game}", env_type="sequential").environment
    paid = 0
    for seed in range(5):
        env.reset(seed=seed)
        raw.reset(seed=seed)
        rng = np.random.default_rng(seed)
        while not any([*raw.terminations.values(), *raw.truncations.values()]):
            assert env.last()[1] == pytest.approx(raw.last()[1])
            move = rng.choice(np.flatnonzero(env.last()[0]["action_mask"]))
            env.step(move)
            raw.step(move)
            assert env.rewards == pytest.approx(raw.rewards)
            paid += any(env.rewards.values())
    assert paid > 5


def test_a_reward_that_a_wrapper_changes_shows_on_its_agents_turn():
    script = mw.Turn("a"), mw.Turn("b", {"a": 1, "b": 2}), mw.Turn("a", {"a": 4})

    def rewards(env):
        export = mw.to_pettingzoo(env)
        export.reset()
        found = []
        for _ in range(2):
            export.step(0)
            found.append((*export.rewards.values(), export.last()[1]))
        return found

    assert rewards(mw.wrap(Turns(*script))) == [(1, 2, 2), (4, 0, 5)]
    squared = mw.RewardLambda(mw.wrap(Turns(*script)), lambda reward: reward**2)
    assert rewards(squared) == [(0, 4, 4), (25, 0, 25)]

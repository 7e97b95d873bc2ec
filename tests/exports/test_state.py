"""`state()` and `state_space` of a PettingZoo export."""

import numpy as np
import pettingzoo
import pyspiel
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import assert_same

SPREAD = "pettingzoo:mpe/simple_spread-v4"


def wrapped(env):
    return mw.FrameStack(mw.StandardizeObservation(mw.FrameSkip(env, 2)), 2)


@pytest.mark.parametrize(("wrap", "repeats"), [(lambda env: env, 1), (wrapped, 2)])
def test_the_state_is_the_backends_without_any_option(wrap, repeats):
    export = mw.to_pettingzoo(wrap(mw.make(SPREAD, max_cycles=6)))
    raw = mw.make(SPREAD, max_cycles=6).environment
    assert export.state_space == raw.state_space
    with pytest.raises(RuntimeError, match="reset"):
        export.state()
    export.reset(seed=1)
    raw.reset(seed=1)
    found, expected = [export.state()], [raw.state()]
    while export.agents:
        export.step(dict.fromkeys(export.agents, 1))
        for _ in range(repeats):
            raw.step(dict.fromkeys(raw.agents, 1))
        found.append(export.state())
        expected.append(raw.state())
    assert_same(found, expected)


def test_the_state_of_a_turn_based_game():
    export = mw.to_pettingzoo("openspiel:tic_tac_toe")
    position = pyspiel.load_game("tic_tac_toe").new_initial_state()
    export.reset()
    for move in (0, 3, 1, 4, 2):
        export.step(move)
        position.apply_action(move)
        assert export.state().reshape(2, -1).tolist() == [
            position.observation_tensor(player) for player in (0, 1)
        ]
        assert export.state_space.contains(export.state())


def test_a_wrapper_that_changes_the_state_is_heeded():
    env = mw.StandardizeObservation(mw.make(SPREAD, with_state=True), include_state=True)
    export = mw.to_pettingzoo(env)
    export.reset(seed=0)
    export.step(dict.fromkeys(export.agents, 1))
    assert_same(export.state(), env.extras["state"])
    assert not np.allclose(export.state(), env.environment.state())


def test_a_wrapper_with_extras_of_its_own_is_never_passed_by():
    class Hidden(mw.Wrapper):
        @property
        def extras(self):
            return {key: -value for key, value in self.env.extras.items()}

    with pytest.raises(NotImplementedError, match="with_state=True"):
        mw.to_pettingzoo(Hidden(mw.make(SPREAD))).state()
    export = mw.to_pettingzoo(Hidden(mw.make(SPREAD, with_state=True)))
    export.reset()
    assert_same(export.state(), -export.environment.environment.state())


class Counts(pettingzoo.ParallelEnv):
    """It has a state, but declares no space for it."""

    possible_agents = ("agent_0",)
    resets = 0

    def observation_space(self, agent):
        return spaces.Discrete(1)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.resets += 1
        self.time = 0
        return {"agent_0": 0}, {}

    def step(self, actions):
        self.time += 1
        return {"agent_0": 0}, {}, {}, {}, {}

    def state(self):
        return np.array([self.time], np.float32)


def test_asking_for_an_undeclared_state_does_not_restart_the_episode():
    game = Counts()
    export = mw.to_pettingzoo(mw.wrap(game))
    export.reset()
    export.step({"agent_0": 0})
    assert (export.state().tolist(), export.state_space.shape, game.resets) == ([1], (1,), 1)
    assert mw.to_pettingzoo(Counts).state_space.shape == (1,)


def test_a_backend_without_a_state_names_the_way_to_one():
    game = "pettingzoo:classic/tictactoe-v3"
    export = mw.to_pettingzoo(game)
    export.reset()
    export.step(4)
    assert not hasattr(export, "state_space")
    with pytest.raises(NotImplementedError, match="with_state='observations'"):
        export.state()
    export.step(0)
    assert export.last()[0].sum() == 2
    export = mw.to_pettingzoo(game, with_state="observations")
    export.reset()
    export.step(4)
    assert export.state().sum() == 2

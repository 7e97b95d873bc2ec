"""Each test meets the refusal of a simulator, and then does what it says."""

import jax
import numpy as np
import pytest
import vmas
from gymnasium import spaces
from pgx.bridge_bidding import BridgeBidding
from pgx.go import Go

import marl_wrappers as mw
from tests.simulators.test_jaxmarl import Tightrope


def test_jaxmarls_wrappers_are_left_out():
    from jaxmarl.wrappers.baselines import JaxMARLWrapper, LogWrapper

    raw = Tightrope()
    for wrapped in (LogWrapper(raw), LogWrapper(JaxMARLWrapper(raw))):
        with pytest.raises(TypeError, match=r"Pass the Tightrope inside it.*finished_episodes"):
            mw.wrap(wrapped)
    venv = mw.make_vector(lambda: raw, 2)
    venv.reset(seed=0)
    for _ in range(3):
        venv.step({"walker": [[0], [0]]})
    assert [each.length for each in venv.finished_episodes] == [3, 3]


def test_a_game_that_resets_itself_is_made_without():
    class Restarting(Tightrope):
        def __init__(self, auto_reset=True):
            super().__init__()
            self.auto_reset = auto_reset

    with pytest.raises(ValueError, match="Make it with auto_reset=False"):
        mw.make(Restarting)
    assert mw.make(Restarting, auto_reset=False).reset().first()


class InTuples(Tightrope):
    """As the storm games, whose observations are not a dict by agent."""

    def reset(self, key):
        seen, time = super().reset(key)
        return tuple(seen.values()), time


class InTuplesAdapter(mw.BatchedParallelAdapter):
    num_envs = 1

    def __init__(self, game):
        super().__init__({"walker": spaces.Box(0, 3, (1,))}, {"walker": spaces.Discrete(2)}, game)

    def reset(self, rows, seeds, options):
        _, self.time = self.environment.reset(jax.random.PRNGKey(seeds[0]))

    def step(self, actions, rows):
        _, self.time, *_ = self.environment.step_env(None, self.time, actions)

    def report(self):
        return mw.BatchedStep({"walker": np.reshape(self.time, (1, 1))})


def test_a_game_that_departs_from_jaxmarls_interface_plays_through_an_adapter():
    with pytest.raises(ValueError, match="Write a BatchedParallelAdapter"):
        mw.make(InTuples)
    env = mw.wrap(InTuplesAdapter(InTuples()))
    env.reset(seed=0)
    assert env.step({"walker": 0}).observation["walker"].observation.tolist() == [1]


def test_pgx_games_are_made_from_their_classes(tmp_path):
    with pytest.raises(TypeError, match=r"lambda: Go\(size=13\), after `from pgx.go import Go`"):
        mw.make("pgx:go_9x9", size=13)
    assert mw.make(lambda: Go(size=13)).action_spaces["player_0"].n == 13 * 13 + 1
    with pytest.raises(ValueError, match="Make it from its class"):
        mw.make("pgx:bridge_bidding")
    np.save(tmp_path / "deals.npy", np.zeros((2, 1, 4), np.int32))
    assert len(mw.wrap(BridgeBidding(str(tmp_path / "deals.npy"))).possible_agents) == 4


def test_vmas_is_exported_in_place_of_its_own_wrapper():
    with pytest.raises(ValueError, match=r"Leave `wrapper` out.*to_pettingzoo"):
        mw.make("vmas:balance", wrapper="gym")
    export = mw.to_pettingzoo(mw.make("vmas:balance", max_steps=1))
    export.reset(seed=0)
    truncations = export.step({agent: np.zeros(2, np.float32) for agent in export.agents})[3]
    assert list(truncations.values()) == [True] * 3


def test_vmas_is_taken_out_of_its_vector_wrapper():
    class Vectorized:
        """As VMAS's "gymnasium_vec", which needs Shimmy."""

        unwrapped = vmas.make_env("balance", num_envs=2)
        single_action_space = unwrapped.action_space

    with pytest.raises(TypeError, match=r"batch of environments\. Pass its `unwrapped`"):
        mw.wrap(Vectorized())
    assert mw.wrap(Vectorized.unwrapped).reset(seed=0).first().tolist() == [True, True]

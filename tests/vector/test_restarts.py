"""The entries of "What a restart does" in the manual, where the random test is too coarse."""

import os
from functools import partial

import numpy as np
import pytest

import marl_wrappers as mw
from tests.support.fragile import AGENTS, Copied, Restless, Turns, kill
from tests.support.playing import assert_same

pytestmark = [pytest.mark.filterwarnings("ignore:Restarting"), pytest.mark.timeout(120)]
ONE_MOVE, SIX_MOVES = 6, 5
"""Seeds of episodes that are so long."""


def restarting(game, rows=1, **options):
    return mw.make_vector(game, rows, 1, restart=True, **options)


def step(vector):
    return vector.step({"agent": np.zeros((vector.num_envs, 2), int)})


def salts(timestep):
    return timestep.observation["agent"].observation[:, 0, 0].tolist()


def test_a_simulator_that_moves_every_row_is_restarted_once():
    with restarting(Restless, 2) as vector:
        vector.reset(seed=[ONE_MOVE, SIX_MOVES])
        assert step(vector).step_type.tolist() == [2, 1]
        kill(vector.call("pid")[0])
        assert step(vector).step_type.tolist() == [0, 2]
        pids = vector.call("pid")
        timestep = step(vector)
        assert timestep.observation["agent"].observation[:, 0, 1].tolist() == [1, 0]
        for _ in range(10):
            step(vector)
        assert vector.call("pid") == pids


def test_a_lost_row_shows_nothing_of_the_new_worker():
    with restarting(Copied, copy=False) as vector:
        timestep = vector.reset(seed=[SIX_MOVES])
        kill(vector.call("pid")[0])
        for agents in (AGENTS, []):
            assert vector.infos == [{"agent_0": {}, "agent_1": {}}]
            assert vector.agents == [agents]
            assert_same(vector.render(), [np.zeros((2, 2, 3), np.uint8)])
            assert salts(timestep) == [SIX_MOVES]
            timestep = step(vector)
        assert timestep.first().all()
        assert vector.infos[0]["agent_0"]["salt"] == salts(timestep)[0] != SIX_MOVES
        assert vector.render()[0].all()


def test_wrappers_leave_a_turn_of_padding_as_it_is():
    vector = mw.RewardLambda(mw.DelayObservation(restarting(Turns), 1), lambda reward: reward + 1)
    with vector:
        vector.reset(seed=[ONE_MOVE])
        assert vector.step([0]).observation.terminal.all()
        assert vector.current_agent.tolist() == [0]  # and the other one has had no turn
        kill(vector.call("pid")[0])
        timestep = vector.step([0])
        assert (timestep.last().all(), timestep.reward[0], timestep.discount[0]) == (True, 0, 0)
        assert not timestep.observation.observation.any()
        assert vector.step([0]).first().all()


@pytest.mark.parametrize(("game", "level"), [(Copied, 2), (Turns, 3)])
def test_a_restart_sets_what_a_restore_has_left(game, level):
    with restarting(game) as vector:
        vector.reset()
        vector.set_attr("level", 2)
        snapshot = vector.snapshot()
        vector.set_attr("level", 3)
        vector.set_attr("bonus", level)
        vector.restore(snapshot)
        left = [vector.call("level"), vector.call("bonus")]
        assert left == [[level], [0 if game is Copied else level]]
        kill(vector.call("pid")[0])
        assert [vector.call("level"), vector.call("bonus")] == left


def test_an_attribute_is_set_again_as_soon_as_it_can_be():
    class Late(Copied):
        def step(self, actions):
            vars(self).setdefault("wind", 0)
            return super().step(actions)

        @property
        def length(self):
            return self.rules.length

        @length.setter
        def length(self, length):
            self.rules.length = length

    with restarting(Late) as vector:
        vector.reset(seed=[SIX_MOVES])
        step(vector)
        for name in ("wind", "length", "bonus"):
            vector.set_attr(name, 4)
        kill(vector.call("pid")[0])
        assert vector.call("length") == [4]
        assert [step(vector).reward["agent"][0, 0] for _ in range(3)] == [0, 0, 5]
        assert vector.call("wind") == [4]


def test_a_reset_that_fails_within_a_step_is_restarted():
    class Masked(Copied):
        """Its first move makes that action illegal, so `FrameSkip` stops early."""

        def _report(self):
            seen, _ = super()._report()
            mask = np.array([self.rules.time == 0, 1, 1], np.int8)
            return seen, {agent: {"action_mask": mask} for agent in AGENTS}

    with mw.TimeLimit(mw.FrameSkip(restarting(Masked), 3), 1) as vector:
        vector.reset(seed=[SIX_MOVES])
        assert step(vector).last().all()
        vector.call("arm", "reset")
        with pytest.warns(UserWarning, match="(?s)Restarting.*reset failed"):
            assert step(vector).first().all()


@pytest.mark.parametrize("reseed", [True, False])
@pytest.mark.sweep_except(lambda reseed: reseed)
def test_a_reset_that_meets_a_failure_keeps_its_seed(reseed):
    with restarting(Copied, 2, reseed=reseed) as vector:
        vector.reset()
        vector.call("arm", "reset")
        with pytest.warns(UserWarning, match="(?s)Restarting.*reset failed"):
            assert salts(vector.reset(seed=[7, 8])) == [7, 8]
        kill(vector.call("pid")[0])
        assert step(vector).last().all()
        later = salts(step(vector))
        assert not {0, 7, 8} & set(later) if reseed else later == [0, 0]  # 0 shows no seed


def test_wrong_options_cost_no_worker_and_are_not_kept():
    class Picky(Copied):
        def reset(self, seed=None, options=None):
            self.map = (options or {"map": None})["map"]
            return super().reset(seed)

    with restarting(Picky) as vector:
        vector.reset(options={"map": "hills"})
        (pid,) = vector.call("pid")
        with pytest.raises(mw.WorkerError, match="KeyError"):
            vector.reset(options={"nap": "hills"})
        assert vector.call("pid") == [pid]
        kill(pid)
        assert vector.call("map") == ["hills"]
        assert vector.reset(seed=0).first().all()


class Crashing(Copied):
    """An episode pays 6. While `marker` exists, its move after `moves` raises and removes that."""

    def __init__(self, marker, moves):
        super().__init__()
        self.marker, self.moves = marker, moves

    def step(self, actions):
        self.rules.length = 6
        if self.rules.time == self.moves and self.marker.exists():
            os.unlink(self.marker)  # which fails for a folder, so that it stays
            raise OSError("crashed")
        return super().step(actions)


@pytest.mark.parametrize(("moves", "rotate_seats"), [(0, False), (3, True)])
@pytest.mark.sweep_except(lambda rotate_seats: rotate_seats)
def test_evaluate_counts_only_whole_episodes(moves, rotate_seats, tmp_path):
    marker = tmp_path / "marker"
    marker.touch()
    game = partial(Crashing, marker, moves)
    players = dict.fromkeys(AGENTS)
    with restarting(game, 3) as vector:
        vector.seed(7)
        with pytest.warns(UserWarning, match="Restarting"):
            result = mw.evaluate(vector, players, 5, rotate_seats=rotate_seats, seed=0)
        assert [(result[a].episodes, result[a].mean_return) for a in AGENTS] == [(5, 6)] * 2
        assert_same(vector.reset(), mw.make_vector(game, 3).reset(seed=7))


def test_evaluate_gives_up_if_no_episode_ends(tmp_path):
    with (
        restarting(partial(Crashing, tmp_path, 0)) as vector,
        pytest.raises(mw.WorkerError, match="5 episodes in a row"),
    ):
        mw.evaluate(vector, episodes=2)

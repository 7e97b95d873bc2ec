"""An export of one agent lets the others play on, so that a late reward cannot go unnoticed."""

import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.exports.scripted import CLOCK, Plays, Turns

FORMS = ["parallel", "sequential"]


class Survivor(mw.ParallelAdapter):
    """`early` is paid and leaves at step 2, and `late` plays until `length`."""

    def __init__(self, length):
        names = ["early", "late"]
        super().__init__(dict.fromkeys(names, CLOCK), dict.fromkeys(names, spaces.Discrete(2)))
        self.length = length

    def reset(self, seed, options):
        self.time = 0
        return mw.JointStep({"early": [0], "late": [0]})

    def step(self, actions):
        self.time += 1
        names = ["early"] * (self.time <= 2) + ["late"]
        over = {"early": self.time == 2, "late": self.time == self.length}
        return mw.JointStep({name: [self.time] for name in names}, dict.fromkeys(names, 1), over)

    def infos(self):
        return {"early": {"time": self.time}}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("keep", "length", "played"), [(None, 7, 7), (None, None, 1002), (False, 7, 2)]
)
def test_the_others_play_on_and_the_agents_result_stays(form, keep, length, played):
    game = Survivor(length)
    env = mw.to_gymnasium(mw.wrap(game, keep_all_agents=keep, env_type=form), "early")
    for _ in range(2):
        assert env.reset()[1]["time"] == 0
        env.step(0)
        observation, *result, info = env.step(0)
        assert (observation.tolist(), result, info["time"]) == ([2], [1, True, False], 2)
        assert game.time == played


@pytest.mark.parametrize("form", FORMS)
def test_the_opponents_see_the_rest_of_their_game(form):
    opponent = Plays(*[1] * 5)
    env = mw.to_dm_env(mw.wrap(Survivor(5), env_type=form), "early", opponent)
    assert [env.step(0).last() for _ in range(3)] == [False, False, True]
    assert opponent.outcomes == [("late", 1, 1, 1)] * 4 + [("late", 1, 1, 0)]


def test_it_stops_when_the_agent_is_back():
    leaves = mw.Turn("b", exits=[mw.Exit("a", [1], 3)])
    game = Turns(mw.Turn("a"), leaves, mw.Turn("b"), mw.Turn("a", {"a": 5}), mw.Turn(None))
    env = mw.to_gymnasium(mw.wrap(game), "a")
    env.reset()
    assert (env.step(0)[1:4], game.time) == ((3, True, False), 3)

"""A dict of executors in a loop."""

import pytest

import marl_wrappers as mw
from tests.support.scripted import FORMS


class Diary(mw.Executor):
    """Notes what it is shown, agent by agent."""

    def __init__(self):
        self.entries, self.updates = {}, 0

    def select_action(self, agent, observation):
        self.entries[agent].append("acts")
        return observation.legal_actions.argmax()

    def observe_first(self, timestep, extras):
        for agent, seen in timestep.observation.items():
            self.entries.setdefault(agent, []).append(seen.observation.tolist())

    def observe(self, actions, timestep, extras):
        assert actions.keys() == timestep.reward.keys() == timestep.observation.keys()
        assert timestep.last() == all(seen.terminal for seen in timestep.observation.values())
        for agent, action in actions.items():
            outcome = timestep.reward[agent], timestep.discount[agent], extras["state"].tolist()
            self.entries[agent].append((action, *outcome))

    def update(self):
        self.updates += 1


@pytest.mark.parametrize("game", FORMS.values())
def test_each_executor_sees_its_share_of_what_one_would_see(game):
    alone, first, second = Diary(), Diary(), Diary()
    for executor in (alone, {"red": first, "red_1": second, "blue": second}):
        env = mw.make(game, with_state=True)
        env.seed(0)
        mw.make_loop(env, executor).run(num_episodes=5)
    assert first.entries.keys() == {"red_0", "red_2"}
    assert second.entries.keys() == {"red_1", "blue_0", "blue_1"}
    assert first.entries | second.entries == alone.entries
    assert first.updates == second.updates == alone.updates


@pytest.mark.parametrize(
    ("executors", "error", "message"),
    [
        ({"player_0": Diary()}, ValueError, r"no entry for \['player_1'\]"),
        ({"player": Diary(), "plaeyr_1": Diary()}, ValueError, "Did you mean 'player_1'"),
        ({"player": len}, TypeError, "select_action"),
    ],
)
def test_a_bad_dict_is_clear(executors, error, message):
    with pytest.raises(error, match=message):
        mw.make_loop(mw.make("openspiel:tic_tac_toe"), executors)

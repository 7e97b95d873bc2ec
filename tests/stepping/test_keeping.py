"""`keep_all_agents`, against the truth that the scripts record."""

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import assert_fits_specs, assert_same, episode, returns
from tests.support.scripted import Fixed, ScriptedAEC, ScriptedParallel

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("seed", range(25))
def test_every_agent_is_in_play_from_first_to_last(seed):
    raw = ScriptedParallel(unequal=True)
    env = mw.wrap(raw, keep_all_agents=True)
    for timestep, _ in episode(env, seed):
        assert_fits_specs(env, timestep)
        last = timestep.last()
        cut_short = any(end == raw.time and truncated for _, end, truncated in raw.lives.values())
        for agent, seen in timestep.observation.items():
            birth, end, truncated = raw.lives[agent]
            real = birth <= raw.time < end + last
            assert seen.terminal == last
            assert timestep.discount[agent] == (not last or (truncated if real else cut_short))
            assert_same(seen.observation, raw.seen[agent] if real else np.ones(raw.width(agent)))
            if timestep.discount[agent]:
                first_only = np.arange(raw.width(agent)) == 0
                assert_same(seen.legal_actions, raw.legal[agent] if real else first_only)
    assert returns(env, seed) == raw.returns


def test_an_agent_that_has_gone_gets_what_it_is_paid():
    class PaysTheDead(ScriptedParallel):
        def advance(self, actions):
            rewards, *flags = super().advance(actions)
            return {**rewards, "a": 100}, *flags

    raw = PaysTheDead(lives={"a": (0, 1, False), "b": (0, 5, False)})
    assert returns(mw.wrap(raw, keep_all_agents=True))["a"] == 500


def test_only_the_first_choice_of_each_part_is_legal_for_the_absent():
    parts = [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(0, 1)]
    raw = Fixed(action_space=spaces.Tuple(parts))
    raw.possible_agents = ["agent_0", "agent_1", "absent"]
    raw.reset = lambda seed, options: ({"agent_0": [0, 0]}, {})
    raw.agents = ["agent_0"]
    legal = mw.wrap(raw, keep_all_agents=True).reset().observation["absent"].legal_actions
    assert_same(legal, ((np.array([1, 0]), np.array([1, 0, 0])), np.zeros(2), np.ones(1)))


def test_where_it_does_not_apply():
    with pytest.raises(ValueError, match="for parallel environments"):
        mw.wrap(ScriptedAEC(), keep_all_agents=True)
    with pytest.raises(ValueError, match="wrapped already"):
        mw.wrap(mw.wrap(Fixed()), keep_all_agents=True)
    own = mw.make(lambda keep_all_agents: Fixed(length=keep_all_agents), keep_all_agents=3)
    assert own.environment.length == 3

"""`keep_all_agents`, against the truth that the scripts record."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import assert_fits_specs, assert_same, episode, returns
from tests.support.scripted import AGENTS, FORMS, Fixed, ScriptedParallel
from tests.support.targets import PATHS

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


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("backend", FORMS.values())
def test_if_agents_take_turns_only_the_closing_timesteps_move(backend, seed):
    def turns(**options):
        env = mw.make(backend, env_type="sequential", **options)
        timestep = env.reset(seed=seed)
        found = [(env.current_agent, *timestep[1:])]
        while not timestep.last():
            timestep = env.step(timestep.observation.legal_actions.argmax())
            found.append((env.current_agent, *timestep[1:]))
        return found

    plain, kept = turns(), turns(keep_all_agents=True)
    count = len(AGENTS)
    assert_same(kept[:-count], [turn for turn in plain if not turn[3].terminal])
    closings = [turn for turn in plain if turn[3].terminal]
    assert_same(kept[-count:], sorted(closings, key=lambda turn: AGENTS.index(turn[0])))


@pytest.mark.parametrize(
    ("backend", "form"), [("parallel", None), ("parallel", "sequential"), ("sequential", None)]
)
@pytest.mark.parametrize(("life", "own_steps"), [((0, 1, False), 1), ((9, 10, False), 0)])
def test_reward_for_one_that_is_absent_is_refused_paid_or_dropped(backend, form, life, own_steps):
    class PaysAll(FORMS[backend]):
        def advance(self, actions):
            rewards, *flags = super().advance(actions)
            return {**rewards, "a": 100}, *flags

    def return_of_a(**options):
        lives = {"a": life, "b": (0, 5, False)}
        return returns(mw.make(PaysAll, lives=lives, env_type=form, **options))["a"]

    with pytest.raises(mw.BackendError, match=r"'a'.*keep_all_agents=True.*keep_all_agents=False"):
        return_of_a()
    assert return_of_a(keep_all_agents=True) == 500
    assert return_of_a(keep_all_agents=False) == 100 * own_steps


class Team(gymnasium.Env):
    """The first agent falls on step 1, and the whole team gets a bonus on step 3."""

    observation_space = action_space = spaces.Tuple([spaces.Discrete(4)] * 2)

    def reset(self, seed=None, options=None):
        self.clock = 0
        return (0, 0), {}

    def step(self, actions):
        self.clock += 1
        won = self.clock == 3
        return (self.clock,) * 2, [1 + 10 * won] * 2, [True, won], False, {}


@pytest.mark.parametrize("path", PATHS)
def test_a_gym_team_gets_the_bonus_that_comes_after_a_death(path):
    assert [played.returns for played in path(Team, [0, 1])] == [{"agent_0": 13, "agent_1": 13}] * 2


def test_an_export_of_one_agent_loses_no_late_reward():
    class PaysTheDead(ScriptedParallel):
        def advance(self, actions):
            rewards, *flags = super().advance(actions)
            return {**rewards, "a": 100}, *flags

    def total(factory, agent, **options):
        export = mw.to_gymnasium(factory, agent, **options)
        export.reset(seed=0)
        steps = [export.step(0)]
        while not steps[-1][2]:
            steps.append(export.step(0))
        return sum(step[1] for step in steps)

    game = {"masks": None, "lives": {"a": (0, 1, False), "b": (0, 5, False)}}
    assert total(Team, "agent_0") == 13
    with pytest.raises(mw.BackendError, match="keep_all_agents=True"):
        total(PaysTheDead, "a", **game)
    assert total(PaysTheDead, "a", keep_all_agents=True, **game) == 500
    assert total(PaysTheDead, "a", keep_all_agents=False, **game) == 100


def test_only_the_first_choice_of_each_part_is_legal_for_the_absent():
    parts = [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(0, 1)]
    raw = Fixed(action_space=spaces.Tuple(parts))
    raw.possible_agents = ["agent_0", "agent_1", "absent"]
    raw.reset = lambda seed, options: ({"agent_0": [0, 0]}, {})
    raw.agents = ["agent_0"]
    legal = mw.wrap(raw, keep_all_agents=True).reset().observation["absent"].legal_actions
    assert_same(legal, ((np.array([1, 0]), np.array([1, 0, 0])), np.zeros(2), np.ones(1)))


def test_where_it_does_not_apply():
    with pytest.raises(ValueError, match="wrapped already"):
        mw.wrap(mw.wrap(Fixed()), keep_all_agents=True)

"""The contract, on seeded random scripts whose truth the backend records."""

import copy
import pickle

import dm_env
import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import (
    assert_fits_specs,
    assert_same,
    by_agent,
    differ,
    episode,
    history,
    play,
    returns,
)
from tests.support.scripted import FORMS, Fixed, ScriptedAEC, ScriptedParallel

both_forms = pytest.mark.parametrize("form", FORMS)


@both_forms
@pytest.mark.parametrize("masks", ["observation", "info", None])
@pytest.mark.sweep_except(lambda form, masks: (form == "parallel") == (masks == "info"))
def test_random_scripts(form, masks):
    for seed in range(40):
        raw = FORMS[form](masks=masks, unequal=seed % 2)
        env = mw.wrap(raw, with_state=True)
        totals, endings, kinds = dict.fromkeys(raw.possible_agents, 0.0), [], []
        for timestep, _ in episode(env, seed):
            assert_fits_specs(env, timestep)
            kinds.append(timestep.step_type)
            assert env.env_done() == timestep.last() == (not env.agents)
            assert env.extras["state"][0] == raw.time
            for agent, (seen, reward, discount) in by_agent(env, timestep).items():
                totals[agent] += reward
                birth, end, truncated = raw.lives[agent]
                mask = raw.legal[agent] if masks and birth <= raw.time else True
                if not birth <= raw.time <= end:
                    assert (seen.terminal, reward, discount) == (True, 0, 0)
                    assert (seen.observation == 1).all()  # zeros, clipped into [1, 9]
                    assert not seen.legal_actions.any()
                    continue
                assert_same(seen.observation, raw.seen[agent])
                terminated = raw.time == end and not truncated
                assert (seen.terminal, discount) == (raw.time == end, not terminated)
                assert (seen.legal_actions == (False if terminated else mask)).all()
                endings += [agent] * bool(seen.terminal)
        assert totals == raw.returns
        assert sorted(endings) == sorted(raw.possible_agents)
        assert kinds == [0, *[1] * (len(kinds) - 2), 2]


@both_forms
def test_returned_arrays_never_change(form):
    env = mw.wrap(FORMS[form](nested=True), with_state=True)
    kept = [
        ((t, env.extras, env.infos), copy.deepcopy((t, env.extras, env.infos)))
        for t, _ in play(env, 60)
    ]
    for original, snapshot in kept:
        assert_same(original, snapshot)


def test_shared_constants_are_read_only():
    *_, (timestep, _) = play(mw.wrap(Fixed()), 2)
    seen = timestep.observation["agent_0"]
    assert seen.legal_actions.tolist() == [True] * 5
    with pytest.raises(ValueError, match="read-only"):
        seen.legal_actions[0] = False


@both_forms
def test_step_starts_episodes_with_the_last_options(form):
    raw = FORMS[form]()
    env = mw.wrap(raw)
    assert isinstance(env, dm_env.Environment)
    assert env.step("ignored").first()
    timestep = env.reset(options={"level": 2})
    assert all(r == 0 and d == 1 for s, r, d in by_agent(env, timestep).values() if not s.terminal)
    executor = mw.RandomExecutor(env, 0)
    while not timestep.last():
        acting = {a: s for a, (s, _, _) in by_agent(env, timestep).items() if not s.terminal}
        actions = executor.select_actions(acting)
        timestep = env.step(actions if form == "parallel" else actions.get(env.current_agent))
    raw.options = None
    assert env.step(object()).first()
    assert raw.options == {"level": 2}


@both_forms
@pytest.mark.parametrize("seed", [0, np.int64(7), np.uint32(2**32 - 1), 2**70])
def test_one_seed_fixes_all_later_episodes(form, seed):
    env = mw.wrap(FORMS[form]())
    first = history(env, 80, seed)
    assert sum(timestep.first() for timestep in first) > 2
    assert_same(history(env, 80, seed), first)
    assert differ(history(env, 80, 1), first)
    starts = [t.observation for t in first if t.first()]
    assert differ(starts[0], starts[1])


def test_seed_applies_to_the_next_episode_however_it_starts():
    env = mw.wrap(ScriptedParallel())
    env.seed(3)
    by_step = env.step(None)
    env.seed(3)
    assert_same(env.reset(), by_step)
    assert_same(env.reset(seed=3), by_step)


@pytest.mark.parametrize("seed", [-1, 1.5, "0", True, [1]])
def test_bad_seeds(seed):
    with pytest.raises(ValueError, match="seed must be an integer"):
        mw.wrap(Fixed()).reset(seed=seed)


def test_death_is_mid_and_the_other_plays_on():
    env = mw.wrap(ScriptedParallel(lives={"a": (0, 2, False), "b": (0, 4, False)}))
    steps = [(t.step_type, t.discount["a"], t.discount["b"], env.agents) for t, _ in episode(env)]
    assert steps[2:] == [(1, 0, 1, ["b"]), (1, 0, 1, ["b"]), (2, 0, 0, [])]


def test_agent_iter_includes_every_closing_turn():
    env = mw.make("openspiel:tic_tac_toe")
    timestep, moves, turns = env.reset(), iter([0, 3, 1, 4, 2]), []
    for agent in env.agent_iter():
        turns.append((agent[-1], timestep.reward, bool(timestep.observation.terminal)))
        timestep = env.step(None if timestep.observation.terminal else next(moves))
    assert [agent for agent, _, _ in turns] == list("0101001")
    assert turns[-2:] == [("0", 1, True), ("1", -1, True)]


class PaysEachCycle(ScriptedAEC):
    def select(self):
        if self.agents and not any(self.truncations.values()):
            self.agent_selection = self.agents[self.time % 3]
        else:
            super().select()

    def advance(self, actions):
        rewards, *flags = super().advance(actions)
        return dict.fromkeys(rewards, self.time // 3 * (self.time % 3 == 0)), *flags


def test_payments_at_the_end_of_a_cycle_arrive_once():
    env = mw.wrap(PaysEachCycle(lives=dict.fromkeys("abc", (0, 9, True))))
    paid = {agent: [] for agent in "abc"}
    for timestep, _ in episode(env):
        paid[env.current_agent].append(timestep.reward)
    assert paid == {agent: [0, 1, 2, 3] for agent in "abc"}


def test_reward_earned_before_first_comes_with_the_next_timestep():
    class Ante(ScriptedAEC):
        def reset(self, seed=None, options=None):
            super().reset(seed, options)
            for agent in self.agents:
                self.rewards[agent] = self._cumulative_rewards[agent] = self.returns[agent] = -8

    raw = Ante()
    assert mw.wrap(raw).reset(seed=0).reward == 0
    assert returns(mw.wrap(raw)) == raw.returns


@both_forms
def test_a_game_that_is_over_at_once_is_an_error(form):
    with pytest.raises(mw.BackendError, match="over before any move"):
        mw.wrap(FORMS[form](lives={"a": (3, 4, False)})).reset()


def test_both_flags_mean_termination():
    class Both(Fixed):
        def step(self, actions):
            observations, rewards, _, truncations, infos = super().step(actions)
            return observations, rewards, truncations, truncations, infos

    *_, (last, _) = episode(mw.wrap(Both()))
    assert last.discount == {"agent_0": 0, "agent_1": 0}


@pytest.mark.parametrize("form", ["parallel", "sequential"])
def test_a_missing_final_observation_is_refused_only_if_a_learner_needs_it(form):
    class Forgetful(ScriptedParallel):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return {agent: observations[agent] for agent in self.agents}, *rest

    raw = Forgetful(lives={"a": (0, 2, False)})
    assert returns(mw.wrap(raw, env_type=form)) == raw.returns
    with pytest.raises(mw.BackendError, match="'a' was truncated without a final observation"):
        returns(mw.make(Forgetful, lives={"a": (0, 2, True)}, env_type=form))


@pytest.mark.parametrize(
    ("method", "value", "message"),
    [
        ("observe", np.zeros(3), r"observation of agent 'agent_1'.*\(2,\).*\(3,\)"),
        ("observe", 0.5, "observation of agent 'agent_1'"),
        ("observe", None, "'agent_1'"),
        ("reward", [1, 2], "reward of agent 'agent_1'"),
        ("reward", None, "reward of agent 'agent_1'"),
    ],
)
def test_a_misfit_from_the_backend_names_the_agent(method, value, message):
    raw = Fixed()
    env = mw.wrap(raw)
    env.reset()
    honest = getattr(raw, method)
    setattr(raw, method, lambda agent: value if agent == "agent_1" else honest(agent))
    with pytest.raises(mw.BackendError, match=message):
        env.step({"agent_0": 0, "agent_1": 0})


@pytest.mark.parametrize("value", [300, -1, 0.5, np.nan, None])
@pytest.mark.parametrize("vector", [False, True])
def test_a_cast_never_changes_a_whole_number(value, vector):
    def make():
        raw = Fixed(spaces.Box(0, 255, (2,), np.uint8))
        raw.observe = lambda agent: np.array([7.0, 255] if raw.time == 0 else [7, value])
        return raw

    env = mw.make_vector(make, 2) if vector else mw.make(make)
    steps = play(env, 1)
    assert_fits_specs(env, next(steps)[0])
    with pytest.raises(mw.BackendError, match="observation of agent 'agent_0'"):
        next(steps)


def test_an_additive_mask_is_refused_and_an_undeclared_one_is_read():
    with pytest.raises(mw.BackendError, match="cannot hold -inf"):
        mw.wrap(Fixed(mask=[0, -np.inf, 0, 0, 0])).reset()
    raw = Fixed(spaces.Dict(x=spaces.Discrete(2)))
    raw.observe = lambda agent: {"x": 1, "action_mask": [0, 1, 0, 0, 0]}
    assert mw.wrap(raw).reset().observation["agent_0"].legal_actions.sum() == 1


def test_infos_are_copied_all_the_way_down():
    position = np.zeros(2)
    env = mw.wrap(Fixed(action_space=spaces.Dict(x=spaces.Discrete(2)), mask={"y": [position]}))
    env.reset()
    infos = env.infos
    position += 1
    assert not infos["agent_0"]["action_mask"]["y"][0].any()


def test_a_failed_step_does_not_turn_into_a_silent_reset():
    raw = Fixed()
    env, actions = mw.wrap(raw), {"agent_0": 0, "agent_1": 0}
    env.reset()
    raw.reward = lambda agent: 1 / (raw.time - 1)
    with pytest.raises(ZeroDivisionError):
        env.step(actions)
    with pytest.raises(RuntimeError, match=r"Call reset\(\)"):
        env.step(actions)
    assert env.reset().first()


def test_a_mask_of_the_wrong_size_names_the_agent():
    with pytest.raises(mw.BackendError, match="action mask of agent 'agent_0'"):
        mw.wrap(Fixed(mask=np.ones(4))).reset()


@pytest.mark.parametrize("reward", [np.array([2.0]), np.array(2), np.float16(2), 2])
def test_any_one_number_is_a_reward(reward):
    raw = Fixed()
    raw.reward = lambda agent: reward if agent == "agent_0" else True
    assert returns(mw.wrap(raw)) == {"agent_0": 10, "agent_1": 5}


@both_forms
def test_closing(form):
    raw = FORMS[form]()
    with mw.wrap(raw) as env:
        env.reset()
        assert env.environment is raw
        assert env.render().shape == (4, 4, 3)
    env.close()
    assert raw.closes == 1
    with pytest.raises(RuntimeError, match="closed"):
        env.step(0)


def test_environments_refuse_to_be_copied():
    with pytest.raises(TypeError, match="function that makes it"):
        pickle.dumps(mw.wrap(Fixed()))

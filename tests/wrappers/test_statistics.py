from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import marl_wrappers as mw
from tests.support.playing import assert_same, by_agent, differ, history, play
from tests.support.scripted import FORMS, Fixed, ScriptedParallel

OBSERVATIONS = "v1/observation.0/group:agent"


def stack(raw=None):
    env = mw.wrap(raw or ScriptedParallel(), with_state=True)
    return mw.FrameStack(
        mw.StandardizeReward(mw.StandardizeObservation(env, include_state=True)), 2
    )


def test_saved_statistics_give_the_same_steps(tmp_path):
    env, other = stack(), stack()
    history(env, 40)
    np.savez(tmp_path / "statistics.npz", **env.state_dict())
    other.load_state_dict(np.load(tmp_path / "statistics.npz"))
    assert {value.dtype for value in env.state_dict().values()} == {np.dtype(np.float64)}
    assert_same(history(other, 20, 1), history(env, 20, 1))


def test_statistics_stored_in_format_1_still_load():
    env = mw.StandardizeReward(mw.StandardizeObservation(mw.wrap(Fixed())))
    env.load_state_dict(np.load(Path(__file__).with_name("statistics_v1.npz")))
    env.freeze()
    env.environment.observe = lambda agent: [1, 1]
    env.reset()
    timestep = env.step({"agent_0": 0, "agent_1": 0})
    assert_same(timestep.observation["agent_0"].observation, np.array([1, 3.0]), 1e-5)
    assert timestep.reward["agent_0"] == pytest.approx(0.5)


def test_freezing_the_outermost_wrapper_freezes_all():
    env = stack()
    history(env, 10)
    before = env.state_dict()
    env.freeze()
    history(env, 10, 1)
    assert_same(env.state_dict(), before)
    env.unfreeze()
    history(env, 10, 1)
    assert all(differ(value, before[key]) for key, value in env.state_dict().items())


def test_predators_and_prey_keep_separate_statistics():
    env = mw.StandardizeObservation(mw.make("pettingzoo:mpe/simple_tag-v4"))
    history(env, 4)
    counts = {key: value for key, value in env.state_dict().items() if key.endswith("count")}
    assert counts == {"v1/observation.0/group:adversary/count": 15, f"{OBSERVATIONS}/count": 5}


@pytest.mark.parametrize("sequential", [False, True])
def test_a_large_mean_with_a_small_variance(sequential):
    raw, seen = Fixed(spaces.Box(1e9, 1e9 + 0.01, (2,), np.float64)), []
    sample = raw.observe
    raw.observe = lambda agent: seen.append(sample(agent)) or seen[-1]
    env = mw.StandardizeObservation(mw.wrap(parallel_to_aec(raw) if sequential else raw))
    *_, (last, _) = play(env, 599)
    state = env.state_dict()
    assert last.last()
    assert state[f"{OBSERVATIONS}/count"] == len(seen)
    variance = state[f"{OBSERVATIONS}/m2"] / len(seen)
    np.testing.assert_allclose(variance, np.var(np.array(seen) - 1e9, 0), rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_merging_equals_seeing_everything(form):
    whole, *parts = (stack(FORMS[form]()) for _ in range(4))
    history(whole, 15, seed=9)
    shared = whole.state_dict()
    for seed, part in enumerate(parts[:2]):
        part.load_state_dict(shared)
        history(part, 30, seed)
        history(whole, 30, seed)
    parts[2].load_state_dict(shared)  # one that saw nothing more
    states = [part.state_dict() for part in parts]
    assert_same(mw.merge_statistics(states, shared), whole.state_dict(), 1e-11)
    assert_same(mw.merge_statistics([stack().state_dict(), shared]), shared)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state, key: state.pop(key), "Missing"),
        (lambda state, key: state.update({"v2/new": np.zeros(1)}), "newer release"),
        (lambda state, key: state.update({key: np.zeros(7)}), "shape"),
        (lambda state, key: state.update({key: state[key] * np.nan}), "damaged"),
        (lambda state, key: state.update({key: state[key] * 0 - 1}), "damaged"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage, message):
    env, other = stack(), stack()
    history(env, 10)
    history(other, 10, 1)
    before, state = env.state_dict(), other.state_dict()
    damage(state, list(state)[-1])
    with pytest.raises(ValueError, match=message):
        env.load_state_dict(state)
    assert_same(env.state_dict(), before)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("method", ["observe", "reward"])
@pytest.mark.parametrize("sequential", [False, True])
def test_nan_never_enters(method, bad, sequential):
    raw = Fixed()
    wrapper = mw.StandardizeObservation if method == "observe" else mw.StandardizeReward
    env = wrapper(mw.wrap(parallel_to_aec(raw) if sequential else raw))
    history(env, 3)
    setattr(raw, method, lambda agent: [0, bad] if method == "observe" else bad)
    with pytest.raises(ValueError, match="NaN or an infinite"):
        history(env, 3)
    assert all(np.isfinite(value).all() for value in env.state_dict().values())


@pytest.mark.parametrize("per_agent", [False, True])
@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("sequential", [False, True])
def test_a_feature_that_never_varied_is_scaled_by_one_when_frozen(per_agent, loaded, sequential):
    def make():
        raw = Fixed(spaces.Box(-1e10, 1e10, (4,), np.float64))
        raw.observe = lambda agent: [flag, 0.1 + flag, 1e9 + 0.1 + flag, raw.time % 2 * 4]
        raw.reward = lambda agent: 3 * flag
        env = mw.wrap(parallel_to_aec(raw) if sequential else raw, with_state="observations")
        env = mw.StandardizeObservation(env, per_agent=per_agent, include_state=True)
        return mw.StandardizeReward(env, per_agent=per_agent)

    flag = 0
    env = make()
    history(env, 11 if sequential else 5)
    if loaded:
        state, env = mw.merge_statistics([env.state_dict()] * 3), make()
        env.load_state_dict(state)
    env.freeze()
    flag = 1
    ((seen, reward, _), *_) = by_agent(env, history(env, 2)[-1]).values()
    assert_same(seen.observation[:3], np.ones(3), 1e-5)
    assert abs(seen.observation[3]) == pytest.approx(1, rel=0.2)  # 0 or 4, half the time each
    assert_same(env.extras["state"].ravel()[:2], np.ones(2), 1e-5)
    assert reward == 3

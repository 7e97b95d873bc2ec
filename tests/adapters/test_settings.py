"""No seed, option or setting of a backend is dropped without a word."""

import copy
import pickle

import gym
import gymnasium
import numpy as np
import pytest
from open_spiel.python import rl_environment

import marl_wrappers as mw
from marl_wrappers.arrays.errors import UnknownOptionsError
from tests.adapters.unity_scene import respawning
from tests.support.playing import assert_same, history


@pytest.mark.parametrize(
    "game",
    [
        "misere(game=negotiation())",
        "zerosum(game=misere(game=negotiation(rng_seed=4)))",
        "start_at(game=negotiation(),history=)",
    ],
)
def test_seeds_reach_a_game_inside_any_transform(game):
    vector = mw.make_vector(f"openspiel:{game}", 4)
    first = history(vector, 20)
    assert len(np.unique(first[0].observation.observation, axis=0)) == 4
    assert_same(history(vector, 20), first)


def test_a_seed_in_a_nested_games_parameters_stands_until_another_is_given():
    nested, plain = (
        mw.make(f"openspiel:{game}").reset().observation
        for game in ("misere(game=negotiation(rng_seed=4))", "negotiation(rng_seed=4)")
    )
    assert_same(nested, plain)


class LastOutcome:
    def __call__(self, state):
        return state.chance_outcomes()[-1][0]


@pytest.mark.parametrize("setting", [{"discount": 0.5}, {"include_full_state": True}])
def test_a_setting_of_an_rl_environment_that_no_timestep_shows_is_refused(setting):
    with pytest.raises(ValueError, match=rf"{next(iter(setting))}.*Make it without"):
        mw.wrap(rl_environment.Environment("kuhn_poker", **setting))


def test_an_rl_environment_keeps_its_sampler():
    raw = rl_environment.Environment("kuhn_poker", chance_event_sampler=LastOutcome())
    env = mw.wrap(raw, with_history=True)
    with pytest.warns(UserWarning, match=r"no seed\(\) method"):
        env.reset(seed=0)
    assert env.infos["player_0"]["history"] == [2, 1]


def test_a_seeded_rl_environment_deals_as_it_would_by_itself():
    raw, twin = (rl_environment.Environment("leduc_poker") for _ in range(2))
    raw.seed(3), twin.seed(3)
    env = mw.wrap(raw, with_history=True)
    for _ in range(5):
        env.reset(), twin.reset()
        assert env.infos["player_0"]["history"] == twin.get_state.history()


def test_a_seed_that_unity_cannot_take_warns_once():
    env = mw.make(respawning)
    with pytest.warns(UserWarning, match="no seed") as caught:
        env.reset(seed=1), env.reset(seed=1)
    assert len(caught) == 1


@pytest.mark.parametrize("make", [mw.make, lambda name: mw.make_vector(name, 2)])
def test_openspiel_refuses_unknown_reset_options_and_works_without_them(make):
    env = make("openspiel:leduc_poker")
    with pytest.raises(UnknownOptionsError, match=r"\['History'\].*Leave them out") as caught:
        env.reset(seed=3, options={"History": [0], "history": [1]})
    copied = pickle.loads(pickle.dumps(caught.value))
    assert (copied.unknown, str(copied)) == (["History"], str(caught.value))
    known = {"seed": 3, "options": {"history": [1]}}
    assert_same(env.reset(**known), make("openspiel:leduc_poker").reset(**known))


def test_unity_refuses_reset_options_and_works_without_them():
    env = mw.make(respawning)
    with pytest.raises(UnknownOptionsError, match="side channel") as caught:
        env.reset(options={"level": 2})
    assert caught.value.unknown == ["level"]
    assert_same(env.reset(), mw.make(respawning).reset())


def cart(**options):
    return mw.make("gym:CartPole-v1", max_episode_steps=3, **options)


def test_an_environment_that_resets_itself_gives_its_true_final_observation():
    counted = [(gym.wrappers.RecordEpisodeStatistics, None)]
    assert_same(history(cart(autoreset=True), 9), history(cart(), 9))
    assert_same(
        history(cart(autoreset=True, env_preprocess_wrappers=counted), 9), history(cart(), 9)
    )


class Stateful(gym.Wrapper):
    def state(self):
        return np.float32(self.unwrapped.state)


class Masked(gym.Wrapper):
    def action_masks(self):
        return [True, False]


@pytest.mark.parametrize(
    ("wrapper", "arguments", "lost"),
    [
        (gym.wrappers.TransformObservation, {"f": np.negative}, "observation"),
        (gym.wrappers.NormalizeObservation, None, "observation"),
        (Stateful, None, "state"),
        (Masked, None, "masks"),
    ],
)
def test_what_an_autoreset_loses_is_an_error(wrapper, arguments, lost):
    options = {"env_preprocess_wrappers": [(wrapper, arguments)], "with_state": lost == "state"}
    with pytest.raises(mw.BackendError, match=f"loses the final {lost}.*without autoreset"):
        history(cart(autoreset=True, **options), 3)
    assert history(cart(**options), 3)[-1].last()


class TaxiThatResetsItself(gymnasium.Wrapper):
    """As Stable-Baselines3's vectors do it: `info` is the next episode's, but for one entry."""

    def step(self, action):
        seen, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            final = seen
            seen, info = self.env.reset()
            info["terminal_observation"] = final
        return seen, reward, terminated, truncated, info


def test_a_mask_in_info_that_an_autoreset_loses_is_an_error():
    raw = mw.make("gymnasium:Taxi", max_episode_steps=3).environment
    with pytest.raises(mw.BackendError, match=r"loses the final masks.*without autoreset"):
        history(mw.wrap(TaxiThatResetsItself(raw)), 3)
    last = history(mw.wrap(raw), 3)[-1].observation["agent_0"]
    assert (last.legal_actions == raw.unwrapped.action_mask(int(last.observation))).all()


def test_a_copy_of_an_export_is_independent_or_refused():
    game = "openspiel:tic_tac_toe"
    env = mw.make(game)
    for duplicate, source in ((copy.copy, env), (copy.deepcopy, env), (copy.deepcopy, lambda: env)):
        with pytest.raises(TypeError, match="cop"):
            duplicate(mw.to_pettingzoo(source))
    export = mw.to_pettingzoo(game)
    export.reset()
    export.step(4)
    board = export.render()
    other = copy.deepcopy(export)
    other.reset()
    other.step(0)
    assert export.render() == board != other.render()

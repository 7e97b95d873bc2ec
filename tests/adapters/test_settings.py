"""No seed, option or setting of a backend is dropped without a word."""

import copy

import gym
import numpy as np
import pytest
from open_spiel.python import rl_environment

import marl_wrappers as mw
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


def test_the_settings_of_an_rl_environment():
    raw = rl_environment.Environment("kuhn_poker", discount=0.5, chance_event_sampler=LastOutcome())
    with pytest.warns(UserWarning, match="discount of 0.5"):
        env = mw.wrap(raw)
    with pytest.warns(UserWarning, match=r"no seed\(\) method"):
        env.reset(seed=0)
    assert env.infos["player_0"]["history"] == [2, 1]
    with pytest.warns(UserWarning, match="include_full_state"):
        mw.wrap(rl_environment.Environment("kuhn_poker", include_full_state=True))


def test_a_seeded_rl_environment_deals_as_it_would_by_itself():
    raw, twin = (rl_environment.Environment("leduc_poker") for _ in range(2))
    raw.seed(3), twin.seed(3)
    env = mw.wrap(raw)
    for _ in range(5):
        env.reset(), twin.reset()
        assert env.infos["player_0"]["history"] == twin.get_state.history()


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        ("openspiel:kuhn_poker", {"options": {"level": 2}}, r"\['level'\] is ignored"),
        (respawning, {"options": {"level": 2}}, "no reset options"),
        (respawning, {"seed": 1}, "no seed"),
    ],
)
def test_what_a_backend_cannot_take_at_a_reset_warns_once(make, arguments, message):
    env = mw.make(make)
    with pytest.warns(UserWarning, match=message) as caught:
        env.reset(**arguments), env.reset(**arguments)
    assert len(caught) == 1


def test_an_environment_that_resets_itself_gives_its_true_final_observation():
    def make(**options):
        return mw.make("gym:CartPole-v1", max_episode_steps=3, **options)

    assert_same(history(make(autoreset=True), 9), history(make(), 9))
    wrappers = [(gym.wrappers.TransformObservation, {"f": np.negative})]
    with pytest.warns(UserWarning, match="without autoreset"):
        history(make(autoreset=True, env_preprocess_wrappers=wrappers), 3)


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

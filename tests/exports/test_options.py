"""What all exports share, and other libraries' wrappers around them."""

import pickle
from functools import partial

import numpy as np
import pytest
import supersuit
from gymnasium import spaces
from gymnasium.wrappers.vector import DictInfoToList
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils.wrappers import TerminateIllegalWrapper

import marl_wrappers as mw
from tests.exports.scripted import Informs
from tests.support.playing import assert_same, history, returns
from tests.support.scripted import Fixed, ScriptedParallel

SPREAD = "pettingzoo:mpe/simple_spread-v4"
EXPORTS = {
    "pettingzoo": mw.to_pettingzoo,
    "gymnasium": partial(mw.to_gymnasium, agent="agent_0"),
    "dm_env": mw.to_dm_env,
    "behaviors": mw.to_behaviors,
    "behaviors of a vector": partial(mw.to_behaviors, num_envs=2),
    "gymnasium_vector": partial(mw.to_gymnasium_vector, num_envs=2),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_takes_an_id_with_options_and_leads_back(name):
    export = EXPORTS[name](SPREAD, N=2, env_preprocess_wrappers=[(mw.StandardizeObservation, None)])
    env = export.environment
    assert env.possible_agents == ["agent_0", "agent_1"]
    assert env.num_envs == (2 if "vector" in name else None)
    export.reset()
    env.freeze()
    export.reset()
    (count,) = (value for key, value in env.state_dict().items() if key.endswith("count"))
    assert count == 2 * (env.num_envs or 1)
    with pytest.raises(TypeError, match="made already"):
        EXPORTS[name](env, N=3)
    with pytest.raises(TypeError, match="make"):
        EXPORTS[name](Fixed())


def test_what_a_failed_export_has_made_is_closed():
    game = ScriptedParallel()
    with pytest.raises(ValueError, match="Choose agent="):
        mw.to_gymnasium(lambda: game)
    assert game.closes == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, {"x", "y"}), ({"info_keys": ["x", "other"]}, {"x"}), ({"info_keys": []}, set())],
)
def test_info_keys_choose_the_backends_entries(options, expected):
    game = partial(Informs, {"x": 1, "y": 2}, {"x": 3, "y": 4})
    turns = pickle.loads(pickle.dumps(mw.to_pettingzoo(game, env_type="sequential", **options)))
    turns.reset()
    joint = mw.to_pettingzoo(game, **options).reset()[1]
    _, alone = mw.to_gymnasium(game, "echo_1", **options).reset()
    rows = DictInfoToList(mw.to_gymnasium_vector(game, num_envs=2, **options)).reset()[1]
    for info in (*turns.infos.values(), *joint.values(), alone, *rows):
        assert set(info) - {"action_mask"} == expected
    with pytest.raises(ValueError, match="list of keys"):
        mw.to_pettingzoo(game, info_keys="x")


def test_an_export_of_poker_shows_no_card_in_its_infos():
    turns = mw.to_pettingzoo("openspiel:kuhn_poker", players=3)
    turns.reset()
    assert_same(list(turns.infos.values()), [{"action_mask": np.full(2, n)} for n in (1, 0, 0)])
    assert set(mw.to_gymnasium("openspiel:kuhn_poker", "player_1").reset()[1]) == {"action_mask"}


@pytest.mark.parametrize("nvec", [[[2, 3, 2], [3, 2, 2]], [[[2], [3]], [[2], [2]]], [2, 3]])
@pytest.mark.parametrize("mask_in", ["info", "observation"])
def test_the_mask_of_a_multidiscrete_is_nested_like_it(nvec, mask_in):
    space = spaces.MultiDiscrete(nvec)
    only = np.arange(space.nvec.size).reshape(space.shape) % space.nvec
    mask = [np.arange(n) == choice for n, choice in zip(space.nvec.flat, only.flat, strict=True)]
    make = partial(Fixed, action_space=space, mask=mask)
    export = mw.to_pettingzoo(make, mask_in=mask_in)
    seen, infos = export.reset()
    assert export.observation_space("agent_0").contains(seen["agent_0"])
    shown = (infos if mask_in == "info" else seen)["agent_0"]["action_mask"]
    assert_same(space.sample(shown), only)
    assert_same(space.sample(mw.to_gymnasium(make, "agent_0").reset()[1]["action_mask"]), only)
    assert_same(history(mw.wrap(export), 3), history(mw.make(make), 3))


@pytest.mark.parametrize("mask_in", ["info", "observation"])
def test_an_illegal_move_ends_an_export_as_it_ends_a_raw_game(mask_in):
    def results(env):
        totals = []
        for _ in range(2):
            env.reset()
            for agent in env.agent_iter():
                _, reward, terminated, _, _ = env.last()
                totals.append((agent, reward, terminated))
                env.step(None if terminated else 4)
        return totals

    raw = tictactoe.env
    env = TerminateIllegalWrapper(mw.to_pettingzoo(raw, mask_in=mask_in), -1)
    assert results(env) == results(raw())
    beneath = mw.wrap(env, check_actions=False)
    assert [beneath.step(4).reward for _ in range(4)] == [0, 0, 0, -1]
    assert beneath.env_done()


@pytest.mark.parametrize("form", ["parallel", "sequential"])
def test_supersuit_skips_frames_of_an_export_and_beneath_the_adapter(form):
    make = partial(mw.make, SPREAD, env_type=form, max_cycles=7)
    raw = mw.wrap(supersuit.frame_skip_v0(make().environment, 3))
    export = mw.wrap(supersuit.frame_skip_v0(mw.to_pettingzoo(make), 3))
    assert returns(export) == pytest.approx(returns(raw))


def test_a_random_frame_skip_of_an_export_follows_the_seed():
    env = mw.wrap(supersuit.frame_skip_v0(mw.to_pettingzoo(Fixed, length=50), (1, 5)))
    rewards = [[each.reward["agent_0"] for each in history(env, 9, seed)] for seed in (0, 0, 1)]
    assert rewards[0] == rewards[1] != rewards[2]


@pytest.mark.parametrize("name", ["behaviors of a vector", "gymnasium_vector"])
def test_an_export_that_starts_episodes_itself_refuses_a_wrappers_own_reset(name):
    class Longer(mw.Wrapper):
        def reset(self, seed=None, options=None):
            self.set_attr("length", 9)
            return super().reset(seed, options)

    with pytest.raises(TypeError, match=r"Longer overrides reset\(\)"):
        EXPORTS[name].func(Longer(mw.make_vector(Fixed, 2)))


def test_a_vector_export_shows_no_info_that_a_wrapper_hides():
    class Hides(mw.Wrapper):
        @property
        def infos(self):
            return [{a: {"x": info["x"]} for a, info in row.items()} for row in self.env.infos]

    game = partial(Informs, {"x": 1, "card": 2}, {"x": 3, "card": 4})
    _, info = mw.to_gymnasium_vector(Hides(mw.make_vector(game, 2))).reset()
    assert (info["x"].tolist(), "card" in info) == ([1, 3, 1, 3], False)

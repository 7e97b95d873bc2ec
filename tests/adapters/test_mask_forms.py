"""Masks from `action_masks()`, and from an observation that mirrors the actions."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.testing import check_environment
from tests.support.playing import assert_same, play
from tests.support.scripted import Fixed

pytestmark = pytest.mark.filterwarnings("error")


class Maskable(gymnasium.Env):
    observation_space = spaces.Discrete(9)

    def __init__(self, action_space, flags):
        self.action_space, self.flags = action_space, flags

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, 1.0, False, self.time == 3, {}

    def action_masks(self):
        return self.flags


def legal(timestep, agent="agent_0"):
    return timestep.observation[agent].legal_actions


def flags(*values):
    return np.array(values, bool)


@pytest.mark.parametrize("wrapper", [lambda raw: raw, gymnasium.wrappers.FlattenObservation])
@pytest.mark.parametrize(
    ("space", "given", "expected"),
    [
        (spaces.Discrete(3), [True, False, True], flags(1, 0, 1)),
        (spaces.MultiDiscrete([2, 3]), flags(0, 1, 1, 1, 0), (flags(0, 1), flags(1, 1, 0))),
        (spaces.MultiDiscrete([2, 3]), [[0, 1], [1, 1, 0]], (flags(0, 1), flags(1, 1, 0))),
        (spaces.MultiBinary(2), np.int8([1, 0, 1, 1]), flags(0, 1)),
        (
            spaces.Dict(aim=spaces.Discrete(2), move=spaces.Discrete(3)),
            flags(0, 1, 1, 1, 0),
            {"aim": flags(0, 1), "move": flags(1, 1, 0)},
        ),
    ],
)
def test_action_masks_in_each_space(space, given, expected, wrapper):
    assert_same(legal(mw.wrap(wrapper(Maskable(space, given))).reset()), expected)


def test_action_masks_are_read_on_every_step_and_enforced():
    raw = Maskable(spaces.Discrete(4), None)
    raw.action_masks = lambda: np.arange(4) == raw.time
    env = mw.wrap(raw)
    assert [legal(timestep).argmax() for timestep, _ in play(env, 3)] == [0, 1, 2, 3]
    env.reset()
    with pytest.raises(mw.IllegalActionError):
        env.step({"agent_0": 1})


@pytest.mark.parametrize("given", [[[1, 0], [0, 1]], flags(1, 0, 0, 1)])
def test_action_masks_of_a_team(given):
    raw = Maskable(spaces.Tuple([spaces.Discrete(2)] * 2), given)
    raw.observation_space = raw.action_space
    raw.reset = lambda seed, options: ((0, 0), {})
    timestep = mw.wrap(raw).reset()
    assert_same([legal(timestep), legal(timestep, "agent_1")], [flags(1, 0), flags(0, 1)])


def test_action_masks_that_do_not_fit_are_refused():
    with pytest.raises(mw.BackendError, match=r"must give 3 flags.*gave 2"):
        mw.wrap(Maskable(spaces.Discrete(3), [1, 0])).reset()
    with pytest.raises(mw.BackendError, match=r"demands a 1.*MultiDiscrete"):
        mw.wrap(Maskable(spaces.MultiBinary(2), [0, 1, 1, 1])).reset()
    advised = mw.wrap(Maskable(spaces.MultiDiscrete([2, 2]), [0, 1, 1, 1]))
    assert_same(legal(advised.reset()), (flags(0, 1), flags(1, 1)))


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (2, 2)), spaces.MultiBinary((2, 2))])
def test_our_own_export_can_be_wrapped_again(space):
    export = mw.to_gymnasium(mw.wrap(Fixed(action_space=space)), "agent_0")
    assert_same(legal(mw.wrap(export).reset()), np.ones((2, 2), bool))


ACTIONS = spaces.Dict(
    attack=spaces.Dict(style=spaces.Discrete(2), target=spaces.Discrete(3)),
    move=spaces.Dict(direction=spaces.Discrete(2)),
)
MIRROR = spaces.Dict(
    attack=spaces.Dict(style=spaces.MultiBinary(2), target=spaces.Box(0, 1, (3,), np.int8)),
    move=spaces.Dict(direction=spaces.MultiBinary(2)),
)
MASKS = {
    "attack": {"style": np.int8([0, 1]), "target": np.int8([1, 0, 0])},
    "move": {"direction": np.int8([0, 1])},
}


def mirroring(*names):
    raw = Fixed(spaces.Dict({"tick": spaces.Discrete(9), **dict.fromkeys(names, MIRROR)}), ACTIONS)
    raw.observe = lambda agent: {"tick": raw.time, **dict.fromkeys(names, MASKS)}
    return raw


@pytest.mark.parametrize("names", [["ActionTargets"], ["ActionTargets", "last_action"]])
def test_an_entry_that_mirrors_the_actions_is_their_mask(names):
    env = mw.wrap(mirroring(*names))
    for timestep, _ in play(env, 20):
        assert_same(timestep.observation["agent_0"].observation["ActionTargets"], MASKS)
    only_legal = {"attack": {"style": 1, "target": 0}, "move": {"direction": 1}}
    assert [each["agent_1"] for each in env.environment.received[:5]] == [only_legal] * 5


def test_the_checks_play_by_a_mirror_too():
    made = []
    report = check_environment(lambda: made.append(mirroring("targets")) or made[-1], max_steps=20)
    assert report.passed, report
    played = [each["agent_0"] for raw in made for each in raw.received if "agent_0" in each]
    assert np.mean([action["attack"]["target"] == 0 for action in played]) > 0.9


def test_an_earlier_action_is_no_mask():
    assert legal(mw.wrap(mirroring("previous_action")).reset())["attack"]["target"].all()


def test_two_mirrors_need_the_usual_name():
    with pytest.raises(ValueError, match="entry named 'action_mask'"):
        mw.wrap(mirroring("one", "other"))
    timestep = mw.wrap(mirroring("one", "action_mask")).reset()
    assert legal(timestep)["attack"]["target"].tolist() == [True, False, False]

"""No conversion changes a value without a word."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import play
from tests.support.scripted import Fixed

UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,), np.float64)


def showing(value, space=UNBOUNDED):
    """Only the second agent sees the value."""
    raw = Fixed(space)
    raw.observe = lambda agent: value if agent == "agent_1" else np.zeros(space.shape, space.dtype)
    return raw


def second(env):
    return env.reset().observation["agent_1"].observation


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[(np.uint8, value) for value in (300, -5, 256, np.nan, np.inf)],
        (np.int64, 2.0**63),
        (np.float16, 1e5),
        (np.float32, -1e300),
        (bool, np.nan),
    ],
)
def test_a_cast_that_overflows_names_the_agent(dtype, value):
    with pytest.raises(mw.BackendError, match=r"CastObservation.*agent 'agent_1':"):
        mw.CastObservation(mw.wrap(showing([0, value])), dtype).reset()
    with pytest.raises(mw.BackendError, match="agent 'agent_1' in row 0"):
        mw.CastObservation(mw.make_vector(lambda: showing([0, value]), 2), dtype).reset()


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        (np.uint8, [255.9, -0.9], [255, 0]),
        (np.float32, [np.inf, 0.5], [np.inf, 0.5]),
        (bool, [2, 0], [1, 0]),
    ],
)
def test_a_cast_that_the_user_asks_for_may_round(dtype, value, expected):
    assert second(mw.CastObservation(mw.wrap(showing(value)), dtype)).tolist() == expected


@pytest.mark.parametrize("wrapper", [mw.FlattenObservation, mw.AppendAgentId])
@pytest.mark.parametrize(
    ("space", "value"), [(spaces.Discrete(3), 4), (spaces.MultiDiscrete([2, 5]), [2, 0])]
)
def test_a_choice_outside_its_space_has_no_one_hot_form(wrapper, space, value):
    with pytest.raises(mw.BackendError, match=r"agent 'agent_1': \d is outside"):
        wrapper(mw.wrap(showing(value, space))).reset()


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (UNBOUNDED, [None, 1]),
        (UNBOUNDED, ["1", "2"]),
        (UNBOUNDED, [1j, 0]),
        (spaces.Box(0, 1, (2,), bool), [2, 0]),
    ],
)
def test_an_observation_that_its_dtype_cannot_hold(space, value):
    with pytest.raises(mw.BackendError, match="observation of agent 'agent_1'"):
        mw.wrap(showing(value, space)).reset()


def test_rounding_a_whole_number_warns_and_other_numbers_pass():
    space = spaces.Box(0, 1e9, (2,))
    whole = Fixed(space)
    whole.observe = lambda agent: [2**24 + 1, 0]
    with pytest.warns(UserWarning, match="too large for float32"):
        assert second(mw.wrap(whole)).tolist() == [2**24, 0]
    with warnings.catch_warnings(action="error"):
        assert second(mw.wrap(showing([Fraction(1, 2), 3], space))).tolist() == [0.5, 3]


def test_rewards_that_are_text_or_too_large():
    raw = Fixed()
    raw.reward = lambda agent: "1"
    with pytest.raises(mw.BackendError, match="reward of agent 'agent_0'"):
        list(play(mw.wrap(raw), 1))
    raw.reward = lambda agent: 1e300
    with pytest.warns(RuntimeWarning, match="overflow"):
        list(play(mw.wrap(raw), 1))
    with pytest.raises(ValueError, match="Return a number"):
        mw.RewardLambda(mw.wrap(Fixed()), lambda r: [None] * len(r), batched=True).reset()


def test_an_additive_mask_of_whole_numbers_is_refused():
    with pytest.raises(mw.BackendError, match="cannot hold -999"):
        mw.wrap(Fixed(mask=[0, -999, 0, 0, 0])).reset()


def bits(mask):
    return Fixed(action_space=spaces.MultiBinary(3), mask=np.int8(mask))


def test_a_false_in_the_mask_of_bits_forbids_a_one():
    env = mw.wrap(bits([1, 2, 0]))
    with pytest.warns(UserWarning, match="holds a 2") as caught:
        list(play(env, 60))
    assert len(caught) == 1
    played = {tuple(each["agent_0"]) for each in env.environment.received}
    assert played == {(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0)}
    env.reset()
    with pytest.raises(mw.IllegalActionError, match=r"'agent_1'.*masked.*only at \[0, 1\]"):
        env.step({"agent_0": [1, 1, 0], "agent_1": [0, 0, 1]})
    vector = mw.make_vector(lambda: bits([1, 1, 0]), 2)
    vector.reset()
    with pytest.raises(mw.IllegalActionError, match="'agent_0' in row 1"):
        vector.step({"agent": [[[0, 0, 0]] * 2, [[0, 0, 1]] * 2]})


def test_exports_show_the_mask_of_bits():
    export = mw.to_gymnasium(mw.wrap(bits([1, 0, 1])), "agent_0")
    _, info = export.reset(seed=0)
    assert info["action_mask"].tolist() == [2, 0, 2]
    assert export.action_masks().tolist() == [True, True, True, False, True, True]
    behaviors = mw.to_behaviors(mw.wrap(bits([1, 0, 1])))
    behaviors.reset()
    forbidden = [mask[0].tolist() for mask in behaviors.get_steps("agent")[0].action_mask]
    assert forbidden == [[False, False], [False, True], [False, False]]
    back = mw.wrap(mw.to_pettingzoo(mw.wrap(bits([1, 0, 1]))))
    with warnings.catch_warnings(action="error"):  # 0 and 2 alone lose nothing
        assert back.reset().observation["agent_0"].legal_actions.tolist() == [True, False, True]

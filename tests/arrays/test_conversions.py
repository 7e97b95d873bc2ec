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


@pytest.mark.parametrize(
    ("value", "narrow", "wide"),
    [
        ([2**24 + 1, 0], np.float32, np.int64),
        (np.array([2**24 + 1, 0], object), np.float32, np.float64),
        ([1e6, 0.5], np.float16, np.float32),
        ([10**6, 0], np.float16, np.float32),
        ([np.inf, -1e300], np.float32, np.float64),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_number_that_a_float_cannot_hold_needs_another_space(value, narrow, wide):
    def game(dtype):
        raw = Fixed(spaces.Box(-np.inf, np.inf, (2,), dtype))
        raw.observe = lambda agent: value
        return raw

    refusal = f"{np.dtype(narrow)} cannot hold (16777217|1000000|-1e.300).*declared space"
    with pytest.raises(mw.BackendError, match=refusal):
        mw.wrap(game(narrow)).reset()
    with pytest.raises(mw.BackendError, match=refusal):
        mw.make_vector(lambda: game(narrow), 40).reset()
    assert second(mw.wrap(game(wide))).tolist() == list(value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [[Fraction(1, 2), 3], [0.1, 1e-300], [np.inf, -np.inf]])
def test_other_numbers_become_the_nearest_float(value):
    seen = second(mw.wrap(showing(value, spaces.Box(0, 1e9, (2,)))))
    assert seen.tolist() == np.float32(value).tolist()


def test_the_state_from_observations_rounds_no_whole_number():
    raw = showing(np.array([2**24 + 1, 0]), spaces.Box(0, 2**30, (2,), np.int64))
    with pytest.raises(ValueError, match="float32 cannot hold 16777217"):
        mw.wrap(raw, with_state="observations").reset()


def test_rewards_that_are_text_or_too_large():
    raw = Fixed()
    raw.reward = lambda agent: "1"
    with pytest.raises(mw.BackendError, match="reward of agent 'agent_0'"):
        list(play(mw.wrap(raw), 1))
    raw.reward = lambda agent: 1e300
    with pytest.raises(mw.BackendError, match=r"float32 cannot hold\. Scale it down"):
        list(play(mw.wrap(raw), 1))
    raw.reward = lambda agent: 2.0**100
    assert list(play(mw.wrap(raw), 1))[-1][0].reward["agent_0"] == 2.0**100
    with pytest.raises(ValueError, match="Return a number"):
        mw.RewardLambda(mw.wrap(Fixed()), lambda r: [None] * len(r), batched=True).reset()


def test_an_additive_mask_of_whole_numbers_is_refused():
    with pytest.raises(mw.BackendError, match="cannot hold -999"):
        mw.wrap(Fixed(mask=[0, -999, 0, 0, 0])).reset()


def bits(mask):
    return Fixed(action_space=spaces.MultiBinary(3), mask=np.int8(mask))


def test_a_false_in_the_mask_of_bits_forbids_a_one():
    env = mw.wrap(bits([2, 2, 0]))
    list(play(env, 60))
    played = {tuple(each["agent_0"]) for each in env.environment.received}
    assert played == {(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0)}
    env.reset()
    with pytest.raises(mw.IllegalActionError, match=r"'agent_1'.*masked.*only at \[0, 1\]"):
        env.step({"agent_0": [1, 1, 0], "agent_1": [0, 0, 1]})
    vector = mw.make_vector(lambda: bits([1, 1, 0]), 2)
    vector.reset()
    with pytest.raises(mw.IllegalActionError, match="'agent_0' in row 1"):
        vector.step({"agent": [[[0, 0, 0]] * 2, [[0, 0, 1]] * 2]})


def test_a_mask_that_demands_a_bit_needs_a_multi_discrete_space():
    for make in (mw.make, lambda factory: mw.make_vector(factory, 2)):
        with pytest.raises(mw.BackendError, match=r"demands a 1.*MultiDiscrete"):
            make(lambda: bits([1, 2, 0])).reset()
    masks = tuple(np.int8([[0, 1], [1, 1], [1, 0]]))
    env = mw.wrap(Fixed(action_space=spaces.MultiDiscrete([2, 2, 2]), mask=masks))
    list(play(env, 60))
    assert {tuple(each["agent_0"]) for each in env.environment.received} == {(1, 0, 0), (1, 1, 0)}


def test_the_ones_of_another_part_demand_no_bit():
    space = spaces.Dict(bits=spaces.MultiBinary(2), move=spaces.Discrete(2))
    raw = Fixed(action_space=space, mask={"bits": np.int8([2, 0]), "move": np.int8([0, 1])})
    legal = mw.wrap(raw).reset().observation["agent_0"].legal_actions
    assert (legal["bits"].tolist(), legal["move"].tolist()) == ([True, False], [False, True])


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

"""Our step classes beside the real ones."""

import numpy as np
import pytest
from mlagents_envs import base_env as real

from marl_wrappers import exports as ours

OBS = [np.arange(12, dtype=np.float32).reshape(3, 2, 2), np.eye(3, dtype=np.float32)]
REWARD, IDS = np.array([1, 2, 3], np.float32), np.array([10, 4, 7], np.int32)
GROUPS = np.array([1, 1, 2], np.int32), np.array([0.5, 0.5, 0], np.float32)
MASKS = [np.eye(3, dtype=bool), np.zeros((3, 2), bool)]
SPECS = [(3, ()), (0, (4,)), (0, (2, 5)), (2, (3, 2))]


def assert_same_arrays(found, expected):
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same_arrays(*pair)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("DecisionSteps", (OBS, REWARD, IDS, MASKS)),
        ("DecisionSteps", (OBS, REWARD, IDS, None)),
        ("TerminalSteps", (OBS, REWARD, np.array([True, False, True]), IDS)),
    ],
)
def test_steps(kind, arguments):
    found, expected = (getattr(side, kind)(*arguments, *GROUPS) for side in (ours, real))
    assert (len(found), list(found)) == (len(expected), list(expected))
    assert found.agent_id_to_index == expected.agent_id_to_index
    for agent_id in expected:
        assert found[agent_id]._fields == expected[agent_id]._fields
        assert_same_arrays(list(found[agent_id]), list(expected[agent_id]))
    assert 5 not in found
    with pytest.raises(KeyError, match="Agent 5"):
        found[5]
    assert getattr(ours, kind)(*arguments)[7][-2:] == (0, 0)


@pytest.mark.parametrize("kind", ["DecisionSteps", "TerminalSteps"])
def test_empty_steps(kind):
    sensors = [ours.ObservationSpec((3, 2)), ours.ObservationSpec((5,))]
    spec = ours.BehaviorSpec(sensors, ours.ActionSpec.create_discrete((2,)))
    found, expected = (getattr(side, kind).empty(spec) for side in (ours, real))
    assert len(found) == 0
    for name, value in vars(expected).items():
        if not name.startswith("_"):
            assert_same_arrays(getattr(found, name), value)


@pytest.mark.parametrize("sizes", SPECS)
@pytest.mark.parametrize("count", [0, 200])
def test_action_specs(sizes, count):
    found, expected = ours.ActionSpec(*sizes), real.ActionSpec(*sizes)
    assert found.discrete_size == expected.discrete_size
    assert found.is_discrete() == expected.is_discrete()
    assert found.is_continuous() == expected.is_continuous()
    np.random.seed(0)  # noqa: NPY002
    drawn = found.random_action(count)
    for part in ("continuous", "discrete"):
        zeros = getattr(expected.empty_action(count), part)
        assert_same_arrays(getattr(found.empty_action(count), part), zeros)
        assert_same_arrays(getattr(drawn, part) * 0, zeros)
    if count:
        assert [set(column) for column in drawn.discrete.T] == [set(range(n)) for n in sizes[1]]
        assert all(-1 <= c.min() < -0.9 < 0.9 < c.max() <= 1 for c in drawn.continuous.T)


def test_constructors():
    assert real.ActionSpec.create_continuous(3) == ours.ActionSpec.create_continuous(3)
    assert real.ActionSpec.create_discrete((2, 3)) == ours.ActionSpec.create_discrete([2, 3])
    for parts in ({"continuous": np.ones((2, 3))}, {"discrete": np.ones((2, 1))}):
        found, expected = ours.ActionTuple(**parts), real.ActionTuple(**parts)
        assert_same_arrays(found.continuous, expected.continuous)
        assert_same_arrays(found.discrete, expected.discrete)


@pytest.mark.parametrize("value", [0.5, np.nan, 2**32])
def test_a_discrete_action_is_never_rounded(value):
    with pytest.raises(ValueError, match="whole numbers"):
        ours.ActionTuple(discrete=[[value]])

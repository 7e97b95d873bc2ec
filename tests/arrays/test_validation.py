"""The comparison of a raw value with its space."""

import numpy as np
import pytest
from gymnasium import spaces

from marl_wrappers.arrays.validation import misfits

BOX = spaces.Box(0, 0.1, (2,), np.float32)
NESTED = spaces.Dict(
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary((2, 2))]),
    dice=spaces.MultiDiscrete([[2, 3], [4, 5]]),
    word=spaces.Text(4),
    image=spaces.Box(0, 255, (2, 2, 3), np.uint8),
    scalar=spaces.Box(-np.inf, np.inf, (), np.float64),
)


def test_samples_fit():
    NESTED.seed(0)
    assert [misfit for _ in range(50) for misfit in misfits(NESTED, NESTED.sample(), "x")] == []


@pytest.mark.parametrize(
    ("space", "value", "kinds"),
    [
        (BOX, [0, 0.1], []),
        (BOX, np.array([0, 0.1]), ["dtype"]),
        (BOX, np.array([0, 0.2]), ["dtype", "bounds"]),
        (BOX, np.float32([0, np.inf]), ["finite"]),
        (BOX, np.zeros((1, 2), np.float32), ["shape"]),
        (BOX, [[0], [0, 0]], ["shape"]),
        (BOX, None, ["shape"]),
        (spaces.Box(0, 255, (1,), np.uint8), [256], ["bounds"]),
        (spaces.Discrete(3), np.array(2, np.int8), []),
        (spaces.Discrete(3), 3, ["bounds"]),
        (spaces.Discrete(3), 1.0, ["dtype"]),
        (spaces.Discrete(3, start=1), 0, ["bounds"]),
        (spaces.MultiBinary(2), np.array([0, 2]), ["bounds"]),
        (spaces.Text(2), "long", ["bounds"]),
        (spaces.Text(2), 5, ["dtype"]),
        (spaces.Dict(a=BOX), {"a": [0, 0], "b": 1}, ["shape"]),
        (spaces.Tuple([BOX, BOX]), ([0, 0],), ["shape"]),
        (spaces.Tuple([BOX, BOX]), 7, ["shape"]),
    ],
)
def test_each_kind_of_misfit(space, value, kinds):
    assert [misfit.kind for misfit in misfits(space, value, "x")] == kinds

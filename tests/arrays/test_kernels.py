import numpy as np
import pytest

from marl_wrappers.arrays.kernels import mask_filler, stack_vectors

FLOAT32 = np.dtype(np.float32)


@pytest.mark.parametrize(
    "odd",
    [
        np.float32([7, 8, 9]),
        np.int32([7, 8, 9]),
        np.array([7, 8, 9], ">f4"),
        np.float32([7, 0, 8, 0, 9, 0])[::2],
        [7, 8, 9],
    ],
)
@pytest.mark.parametrize("place", [0, 30])
def test_stacked_vectors_equal_numpys(odd, place):
    values = list(np.arange(120, dtype=np.float32).reshape(40, 3))
    values[place] = odd
    stacked = stack_vectors(values, (3,), FLOAT32)
    assert stacked.tolist() == np.array(values).tolist()
    assert stacked.flags.writeable


def test_vectors_whose_lengths_make_up_for_each_other_are_not_stacked():
    values = [np.zeros(length, np.float32) for length in [3] * 38 + [2, 4]]
    with pytest.raises(ValueError, match="inhomogeneous"):
        stack_vectors(values, (3,), FLOAT32)


def test_a_reused_mask_forgets_the_earlier_actions():
    fill = mask_filler(4)
    assert fill([0, 3]).tolist() == [True, False, False, True]
    assert fill([1]).tolist() == [False, True, False, False]

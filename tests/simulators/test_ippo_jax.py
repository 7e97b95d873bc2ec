import itertools

import numpy as np
import pytest

from examples import ippo_jax


def test_it_bootstraps_at_a_time_limit_and_never_from_the_next_episode():
    # Two episodes of one move and a reset. The first is truncated, and the second terminates.
    value = np.array([[1.0], [2.0], [100.0], [7.0]], np.float32)
    reward, discount = np.float32([[3], [0], [5]]), np.float32([[1], [1], [0]])
    found = ippo_jax.advantages(value, reward, discount, np.array([[True], [False], [True]]))
    assert found[::2, 0].tolist() == pytest.approx([3 + ippo_jax.GAMMA * 2 - 1, 5 - 100])


def test_it_learns_simple_spread():
    rows = itertools.islice(ippo_jax.train("jaxmarl:MPE_simple_spread_v3", 128, seed=0), 40)
    returns = [row["mean_raw_return"] for row in rows]
    assert returns[0] < -25 and np.mean(returns[-10:]) > -22

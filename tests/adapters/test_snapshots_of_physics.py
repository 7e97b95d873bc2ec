"""Snapshots of environments on physics engines, whose state is outside Python."""

import pytest

import marl_wrappers as mw
from tests.support.futures import future
from tests.support.playing import assert_same, history


def test_a_physics_engine_and_a_screen_that_is_observed():
    options = {"n_pistons": 4, "render_mode": "rgb_array"}
    env = mw.make("pettingzoo:butterfly/pistonball-v6", **options)
    timestep = history(env, 6)[-1]
    snapshot = env.snapshot()
    assert_same(future(env, timestep, 8), future(env, env.restore(snapshot), 8))


def test_box2d_is_refused():
    env = mw.make("pettingzoo:sisl/multiwalker-v10")
    env.reset()
    with pytest.raises(TypeError, match="cannot copy"):
        env.snapshot()

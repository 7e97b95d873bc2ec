"""The wrappers and options for pixels, beside plain NumPy and SuperSuit."""

import sys
from functools import partial

import numpy as np
import pytest
import supersuit
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import assert_same, history
from tests.support.scripted import Fixed

DTYPES = {np.uint8: 255, np.int32: 10**5, np.float16: 1, np.float32: 1, np.float64: 9, np.bool_: 1}


def pictures(shape, dtype=np.uint8):
    return Fixed(spaces.Box(0, DTYPES[dtype], shape, dtype))


def first(env):
    return env.reset(seed=0).observation["agent_0"].observation


def area_means(image, height, width):
    """Splits each pixel into parts that fit both grids."""
    fine = image.astype(float).repeat(height, 0).repeat(width, 1)
    return fine.reshape(height, len(image), width, image.shape[1], *image.shape[2:]).mean((1, 3))


def assert_near(found, exact, dtype):
    assert (found.dtype, found.shape) == (dtype, exact.shape)
    error = 1e-3 if np.dtype(dtype).kind == "f" else 0.55
    np.testing.assert_allclose(found.astype(float), exact, rtol=0, atol=error)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(21, 16), (21, 16, 1), (21, 16, 3), (20, 16, 7)])
@pytest.mark.parametrize("size", [(8, 7), (10, 8), (1, 1), (50, 23), (5, 40)])
def test_resizing_averages_over_areas(dtype, shape, size):
    env = mw.ValidateSpecs(mw.ResizeObservation(mw.wrap(pictures(shape, dtype)), *size))
    assert_near(first(env), area_means(first(mw.wrap(pictures(shape, dtype))), *size), dtype)


def test_resizing_between_any_sizes():
    for *shape, height, width in np.random.default_rng(0).integers(1, 40, (200, 4)).tolist():
        make = partial(pictures, tuple(shape))
        found = first(mw.ResizeObservation(mw.make(make), height, width))
        assert_near(found, area_means(first(mw.make(make)), height, width), np.uint8)


@pytest.mark.parametrize("dtype", DTYPES)
def test_grey_is_the_weighted_sum(dtype):
    image = first(mw.wrap(pictures((9, 7, 3), dtype)))
    found = first(mw.ValidateSpecs(mw.GrayscaleObservation(mw.wrap(pictures((9, 7, 3), dtype)))))
    assert_near(found, image @ np.array([[0.299], [0.587], [0.114]]), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_white_stays_white(dtype):
    white = pictures((21, 17, 3), dtype)
    white.observe = lambda agent: white.observation_space(agent).high
    env = mw.ResizeObservation(mw.GrayscaleObservation(mw.wrap(white)), 9, 5)
    assert (first(env) == DTYPES[dtype]).all()


def test_the_stack_gives_supersuits_values():
    class Blocks(Fixed):
        """Its pixels come in blocks of 2x2, which every way of halving an image keeps."""

        np_random = np.random.default_rng(0)

        def observe(self, agent):
            return super().observe(agent)[::2, ::2].repeat(2, 0).repeat(2, 1) // 2 + self.time

    make = partial(Blocks, spaces.Box(0, 255, (12, 8, 3), np.uint8), length=20)
    ours = mw.ResizeObservation(mw.GrayscaleObservation(mw.FrameSkip(mw.wrap(make()), 4)), 6, 4)
    ours = mw.AppendAgentId(mw.FrameStack(ours, 3, concatenate=True), scale_to_bounds=True)
    seen = [timestep.observation["agent_1"].observation for timestep in history(ours, 4)]
    peer = supersuit.color_reduction_v0(supersuit.frame_skip_v0(make(), 4), "full")
    peer = supersuit.agent_indicator_v0(
        supersuit.frame_stack_v2(supersuit.resize_v1(peer, 4, 6), 3)
    )
    expected = [peer.reset(seed=0)[0]["agent_1"].copy()]
    expected += [peer.step(dict.fromkeys(peer.agents, 0))[0]["agent_1"].copy() for _ in range(4)]
    assert ours.observation_spaces["agent_1"] == peer.observation_space("agent_1")
    assert set(np.unique(np.array(seen, int) - expected)) <= {0, 1, 2}  # it rounds down twice


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (4, 2, 3)])
def test_frames_are_joined_along_their_last_axis(shape):
    low = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    make = partial(Fixed, spaces.Box(low, np.array(low + 1), shape))
    stacked = mw.FrameStack(mw.make_vector(make, 2), 3)
    joined = mw.ValidateSpecs(mw.FrameStack(mw.make_vector(make, 2), 3, concatenate=True))
    for ours, plain in zip(history(joined, 8), history(stacked, 8), strict=True):
        frames = plain.observation["agent"].observation
        expected = np.concatenate([frames[:, :, n] for n in range(3)], -1) if shape else frames
        assert_same(ours.observation["agent"].observation, expected)


def test_other_parts_and_other_agents_stay_as_they_are():
    image, vector = spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.Box(0, 1, (3,))
    make = partial(Fixed, [spaces.Dict(image=image, vector=vector), spaces.Discrete(9)])
    env = mw.ResizeObservation(mw.GrayscaleObservation(mw.make(make)), 2, 2)
    ours, plain = (each.reset(seed=0).observation for each in (env, mw.make(make)))
    assert ours["agent_0"].observation["image"].shape == (2, 2, 1)
    assert_same(ours["agent_0"].observation["vector"], plain["agent_0"].observation["vector"])
    assert_same(ours["agent_1"], plain["agent_1"])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(3, 64, 64), (1, 21, 16), (3, 5, 5), (12, 30, 24)])
def test_resizing_with_channels_first(dtype, shape):
    env = mw.ValidateSpecs(mw.ResizeObservation(mw.wrap(pictures(shape, dtype)), 8, 4))
    planes = [area_means(plane, 8, 4) for plane in first(mw.wrap(pictures(shape, dtype)))]
    assert_near(first(env), np.array(planes), dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_grey_with_channels_first(dtype):
    red, green, blue = first(mw.wrap(pictures((3, 9, 7), dtype))).astype(float)
    found = first(mw.ValidateSpecs(mw.GrayscaleObservation(mw.wrap(pictures((3, 9, 7), dtype)))))
    assert_near(found, (0.299 * red + 0.587 * green + 0.114 * blue)[None], dtype)


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3), (3, 6, 8)])
@pytest.mark.parametrize("frames", [3, 9])
@pytest.mark.parametrize("wrapper", [mw.GrayscaleObservation, mw.ResizeObservation])
def test_stacking_before_or_after_gives_the_same(shape, frames, wrapper):
    """Also where the stack is inside a vector, and a stacked vector looks like an image."""
    image, colours = (spaces.Box(0, 255, each, np.uint8) for each in (shape, (4, 4, 3)))
    space = spaces.Dict(image=image, colours=colours, vector=spaces.Box(0, 1, (5,)))
    size = (3, 2) if wrapper is mw.ResizeObservation else ()

    def stacked():
        return mw.CastObservation(mw.FrameStack(mw.wrap(Fixed(space)), frames), np.float32)

    after = mw.ValidateSpecs(wrapper(mw.make_vector(stacked, 2), *size))
    plain = mw.CastObservation(mw.make_vector(partial(Fixed, space), 2), np.float32)
    before = mw.FrameStack(wrapper(plain, *size), frames)
    assert after.observation_spaces == before.observation_spaces
    assert_same(history(after, 7), history(before, 7), 1e-6)


@pytest.mark.parametrize("shape", [(3, 3, 3), (7, 7, 20), (3, 8, 3), (5, 7, 9)])
def test_a_shape_that_could_mean_either_is_refused(shape):
    with pytest.raises(ValueError, match="channels='first' or channels='last'"):
        mw.ResizeObservation(mw.wrap(pictures(shape)), 2, 2)
    image = first(mw.wrap(pictures(shape)))
    found = first(mw.ResizeObservation(mw.wrap(pictures(shape)), 2, 2, channels="last"))
    assert_near(found, area_means(image, 2, 2), np.uint8)
    found = first(mw.ResizeObservation(mw.wrap(pictures(shape)), 2, 2, channels="first"))
    assert_near(found, np.array([area_means(plane, 2, 2) for plane in image]), np.uint8)


def test_grey_asks_when_both_ends_could_be_colours():
    with pytest.raises(ValueError, match="channels='first' or channels='last'"):
        mw.GrayscaleObservation(mw.wrap(pictures((3, 8, 3))))
    for channels, shape in (("first", (1, 8, 3)), ("last", (3, 8, 1))):
        env = mw.GrayscaleObservation(mw.wrap(pictures((3, 8, 3))), channels=channels)
        assert first(env).shape == shape


def test_what_is_no_image_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"\(H, W, 3\).*'agent_0' has Box"):
        mw.GrayscaleObservation(mw.wrap(pictures((4, 4, 4))))
    with pytest.raises(ValueError, match="beneath any wrapper that flattens"):
        mw.ResizeObservation(mw.FlattenObservation(mw.wrap(pictures((4, 4, 3)))), 2, 2)
    flat = mw.FlattenObservation(mw.ResizeObservation(mw.wrap(pictures((4, 4, 3))), 2, 2))
    assert first(flat).shape == (12,)
    with pytest.raises(ValueError, match="a stack of frames"):  # and not of colours
        mw.GrayscaleObservation(mw.FrameStack(mw.wrap(pictures((8, 8))), 3))
    with pytest.raises(ValueError, match="channels must be"):
        mw.GrayscaleObservation(mw.wrap(pictures((8, 8, 3))), channels=0)
    with pytest.raises(ValueError, match="width must be"):
        mw.ResizeObservation(mw.wrap(pictures((4, 4))), 2, 0.5)
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(ImportError, match=r"pip install .\.\[images\]"):
        mw.ResizeObservation(mw.wrap(pictures((4, 4))), 2, 2)

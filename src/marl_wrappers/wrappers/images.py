"""Wrappers for images. OpenCV does the work."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.errors import require, whole_number
from marl_wrappers.core.nests import leafwise, leaves, map_leaves
from marl_wrappers.core.spaces import Space, box, map_space, space_parts
from marl_wrappers.core.step import Block
from marl_wrappers.core.types import Nest, Shape
from marl_wrappers.wrappers.base import ObservationWrapper, check_adapted
from marl_wrappers.wrappers.layers import trusted

_MOST_CHANNELS = 4
"""OpenCV averages no more than these at once."""


class _ImageWrapper(ObservationWrapper):
    """Changes each part of an observation that is an image, and leaves the other parts."""

    _needs: str

    def __init__(self, env: Environment) -> None:
        check_adapted(self, env)
        parts = leaves(tuple(map(space_parts, env.observation_spaces.values())))
        if not any(map(self._is_image, parts)):
            agent, space = next(iter(env.observation_spaces.items()))
            raise ValueError(
                f"{type(self).__name__} needs a Box of the shape {self._needs}, and no agent "
                f"observes one: {agent!r} has {space}. Put it beneath any wrapper that flattens or "
                "stacks the image."
            )
        self._cv2: Any = require("cv2", "opencv-python-headless", "images")
        self._converters: dict[str, Callable[[Nest], Nest]] = {}
        super().__init__(env)

    def transform_space(self, space: Space, group: str) -> Space:
        def converter(part: Space) -> Callable[[Nest], Nest]:
            if not self._is_image(part):
                return lambda value: value
            return lambda images: self._convert(images, part.shape or ())

        self._converters[group] = leafwise(map_leaves(converter, space_parts(space)))
        return map_space(lambda part: self._space(part) if self._is_image(part) else part, space)

    @trusted
    def transform(self, observation: Nest, block: Block) -> Nest:
        return self._converters[block.group](observation)

    def _is_image(self, part: Space) -> bool:
        raise NotImplementedError

    def _space(self, image: spaces.Box) -> Space:
        raise NotImplementedError

    def _convert(self, images: np.ndarray, shape: Shape) -> np.ndarray:
        """`images` has any leading axes, and then `shape`."""
        raise NotImplementedError


def _as_dtype(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return (values if dtype.kind == "f" else np.rint(values)).astype(dtype)


class GrayscaleObservation(_ImageWrapper):
    """Turns RGB images of the shape `(H, W, 3)` into grey images of `(H, W, 1)`.

    A grey value is `0.299 R + 0.587 G + 0.114 B`. The dtype does not change, so integers are
    rounded. This wrapper needs the extra `images`.

    Examples:
        >>> import gymnasium
        >>> import marl_wrappers as mw
        >>> cart = gymnasium.make("CartPole-v1", render_mode="rgb_array")
        >>> pixels = mw.wrap(gymnasium.wrappers.AddRenderObservation(cart))
        >>> pixels.observation_spaces["agent_0"].shape
        (400, 600, 3)
        >>> mw.GrayscaleObservation(pixels).reset().observation["agent_0"].observation.shape
        (400, 600, 1)
    """

    _needs = "(H, W, 3)"

    def _is_image(self, part: Space) -> bool:
        return isinstance(part, spaces.Box) and part.shape[2:] == (3,)

    def _space(self, image: spaces.Box) -> Space:
        return box(image.low.min(), image.high.max(), (*image.shape[:2], 1), image.dtype)

    def _convert(self, images: np.ndarray, shape: Shape) -> np.ndarray:
        if images.dtype == np.uint8:
            grey = self._cv2.cvtColor(images.reshape(-1, *shape[1:]), self._cv2.COLOR_RGB2GRAY)
        else:  # OpenCV lacks most dtypes. In this form, no rounding takes white out of the space.
            red, green, blue = np.moveaxis(images, -1, 0).astype(np.float64)
            grey = _as_dtype(green + 0.299 * (red - green) + 0.114 * (blue - green), images.dtype)
        return np.reshape(grey, (*images.shape[:-1], 1))


class ResizeObservation(_ImageWrapper):
    """Resizes images of the shape `(H, W)` or `(H, W, C)` to `height` and `width`.

    A new pixel is the mean of the area that it covers. The dtype does not change, so integers are
    rounded. This wrapper needs the extra `images`.

    Examples:
        >>> import gymnasium
        >>> import marl_wrappers as mw
        >>> cart = gymnasium.make("CartPole-v1", render_mode="rgb_array")
        >>> pixels = mw.wrap(gymnasium.wrappers.AddRenderObservation(cart))  # 400 by 600
        >>> mw.ResizeObservation(pixels, 40, 60).reset().observation["agent_0"].observation.shape
        (40, 60, 3)
    """

    _needs = "(H, W) or (H, W, C)"

    def __init__(self, env: Environment, height: int, width: int) -> None:
        self._height = whole_number("ResizeObservation's height", height)
        self._width = whole_number("ResizeObservation's width", width)
        super().__init__(env)

    def _is_image(self, part: Space) -> bool:
        return isinstance(part, spaces.Box) and len(part.shape) in (2, 3)

    def _space(self, image: spaces.Box) -> Space:
        shape = (self._height, self._width, *image.shape[2:])
        return box(image.low.min((0, 1)), image.high.max((0, 1)), shape, image.dtype)

    def _convert(self, images: np.ndarray, shape: Shape) -> np.ndarray:
        batch = images.reshape(-1, *shape[:2], shape[2] if len(shape) == 3 else 1)
        # OpenCV averages only when it shrinks. Splitting pixels into equal ones changes no mean.
        for axis, size in ((1, self._height), (2, self._width)):
            if batch.shape[axis] < size:
                batch = batch.repeat(math.ceil(size / batch.shape[axis]), axis)
        if batch.dtype == np.uint8:
            resized = self._shrunk(batch)
        else:  # OpenCV lacks most dtypes, and its rounded weights can take a mean out of the space
            least = batch.min((1, 2), keepdims=True)
            most = batch.max((1, 2), keepdims=True)
            resized = _as_dtype(self._shrunk(batch.astype(float)).clip(least, most), batch.dtype)
        return resized.reshape(*images.shape[: -len(shape)], self._height, self._width, *shape[2:])

    def _shrunk(self, batch: np.ndarray) -> np.ndarray:
        cv2 = self._cv2
        resized = np.empty((len(batch), self._height, self._width, batch.shape[-1]), batch.dtype)
        for start in range(0, batch.shape[-1], _MOST_CHANNELS):
            channels = slice(start, start + _MOST_CHANNELS)
            for image, target in zip(batch[..., channels], resized[..., channels]):
                result = cv2.resize(
                    image, (self._width, self._height), interpolation=cv2.INTER_AREA
                )
                target[...] = result.reshape(target.shape)
        return resized

"""Wrappers for images. OpenCV does the work."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import require_extra, whole_number
from marl_wrappers.arrays.nests import Nest, Shape, leafwise, leaves, map_leaves
from marl_wrappers.arrays.sizes import SPACE_COPIES, check_size
from marl_wrappers.arrays.spaces import Space, box, map_space, space_parts
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.step import Block
from marl_wrappers.wrappers.base import ObservationWrapper, check_adapted
from marl_wrappers.wrappers.layers import trusted

_MOST_CHANNELS = 4
"""OpenCV averages no more than these at once."""
Channels: TypeAlias = Literal["first", "last"]


def _guess_channels(shape: Shape) -> Channels:
    """Finds the channels of three axes. They are last unless the first is clearly the shortest."""
    first, middle, last = shape
    if last < min(first, middle):
        return "last"
    if 2 * first <= min(middle, last) or first < middle == last:
        return "first"
    raise ValueError(
        f"An image of the shape {shape} could have its channels first or last. Pass "
        "channels='first' or channels='last'."
    )


class _ImageWrapper(ObservationWrapper):
    """Changes each part of an observation that is an image, and leaves the other parts.

    A subclass sees every image as `(H, W, C)`, after any leading axes.
    """

    _needs: str

    def __init__(self, env: Environment, channels: Channels | None) -> None:
        check_adapted(self, env)
        if channels not in (None, "first", "last"):
            raise ValueError(f"channels must be 'first', 'last' or None, not {channels!r}.")
        self._channels = channels
        self._frame_axes = stack_of(env).layout.frame_axes
        parts = leaves(tuple(map(space_parts, env.observation_spaces.values())))
        if not any(self._is_image(self._frame_shape(part)) for part in parts):
            agent, space = next(iter(env.observation_spaces.items()))
            stacked = ", which is a stack of frames" if self._frame_axes else ""
            raise ValueError(
                f"{type(self).__name__} needs a Box of the shape {self._needs}, and no agent "
                f"observes one: {agent!r} has {space}{stacked}. Put it beneath any wrapper that "
                "flattens the image or changes its channels."
            )
        self._cv2 = require_extra("cv2", "images")
        self._converters: dict[str, Callable[[Nest], Nest]] = {}
        super().__init__(env)

    def transform_space(self, space: Space, group: str) -> Space:
        def converter(part: Space) -> Callable[[Nest], Nest]:
            shape = self._frame_shape(part)
            if not self._is_image(shape):
                return lambda value: value
            return functools.partial(self._with_channels_last, self._convert, shape)

        def converted(part: Any) -> Any:
            shape = self._frame_shape(part)
            if not self._is_image(shape):
                return part
            low, high = (
                self._with_channels_last(functools.partial(self._bound, extreme), shape, bound)
                for extreme, bound in ((np.min, part.low), (np.max, part.high))
            )
            return box(low, high, low.shape, part.dtype)

        self._converters[group] = leafwise(map_leaves(converter, space_parts(space)))
        return map_space(converted, space)

    @trusted
    def transform(self, observation: Nest, block: Block) -> Nest:
        return self._converters[block.group](observation)

    def _frame_shape(self, part: Space) -> Shape:
        """The last three axes of a `Box`, without those that `FrameStack` has added."""
        if not isinstance(part, spaces.Box):
            return ()
        count = len(self._frame_axes)
        stacked = part.shape[:count] == self._frame_axes  # unless a wrapper has reshaped it since
        return (part.shape[count:] if stacked else part.shape)[-3:]

    def _with_channels_last(
        self, function: Callable[[np.ndarray], np.ndarray], shape: Shape, images: np.ndarray
    ) -> np.ndarray:
        """Applies a function of `[..., H, W, C]` to images whose last axes are `shape`."""
        if len(shape) == 2:
            return function(images[..., None])[..., 0]
        if self._channels_of(shape) == "last":
            return function(images)
        return np.ascontiguousarray(np.moveaxis(function(np.moveaxis(images, -3, -1)), -1, -3))

    def _channels_of(self, shape: Shape) -> Channels:
        return self._channels or _guess_channels(shape)

    def _is_image(self, shape: Shape) -> bool:
        raise NotImplementedError

    def _bound(self, extreme: Callable[..., np.ndarray], bound: np.ndarray) -> np.ndarray:
        """The new lower or upper bound, from the old one and `np.min` or `np.max`."""
        raise NotImplementedError

    def _convert(self, images: np.ndarray) -> np.ndarray:
        raise NotImplementedError


def _as_dtype(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return (values if dtype.kind == "f" else np.rint(values)).astype(dtype)


class GrayscaleObservation(_ImageWrapper):
    """Turns RGB images of the shape `(H, W, 3)` into grey images of `(H, W, 1)`.

    It turns `(3, H, W)` into `(1, H, W)`, and changes each frame of a stack by itself.

    A grey value is `0.299 R + 0.587 G + 0.114 B`. The dtype does not change, so integers are
    rounded. This wrapper needs the extra `images`.

    Args:
        env: The environment.
        channels: Whether the colours are an image's `"first"` or `"last"` axis. By default the
            shape tells, and a shape that could mean either is refused.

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

    _needs = "(H, W, 3) or (3, H, W)"

    def __init__(self, env: Environment, *, channels: Channels | None = None) -> None:
        super().__init__(env, channels)

    def _channels_of(self, shape: Shape) -> Channels:
        return super()._channels_of(shape) if shape[0] == 3 else self._channels or "last"

    def _is_image(self, shape: Shape) -> bool:
        return len(shape) == 3 and shape[0 if self._channels_of(shape) == "first" else 2] == 3

    def _bound(self, extreme: Callable[..., np.ndarray], bound: np.ndarray) -> np.ndarray:
        return np.full((*bound.shape[:-1], 1), extreme(bound))

    def _convert(self, images: np.ndarray) -> np.ndarray:
        if images.dtype == np.uint8:
            rows = images.reshape(-1, *images.shape[-2:])
            grey = self._cv2.cvtColor(rows, self._cv2.COLOR_RGB2GRAY)
        else:  # OpenCV lacks most dtypes. In this form, no rounding takes white out of the space.
            red, green, blue = np.moveaxis(images, -1, 0).astype(np.float64)
            grey = _as_dtype(green + 0.299 * (red - green) + 0.114 * (blue - green), images.dtype)
        return np.reshape(grey, (*images.shape[:-1], 1))


class ResizeObservation(_ImageWrapper):
    """Resizes images of the shape `(H, W)`, `(H, W, C)` or `(C, H, W)` to `height` and `width`.

    A new pixel is the mean of the area that it covers. Channels and stacked frames are never mixed.
    The dtype does not change, so integers are rounded. This wrapper needs the extra `images`.

    Args:
        env: The environment.
        height: The new number of rows.
        width: The new number of columns.
        channels: Whether the channels are an image's `"first"` or `"last"` axis. By default the
            shape tells, and a shape that could mean either is refused.

    Examples:
        >>> import gymnasium
        >>> import marl_wrappers as mw
        >>> cart = gymnasium.make("CartPole-v1", render_mode="rgb_array")
        >>> pixels = mw.wrap(gymnasium.wrappers.AddRenderObservation(cart))  # 400 by 600
        >>> mw.ResizeObservation(pixels, 40, 60).reset().observation["agent_0"].observation.shape
        (40, 60, 3)
    """

    _needs = "(H, W), (H, W, C) or (C, H, W)"

    def __init__(
        self, env: Environment, height: int, width: int, *, channels: Channels | None = None
    ) -> None:
        self._height = whole_number("ResizeObservation's height", height)
        self._width = whole_number("ResizeObservation's width", width)
        super().__init__(env, channels)

    def transform_space(self, space: Space, group: str) -> Space:
        images = math.prod(stack_of(self).layout.leading_shape(group)) + SPACE_COPIES
        check_size(
            f"Images of height={self._height} and width={self._width}",
            images * sum(map(self._largest_bytes, leaves(space_parts(space)))),
            "Use a smaller size, or fewer environments.",
        )
        return super().transform_space(space, group)

    def _largest_bytes(self, part: spaces.Box) -> int:
        """`_convert` enlarges one side before it shrinks the other."""
        shape = self._frame_shape(part)
        if not self._is_image(shape):
            return 0
        last = len(shape) == 3 and self._channels_of(shape) == "last"
        height, width = shape[:2] if last else shape[-2:]
        pixel = part.low.nbytes // (height * width)
        return pixel * max(height, self._height) * max(width, self._width)

    def _is_image(self, shape: Shape) -> bool:
        return len(shape) >= 2

    def _bound(self, extreme: Callable[..., np.ndarray], bound: np.ndarray) -> np.ndarray:
        return np.full(self._resized_shape(bound), extreme(bound, (-3, -2), keepdims=True))

    def _resized_shape(self, images: np.ndarray) -> Shape:
        return *images.shape[:-3], self._height, self._width, images.shape[-1]

    def _convert(self, images: np.ndarray) -> np.ndarray:
        batch = images.reshape(-1, *images.shape[-3:])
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
        return resized.reshape(self._resized_shape(images))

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

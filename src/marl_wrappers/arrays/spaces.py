"""Gymnasium spaces, and the dm_env specs that describe the same values."""

import string
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from dm_env import specs
from gymnasium import spaces
from numpy.typing import ArrayLike

from marl_wrappers.arrays.nests import Nest, Shape, constant, leaves, map_leaves

Space: TypeAlias = spaces.Space[Any]
KnownSpace: TypeAlias = Any
"""A space whose class the user knows, so a checker lets them read its `n` or its `low`."""
LARGEST_BOUND = np.finfo(np.float32).max / 2
"""Some environments write "unbounded" as the largest float32, so a bound must be below this."""


class AnyText(spaces.Text):
    """Any string. Gymnasium's `Text` wants an alphabet and a length, which games do not declare."""

    def __init__(self) -> None:
        super().__init__(max_length=1024, min_length=0, charset=string.printable)

    def contains(self, x: object) -> bool:
        return isinstance(x, str)

    def __repr__(self) -> str:
        return "AnyText()"


def class_names(space: object) -> set[str]:
    """Tells a space's kind, whichever library's class it has."""
    return {base.__name__ for base in type(space).__mro__}


def supported_space(space: Any, owner: str) -> Space:
    """Returns a Gymnasium or gym space as Gymnasium's, if its values have a fixed shape."""
    kinds = class_names(space)
    native = isinstance(space, spaces.Space)
    if kinds & {"Dict", "Tuple"} and len(getattr(space, "spaces", ())):
        if "Tuple" in kinds:
            return spaces.Tuple(supported_space(part, owner) for part in space.spaces)
        return spaces.Dict(
            [(key, supported_space(part, owner)) for key, part in space.spaces.items()]
        )
    if "Box" in kinds:
        return space if native else spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return space if native else spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return space if native else spaces.MultiDiscrete(space.nvec, space.dtype)
    if "MultiBinary" in kinds:
        return space if native else spaces.MultiBinary(space.n)
    if "Text" in kinds:
        return space if native else AnyText()
    raise ValueError(
        f"{owner} is or contains {space!r}, which is not supported. Use Box, Discrete, "
        "MultiDiscrete, MultiBinary, Text, or a non-empty Dict or Tuple of them; pad data of "
        "varying length into a Box."
    )


def space_parts(space: Space) -> Nest:
    """Turns `Dict` and `Tuple` spaces into a nest of plain spaces."""
    if isinstance(space, spaces.Dict):
        return {key: space_parts(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(space_parts(part) for part in space.spaces)
    return space


def holds_text(space: Space) -> bool:
    return any(isinstance(part, spaces.Text) for part in leaves(space_parts(space)))


def space_from_parts(parts: Nest) -> Space:
    """The inverse of `space_parts`."""
    if isinstance(parts, dict):
        return spaces.Dict([(key, space_from_parts(part)) for key, part in parts.items()])
    if isinstance(parts, tuple):
        return spaces.Tuple(space_from_parts(part) for part in parts)
    return parts  # type: ignore[no-any-return]


def box(low: ArrayLike, high: ArrayLike, shape: Shape, dtype: Any) -> spaces.Box:
    """A Box from bounds of any dtype that broadcast to its shape."""
    low, high = (np.array(np.broadcast_to(bound, shape), dtype) for bound in (low, high))
    return spaces.Box(low, high, shape, dtype)


def unbounded_box(shape: Shape, dtype: Any) -> spaces.Box:
    """The Box of all arrays with this shape and dtype."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return spaces.Box(limits.min, limits.max, shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, shape, dtype.type)


def map_space(function: Callable[[Any], Space], space: Space) -> Space:
    """The space in which `function` has replaced each plain part."""
    return space_from_parts(map_leaves(function, space_parts(space)))


def space_like(example: Nest) -> Space:
    """The widest space whose values have the structure, shapes and dtypes of an example."""

    def widest(value: object) -> Space:
        if isinstance(value, str):
            return AnyText()
        # A Python 0 may stand where a fraction comes next.
        array = np.asarray(value, np.float32 if type(value) in (int, float) else None)
        return unbounded_box(array.shape, array.dtype)

    return space_from_parts(map_leaves(widest, example))


def same_space(first: Space, second: Space) -> bool:
    """Compares exactly, where Gymnasium's `==` lets bounds differ a little."""
    return first is second or (first == second and bool(spec_of(first) == spec_of(second)))


def bounds(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest value of a plain numeric space, in its shape and dtype."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        low = space.start
        high = space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        low = space.start
        high = space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        low = 0
        high = 1
    else:
        raise ValueError(
            f"{space!r} holds no numbers. Choose a numeric observation, or turn the text into "
            "numbers with ObservationLambda."
        )
    shape = space.shape or ()
    return np.full(shape, low, space.dtype), np.full(shape, high, space.dtype)


def spec_of(space: Space) -> Nest:
    """The specs of a space's values."""
    return map_leaves(_leaf_spec, space_parts(space))


def _leaf_spec(space: Space) -> specs.Array:
    if isinstance(space, spaces.Text):
        return specs.StringArray(())
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return specs.DiscreteArray(int(space.n), space.dtype)
    return specs.BoundedArray(space.shape, space.dtype, *bounds(space))


def legal_spec_of(action_space: Space) -> Nest:
    """The specs of an action space's masks."""

    def mask_spec(space: Space) -> Nest:
        if isinstance(space, spaces.Discrete):
            return specs.Array((space.n,), bool)
        if isinstance(space, spaces.MultiDiscrete):
            return tuple(specs.Array((size,), bool) for size in space.nvec.flat)
        return specs.Array(space.shape or (), bool)  # a Text has None for its shape

    return map_leaves(mask_spec, space_parts(action_space))


def batched_spec(spec: Nest, leading: Shape) -> Nest:
    """Puts leading axes before every spec of a nest."""

    def batched(leaf: specs.Array) -> specs.Array:
        shape = leading + leaf.shape
        if isinstance(leaf, specs.BoundedArray):
            return specs.BoundedArray(shape, leaf.dtype, leaf.minimum, leaf.maximum)
        return leaf.replace(shape=shape)

    return map_leaves(batched, spec) if leading else spec


def blank(spec: Nest) -> Nest:
    """What stands in for an absent agent's value: zeros, clipped into the spec."""

    def zeros(leaf: specs.Array) -> np.ndarray | str:
        if isinstance(leaf, specs.StringArray):
            return ""
        value = np.zeros((), leaf.dtype)
        if isinstance(leaf, specs.BoundedArray):
            value = np.clip(value, leaf.minimum, leaf.maximum)
        return constant(leaf.shape, value, leaf.dtype)

    return map_leaves(zeros, spec)

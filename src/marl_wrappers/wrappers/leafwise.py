"""Builds a nested space's conversion from one for each of its plain parts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optree
from gymnasium import spaces

from marl_wrappers.core.spaces import Space, joined_space, space_parts
from marl_wrappers.core.step import Block
from marl_wrappers.core.types import Nest
from marl_wrappers.wrappers.base import ObservationWrapper

Convert = Callable[[Any, Block], Any]
LeafBuilder = Callable[[Space, str], tuple[Space, Convert]]
"""From a plain space and its path, such as "/position", to a new space and the conversion."""


def leafwise(space: Space, build: LeafBuilder) -> tuple[Space, Convert]:
    paths, parts, structure = optree.tree_flatten_with_path(space_parts(space))
    built = [
        build(part, "".join(f"/{key}" for key in path))
        for path, part in zip(paths, parts, strict=True)
    ]
    if structure.is_leaf():
        return built[0]
    new_spaces, converts = zip(*built, strict=True)

    def convert(value: Nest, block: Block) -> Nest:
        pairs = zip(converts, structure.flatten_up_to(value), strict=True)
        return structure.unflatten([each(leaf, block) for each, leaf in pairs])

    return joined_space(structure.unflatten(new_spaces)), convert


def unchanged(value: Any, block: Block) -> Any:
    return value


def box(low: Any, high: Any, shape: tuple[int, ...], dtype: Any) -> spaces.Box:
    """A Box from bounds of any dtype that broadcast to its shape."""
    low, high = (np.array(np.broadcast_to(bound, shape), dtype) for bound in (low, high))
    return spaces.Box(low, high, shape, dtype)


def float_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype of scaled values: float64 stays, and all else becomes float32."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


class BuiltObservationWrapper(ObservationWrapper):
    """A wrapper that works out each group's space and conversion together, in `_build`."""

    _exact = True

    def __init__(self, env: Any) -> None:
        self._converts: dict[str, Convert] = {}
        super().__init__(env)

    def _build(self, space: Space, group: str) -> tuple[Space, Convert]:
        return leafwise(space, lambda part, path: self._build_leaf(part, group, path))

    def _build_leaf(self, space: Space, group: str, path: str) -> tuple[Space, Convert]:
        raise NotImplementedError

    def transform_space(self, space: Space, group: str) -> Space:
        try:
            space, self._converts[group] = self._build(space, group)
        except ValueError as error:
            agent = self._layout.groups[group].agents[0]
            raise ValueError(
                f"{type(self).__name__} cannot apply to the observation of {agent!r}: {error}"
            ) from None
        return space

    def transform(self, observation: Nest, block: Block) -> Nest:
        return self._converts[block.group](observation, block)

    def _transform_for(self, group: str) -> Convert:
        return self._converts[group] if self._exact else super()._transform_for(group)

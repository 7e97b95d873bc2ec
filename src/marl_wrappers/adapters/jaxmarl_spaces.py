"""JaxMARL's spaces, which have Gymnasium's names but other attributes, as Gymnasium's."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.nests import Nest, Raw
from marl_wrappers.arrays.spaces import Space, class_names, unbounded_box


def _box(declared: Raw) -> Space:
    dtype = np.dtype(declared.dtype)
    shape = np.empty(declared.shape, bool).shape  # it may be a bare number
    low, high = (np.full(shape, bound, dtype) for bound in (declared.low, declared.high))
    return spaces.Box(low, high, shape, dtype.type)


def action_space(declared: Raw) -> Space:
    kinds = class_names(declared)  # some environments declare gymnax's spaces
    if "Discrete" in kinds:
        return spaces.Discrete(int(declared.n))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(np.asarray(declared.num_categories))
    if "Box" in kinds:
        return _box(declared)
    if "Dict" in kinds:
        return spaces.Dict({key: action_space(part) for key, part in declared.spaces.items()})
    if "Tuple" in kinds:
        return spaces.Tuple(map(action_space, declared.spaces))
    raise ValueError(
        f"The action space {declared!r} is not supported. Use JaxMARL's Discrete, MultiDiscrete, "
        "Box, Dict or Tuple."
    )


def observation_space(real: Nest, declared: Raw = None) -> Space:
    """The space of what `jax.eval_shape` has found. A declared box counts only if it fits that."""
    if isinstance(real, Mapping):
        return spaces.Dict({key: observation_space(part) for key, part in real.items()})
    if isinstance(real, tuple):
        return spaces.Tuple(map(observation_space, real))
    if "Box" in class_names(declared) and np.dtype(declared.dtype) == real.dtype:
        box = _box(declared)
        if box.shape == real.shape:
            return box
    return unbounded_box(real.shape, real.dtype)

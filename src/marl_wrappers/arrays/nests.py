"""Operations on nests of arrays that skip the tree walk for a plain array."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import optree
from numpy.typing import ArrayLike, DTypeLike

Array: TypeAlias = Any
"""A NumPy array, or a NumPy scalar where it would have no axes."""
Nest: TypeAlias = Any
"""An array, or dicts and tuples of arrays."""
Raw: TypeAlias = Any
"""An object of a backend or of a caller, which has not been checked."""
Shape: TypeAlias = tuple[int, ...]


def _is_list(value: object) -> bool:
    return isinstance(value, list)  # a list of numbers is an array to be, not a nest


_ARRAY = np.ndarray  # looking it up in NumPy would show on the step path


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Applies `function` to the matching leaves of nests with one structure."""
    if type(nest) is not _ARRAY and isinstance(nest, (dict, tuple)):
        return optree.tree_map(function, nest, *others, is_leaf=_is_list)
    return function(nest, *others)


def leafwise(functions: Nest) -> Callable[..., Nest]:
    """One function for whole nests, from a nest with a function for each leaf."""
    if callable(functions):
        return functions  # type: ignore[no-any-return]
    return lambda nest, *others: map_leaves(lambda each, leaf: each(leaf, *others), functions, nest)


def leaves(nest: Nest) -> list[Any]:
    """Lists the leaves, dict entries in the order of their sorted keys."""
    return optree.tree_leaves(nest) if isinstance(nest, (dict, tuple)) else [nest]


def take(nest: Nest, index: Any) -> Nest:
    """Indexes the leading axes of every leaf."""
    if type(nest) is not _ARRAY and isinstance(nest, (dict, tuple)):
        return optree.tree_map(lambda leaf: leaf[index], nest)
    return nest[index]


def take_rows(nest: Nest, rows: np.ndarray) -> Nest:
    """`take` for an array of row numbers, several times as fast on leaves with further axes."""
    if type(nest) is _ARRAY:
        return nest.take(rows, 0)
    return map_leaves(lambda leaf: leaf.take(rows, 0), nest)


def put(nest: Nest, index: Any, values: Nest) -> None:
    """Writes `values` into the leading axes of every leaf."""
    if type(nest) is not _ARRAY and isinstance(nest, (dict, tuple)):
        optree.tree_map_(lambda leaf, value: leaf.__setitem__(index, value), nest, values)
    else:
        nest[index] = values


def unstack(nest: Nest) -> Iterable[Nest]:
    """Splits the first axis into one nest for each entry."""
    if not isinstance(nest, (dict, tuple)):
        return nest  # type: ignore[no-any-return]
    arrays, structure = optree.tree_flatten(nest)
    return [structure.unflatten(row) for row in zip(*arrays, strict=True)]


def concatenate(parts: Sequence[Nest]) -> Nest:
    """Joins the first axes of nests with one structure."""
    return map_leaves(lambda *arrays: np.concatenate(arrays), *parts)


def select(condition: Array, chosen: Nest, otherwise: Nest) -> Nest:
    """`np.where` with a condition on the leading axes. One of the two may lack those axes."""

    def where(first: Array, second: Array) -> Array:
        extra_axes = max(np.ndim(first), np.ndim(second), condition.ndim) - condition.ndim
        return np.where(condition.reshape(condition.shape + (1,) * extra_axes), first, second)

    return map_leaves(where, chosen, otherwise)


def zeros(spec: Nest, leading: Shape) -> Nest:
    """An array of zeros for each spec of a nest, with leading axes."""
    return map_leaves(lambda leaf: np.zeros(leading + leaf.shape, leaf.dtype), spec)


def zeros_like_rows(rows: np.ndarray, leading: Shape) -> np.ndarray:
    """Padding in the form of these rows, under other leading axes. That of text is ""."""
    shape = leading + rows.shape[1:]
    return np.full(shape, "", object) if rows.dtype == object else np.zeros(shape, rows.dtype)


def constant(shape: Shape, value: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """Builds a read-only array, which is safe to hand out on every step."""
    array = np.full(shape, value, dtype)
    array.flags.writeable = False
    return array

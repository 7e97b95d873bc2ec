"""The part of a snapshot that holds users' wrappers, which keep their memory in attributes."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from marl_wrappers.arrays.nests import Raw, leaves
from marl_wrappers.core.array_env import Layer, beneath
from marl_wrappers.core.copying import AttributeCopy

if TYPE_CHECKING:
    from marl_wrappers.core.stack import Stack


def is_ours(wrapper: Raw) -> bool:
    return bool(type(wrapper).__module__.startswith("marl_wrappers."))


class WrapperMemory:
    def __init__(self, stack: "Stack") -> None:
        self._attributes = AttributeCopy(_owners(stack), _kept(stack))
        self._random_states = [each.bit_generator.state for each in _generators(stack)]

    def restore(self, stack: "Stack", seeds: Sequence[int] | None) -> None:
        self._attributes.restore(_owners(stack), _kept(stack), seeds and seeds[0])  # type: ignore[arg-type]
        for generator, state in zip(_generators(stack), self._random_states, strict=True):
            generator.bit_generator.state = state


def _owners(stack: "Stack") -> list[Any]:
    return [wrapper for wrapper, _ in stack.wrappers if not is_ours(wrapper)]


def _generators(stack: "Stack") -> list[np.random.Generator]:
    return [stack.status.generator(depth + 1) for depth in range(len(stack.wrappers))]


def _kept(stack: "Stack") -> list[Any]:
    """All of the environment that a wrapper may refer to. Each part looks after its own state."""
    kept: list[Any] = _generators(stack)
    wrappers = [wrapper for wrapper, _ in stack.wrappers]
    for env in (wrappers[0].env, *wrappers):
        kept += [env, env._stack, env._timestep_format]
    for layer in beneath(stack):
        kept += [layer, layer.layout, layer.layout.groups]
        if isinstance(layer, Layer):
            kept += [*leaves(layer.memory), *layer.statistics.values()]
    with contextlib.suppress(AttributeError):  # those in workers cannot be referred to
        for backend in stack.backends():
            kept += [backend, getattr(backend, "unwrapped", backend)]
    return kept

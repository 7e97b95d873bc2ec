"""Observations, masks and rendering in the form that Gymnasium and PettingZoo share."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from marl_wrappers.adapters.masks import MASK
from marl_wrappers.arrays.nests import Nest, Shape, leaves, map_leaves
from marl_wrappers.arrays.spaces import Space, space_parts
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.types import Agent

InfoKeys: TypeAlias = Iterable[str] | None
"""The entries of a backend's info that an export passes on. None means all of them."""
_CHOICES = (spaces.Discrete, spaces.MultiDiscrete)
_FREE_BIT = 2
"""In Gymnasium's mask of a `MultiBinary` space, 0 and 1 each demand that value."""


class AgentFormat:
    """Converts one agent's values. Its action space is a copy, which users seed and sample."""

    def __init__(self, layout: Layout, agent: Agent, info_keys: InfoKeys) -> None:
        self.info_keys = keys_to_pass_on(info_keys)
        observation_space = layout.group_of(agent).observation_space
        action_space = layout.group_of(agent).action_space
        self._padded_bits = layout.group_of(agent).padded_bits
        self.observation_space = observation_space
        self.action_space = copy.deepcopy(action_space)
        self.action_space.seed()  # or all copies would draw alike
        self._sensors = space_parts(observation_space)
        self._choices = space_parts(action_space)
        self.maskable = any(isinstance(part, _CHOICES) for part in leaves(self._choices))

    def observation(self, observation: Nest) -> Nest:
        return map_leaves(_member, self._sensors, observation)

    def mask(self, legal_actions: Nest) -> Nest:
        """What `action_space.sample` takes: int8, and None for a part that has no choices."""
        return map_leaves(self._mask, self._choices, legal_actions)

    def _mask(self, space: Space, legal: Nest) -> Nest:
        if isinstance(space, spaces.Discrete):
            return legal.astype(np.int8)
        if isinstance(space, spaces.MultiDiscrete):
            return nested_like([branch.astype(np.int8) for branch in legal], space.nvec.shape)
        # Gymnasium's 0 would forbid padded bits, which are only ignored.
        if isinstance(space, spaces.MultiBinary) and not (self._padded_bits or legal.all()):
            return legal.astype(np.int8) * _FREE_BIT
        return None

    def chosen(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The wanted entries of a backend's info. Its mask may predate a wrapper, so that goes."""
        if self.info_keys is None:
            info = dict(given)
        else:
            info = {key: given[key] for key in self.info_keys if key in given}
        info.pop(MASK, None)
        return info

    def info(self, given: Mapping[str, Any], legal_actions: Nest | None) -> dict[str, Any]:
        """The wanted entries of a backend's info, with this mask."""
        info = self.chosen(given)
        mask = None if legal_actions is None else self.mask(legal_actions)
        if any(part is not None for part in leaves(mask)):
            info[MASK] = mask
        return info


def keys_to_pass_on(info_keys: InfoKeys) -> tuple[str, ...] | None:
    if isinstance(info_keys, str) or not isinstance(info_keys, Iterable | None):
        raise ValueError(f"info_keys must be a list of keys, or None for all, not {info_keys!r}.")
    return None if info_keys is None else tuple(info_keys)


def nested_like(branches: Sequence[Any], shape: Shape) -> tuple[Any, ...]:
    """Nests the branches of a `MultiDiscrete` like its `nvec`."""
    for size in reversed(shape[1:]):
        branches = [tuple(branches[n : n + size]) for n in range(0, len(branches), size)]
    return tuple(branches)


def flat_masks(space: Space, legal_actions: Nest, leading: Shape = ()) -> np.ndarray:
    """The form of maskable trainers: one bool vector for each agent, with branches end to end."""

    def choices(part: Space, legal: Nest) -> Nest:
        if isinstance(part, spaces.MultiBinary):  # each bit is a choice between 0 and 1
            return np.stack([np.full(legal.shape, True), legal], -1)
        return legal

    masks = leaves(map_leaves(choices, space_parts(space), legal_actions))
    return np.concatenate([mask.reshape(*leading, -1) for mask in masks], -1)


def _member(space: Space, value: object) -> Any:
    if not isinstance(space, spaces.Box):
        return value
    array = np.asarray(value)  # a Box holds arrays, even of no dimensions
    return array if array.flags.writeable else array.copy()


def rendering(env: Environment) -> tuple[str | None, dict[str, Any]]:
    """The backend's `render_mode`, and metadata that goes with it."""
    backend = env.environment
    mode = getattr(backend, "render_mode", None)
    metadata: dict[str, Any] = {"name": repr(env), "render_modes": [] if mode is None else [mode]}
    return mode, metadata | frame_rate(backend)


def frame_rate(backend: object) -> dict[str, Any]:
    """The entry `render_fps` of a backend's metadata, if it has one. Video recorders read it."""
    metadata = getattr(backend, "metadata", None)
    fps = metadata.get("render_fps") if isinstance(metadata, Mapping) else None
    return {"render_fps": fps} if fps else {}

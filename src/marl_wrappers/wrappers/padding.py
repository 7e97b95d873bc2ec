"""Wrappers that give unequal agents one space, so that they can share a policy or a vector."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from dm_env import specs
from gymnasium import spaces

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.layout import Layout, check_partition
from marl_wrappers.core.nests import map_leaves
from marl_wrappers.core.spaces import Space, bounds, joined_space, same_space, space_parts
from marl_wrappers.core.step import Block
from marl_wrappers.core.types import Agent, Nest
from marl_wrappers.wrappers.base import ActionWrapper, ObservationWrapper, Wrapper
from marl_wrappers.wrappers.leafwise import box
from marl_wrappers.wrappers.regrouping import regroup

Groups = Mapping[str, Sequence[Agent]]


class PadObservations(ObservationWrapper):
    """Pads observations with zeros, at the end of each axis, up to one space for all agents.

    Args:
        env: The environment.
        groups: New groups, `{name: [agents]}`. Agents are then padded only as far as their group
            needs. Their action spaces must be equal already.
    """

    _exact = True

    def __init__(self, env: Environment, groups: Groups | None = None) -> None:
        self._targets = _common_spaces(env, "observation_space", groups)
        super().__init__(env)
        if groups is not None:
            regroup(self, groups)

    def transform_space(self, space: Space, group: str) -> Space:
        return self._targets[group]

    def transform(self, observation: Nest, block: Block) -> Nest:
        pad = functools.partial(_padded, block.terminal.shape)
        return map_leaves(pad, self._groups[block.group].observation_spec, observation)


class PadActions(ActionWrapper):
    """Widens all agents' actions to one space. The masks mark the padding as illegal.

    The padding of a continuous action is ignored, and unequal bounds are joined. An added
    `MultiDiscrete` branch allows only 0.

    Args:
        env: The environment.
        groups: New groups, `{name: [agents]}`. Agents are then padded only as far as their group
            needs. Their observation spaces must be equal already.
    """

    def __init__(self, env: Environment, groups: Groups | None = None) -> None:
        self._targets = _common_spaces(env, "action_space", groups)
        super().__init__(env)
        self._padded_groups = self._layout.groups
        self._parts = {name: space_parts(g.action_space) for name, g in self._inner.groups.items()}
        for name, parts in self._parts.items():
            map_leaves(self._note_widening, parts, space_parts(self._targets[name]))
        if groups is not None:
            regroup(self, groups)

    def transform_space(self, space: Space, group: str) -> Space:
        return self._targets[group]

    def _note_widening(self, own: Space, padded: Any) -> None:
        if isinstance(own, spaces.Box):
            kept = tuple(map(slice, own.shape))
            if (own.low != padded.low[kept]).any() or (own.high != padded.high[kept]).any():
                if own.low.dtype.kind != "f":
                    raise ValueError(f"No mask can keep {padded} within {own}. Use MultiDiscrete.")
                self._widens_bounds = True

    def transform(self, action: Nest, block: Block) -> Nest:
        def crop(space: Space, value: Any) -> Any:
            return value[(..., *map(slice, space.shape or ()))]

        return map_leaves(crop, self._parts[block.group], action)

    def transform_legal_actions(self, legal_actions: Nest, block: Block) -> Nest:
        leading = block.terminal.shape

        def pad(_: Space, spec: Any, mask: Any) -> Any:
            if not isinstance(spec, tuple):
                return _padded(leading, spec, mask)
            only_zero = np.asarray(block.discount != 0)[..., None]
            branches = [*mask, *[only_zero] * (len(spec) - len(mask))]
            return tuple(_padded(leading, *pair) for pair in zip(spec, branches, strict=True))

        spec = self._padded_groups[block.group].legal_spec
        return map_leaves(pad, self._parts[block.group], spec, legal_actions)


def _padded(leading: tuple[int, ...], spec: Any, value: Any) -> Any:
    if isinstance(value, str) or (
        value.shape == leading + spec.shape and value.dtype == spec.dtype
    ):
        return value
    padded = np.zeros(leading + spec.shape, spec.dtype)
    padded[tuple(map(slice, value.shape))] = value
    return padded if padded.ndim else padded[()]


def _common_spaces(env: Environment, field: str, groups: Groups | None) -> dict[str, Space]:
    """For each present group, the space that it shares with all those that it must match."""
    layout = Wrapper(env)._layout
    targets = {}
    for names in _linked_groups(layout, groups):
        own = [getattr(layout.groups[name], field) for name in names]
        try:
            common = joined_space(map_leaves(_covering, *map(space_parts, own)))
        except (ValueError, TypeError, AttributeError):
            listed = ", ".join(f"{name!r} has {s}" for name, s in zip(names, own, strict=True))
            flatten = " Apply FlattenObservation first." if field == "observation_space" else ""
            raise ValueError(
                f"Padding needs spaces of one kind, structure and rank: {listed}.{flatten}"
            ) from None
        targets.update(dict.fromkeys(names, common))
    return targets


def _linked_groups(layout: Layout, groups: Groups | None) -> list[list[str]]:
    if groups is None:
        return [list(layout.groups)]
    check_partition(groups, layout.agents)
    linked: list[set[str]] = []
    for agents in groups.values():
        names = {layout.seats[agent].group for agent in agents}
        joined = names.union(*(other for other in linked if other & names))
        linked = [other for other in linked if not other & names] + [joined]
    return [[name for name in layout.groups if name in names] for names in linked]


def _covering(*parts: Any) -> Space:
    """The smallest space that holds each of some plain spaces, once its values are padded."""
    first = parts[0]
    if all(same_space(first, part) for part in parts):
        return first  # type: ignore[no-any-return]
    if len({(type(part), len(part.shape)) for part in parts}) > 1:
        raise ValueError("unlike spaces")
    shape = tuple(map(max, zip(*(part.shape for part in parts), strict=True)))
    dtype = np.result_type(*(part.dtype for part in parts))

    def widest(side: int, choose: Callable[..., Any]) -> Any:
        padded = [_padded((), specs.Array(shape, dtype), bounds(part)[side]) for part in parts]
        return functools.reduce(choose, padded)

    low, high = widest(0, np.minimum), widest(1, np.maximum)
    if isinstance(first, spaces.Box):
        return box(low, high, shape, dtype)
    if isinstance(first, spaces.MultiBinary):
        return spaces.MultiBinary(shape)
    # A mask is padded at its end, so each choice must keep its position.
    starts_differ = any(
        (bounds(part)[0] != np.asarray(low)[tuple(map(slice, part.shape))]).any() for part in parts
    )
    if starts_differ or len(shape) > 1:
        raise ValueError("unlike spaces")
    if isinstance(first, spaces.Discrete):
        return spaces.Discrete(int(high - low + 1), start=int(low))
    return spaces.MultiDiscrete(high - low + 1, dtype, start=low)

"""Wrappers that give unequal agents one space, so that they can share a policy or a vector."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from dm_env import specs
from gymnasium import spaces

from marl_wrappers.arrays.nests import Array, Nest, Shape, leaves, map_leaves
from marl_wrappers.arrays.spaces import (
    Space,
    bounds,
    box,
    legal_spec_of,
    same_space,
    space_from_parts,
    space_parts,
    spec_of,
)
from marl_wrappers.core.array_env import ArrayEnv, Layer
from marl_wrappers.core.environment import Environment, add_layer, stack_of
from marl_wrappers.core.layout import GroupNames, Layout, check_partition, make_groups
from marl_wrappers.core.rows import block_index, map_blocks
from marl_wrappers.core.step import Actions, ArrayStep, Block
from marl_wrappers.core.types import Agent, Rows
from marl_wrappers.wrappers.base import ActionWrapper, ObservationWrapper, check_adapted, top_layer
from marl_wrappers.wrappers.layers import trusted


class PadObservations(ObservationWrapper):
    """Gives all agents the same observation space, by adding zeros at the end of each axis.

    Args:
        env: The environment.
        groups: New groups, as `{name: [agents]}`. An agent is then padded only as far as its group
            needs. The agents of a group must have equal action spaces already.

    Examples:
        >>> import marl_wrappers as mw
        >>> game = mw.make("pettingzoo:mpe/simple_speaker_listener-v4")
        >>> [space.shape for space in game.observation_spaces.values()]
        [(3,), (11,)]
        >>> timestep = mw.PadObservations(game).reset()
        >>> [seen.observation.shape for seen in timestep.observation.values()]
        [(11,), (11,)]
    """

    def __init__(self, env: Environment, groups: GroupNames | None = None) -> None:
        check_adapted(self, env)
        self._targets = _common_spaces(stack_of(env).layout, "observation_space", groups)
        self._padded_specs = {name: spec_of(space) for name, space in self._targets.items()}
        super().__init__(env)
        if groups is not None:
            add_layer(self, _Regrouping(top_layer(self), groups))

    def transform_space(self, space: Space, group: str) -> Space:
        return self._targets[group]

    @trusted
    def transform(self, observation: Nest, block: Block) -> Nest:
        pad = functools.partial(_padded, block.terminal.shape)
        return map_leaves(pad, self._padded_specs[block.group], observation)


class PadActions(ActionWrapper):
    """Gives all agents the same action space. The masks mark the added choices as illegal.

    In a continuous or `MultiBinary` action, the added entries are ignored. If the agents' bounds
    differ, the new bounds cover them all. An added branch of a `MultiDiscrete` allows only 0.

    Args:
        env: The environment.
        groups: New groups, as `{name: [agents]}`. An agent is then padded only as far as its group
            needs. The agents of a group must have equal observation spaces already.

    Examples:
        >>> import marl_wrappers as mw
        >>> env = mw.PadActions(mw.make("pettingzoo:mpe/simple_speaker_listener-v4"))
        >>> env.action_spaces  # the speaker had Discrete(3)
        {'speaker_0': Discrete(5), 'listener_0': Discrete(5)}
        >>> env.reset().observation["speaker_0"].legal_actions.tolist()
        [True, True, True, False, False]
    """

    def __init__(self, env: Environment, groups: GroupNames | None = None) -> None:
        check_adapted(self, env)
        layout = stack_of(env).layout
        self._targets = _common_spaces(layout, "action_space", groups)
        self._mask_specs = {name: legal_spec_of(space) for name, space in self._targets.items()}
        self._parts = {name: space_parts(each.action_space) for name, each in layout.groups.items()}
        super().__init__(env)
        padded = {name: space_parts(space) for name, space in self._targets.items()}
        layout = top_layer(self).layout
        if any(leaves(map_leaves(_widens_bounds, self._parts, padded))):
            layout = dataclasses.replace(layout, widened_bounds=True)
        if any(leaves(map_leaves(_adds_bits, self._parts, padded))):
            # A mask cannot tell padding from a forbidden bit, so only the cropped action meets one.
            layout = layout.with_padded_bits()
        add_layer(self, Layer(top_layer(self), layout))
        if groups is not None:
            add_layer(self, _Regrouping(top_layer(self), groups))

    def transform_space(self, space: Space, group: str) -> Space:
        return self._targets[group]

    @trusted
    def transform(self, action: Nest, block: Block) -> Nest:
        def crop(space: Space, value: Array) -> Array:
            if isinstance(space, spaces.Text):
                return value
            return value[(..., *map(slice, space.shape or ()))]

        return map_leaves(crop, self._parts[block.group], action)

    def transform_legal_actions(self, legal_actions: Nest, block: Block) -> Nest:
        leading = block.terminal.shape

        def pad(_: Space, spec: Nest, mask: Nest) -> Nest:
            if not isinstance(spec, tuple):
                return _padded(leading, spec, mask)
            only_zero = np.asarray(block.discount != 0)[..., None]
            branches = [*mask, *[only_zero] * (len(spec) - len(mask))]
            return tuple(_padded(leading, *pair) for pair in zip(spec, branches, strict=True))

        return map_leaves(
            pad, self._parts[block.group], self._mask_specs[block.group], legal_actions
        )


def _adds_bits(own: Space, padded: Space) -> bool:
    return isinstance(own, spaces.MultiBinary) and own.shape != padded.shape


def _widens_bounds(own: Space, padded: spaces.Box) -> bool:
    if not isinstance(own, spaces.Box):
        return False
    kept = tuple(map(slice, own.shape))
    wider = (own.low != padded.low[kept]).any() or (own.high != padded.high[kept]).any()
    if wider and own.low.dtype.kind != "f":
        raise ValueError(f"No mask can keep {padded} within {own}. Use MultiDiscrete.")
    return bool(wider)


def _padded(leading: Shape, spec: specs.Array, value: Array) -> Array:
    if isinstance(value, str) or (
        value.shape == leading + spec.shape and value.dtype == spec.dtype
    ):
        return value
    padded = np.zeros(leading + spec.shape, spec.dtype)
    padded[tuple(map(slice, value.shape))] = value
    return padded if padded.ndim else padded[()]


def _common_spaces(layout: Layout, field: str, groups: GroupNames | None) -> dict[str, Space]:
    """For each present group, the space that it shares with all those that it must match."""
    targets = {}
    for names in _linked_groups(layout, groups):
        own = [getattr(layout.groups[name], field) for name in names]
        try:
            common = space_from_parts(map_leaves(_covering, *map(space_parts, own)))
        except (ValueError, TypeError, AttributeError):
            listed = ", ".join(f"{name!r} has {s}" for name, s in zip(names, own, strict=True))
            flatten = " Apply FlattenObservation first." if field == "observation_space" else ""
            raise ValueError(
                f"Padding needs spaces of one kind, structure and rank: {listed}.{flatten}"
            ) from None
        targets.update(dict.fromkeys(names, common))
    return targets


def _linked_groups(layout: Layout, groups: GroupNames | None) -> list[list[str]]:
    if groups is None:
        return [list(layout.groups)]
    check_partition(groups, layout.agents)
    linked = {name: [name] for name in layout.groups}
    for agents in groups.values():
        first = linked[layout.seats[agents[0]].group]
        for agent in agents:
            other = linked[layout.seats[agent].group]
            if other is not first:
                first += other
                linked.update(dict.fromkeys(other, first))
    return [names for name, names in linked.items() if name == names[0]]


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

    low = widest(0, np.minimum)
    high = widest(1, np.maximum)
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


class _Gatherer:
    """Builds the arrays of some agents from those of the groups in another layout.

    Attributes:
        sources: The groups whose arrays it takes, in that order.
    """

    def __init__(self, other: Layout, agents: Sequence[Agent]) -> None:
        members: dict[str, list[Agent]] = {}
        for agent in agents:
            members.setdefault(other.seats[agent].group, []).append(agent)
        self.sources = list(members)
        self._slots = [[other.seats[agent].slot for agent in each] for each in members.values()]
        taken = [agent for each in members.values() for agent in each]
        places = {agent: place for place, agent in enumerate(taken)}
        self._order = np.array([places[agent] for agent in agents])
        self._axis = len(other.batch_shape)

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        parts = [array.take(slots, self._axis) for array, slots in zip(arrays, self._slots)]
        return np.concatenate(parts, self._axis).take(self._order, self._axis)


class _Regrouping(Layer):
    """Moves agents into new groups, once padding has made their spaces equal."""

    def __init__(self, inner: ArrayEnv, names: GroupNames) -> None:
        old = inner.layout
        observation_spaces = {agent: old.group_of(agent).observation_space for agent in old.agents}
        action_spaces = {agent: old.group_of(agent).action_space for agent in old.agents}
        new = dataclasses.replace(old, groups=make_groups(observation_spaces, action_spaces, names))
        if any(group.padded_bits for group in old.groups.values()):
            new = new.with_padded_bits()
        super().__init__(inner, new)
        self._up = {name: _Gatherer(old, group.agents) for name, group in new.groups.items()}
        self._down = [_Gatherer(new, group.agents) for group in old.groups.values()]

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        if actions is not None and not self.layout.sequential:
            by_group = dict(zip(self.layout.groups, actions))
            actions = [map_leaves(each, *map(by_group.get, each.sources)) for each in self._down]
        self.inner.send(actions, rows)

    def on_step(self, step: ArrayStep) -> ArrayStep:
        layout = self.layout
        block = step.blocks[0]
        if not layout.sequential:
            by_group = {each.group: each for each in step.blocks}
            step.blocks = [
                map_blocks(gather, name, block.index, *(by_group[key] for key in gather.sources))
                for name, gather in self._up.items()
            ]
        elif layout.num_envs is None:
            _, block.group, block.index = layout.seats[layout.agents[step.agent]]
        else:
            (block.group,) = layout.block_groups
            block.index = block_index(layout, step.rows, step.agent)
        return step

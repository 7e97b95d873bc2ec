"""Wrappers that change the values of actions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import CONVERSION_ERRORS
from marl_wrappers.arrays.masks import allowed
from marl_wrappers.arrays.nests import Array, Nest, leaves, map_leaves
from marl_wrappers.arrays.reading import reader_for
from marl_wrappers.arrays.spaces import KnownSpace, Space, box, map_space, space_parts
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.step import Block
from marl_wrappers.wrappers.base import ActionWrapper
from marl_wrappers.wrappers.layers import trusted

_Bound = float | np.floating | Sequence[float] | np.ndarray


def _continuous(space: Space) -> TypeGuard[spaces.Box]:
    return isinstance(space, spaces.Box) and space.low.dtype.kind == "f"


def _own_spaces(wrapper: ActionWrapper) -> dict[str, Nest]:
    """The parts of each group's action space beneath a wrapper, if some are continuous."""
    name = type(wrapper).__name__
    layout = stack_of(wrapper.env).layout
    if layout.widened_bounds:
        raise ValueError(
            f"{name} needs each agent's own bounds, which PadActions has joined. "
            "Put it beneath PadActions."
        )
    parts = {key: space_parts(group.action_space) for key, group in layout.groups.items()}
    if not any(map(_continuous, leaves(parts))):
        agent, space = next(iter(wrapper.env.action_spaces.items()))
        raise ValueError(
            f"{name} needs continuous actions, and no agent has any: {agent!r} has {space}. "
            "Leave the wrapper out."
        )
    return parts


class ClipAction(ActionWrapper):
    """Clips continuous actions to their bounds. The action space does not change.

    Examples:
        >>> import marl_wrappers as mw
        >>> pendulum = mw.make("gymnasium:Pendulum-v1")  # its actions lie between -2 and 2
        >>> env = mw.ClipAction(mw.AppendPreviousAction(pendulum))
        >>> timestep = env.reset()
        >>> timestep = env.step({"agent_0": [5.0]})
        >>> print(timestep.observation["agent_0"].observation[-1])  # the action that was played
        2.0
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        self._own_spaces = _own_spaces(self)

    @trusted
    def transform(self, action: Nest, block: Block) -> Nest:
        return map_leaves(_clipped, self._own_spaces[block.group], action)


def _clipped(space: Space, action: Array) -> Array:
    return np.minimum(np.maximum(action, space.low), space.high) if _continuous(space) else action


class RescaleAction(ActionWrapper):
    """Takes continuous actions in `[low, high]`, and maps them linearly to their real bounds.

    Examples:
        >>> import marl_wrappers as mw
        >>> pendulum = mw.make("gymnasium:Pendulum-v1")  # its actions lie between -2 and 2
        >>> env = mw.RescaleAction(mw.AppendPreviousAction(pendulum), low=0, high=1)
        >>> env.action_spaces["agent_0"]
        Box(0.0, 1.0, (1,), float32)
        >>> timestep = env.reset()
        >>> timestep = env.step({"agent_0": [0.25]})
        >>> print(timestep.observation["agent_0"].observation[-1])  # the action that was played
        -1.0
    """

    def __init__(self, env: Environment, low: _Bound = -1, high: _Bound = 1) -> None:
        self._low = np.asarray(low, np.float64)
        self._high = np.asarray(high, np.float64)
        if not (np.isfinite(self._high - self._low) & (self._low < self._high)).all():
            raise ValueError(f"RescaleAction needs finite low < high, not {low} and {high}.")
        self._outer_spaces: dict[str, Nest] = {}
        super().__init__(env)
        self._own_spaces = _own_spaces(self)

    def transform_space(self, space: Space, group: str) -> Space:
        def outer(part: Space) -> Space:
            if not _continuous(part):
                return part
            if not part.is_bounded():
                agent = self.groups[group][0]
                raise ValueError(f"RescaleAction needs bounded actions, but {agent!r} has {part}.")
            return box(self._low, self._high, part.shape, part.dtype)

        space = map_space(outer, space)
        self._outer_spaces[group] = space_parts(space)
        return space

    @trusted
    def transform(self, action: Nest, block: Block) -> Nest:
        group = block.group
        return map_leaves(_rescaled, self._own_spaces[group], self._outer_spaces[group], action)


def _rescaled(own: Space, outer: spaces.Box, action: Array) -> Array:
    if not _continuous(own):
        return action
    low = outer.low.astype(np.float64)
    share = (action - low) / (outer.high - low)
    return (1 - share) * own.low + share * own.high  # exact at both ends


class ActionLambda(ActionWrapper):
    """Applies a function to the action of each agent that acts.

    If the new space is `Discrete`, its masks follow the function. To find them, the wrapper calls
    `function` once for each choice, the first time that a mask forbids something. With any other
    space, the masks are kept if they fit it. Otherwise every action is allowed.

    Args:
        env: The environment.
        function: Takes one agent's action in the new space, and returns an action for `env`.
        space: The new Gymnasium space, or a function from the old space to the new one. By default
            the space does not change.

    Examples:
        >>> import marl_wrappers as mw
        >>> from gymnasium import spaces
        >>> corners = [0, 2, 6, 8]
        >>> game = mw.make("openspiel:tic_tac_toe", with_history=True)
        >>> env = mw.ActionLambda(game, lambda action: corners[action], spaces.Discrete(4))
        >>> timestep = env.reset()
        >>> env.step(3).observation.legal_actions.tolist()
        [True, True, True, False]
        >>> env.infos["player_0"]["history"]
        [8]
    """

    def __init__(
        self,
        env: Environment,
        function: Callable[[Any], Any],
        space: Space | Callable[[KnownSpace], Space] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"ActionLambda needs a function, not {function!r}.")
        self._function = function
        self._space = space
        self._tables: dict[str, tuple[Nest, np.ndarray]] = {}
        super().__init__(env)
        self._old = stack_of(env).layout.groups
        self._new = stack_of(self).layout.groups

    def transform_space(self, space: Space, group: str) -> Space:
        if self._space is None:
            return space
        return self._space(space) if callable(self._space) else self._space

    @trusted
    def transform(self, action: Nest, block: Block) -> Nest:
        checker = self._new[block.group].checker
        filler = self._old[block.group].checker.filler
        if not block.terminal.ndim:
            return self._function(checker.one(action, None))

        def apply(given: Any, idle: Any) -> Any:
            if isinstance(idle, list):
                return list(map(apply, given, idle))
            return filler if idle else self._function(given)

        return apply(checker.for_backends(action, block.terminal.ndim), block.terminal.tolist())

    def transform_legal_actions(self, legal_actions: Nest, block: Block) -> Nest:
        new_space = self._new[block.group].action_space
        live = np.asarray(block.discount != 0)
        masked = not all(mask[live].all() for mask in leaves(legal_actions))
        if not (masked and isinstance(new_space, spaces.Discrete)):
            return super().transform_legal_actions(legal_actions, block)
        old = self._old[block.group]
        results, fitting = self._table(block.group, new_space)
        results = map_leaves(lambda leaf: leaf[(None,) * live.ndim], results)
        masks = map_leaves(lambda mask: np.expand_dims(mask, live.ndim), legal_actions)
        legal = allowed(old.action_space, results, masks, old.padded_bits)
        # A result that fits no mask is left to the check of the action, which says what is wrong.
        return (legal | ~fitting) & live[..., None]

    def _table(self, group: str, space: "spaces.Discrete[Any]") -> tuple[Nest, np.ndarray]:
        """What `function` makes of each choice, and whether that lies in the old space."""
        if group not in self._tables:
            old = self._old[group]
            results = []
            fitting = []
            for choice in range(space.start, space.start + space.n):
                result = self._function(choice)
                try:
                    results.append(old.checker.one(result, None))
                    fitting.append(True)
                except CONVERSION_ERRORS:
                    results.append(old.checker.filler)
                    fitting.append(False)
            table = reader_for(old.action_spec).many(results, (len(results),))
            self._tables[group] = (table, np.array(fitting))
        return self._tables[group]

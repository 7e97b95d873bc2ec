"""Wrappers about whole timesteps: a time limit, and a check of every value."""

import functools
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import BackendError, whole_number
from marl_wrappers.arrays.nests import Nest, Shape, leaves, map_leaves
from marl_wrappers.arrays.spaces import space_parts
from marl_wrappers.arrays.validation import array_misfits
from marl_wrappers.core.array_env import ArrayEnv, Layer
from marl_wrappers.core.environment import Environment, add_layer, stack_of
from marl_wrappers.core.rows import row_numbers
from marl_wrappers.core.step import ArrayStep, whose
from marl_wrappers.wrappers.base import Wrapper

_LARGEST = np.finfo(np.float32).max
_REWARD = spaces.Box(-_LARGEST, _LARGEST, ())
_DISCOUNT = spaces.Box(0, 1, ())


class TimeLimit(Wrapper):
    """Truncates each episode after `max_steps` joint steps, or moves in a turn-based game.

    An agent that terminates on that very step counts as terminated, not as truncated. In a
    turn-based game, every agent in play gets a closing timestep. If the game offers an agent no
    move at that moment, its mask is all True.

    Examples:
        >>> import marl_wrappers as mw
        >>> env = mw.TimeLimit(mw.make("gymnasium:CartPole-v1"), max_steps=2)
        >>> timestep = env.reset()
        >>> env.step({"agent_0": 0}).last()
        False
        >>> timestep = env.step({"agent_0": 1})
        >>> print(timestep.last(), timestep.discount["agent_0"])  # truncation keeps the discount
        True 1.0
    """

    def __init__(self, env: Environment, max_steps: int) -> None:
        max_steps = whole_number("TimeLimit's max_steps", max_steps)
        super().__init__(env)
        add_layer(self, _TimeLimitLayer(stack_of(env).inner, max_steps))


class _TimeLimitLayer(Layer):
    def __init__(self, inner: ArrayEnv, max_steps: int) -> None:
        super().__init__(inner)
        self._max_steps = max_steps

    def on_step(self, step: ArrayStep) -> ArrayStep:
        due = step.moves == self._max_steps - 1
        if due is True:
            self.inner.truncate_after_move([0])
        elif due is not False and due.any():
            self.inner.truncate_after_move(row_numbers(self.layout, step.rows)[due].tolist())
        return step


class ValidateSpecs(Wrapper):
    """Checks every value of every step against its spec. Use it for debugging.

    It raises `BackendError` if a value does not fit its spec or is NaN.

    Examples:
        >>> import marl_wrappers as mw
        >>> from gymnasium import spaces
        >>> lake = mw.make("gymnasium:FrozenLake-v1")
        >>> faulty = mw.ObservationLambda(lake, lambda square: square + 2, spaces.Box(0, 1, ()))
        >>> try:
        ...     mw.ValidateSpecs(faulty).reset()
        ... except mw.BackendError as error:
        ...     print(error)
        The observation of agent 'agent_0' is 2.0, outside [0.0, 1.0].
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        add_layer(self, _ValidationLayer(stack_of(env).inner))


class _ValidationLayer(Layer):
    def __init__(self, inner: ArrayEnv) -> None:
        super().__init__(inner)
        self._mask_spaces = {
            name: map_leaves(lambda mask: spaces.Box(0, 1, mask.shape, np.bool_), group.legal_spec)
            for name, group in self.layout.block_groups.items()
        }

    def on_step(self, step: ArrayStep) -> ArrayStep:
        for block in step.blocks:
            observed = space_parts(self.layout.group_named(block.group).observation_space)
            owner = functools.partial(whose, self.layout, block)
            for what, parts, value in (
                ("observation of", observed, block.observation),
                ("action mask of", self._mask_spaces[block.group], block.legal_actions),
                ("reward of", _REWARD, block.reward),
                ("discount of", _DISCOUNT, block.discount),
            ):
                _validate(what, owner, parts, value, block.terminal.shape)
        if self.layout.state_space is not None:
            rows = row_numbers(self.layout, step.rows)
            _validate(
                "global",
                lambda place: f"state in row {rows[place]}" if place else "state",
                space_parts(self.layout.state_space),
                step.state,
                np.shape(step.moves),
            )
        return step


def _validate(
    what: str, owner: Callable[[tuple[int, ...]], str], parts: Nest, value: Nest, leading: Shape
) -> None:
    for space, array in zip(leaves(parts), leaves(value), strict=True):
        if isinstance(space, spaces.Text):
            continue
        for misfit in array_misfits(space, array, "a value", leading):
            if misfit.kind == "bounds":
                fault = f"is {misfit.found.replace('nan', 'NaN')}, outside {misfit.bounds}"
            elif misfit.kind == "finite":  # an unbounded space holds the infinities
                continue
            else:
                fault = f"has {misfit.found}, and should be {misfit.expected}"
            raise BackendError(f"The {what} {owner(misfit.place)} {fault}.")

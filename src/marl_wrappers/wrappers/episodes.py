"""Wrappers about whole timesteps: a time limit, and a check of every value."""

from typing import Any

import numpy as np
from dm_env import specs

from marl_wrappers.core.environment import DISCOUNT_SPEC, REWARD_SPEC, Environment
from marl_wrappers.core.errors import BackendError, whole_number
from marl_wrappers.core.nests import map_leaves
from marl_wrappers.core.spaces import spec_of
from marl_wrappers.core.step import Step, whose
from marl_wrappers.core.types import Nest
from marl_wrappers.wrappers.base import Wrapper


class TimeLimit(Wrapper):
    """Truncates each episode after `max_steps` joint steps, or moves in a turn-based game.

    Agents that finish by themselves on that step stay terminated. In a turn-based game everyone
    in play gets a closing turn; one whom the game offers no move then has an all-True mask.
    """

    def __init__(self, env: Environment, max_steps: int) -> None:
        self._max_steps = whole_number("TimeLimit's max_steps", max_steps)
        super().__init__(env)
        self._attach(self._on_step)

    def _on_step(self, step: Step) -> None:
        due = step.moves == self._max_steps - 1
        if due is True or (due is not False and due.any()):
            self._stack.source.cut(np.flatnonzero(due).tolist())


class ValidateSpecs(Wrapper):
    """For debugging: raises `BackendError` if a value leaves its spec or is NaN, on every step."""

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        state_space = self._layout.state_space
        self._state_spec = None if state_space is None else spec_of(state_space)
        self._validated = self._layout
        self._attach(self._on_step)

    def _on_step(self, step: Step) -> None:
        layout = self._validated
        for block in step.blocks:
            group = layout.groups[block.group]
            for what, spec, value in (
                ("observation", group.observation_spec, block.observation),
                ("action mask", group.legal_spec, block.legal_actions),
                ("reward", _FINITE_REWARD, block.reward),
                ("discount", DISCOUNT_SPEC, block.discount),
            ):
                for row, fault in _faults(spec, value, block.terminal.shape):
                    raise BackendError(f"The {what} of {whose(layout, block, row)} {fault}.")
        if self._state_spec is not None:
            for row, fault in _faults(self._state_spec, step.state, layout.batch_shape):
                raise BackendError(f"The global state{f' in row {row[0]}' if row else ''} {fault}.")


_LARGEST = np.finfo(REWARD_SPEC.dtype).max
_FINITE_REWARD = specs.BoundedArray((), REWARD_SPEC.dtype, -_LARGEST, _LARGEST)


def _faults(spec: Nest, value: Nest, leading: tuple[int, ...]) -> list[tuple[tuple[int, ...], str]]:
    """For each array of a nest that breaks its spec, the first row that does, and how."""
    found = []

    def check(leaf: specs.Array, given: Any) -> None:
        array = np.asarray(given, object if isinstance(leaf, specs.StringArray) else None)
        if (array.shape, array.dtype) != (leading + leaf.shape, leaf.dtype):
            fault = f"is {array.dtype} {array.shape}, not {leaf.dtype} {leading + leaf.shape}"
            found.append(((0,) * len(leading), fault))
        elif isinstance(leaf, specs.BoundedArray):
            inside = (array >= leaf.minimum) & (array <= leaf.maximum)  # False for NaN
            if not inside.all():
                place = tuple(np.argwhere(~inside)[0].tolist())
                row, feature = place[: len(leading)], place[len(leading) :]
                low, high = (np.broadcast_to(b, leaf.shape) for b in (leaf.minimum, leaf.maximum))
                where = f" at {list(feature)}" if feature else ""
                shown = "NaN" if np.isnan(array[place]) else array[place]
                found.append((row, f"is {shown}{where}, outside [{low[feature]}, {high[feature]}]"))

    map_leaves(check, spec, value)
    return found

"""The small types that every layer shares."""

import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from marl_wrappers.arrays.nests import Nest

Agent: TypeAlias = Any
"""Any hashable name. With `Hashable`, a checker would refuse a user's `agent: str`."""
MaybeNone: TypeAlias = Any
"""Stands for None where the caller knows whether it can come, so a checker asks for no test."""
Rows: TypeAlias = np.ndarray | None
"""Some of a vector's environments, as ascending indices. None means all of them."""
ResetOptions: TypeAlias = dict[str, Any] | None
"""What `reset` passes to a backend."""
Infos: TypeAlias = dict[Agent, dict[str, Any]]
Seeds: TypeAlias = int | np.integer | Sequence[int] | np.ndarray
"""One seed, or one for each row of a vector."""
RowNumbers: TypeAlias = Sequence[int] | np.ndarray
EnvTypeName: TypeAlias = Literal["parallel", "sequential"]
WithState: TypeAlias = bool | Literal["observations"]
ObservationType: TypeAlias = Literal["information_state", "observation", "string"]

if not TYPE_CHECKING:
    from dm_env import TimeStep as TimeStep
else:  # dm_env has no types, so a checker reads this description of the same class

    class TimeStep(NamedTuple):
        """What `reset` and `step` return. At run time this name is `dm_env.TimeStep` itself.

        In a sequential environment, the reward, the discount and the observation belong to
        `env.current_agent`. In a parallel one, each is a dict by agent, or by group in a vector.
        The arrays of a vector have a first axis with one entry for each environment.

        Attributes:
            step_type: FIRST, MID or LAST, as a `dm_env.StepType`. In a vector it is an array.
            reward: What the agent has earned since its previous timestep. It is 0 on FIRST.
            discount: 0 if the agent has terminated or is absent, and otherwise 1.
            observation: An `OLT`: the observation, the legal actions and the terminal flag.
        """

        step_type: Any
        reward: Nest
        discount: Nest
        observation: Nest

        def first(self) -> Any:
            """Whether this timestep begins an episode: a bool, or an array in a vector."""

        def mid(self) -> Any:
            """Whether this timestep is neither first nor last: a bool, or an array in a vector."""

        def last(self) -> Any:
            """Whether this timestep ends an episode: a bool, or an array in a vector."""


class OLT(NamedTuple):
    """What an agent sees: its observation, its legal actions and whether it has finished.

    Attributes:
        observation: The backend's observation, without the action mask.
        legal_actions: Boolean masks, True for a legal action. They are nested like the action
            space.
        terminal: False exactly when the agent must act. Do not use it for bootstrapping, because a
            truncated agent is terminal too. Use the timestep's `discount` for that.
    """

    observation: Any
    legal_actions: Any
    terminal: Any


class EnvType(enum.StrEnum):
    """Whether agents act together (`"parallel"`) or in turns (`"sequential"`)."""

    PARALLEL = "parallel"
    SEQUENTIAL = "sequential"


Saved: TypeAlias = Any
"""One part of a snapshot. Only its maker reads it, and nobody changes it."""
Origin: TypeAlias = tuple["str | Origin", ...]
"""Texts that are equal for environments that were made the same way."""

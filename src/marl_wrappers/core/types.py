"""The small types that every layer shares."""

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

Agent: TypeAlias = Hashable
Nest: TypeAlias = Any
"""An array, or dicts and tuples of arrays."""


class OLT(NamedTuple):
    """What an agent sees: its observation, its legal actions and whether it has finished.

    Attributes:
        observation: The backend's observation, less the action mask.
        legal_actions: Boolean masks, nested like the action space.
        terminal: False exactly when the agent must act. Bootstrap from the timestep's
            `discount` instead: a truncated agent is terminal too.
    """

    observation: Any
    legal_actions: Any
    terminal: Any


class EnvType(enum.StrEnum):
    """Whether agents act together (`"parallel"`) or in turns (`"sequential"`)."""

    PARALLEL = "parallel"
    SEQUENTIAL = "sequential"

"""The small types that every layer shares."""

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Agent: TypeAlias = Hashable
Array: TypeAlias = Any
"""A NumPy array, or a NumPy scalar where it would have no axes."""
Nest: TypeAlias = Any
"""An array, or dicts and tuples of arrays."""
Raw: TypeAlias = Any
"""An object of a backend or of a caller, which has not been checked."""
Shape: TypeAlias = tuple[int, ...]
Rows: TypeAlias = np.ndarray | None
"""Some of a vector's environments, as ascending indices. None means all of them."""
Options: TypeAlias = dict[str, Any] | None
"""What `reset` passes to a backend."""
Infos: TypeAlias = dict[Agent, dict[str, Any]]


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


Saved: TypeAlias = Any
"""One part of a snapshot. Only its maker reads it, and nobody changes it."""
Origin: TypeAlias = tuple["str | Origin", ...]
"""Texts that are equal for environments that were made the same way."""

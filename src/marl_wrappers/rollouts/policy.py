"""What users write to give a policy memory, or to let it know more than the observation."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from marl_wrappers.core.types import OLT, Nest


class PolicyContext(NamedTuple):
    """Where each row of a policy's input comes from. The arrays are the policy's own.

    Attributes:
        env_index: The row of the vector. In a simulator, a number that no other open episode has.
        agent_index: The agent's place in `possible_agents`.
        episode_id: As in the batch.
        t: The episode's joint steps or moves so far.
        first: True on the first step of the agent's life.
        state: The global state under `with_state`, and otherwise None.
        memory: What the agent's previous decision left, or the initial memory. None without one.
    """

    env_index: NDArray[np.int64]
    agent_index: NDArray[np.int64]
    episode_id: NDArray[np.int64]
    t: NDArray[np.int64]
    first: NDArray[np.bool_]
    state: Nest
    memory: Nest


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Decision:
    """A policy's answer. Every array has an entry for each row that the policy was given.

    Attributes:
        actions: The actions.
        memory: Each agent's next memory, if the policy has an `initial_memory`.
        columns: More columns for the batch, such as log-probabilities.
    """

    actions: Nest
    memory: Nest = None
    columns: Mapping[str, Nest] | None = None


class Policy(abc.ABC):
    """A policy that gets a context, and may have memory. It goes wherever a plain function does.

    Example:
        ```python
        class Counting(mw.Policy):
            def initial_memory(self):
                return np.int64(0)

            def act(self, seen, context):
                return mw.Decision(seen.legal_actions.argmax(-1), memory=context.memory + 1)
        ```
    """

    def initial_memory(self) -> Nest:
        """One agent's memory at the start of each life, as a nest of arrays. None means none."""
        return None

    @abc.abstractmethod
    def act(self, seen: OLT, context: PolicyContext) -> Decision | Any:
        """Chooses for all rows. Without memory, it may answer as a plain function does."""

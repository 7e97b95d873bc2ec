"""What an adapter must say about a simulator that steps many environments in one call."""

import abc
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from marl_wrappers.core.adapter import Adapter
from marl_wrappers.core.types import Agent, EnvType, MaybeNone


class BatchedAdapter(Adapter):
    """Drives all rows of a simulator. Its spaces are those of one agent in one row.

    On each step the library calls `step` for the rows that move, then `reset` for those that start
    an episode, and then `report`. A call that would concern no row is left out. The simulator
    must not reset a row by itself, and may reuse its arrays.

    `state()` and the values in `infos()` have a first axis of rows, and `render()` gives a list.
    """

    num_envs: int | MaybeNone = None
    """Set it if the simulator exists already, with a number of rows that cannot change."""
    holds_rows_still = True
    """False if `step` moves every row, whatever `rows` says."""

    def allocate(self, num_envs: int) -> None:
        """Makes room for this many rows. Called once, before the first `reset`."""

    @abc.abstractmethod
    def reset(self, rows: np.ndarray, seeds: np.ndarray, options: dict[str, Any] | None) -> None:
        """Starts an episode where `rows` is True. `seeds` has a number below 2**31 for each row."""


class BatchedStep(NamedTuple):
    """What a batched parallel simulator shows. Every array has a first axis of rows.

    Rewards and flags are `[rows, agents]` in the order of the spaces, or `[rows]` for all agents
    alike. They are read only for the rows that have just moved.

    Attributes:
        observations: An array, or a nest of arrays, for each agent.
        rewards: What the latest move has paid.
        terminations: True for those whose game is over. A flag may stay set on later steps.
        truncations: True for those cut short, as by a time limit.
        legal_actions: Masks by agent. An agent that is left out may do anything.
        in_play: Who is in play, if agents can enter later. By default all are, until flagged.
    """

    observations: Mapping[Agent, Any]
    rewards: ArrayLike = 0.0
    terminations: ArrayLike = False
    truncations: ArrayLike = False
    legal_actions: Mapping[Agent, Any] = MappingProxyType({})
    in_play: ArrayLike | None = None


class BatchedParallelAdapter(BatchedAdapter):
    """An adapter for a batched simulator whose agents act together."""

    env_type = EnvType.PARALLEL

    @abc.abstractmethod
    def step(self, actions: dict[Agent, Any], rows: np.ndarray) -> None:
        """Moves the rows that are True. Each agent has an action for every row, acting or not."""

    @abc.abstractmethod
    def report(self) -> BatchedStep:
        """All rows as they are now. An episode ends when no agent is left in play."""


class BatchedTurn(NamedTuple):
    """What a batched turn-based simulator shows. The other fields are as in `BatchedStep`.

    Attributes:
        agent: For each row, who moves next, as an index into the agents. It is not read in a row
            whose episode is over.
    """

    agent: ArrayLike
    rewards: ArrayLike = 0.0
    terminations: ArrayLike = False
    truncations: ArrayLike = False
    in_play: ArrayLike | None = None


class BatchedSequentialAdapter(BatchedAdapter):
    """An adapter for a batched simulator whose agents take turns and have equal spaces.

    A row stands still during its closing turns, so `step` must heed `rows`.
    """

    env_type = EnvType.SEQUENTIAL

    @abc.abstractmethod
    def step(self, actions: Any, rows: np.ndarray) -> None:
        """Plays the mover's action in the rows that are True. `actions` has one for every row."""

    @abc.abstractmethod
    def report(self) -> BatchedTurn:
        """All rows as they are now. An episode ends when no agent is left in play."""

    @abc.abstractmethod
    def observe(self, agents: np.ndarray) -> tuple[Any, Any]:
        """The observations and masks (None allows everything) of one given agent in each row."""

"""What an adapter must say about a simulator that steps many environments in one call."""

import abc
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from marl_wrappers.core.types import Agent, EnvType, MaybeNone
from marl_wrappers.stepping.adapter import Adapter


class BatchedAdapter(Adapter):
    """Connects a simulator that steps many environments, called rows, in one call.

    Its spaces describe one agent in one row. On each step, the library calls `step` for the rows
    that move, then `reset` for the rows that start an episode, and then `report`. It skips a call
    that would concern no row. The simulator must not reset a row by itself. It may overwrite arrays
    that it has returned.

    The result of `state()` and the values in `infos()` have a first axis of rows, and `render()`
    returns a list.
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
    """What a batched parallel simulator reports. Every array has a first axis of rows.

    Rewards and flags have the shape `[rows, agents]`, with the agents in the order of the spaces.
    The shape `[rows]` gives all agents the same value. They are read only for the rows that have
    just moved.

    Attributes:
        observations: An array, or a nest of arrays, for each agent.
        rewards: The rewards for the latest move.
        terminations: True for the agents whose game is over. A flag may stay set on later steps.
        truncations: True for the agents that were stopped early, for example by a time limit.
        legal_actions: The action masks by agent. An agent that is left out may play any action.
        in_play: True for the agents in play. Give it if agents can enter later. By default, every
            agent is in play until it is terminated or truncated.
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
        """Moves the environments where `rows` is True.

        `actions` has an entry for every agent in every row, also where the agent does not act.
        """

    @abc.abstractmethod
    def report(self) -> BatchedStep:
        """Describes all rows as they are now. An episode ends when no agent is left in play."""


class BatchedTurn(NamedTuple):
    """What a batched turn-based simulator reports. The other fields are as in `BatchedStep`.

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

    A row does not move while its agents get their closing timesteps. So `step` must leave a row as
    it is where `rows` is False.
    """

    env_type = EnvType.SEQUENTIAL

    @abc.abstractmethod
    def step(self, actions: Any, rows: np.ndarray) -> None:
        """Plays one move where `rows` is True. `actions` has an entry for every row."""

    @abc.abstractmethod
    def report(self) -> BatchedTurn:
        """Describes all rows as they are now. An episode ends when no agent is left in play."""

    @abc.abstractmethod
    def observe(self, agents: np.ndarray) -> tuple[Any, Any]:
        """Returns the observations and the masks of one agent in each row, which `agents` selects.

        None in place of the masks allows every action.
        """

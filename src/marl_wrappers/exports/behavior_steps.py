"""The batches, specs and actions of ML-Agents' way of stepping, without ML-Agents."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from marl_wrappers.arrays.reading import cast
from marl_wrappers.arrays.sizes import check_size
from marl_wrappers.core.types import MaybeNone


class ActionTuple:
    """The actions of a batch of agents. A part that is left out has no columns.

    Attributes:
        continuous: float32, of shape `[agents, continuous_size]`.
        discrete: int32, of shape `[agents, branches]`.
    """

    def __init__(
        self, continuous: ArrayLike | None = None, discrete: ArrayLike | None = None
    ) -> None:
        self.continuous = np.zeros((0, 0), np.float32)
        self.discrete = np.zeros((0, 0), np.int32)
        if continuous is not None:
            self.add_continuous(continuous)
        if discrete is not None:
            self.add_discrete(discrete)

    def add_continuous(self, continuous: ArrayLike) -> None:
        """Sets the continuous part."""
        self.continuous = np.asarray(continuous, np.float32)
        if not self.discrete.shape[-1]:
            self.discrete = np.zeros((len(self.continuous), 0), np.int32)

    def add_discrete(self, discrete: ArrayLike) -> None:
        """Sets the discrete part. A number that int32 cannot hold exactly is an error."""
        whole = np.asarray(discrete)
        if whole.dtype != np.int32:
            try:
                whole = cast(whole, np.dtype(np.int32))
            except (TypeError, ValueError):
                raise ValueError(
                    f"Discrete actions must be whole numbers, not {discrete!r:.200}."
                ) from None
        self.discrete = whole
        if not self.continuous.shape[-1]:
            self.continuous = np.zeros((len(whole), 0), np.float32)

    def __repr__(self) -> str:
        return f"ActionTuple(continuous={self.continuous!r}, discrete={self.discrete!r})"


class ActionSpec(NamedTuple):
    """A behaviour's actions: continuous, discrete or both.

    Attributes:
        continuous_size: The number of continuous actions.
        discrete_branches: The number of choices in each discrete branch.
    """

    continuous_size: int
    discrete_branches: tuple[int, ...]

    @classmethod
    def create_continuous(cls, continuous_size: int) -> Self:
        """Returns a spec with only continuous actions."""
        return cls(continuous_size, ())

    @classmethod
    def create_discrete(cls, discrete_branches: Sequence[int]) -> Self:
        """Returns a spec with only discrete branches."""
        return cls(0, tuple(discrete_branches))

    @property
    def discrete_size(self) -> int:
        """The number of branches."""
        return len(self.discrete_branches)

    def is_continuous(self) -> bool:
        """Returns whether there are continuous actions and no discrete branches."""
        return self.continuous_size > 0 and not self.discrete_size

    def is_discrete(self) -> bool:
        """Returns whether there are discrete branches and no continuous actions."""
        return self.discrete_size > 0 and not self.continuous_size

    def empty_action(self, n_agents: int) -> ActionTuple:
        """Returns actions of all zeros for `n_agents` agents."""
        self._check_size(n_agents)
        return ActionTuple(
            np.zeros((n_agents, self.continuous_size), np.float32),
            np.zeros((n_agents, self.discrete_size), np.int32),
        )

    def random_action(self, n_agents: int) -> ActionTuple:
        """Returns uniformly random actions for `n_agents` agents. They ignore all masks.

        The continuous actions lie in [-1, 1]. As in ML-Agents, `np.random.seed` seeds them.
        """
        self._check_size(n_agents)
        shape = (n_agents, self.discrete_size)
        return ActionTuple(
            np.random.uniform(-1, 1, (n_agents, self.continuous_size)),  # noqa: NPY002
            np.random.randint(0, np.array(self.discrete_branches, int), shape),  # noqa: NPY002
        )

    def _check_size(self, n_agents: int) -> None:
        numbers = int(n_agents) * int(self.continuous_size + self.discrete_size)
        size = 8 * numbers  # NumPy draws them in 64 bits
        check_size(f"The actions of n_agents={n_agents}", size, "Ask for fewer.")


class ObservationSpec(NamedTuple):
    """One array of an observation.

    Attributes:
        shape: Its shape for one agent.
        name: Its path in a nested observation.
    """

    shape: tuple[int, ...]
    name: str = ""


class BehaviorSpec(NamedTuple):
    """What the agents of one behaviour see and do.

    Attributes:
        observation_specs: For each array of `obs`, an object with its `shape`.
        action_spec: The actions.
    """

    observation_specs: list[ObservationSpec]
    action_spec: ActionSpec


class DecisionStep(NamedTuple):
    """One agent's row of `DecisionSteps`."""

    obs: list[np.ndarray]
    reward: float
    agent_id: int
    action_mask: list[np.ndarray] | None
    group_id: int
    group_reward: float


class TerminalStep(NamedTuple):
    """One agent's row of `TerminalSteps`."""

    obs: list[np.ndarray]
    reward: float
    interrupted: bool
    agent_id: int
    group_id: int
    group_reward: float


Row = TypeVar("Row")


class _Steps(Mapping[int, Row]):
    def __init__(
        self, obs: list[np.ndarray], reward: Any, agent_id: Any, group_id: Any, group_reward: Any
    ) -> None:
        self.obs = obs
        self.reward: np.ndarray = reward
        self.agent_id: np.ndarray = agent_id
        count = len(agent_id)
        self.group_id = np.zeros(count, np.int32) if group_id is None else group_id
        self.group_reward = np.zeros(count, np.float32) if group_reward is None else group_reward

    @cached_property
    def agent_id_to_index(self) -> dict[int, int]:
        """Each agent's row in the arrays, by the agent's id."""
        return {agent_id: row for row, agent_id in enumerate(self)}

    def __len__(self) -> int:
        return len(self.agent_id)

    def __iter__(self) -> Iterator[int]:
        return map(int, self.agent_id)

    def _row(self, agent_id: int) -> tuple[int, dict[str, Any]]:
        """An agent's row, and the fields that both kinds of step have."""
        row = self.agent_id_to_index.get(agent_id)
        if row is None:
            raise KeyError(f"Agent {agent_id} is not in these {type(self).__name__}.")
        names = ("reward", "agent_id", "group_id", "group_reward")
        fields = {name: getattr(self, name)[row] for name in names}
        return row, {"obs": [batch[row] for batch in self.obs], **fields}


def _no_observations(spec: BehaviorSpec) -> list[np.ndarray]:
    return [np.zeros((0, *each.shape), np.float32) for each in spec.observation_specs]


class DecisionSteps(_Steps[DecisionStep]):
    """The agents of one behaviour that need an action.

    The attributes hold arrays with a row for each agent. `steps[agent_id]` gives one agent's row.

    Args:
        obs: A list of arrays, each of shape `[agents, ...]`.
        reward: What each agent has earned since its previous step.
        agent_id: The agents' ids.
        action_mask: For each branch an `[agents, choices]` array, **True for forbidden**, or None.
        group_id: Each agent's team. By default 0, for none.
        group_reward: What each agent's team has earned. By default 0.
    """

    def __init__(
        self,
        obs: list[np.ndarray],
        reward: Any,
        agent_id: Any,
        action_mask: list[np.ndarray] | None,
        group_id: Any = None,
        group_reward: Any = None,
    ) -> None:
        super().__init__(obs, reward, agent_id, group_id, group_reward)
        self.action_mask: list[np.ndarray] | MaybeNone = action_mask

    def __getitem__(self, agent_id: int) -> DecisionStep:
        row, fields = self._row(agent_id)
        masks = None if self.action_mask is None else [mask[row] for mask in self.action_mask]
        return DecisionStep(action_mask=masks, **fields)

    @classmethod
    def empty(cls, spec: BehaviorSpec) -> Self:
        """A batch without agents."""
        return cls(_no_observations(spec), np.zeros(0, np.float32), np.zeros(0, np.int32), None)


class TerminalSteps(_Steps[TerminalStep]):
    """The agents of one behaviour that have just finished.

    The attributes hold arrays with a row for each agent. `steps[agent_id]` gives one agent's row.

    Args:
        obs: The final observations: a list of arrays, each of shape `[agents, ...]`.
        reward: What each agent has earned since its previous step.
        interrupted: True where the agent was truncated, and False where it terminated.
        agent_id: The agents' ids.
        group_id: Each agent's team. By default 0, for none.
        group_reward: What each agent's team has earned. By default 0.
    """

    def __init__(
        self,
        obs: list[np.ndarray],
        reward: Any,
        interrupted: Any,
        agent_id: Any,
        group_id: Any = None,
        group_reward: Any = None,
    ) -> None:
        super().__init__(obs, reward, agent_id, group_id, group_reward)
        self.interrupted: np.ndarray = interrupted

    def __getitem__(self, agent_id: int) -> TerminalStep:
        row, fields = self._row(agent_id)
        return TerminalStep(interrupted=self.interrupted[row], **fields)

    @classmethod
    def empty(cls, spec: BehaviorSpec) -> Self:
        """A batch without agents."""
        reward = np.zeros(0, np.float32)
        interrupted = np.zeros(0, bool)
        return cls(_no_observations(spec), reward, interrupted, np.zeros(0, np.int32))

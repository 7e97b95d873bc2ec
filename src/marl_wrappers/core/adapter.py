"""What an adapter must say about its backend. The core does everything else."""

import abc
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from marl_wrappers.core.spaces import KnownSpace, Space
from marl_wrappers.core.types import Agent, EnvType

_NONE: Mapping[Agent, Any] = MappingProxyType({})


class Adapter(abc.ABC):
    """Drives one backend. Subclass `ParallelAdapter` or `SequentialAdapter`, then `wrap` it.

    An adapter is only given checked actions, is never stepped after its episode's end, and may
    return arrays that it goes on to reuse.

    Args:
        observation_spaces: A Gymnasium space for each possible agent, in order, without masks.
        action_spaces: A Gymnasium space for each possible agent.
        environment: What `env.environment` gives. By default the adapter itself.
    """

    env_type: ClassVar[EnvType]

    def __init__(
        self,
        observation_spaces: Mapping[Agent, Space],
        action_spaces: Mapping[Agent, Space],
        environment: Any = None,
    ) -> None:
        self.observation_spaces: dict[Agent, KnownSpace] = dict(observation_spaces)
        self.action_spaces: dict[Agent, KnownSpace] = dict(action_spaces)
        self.environment: Any = self if environment is None else environment

    def state_space(self) -> Space | None:
        """The space of the global state, or None if there is none. Asked for by `with_state`."""
        return None

    def state(self) -> Any:
        """The global state now."""
        raise NotImplementedError(f"{type(self).__name__} has a state_space but no state().")

    def infos(self) -> Mapping[Agent, Mapping[str, Any]]:
        """The backend's latest side information, by agent."""
        return {}

    def render(self) -> Any:
        """A picture or a text of the game, or None."""
        return None

    def snapshot(self) -> Any:
        """Optional: a copy of all that decides the steps to come, generators included.

        No later call may change it. It is pickled if it comes from a worker.
        """
        raise TypeError(
            f"{type(self).__name__} has no snapshot() and restore() methods, so its position "
            "cannot be copied. Replay the actions after reset(seed=...) instead."
        )

    def restore(self, snapshot: Any, seed: Any, /) -> None:
        """Goes back to a snapshot, which may be used again and must not be changed.

        Unless `seed` is None, it seeds all chance to come. A batched adapter gets one for each row.
        """
        raise NotImplementedError(f"{type(self).__name__} has a snapshot() but no restore().")

    def close(self) -> None:  # noqa: B027
        """Releases the backend. Called once."""


class JointStep(NamedTuple):
    """What a parallel backend did. Each mapping is by agent.

    Attributes:
        observations: For the agents in play and for those that have just finished.
        rewards: An agent that is left out earns 0.
        terminations: True for those whose game is over.
        truncations: True for those cut short, as by a time limit.
        legal_actions: Masks. An agent that is left out may do anything.
        agents: Those still in play. By default, all that have an observation and no flag.
    """

    observations: Mapping[Agent, Any]
    rewards: Mapping[Agent, Any] = _NONE
    terminations: Mapping[Agent, Any] = _NONE
    truncations: Mapping[Agent, Any] = _NONE
    legal_actions: Mapping[Agent, Any] = _NONE
    agents: Collection[Agent] | None = None


class ParallelAdapter(Adapter):
    """An adapter for a backend whose agents act together."""

    env_type = EnvType.PARALLEL

    @abc.abstractmethod
    def reset(self, seed: int | None, options: dict[str, Any] | None) -> JointStep:
        """Starts an episode. Once the user has seeded, every episode gets a seed below 2**31."""

    @abc.abstractmethod
    def step(self, actions: dict[Agent, Any]) -> JointStep:
        """Applies an action for each agent in play. The episode ends when none is left."""


class WaitingAdapter(ParallelAdapter):
    """For a backend in which an agent in play waits while it is not observed.

    Only the sequential form can show that. There, `step` gets the actions of those observed.
    """

    takes_turns = False
    """Whether it needs the sequential form from the start."""


class Exit(NamedTuple):
    """An agent that has left a turn-based game.

    Attributes:
        agent: Who left.
        observation: Its final observation.
        reward: What it earned on leaving.
        truncated: True if it was cut short and False if its game is over.
        legal_actions: Its final mask, for bootstrapping after truncation.
    """

    agent: Agent
    observation: Any
    reward: Any = 0.0
    truncated: bool = False
    legal_actions: Any = None


class Turn(NamedTuple):
    """What a turn-based backend did since its previous `Turn`. Exits count first, then entries.

    Attributes:
        agent: Who moves next, or None if the episode is over for all that are still in play.
        rewards: What agents in play have earned, by agent.
        truncated: With `agent=None`, True if the episode was cut short.
        exits: Agents that have left while others may play on.
        entries: Agents that have come into play. On reset, None means all possible agents.
    """

    agent: Agent | None
    rewards: Mapping[Agent, Any] = _NONE
    truncated: bool = False
    exits: Sequence[Exit] = ()
    entries: Sequence[Agent] | None = None


class SequentialAdapter(Adapter):
    """An adapter for a backend whose agents take turns."""

    env_type = EnvType.SEQUENTIAL

    @abc.abstractmethod
    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Turn:
        """Starts an episode. Once the user has seeded, every episode gets a seed below 2**31."""

    @abc.abstractmethod
    def step(self, action: Any) -> Turn:
        """Applies the action of the agent that the previous `Turn` named."""

    @abc.abstractmethod
    def observe(self, agent: Agent) -> tuple[Any, Any]:
        """The observation and the mask (None allows everything) of any agent in play."""

    def interrupt(self) -> Turn:
        """Called when a time limit ends the episode: reports rewards and exits held back so far."""
        return Turn(None, truncated=True)

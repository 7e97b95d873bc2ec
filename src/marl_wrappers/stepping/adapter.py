"""What a backend must supply: an adapter that drives it, and a `Backend` that describes it."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from marl_wrappers.arrays.nests import Raw
from marl_wrappers.arrays.spaces import KnownSpace, Space
from marl_wrappers.core.types import Agent, EnvType

_NONE: Mapping[Agent, Any] = MappingProxyType({})


class Adapter(abc.ABC):
    """Connects one backend to this library.

    Subclass `ParallelAdapter` or `SequentialAdapter`, and give an instance to `wrap`. An adapter
    gets only actions that have been checked, and is never stepped after the end of its episode. It
    may return arrays that it later overwrites.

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
        """Returns the space of the global state, or None if there is none. `with_state` uses it."""
        return None

    def state(self) -> Any:
        """Returns the current global state."""
        raise NotImplementedError(f"{type(self).__name__} has a state_space but no state().")

    def infos(self) -> Mapping[Agent, Mapping[str, Any]]:
        """Returns the backend's latest `info` dicts, by agent."""
        return {}

    def render(self) -> Any:
        """Returns a picture or a text of the game, or None."""
        return None

    def snapshot(self) -> Any:
        """Returns a copy of everything that decides the future steps, random generators included.

        This method and `restore` are optional. No later call may change the copy. It is pickled if
        the adapter runs in a worker process.
        """
        raise TypeError(
            f"{type(self).__name__} has no snapshot() and restore() methods, so its position "
            "cannot be copied. Replay the actions after reset(seed=...) instead."
        )

    def restore(self, snapshot: Any, seed: Any, /) -> None:
        """Goes back to a snapshot. Do not change the snapshot, because it may be used again.

        If `seed` is not None, use it to seed all random events from here on. A batched adapter gets
        one seed for each row.
        """
        raise NotImplementedError(f"{type(self).__name__} has a snapshot() but no restore().")

    def close(self) -> None:  # noqa: B027
        """Releases the backend. Called once."""


class JointStep(NamedTuple):
    """What a parallel backend reports after a reset or a step. Each mapping is by agent.

    Attributes:
        observations: The observations of the agents in play, and of those that have just finished.
        rewards: The rewards. An agent that is left out earns 0.
        terminations: True for the agents whose game is over.
        truncations: True for the agents that were stopped early, for example by a time limit.
        legal_actions: The action masks. An agent that is left out may play any action.
        agents: The agents that are still in play. By default, these are all that have an
            observation and are neither terminated nor truncated.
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
        agent: The agent that has left.
        observation: Its final observation.
        reward: What it earned on leaving.
        truncated: True if it was stopped early, and False if its game is over.
        legal_actions: Its final mask, for bootstrapping after truncation.
    """

    agent: Agent
    observation: Any
    reward: Any = 0.0
    truncated: bool = False
    legal_actions: Any = None


class Turn(NamedTuple):
    """What happened in a turn-based backend since its previous `Turn`.

    The library applies the exits first, and then the entries.

    Attributes:
        agent: The agent that moves next. None ends the episode for all that are still in play.
        rewards: What agents in play have earned, by agent.
        truncated: With `agent=None`, True if the episode was stopped early.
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
        """Returns the observation and the mask of an agent in play, on its turn or not.

        A mask of None allows every action.
        """

    def interrupt(self) -> Turn:
        """Is called when a time limit ends the episode.

        Override it to report the rewards and exits that the adapter has not reported yet.
        """
        return Turn(None, truncated=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """One kind of environment. A package adds its own by a `marl_wrappers.backends` entry point.

    Attributes:
        scheme: The part of its ids before the colon. None if it has no ids.
        resolve: Takes the rest of an id, and the `env_type` that was asked for or None. It returns
            a function that makes the environment. That function gets the backend's keywords, and
            may be pickled.
        ids: Returns the known ids, without the scheme.
        recognises: Returns whether an object is one of this backend's environments.
        adapt: Takes such an object and any of `options`, and returns an adapter for it.
        options: The keywords of `make` and `wrap` that go to `adapt`.
        always_check_masks: Set it if a masked action is unsafe. Then `check_actions=False` has no
            effect.
        continues_random_stream: Set it if one seed fixes all later episodes. Those then get none.
        revives_agents: Set it if an agent can start several lives in one episode.
        exact_arrays: Set it if a turn-based adapter gives masks and `Box` observations as
            contiguous arrays of their exact shape and dtype. They are then copied without a check.
        keeps_agents: Set it if its convention steps and pays every agent until the episode ends.
            `keep_all_agents` is then True by default.
        tells_time_limits: Set it if the adapter never reports a time limit as termination. The
            environment is then not copied to test that.
        stateless: Set it if the object holds no episode. The rows of a vector may then share one.
    """

    scheme: str | None = None
    resolve: Callable[[str, EnvType | None], Callable[..., Raw]] | None = None
    ids: Callable[[], Iterable[str]] = tuple
    recognises: Callable[[Raw], bool]
    adapt: Callable[..., Adapter]
    options: Sequence[str] = ()
    always_check_masks: bool = False
    continues_random_stream: bool = False
    revives_agents: bool = False
    exact_arrays: bool = False
    keeps_agents: bool = False
    tells_time_limits: bool = False
    stateless: bool = False

"""The base class for simulators that own their loop."""

import abc
import threading
import uuid
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np
from dm_env import specs

from marl_wrappers.adapters.masks import MaskSplitter
from marl_wrappers.arrays.errors import suggest, whole_number
from marl_wrappers.arrays.reading import read_one, reader_for
from marl_wrappers.arrays.spaces import KnownSpace, Space
from marl_wrappers.core.layout import Layout, make_groups
from marl_wrappers.core.types import Agent, EnvType
from marl_wrappers.rollouts.external.mailbox import Mailbox, View

_JOIN_SECONDS = 1
_REWARDS = reader_for(specs.Array((), np.float64))


class ExternalMultiAgentEnv(abc.ABC):
    """The base class for a simulator that runs its own loop and asks for actions.

    Override `run`, and give a `RolloutWorker` the class or a function that makes an instance. You
    may call the methods from any number of threads. A method that takes observations waits until
    the worker's `sample()` has handled them.

    Args:
        observation_space: A Gymnasium space for all agents, or a dict of them by agent. An
            `"action_mask"` entry becomes `legal_actions`, as in PettingZoo.
        action_space: A space for all agents, or a dict of them by agent.
        possible_agents: Every agent that a call may name.
        max_open_episodes: Starting more episodes than this at once is an error.
    """

    def __init__(
        self,
        observation_space: Space | dict[Agent, KnownSpace],
        action_space: Space | dict[Agent, KnownSpace],
        possible_agents: Sequence[Agent],
        max_open_episodes: int = 100,
    ) -> None:
        self.possible_agents = agents = list(possible_agents)
        if isinstance(possible_agents, str) or not agents or len(set(agents)) < len(agents):
            raise ValueError(
                f"possible_agents must list one or more agents, each once, not {possible_agents!r}."
            )
        self._intake = _Intake(
            _by_agent("observation_space", observation_space, agents),
            _by_agent("action_space", action_space, agents),
        )
        limit = whole_number("max_open_episodes", max_open_episodes)
        self._mailbox = Mailbox(self._intake.layout, limit)

    @abc.abstractmethod
    def run(self) -> None:
        """Plays episodes. The worker runs this method in a thread of its own.

        An exception from it reaches the caller of `sample()`. If it returns, the open episodes end
        as truncated, and the last batch may be short.
        """

    def start_episode(self, episode_id: Hashable = None, training_enabled: bool = True) -> Any:
        """Opens an episode and returns its id. If you give no id, a new one is generated.

        With `training_enabled=False`, the episode gets actions, but its rows go into no batch.
        """
        episode_id = uuid.uuid4().hex if episode_id is None else episode_id
        self._mailbox.start(episode_id, training_enabled)
        return episode_id

    def get_action(
        self, episode_id: Hashable, observations: Mapping[Agent, Any]
    ) -> dict[Agent, Any]:
        """Returns the policies' action for each agent in `observations`. This is one step."""
        return self._mailbox.act(episode_id, self._intake.views(observations), None)

    def log_action(
        self, episode_id: Hashable, observations: Mapping[Agent, Any], actions: Mapping[Agent, Any]
    ) -> None:
        """Records a step whose actions came from elsewhere. No policy is called."""
        views = self._intake.views(observations)
        self._mailbox.act(episode_id, views, self._intake.actions(actions, views))

    def log_returns(self, episode_id: Hashable, rewards: Mapping[Agent, SupportsFloat]) -> None:
        """Adds a reward to each agent's latest action.

        If an agent has not acted yet, the reward goes to its first action.
        """
        self._mailbox.pay(episode_id, self._intake.rewards(rewards))

    def end_episode(
        self,
        episode_id: Hashable,
        observations: Mapping[Agent, Any],
        truncated: bool | Mapping[Agent, bool] = False,
    ) -> None:
        """Ends an episode for all its agents.

        Args:
            episode_id: An open episode.
            observations: The final ones. An agent that is missing keeps its last observation.
            truncated: One flag for all agents, or a dict of flags by agent. An agent that is
                missing from the dict has terminated.

        Raises:
            BackendError: A truncated agent acted in the last step, and has no final observation.
                The episode is still open.
        """
        views = self._intake.views(observations)
        self._mailbox.end(episode_id, views, self._intake.truncated_agents(truncated))

    def close(self) -> None:
        """Makes every waiting or later call raise `RuntimeError`.

        If you override this method, call `super().close()`.
        """
        self._mailbox.close()
        thread = self._mailbox.thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(_JOIN_SECONDS)


def mailbox_of(simulator: ExternalMultiAgentEnv) -> Mailbox:
    if not hasattr(simulator, "_mailbox"):
        raise TypeError(f"{type(simulator).__name__} must call super().__init__().")
    return simulator._mailbox


def _by_agent(name: str, given: Any, agents: list[Agent]) -> dict[Agent, Any]:
    if not isinstance(given, dict):
        return dict.fromkeys(agents, given)
    if given.keys() != set(agents):
        raise ValueError(
            f"{name} must be one space or a dict with one for each of {agents}, but has the keys "
            f"{list(given)}. For values that are dicts, use gymnasium.spaces.Dict."
        )
    return {agent: given[agent] for agent in agents}


class _Intake:
    """Checks and copies what the simulator gives, in its own thread, so that errors show there."""

    def __init__(self, observed: dict[Agent, Any], acted: dict[Agent, Any]) -> None:
        self._splitter = MaskSplitter(observed)
        groups = make_groups(self._splitter.spaces, acted, None)
        self.layout = Layout(EnvType.PARALLEL, tuple(observed), groups)

    def views(self, observations: Mapping[Agent, Any]) -> dict[Agent, View]:
        views = {}
        for agent, given in self._items("observations", observations):
            group = self.layout.group_of(agent)
            observation, mask = self._splitter.split(agent, given, None)
            views[agent] = View(
                read_one(
                    group.observation_reader, observation, f"The observation of agent {agent!r}"
                ),
                read_one(group.mask_reader, mask, f"The action mask of agent {agent!r}"),
            )
        return views

    def actions(self, actions: Mapping[Agent, Any], views: dict[Agent, View]) -> dict[Agent, Any]:
        given = self._items("actions", actions)
        if actions.keys() != views.keys():
            raise ValueError(
                f"log_action() needs an action for each observation, but got observations of "
                f"{list(views)} and actions of {list(actions)}."
            )
        return {agent: self._checked(agent, action, views[agent]) for agent, action in given}

    def _checked(self, agent: Agent, action: Any, view: View) -> Any:
        checker = self.layout.group_of(agent).checker
        return checker.check(action, view.legal_actions, np.False_, lambda _: f"agent {agent!r}")

    def rewards(self, rewards: Mapping[Agent, Any]) -> dict[Agent, float]:
        return {
            agent: float(read_one(_REWARDS, reward, f"The reward of agent {agent!r}"))
            for agent, reward in self._items("rewards", rewards)
        }

    def truncated_agents(self, flags: bool | Mapping[Agent, bool]) -> set[Agent]:
        if isinstance(flags, Mapping):
            return {agent for agent, flag in self._items("truncated", flags) if flag}
        return set(self.layout.agents) if flags else set()

    def _items(self, name: str, given: Any) -> Any:
        if not isinstance(given, Mapping):
            raise TypeError(f"{name} must be a dict by agent, not {given!r:.100}.")
        for agent in given.keys() - self.layout.seats.keys():
            raise ValueError(
                f"{name} names the agent {agent!r}, which is not among possible_agents."
                + suggest(str(agent), map(str, self.layout.agents))
            )
        return given.items()

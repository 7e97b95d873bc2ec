"""The bottom of a stack: whatever produces steps in array form."""

import abc
import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from marl_wrappers.core.adapter import Adapter
from marl_wrappers.core.errors import BackendError
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.reading import read_all, read_one, reader_for
from marl_wrappers.core.seeding import SeedStream
from marl_wrappers.core.spaces import blank, spec_of
from marl_wrappers.core.step import Step
from marl_wrappers.core.types import Agent, Nest

Actions = list[Nest]
"""Checked actions: an entry for each block of the step that they answer."""


class Source(abc.ABC):
    """One or many environments, each of which starts its next episode on the step after LAST.

    Lists that a source takes or gives have an entry for each environment, even if there is one.
    """

    def __init__(self, layout: Layout, check_masks: bool, name: str) -> None:
        self.layout, self.check_masks, self.name = layout, check_masks, name
        self.closed = False
        self.masked = False
        """Whether a single environment's backend has ever given a mask."""
        # All stacks over this source share these. See `Stack`.
        self.latest: Step | None = None
        self.driver: tuple[object, ...] | None = None
        self.in_flight = False
        self.loaded: dict[str, np.ndarray] = {}
        self.options: dict[str, Any] | None = None
        self._sent: Actions | None = None

    @abc.abstractmethod
    def seed(self, seeds: Sequence[int]) -> None:
        """Seeds each environment's next episode, and through it all later ones."""

    @abc.abstractmethod
    def reset(self, options: dict[str, Any] | None) -> Step:
        """Starts an episode everywhere."""

    @abc.abstractmethod
    def step(self, actions: Actions | None) -> Step:
        """Advances every environment. `actions` is None if nobody acts."""

    def send(self, actions: Actions | None) -> None:
        """Begins a step that `recv` completes."""
        self._sent = actions

    def recv(self) -> Step:
        return self.step(self._sent)

    @abc.abstractmethod
    def cut(self, rows: Sequence[int]) -> None:
        """Truncates the current episode of these environments after their next move."""

    @abc.abstractmethod
    def ask(self, question: str) -> list[Any]:
        """Each environment's "agents", "infos", "render" or "environment"."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def statistics(self) -> dict[str, np.ndarray]:
        """The merged running statistics of wrappers within the source."""
        return {}

    def load_statistics(self, state: Mapping[str, np.ndarray]) -> None:  # noqa: B027
        """Loads entries that are known to fit."""

    def set_frozen(self, frozen: bool) -> None:  # noqa: B027
        """Stops or resumes the updating of statistics."""


def _detached(value: Any) -> Any:
    """Copies arrays and the plain containers around them, and keeps any other object."""
    if type(value) is dict:
        return {key: _detached(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_detached, value))
    return value.copy() if isinstance(value, np.ndarray) else value


A = TypeVar("A", bound=Adapter)


class Episode(Generic[A]):
    """Follows one backend through its episodes. The subclasses know who is in play."""

    def __init__(self, adapter: A, layout: Layout) -> None:
        self.adapter, self.layout = adapter, layout
        self.seeds = SeedStream(adapter._continues_random_stream)
        self.options: dict[str, Any] | None = None
        self.over, self.last_move, self.someone_left = True, False, False
        self.moves = 0
        self._warned: set[str] = set()

    def agents(self) -> list[Agent]:
        raise NotImplementedError

    def infos(self) -> dict[Agent, dict[str, Any]]:
        # Backends reuse their dicts and what is in them.
        return {
            agent: _detached(dict(info))
            for agent, info in self.adapter.infos().items()
            if isinstance(info, Mapping)
        }

    def render(self) -> Any:
        picture = self.adapter.render()
        return picture.copy() if isinstance(picture, np.ndarray) else picture

    def environment(self) -> Any:
        return self.adapter.environment

    def state(self, fallback: Nest) -> Any:
        try:
            return self.adapter.state()
        except Exception as error:
            if not self.someone_left:
                raise
            self.warn_once(
                "state",
                f"The environment's state() raised {error!r} after an agent had finished. "
                "The global state is all zeros on such steps.",
            )
            return fallback

    def _begin(self) -> tuple[int | None, dict[str, Any] | None]:
        self.over = self.last_move = self.someone_left = False
        self.moves = 0
        return self.seeds.next(), self.options and copy.copy(self.options)

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=2)

    def _drop_reward(self, agent: Agent, reward: Any) -> None:
        self.warn_once(
            "reward",
            f"The environment paid {reward} to {agent!r}, which is not in play. Such rewards are "
            "dropped; pay an agent no later than on the step on which it finishes.",
        )

    def _no_final_observation(self, agent: Agent) -> Nest:
        self.warn_once(
            "final observation",
            f"Agent {agent!r} finished without a final observation, so zeros stand in, which is "
            "wrong for bootstrapping. Observe each agent on the step on which it finishes.",
        )
        return self.layout.group_of(agent).blank_observation

    def _unknown(self, agent: Agent) -> BackendError:
        return BackendError(
            f"The environment named the agent {agent!r}, which is not among its possible agents. "
            "Add it to the environment's `possible_agents`, or pass `possible_agents=`."
        )

    def _over_at_once(self) -> BackendError:
        return BackendError(
            "The game is over before any move: no agent can act after reset. "
            "Check the game's parameters."
        )


E = TypeVar("E", bound=Episode[Any])


class AdapterSource(Source, Generic[E]):
    """Steps any number of adapters and gathers their reports with one NumPy call per field."""

    def __init__(self, episodes: list[E], layout: Layout, check_masks: bool, name: str) -> None:
        super().__init__(layout, check_masks, name)
        self.episodes = episodes
        self.observation_buffers: Mapping[str, Nest] = {}
        """By group, where to gather observations instead of in fresh arrays."""
        self.first_row = 0
        """What messages call the first environment, when these are part of a larger vector."""
        if layout.state_space is not None:
            state_spec = spec_of(layout.state_space)
            self._state_reader, self._no_state = reader_for(state_spec), blank(state_spec)

    def seed(self, seeds: Sequence[int]) -> None:
        for episode, seed in zip(self.episodes, seeds, strict=True):
            episode.seeds.restart(seed)

    def reset(self, options: dict[str, Any] | None) -> Step:
        for episode in self.episodes:
            episode.options, episode.over = options, True
        return self.step(None)

    def cut(self, rows: Sequence[int]) -> None:
        for row in rows:
            self.episodes[row].last_move = True

    def abandon(self, rows: Sequence[int]) -> None:
        """Makes the next step start a new episode in these environments."""
        for row in rows:
            self.episodes[row].over = True

    def ask(self, question: str) -> list[Any]:
        return [getattr(episode, question)() for episode in self.episodes]

    def close(self) -> None:
        for episode in self.episodes:
            episode.adapter.close()

    def _advance_all(self, actions: Sequence[Any]) -> list[Any]:
        reports = []
        try:
            for episode, action in zip(self.episodes, actions):
                reports.append(episode.advance(action))  # type: ignore[attr-defined]
        except Exception as error:
            if self.layout.num_envs is not None:
                error.add_note(f"Raised in row {self.first_row + len(reports)} of the vector.")
            raise
        return reports

    def _in_row(self, row: int) -> str:
        return "" if self.layout.num_envs is None else f" in row {self.first_row + row}"

    def _state(self) -> Nest:
        states = [episode.state(self._no_state) for episode in self.episodes]
        if self.layout.num_envs is None:
            return read_one(self._state_reader, states[0], "The global state")
        return read_all(
            self._state_reader,
            states,
            self.layout.batch_shape,
            lambda row: f"The global state{self._in_row(row)}",
        )

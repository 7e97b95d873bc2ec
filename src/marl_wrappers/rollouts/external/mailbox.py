"""Carries a simulator's calls from its threads to the worker, and keeps its open episodes."""

import collections
import contextlib
import dataclasses
import heapq
import itertools
import queue
import threading
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.nests import Nest, map_leaves
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.types import Agent

_REMEMBERED_IDS = 1000


class View(NamedTuple):
    """What one agent sees."""

    observation: Nest
    legal_actions: Nest


class Sighting(NamedTuple):
    """One agent's part of a call.

    Attributes:
        reward: What it has been paid since its previous one.
        step: The number of the step whose outcome this shows, or -1 if the agent has just entered.
    """

    view: View
    reward: float
    terminated: bool
    step: int


Replies = queue.SimpleQueue[dict[Agent, Any] | Exception]
"""Only its first message is read, so it may be answered twice."""


@dataclasses.dataclass
class _Step:
    """One call with actions. It gets its number when the first of its outcomes is known."""

    number: int | None = None


@dataclasses.dataclass
class OpenEpisode:
    """An episode of the simulator, as its threads see it.

    Attributes:
        env_index: No other open episode has it.
        rewards: What each agent has been paid since its latest call.
        waiting: For each agent that has acted, its latest step and what it saw there.
        latest_actors: The agents of the latest step. Others that have acted wait, or have left.
    """

    number: int
    training: bool
    env_index: int
    steps: int = 0
    rewards: dict[Agent, float] = dataclasses.field(default_factory=dict)
    waiting: dict[Agent, tuple[_Step, View]] = dataclasses.field(default_factory=dict)
    latest_actors: Collection[Agent] = ()

    def latest_views(self) -> dict[Agent, View]:
        return {agent: view for agent, (_, view) in self.waiting.items()}


class Call(NamedTuple):
    """One call of the simulator, which waits for a message in `replies`.

    Attributes:
        t: The episode's steps before this call.
        actions: Those that the simulator has logged. None asks the policies.
        new_steps: How many steps have their first outcome in this call.
    """

    episode: OpenEpisode
    t: int
    sightings: dict[Agent, Sighting]
    actions: dict[Agent, Any] | None
    new_steps: int
    ending: bool
    replies: Replies

    @property
    def starts_episode(self) -> bool:
        return self.t == 0


Message = Call | BaseException | None
"""The last message is what `run` raised, or None if it returned."""


class Mailbox:
    """Safe to use from many threads. A caller waits, so calls cannot pile up between batches."""

    def __init__(self, layout: Layout, max_open: int) -> None:
        self.layout = layout
        self.max_open = max_open
        self.messages: collections.deque[Message] = collections.deque()
        """Each stays here until the worker has recorded it, so that no interrupt can lose one."""
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.thread: threading.Thread | None = None
        self.closed = False
        self._lock = threading.Lock()
        self._open: dict[Hashable, OpenEpisode] = {}
        self._recent: collections.deque[Hashable] = collections.deque(maxlen=_REMEMBERED_IDS)
        self._free_indices: list[int] = []
        self._replies: set[Replies] = set()
        self._episode_numbers = itertools.count()
        self._step_numbers = itertools.count()

    def send(self, message: Message) -> None:
        self.messages.append(message)
        self._bell.put(None)

    def wait_for_message(self, seconds: float) -> bool:
        """For the worker's thread. It tells whether there is one."""
        while not self._bell.empty():
            self._bell.get()
        if not self.messages:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=seconds)
        return bool(self.messages)

    def start(self, episode_id: Hashable, training: bool) -> None:
        with self._lock:
            self._check_served()
            if episode_id in self._open or episode_id in self._recent:
                state = "is open already" if episode_id in self._open else "has ended"
                raise ValueError(
                    f"The episode {episode_id!r} {state}. Give each episode a new id, or leave "
                    "the id out and use the one that start_episode() returns."
                )
            if len(self._open) >= self.max_open:
                raise RuntimeError(
                    f"Too many episodes are open: the limit is {self.max_open}. Call "
                    "end_episode() on those that are over, or raise max_open_episodes."
                )
            index = heapq.heappop(self._free_indices) if self._free_indices else len(self._open)
            self._open[episode_id] = OpenEpisode(next(self._episode_numbers), training, index)

    def pay(self, episode_id: Hashable, rewards: Mapping[Agent, float]) -> None:
        with self._lock:
            owed = self._episode(episode_id).rewards
            for agent, reward in rewards.items():
                owed[agent] = owed.get(agent, 0.0) + reward

    def act(
        self, episode_id: Hashable, views: dict[Agent, View], actions: dict[Agent, Any] | None
    ) -> dict[Agent, Any]:
        with self._lock:
            episode = self._episode(episode_id)
            step = _Step()
            if not views:
                return {}
            reply = self._post(episode, views, actions, ending=False)
            episode.waiting.update((agent, (step, view)) for agent, view in views.items())
            episode.latest_actors = list(views)
            episode.steps += 1
        return self._wait(reply)

    def end(self, episode_id: Hashable, views: dict[Agent, View], truncated: set[Agent]) -> None:
        with self._lock:
            episode = self._episode(episode_id)
            unseen = [each for each in episode.latest_actors if each not in views]
            if episode.training and (lacking := [each for each in unseen if each in truncated]):
                raise BackendError(
                    f"The agents {lacking} acted in the last step and are truncated, but have no "
                    "final observation, so a learner has nothing to bootstrap from. Give "
                    "end_episode() their observations. If they have terminated, give truncated as "
                    "a dict by agent, with False for them."
                )
            del self._open[episode_id]
            self._recent.append(episode_id)
            heapq.heappush(self._free_indices, episode.env_index)
            final = {agent: views.get(agent, old) for agent, old in episode.latest_views().items()}
            for agent in episode.rewards:  # one that never acted has no row, but has a return
                group = self.layout.group_of(agent)
                final.setdefault(agent, View(group.blank_observation, group.mask_reader.nothing))
            reply = self._post(episode, final, {}, ending=True, terminated=final.keys() - truncated)
        self._wait(reply)

    def truncate_open_episodes(self) -> None:
        with self._lock:
            latest = {name: episode.latest_views() for name, episode in self._open.items()}
        for episode_id, views in latest.items():
            self.end(episode_id, views, truncated=set(self.layout.agents))

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.send(_closed())
            for reply in self._replies:
                reply.put(_closed())

    def _post(
        self,
        episode: OpenEpisode,
        views: dict[Agent, View],
        actions: dict[Agent, Any] | None,
        ending: bool,
        terminated: Collection[Agent] = (),
    ) -> Replies:
        sightings = {}
        new_steps = 0
        for agent, view in views.items():
            step = _Step(-1)
            if agent in episode.waiting:
                step, _ = episode.waiting.pop(agent)
            if step.number is None:
                step.number = next(self._step_numbers)
                new_steps += 1
            legal = view.legal_actions
            if agent in terminated:
                legal = map_leaves(np.zeros_like, legal)
            sightings[agent] = Sighting(
                view=View(view.observation, legal),
                reward=episode.rewards.pop(agent, 0.0),
                terminated=agent in terminated,
                step=step.number,
            )
        call = Call(episode, episode.steps, sightings, actions, new_steps, ending, Replies())
        self._replies.add(call.replies)
        self.send(call)
        return call.replies

    def _wait(self, reply: Replies) -> dict[Agent, Any]:
        answer = reply.get()
        with self._lock:
            self._replies.discard(reply)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _episode(self, episode_id: Hashable) -> OpenEpisode:
        self._check_served()
        if episode_id not in self._open:
            state = "has ended" if episode_id in self._recent else "is unknown"
            raise ValueError(
                f"The episode {episode_id!r} {state}. Use the id of an open episode, from "
                "start_episode()."
            )
        return self._open[episode_id]

    def _check_served(self) -> None:
        if self.closed:
            raise _closed()
        if self.thread is None:
            raise RuntimeError(
                "Nothing answers this simulator yet. Give its factory to a RolloutWorker, whose "
                "sample() starts run()."
            )


def _closed() -> RuntimeError:
    return RuntimeError("This simulator has been closed, so its run() should end.")

"""`with_state="observations"`: the global state is all agents' observations, end to end."""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_wrappers.core.adapter import Adapter, JointStep, ParallelAdapter, SequentialAdapter, Turn
from marl_wrappers.core.batched_adapter import (
    BatchedAdapter,
    BatchedParallelAdapter,
    BatchedSequentialAdapter,
)
from marl_wrappers.core.errors import BackendError
from marl_wrappers.core.kernels import any_in_row
from marl_wrappers.core.nests import take
from marl_wrappers.core.reading import cast, read_one, reader_for
from marl_wrappers.core.spaces import Space, batched_spec, box, spec_of, supported_space
from marl_wrappers.core.types import Agent, EnvType, Nest, Options, Raw, Shape
from marl_wrappers.stepping.batched.following import BatchedFollower, ReportType
from marl_wrappers.stepping.batched.reports import Outcome
from marl_wrappers.stepping.episode import AdapterType
from marl_wrappers.stepping.forwarding import ForwardingAdapter, flagged, staying
from marl_wrappers.wrappers.flattening import Flattener
from marl_wrappers.wrappers.layers import UnfitValueError

_FLOAT32 = np.dtype(np.float32)


class _Part:
    """One agent's columns of the state."""

    def __init__(self, agent: Agent, declared: Space, start: int) -> None:
        space = supported_space(declared, f"The observation space of agent {agent!r}")
        self._description = f"The observation of agent {agent!r}"
        self._spec = spec_of(space)
        self._flatten = Flattener(space)
        self.space = self._flatten.space
        self.columns = slice(start, start + self.space.shape[0])
        self.allocate(())

    def allocate(self, rows: Shape) -> None:
        self._reader = reader_for(batched_spec(self._spec, rows))

    def read(self, observation: Raw) -> Nest:
        return read_one(self._reader, observation, self._description)

    def flattened(self, observation: Nest, leading: Shape) -> np.ndarray:
        try:
            flat = self._flatten(observation, leading)
        except UnfitValueError as error:
            raise BackendError(f"{self._description} cannot go into the state: {error}") from None
        return cast(flat, _FLOAT32)


class _ObservedState(Adapter):
    def _lay_out(self, keep_all_agents: bool) -> None:
        """With `keep_all_agents`, one who leaves before the end shows padding at once."""
        self._keep_all_agents = keep_all_agents
        self._parts: dict[Agent, _Part] = {}
        width = 0
        for agent, space in self.observation_spaces.items():
            self._parts[agent] = _Part(agent, space, width)
            width = self._parts[agent].columns.stop
        self._state = np.zeros(width, np.float32)

    def state_space(self) -> Space:
        low = np.concatenate([part.space.low for part in self._parts.values()])
        high = np.concatenate([part.space.high for part in self._parts.values()])
        with np.errstate(over="ignore"):  # a bound beyond float32 becomes infinite
            return box(np.minimum(low, 0), np.maximum(high, 0), low.shape, np.float32)

    def state(self) -> Any:
        return self._state


class _SingleState(_ObservedState, ForwardingAdapter[AdapterType]):
    def __init__(self, inner: AdapterType, keep_all_agents: bool) -> None:
        super().__init__(inner)
        self._lay_out(keep_all_agents)
        self._playing: set[Agent] = set()

    def _show(self, observations: Mapping[Agent, Raw]) -> None:
        """An agent in play that is not observed is waiting, and keeps its latest observation."""
        for agent, part in self._parts.items():
            if observations.get(agent) is not None:
                self._state[part.columns] = part.flattened(part.read(observations[agent]), ())
            elif agent not in self._playing:
                self._state[part.columns] = 0


class _ParallelState(_SingleState[ParallelAdapter], ParallelAdapter):
    def reset(self, seed: int | None, options: Options) -> JointStep:
        step = JointStep(*self.inner.reset(seed, options))
        self._state[:] = 0
        self._playing = set()
        self._ever_observed = set(step.observations)
        return self._follow(step)

    def step(self, actions: dict[Agent, Any]) -> JointStep:
        return self._follow(JointStep(*self.inner.step(actions)))

    def _follow(self, step: JointStep) -> JointStep:
        before = self._playing
        self._playing = staying(step)
        if self._keep_all_agents:
            present = self._playing or before
        else:
            finished = flagged(step.terminations) | flagged(step.truncations)
            present = before | self._playing | (finished - self._ever_observed)
        self._ever_observed.update(step.observations)
        self._show({agent: step.observations.get(agent) for agent in present})
        return step


class _SequentialState(_SingleState[SequentialAdapter], SequentialAdapter):
    def reset(self, seed: int | None, options: Options) -> Turn:
        turn = Turn(*self.inner.reset(seed, options))
        self._state[:] = 0
        self._playing = set(self._parts if turn.entries is None else ())
        return self._follow(turn)

    def step(self, action: Any) -> Turn:
        return self._follow(Turn(*self.inner.step(action)))

    def observe(self, agent: Agent) -> tuple[Any, Any]:
        return self.inner.observe(agent)

    def interrupt(self) -> Turn:
        return self.inner.interrupt()

    def _follow(self, turn: Turn) -> Turn:
        finals = {leaving.agent: leaving.observation for leaving in turn.exits or ()}
        self._playing.difference_update(finals)
        self._playing.update(turn.entries or (), () if turn.agent is None else [turn.agent])
        self._show(finals)
        for agent, part in self._parts.items():
            if agent in self._playing:  # one at a time, since all may come in the same array
                observation = part.read(self.inner.observe(agent)[0])
                self._state[part.columns] = part.flattened(observation, ())
        return turn


class _BatchedState(_ObservedState, BatchedFollower):
    def __init__(self, inner: BatchedAdapter, keep_all_agents: bool) -> None:
        super().__init__(inner)
        self._lay_out(keep_all_agents)
        self._agents = list(self._parts)

    def allocate(self, num_envs: int) -> None:
        super().allocate(num_envs)
        self._state = np.zeros((num_envs, self._state.shape[-1]), np.float32)
        self._has_played = np.zeros_like(self._playing)
        for part in self._parts.values():
            part.allocate((num_envs,))

    def _amend(self, report: ReportType, outcome: Outcome) -> ReportType:
        changed = self._moved | self._started
        self._has_played[self._started] = False
        if self._keep_all_agents:
            present = np.where(any_in_row(outcome.staying)[:, None], outcome.staying, self._playing)
        else:
            # A life of just this step shows by its reward.
            brief = (outcome.terminated | outcome.truncated) & (outcome.rewards != 0)
            present = self._playing | outcome.staying | (brief & ~self._has_played)
        self._has_played |= present
        self._state[changed] = 0
        for number, part in enumerate(self._parts.values()):
            (rows,) = (changed & present[:, number]).nonzero()
            if len(rows):
                observations = take(part.read(self._observations(report, number)), rows)
                self._state[rows, part.columns] = part.flattened(observations, rows.shape)
        return report

    @abc.abstractmethod
    def _observations(self, report: Any, number: int) -> Raw:
        """What the agent of this number sees in every row."""


class _BatchedParallelState(_BatchedState, BatchedParallelAdapter):
    def _observations(self, report: Any, number: int) -> Raw:
        return report.observations.get(self._agents[number])


class _BatchedSequentialState(_BatchedState, BatchedSequentialAdapter):
    def observe(self, agents: np.ndarray) -> tuple[Any, Any]:
        return self.inner.observe(agents)  # type: ignore[no-any-return]

    def _observations(self, report: Any, number: int) -> Raw:
        return self.observe(np.full(len(self._state), number))[0]


ADAPTERS = {
    (EnvType.PARALLEL, False): _ParallelState,
    (EnvType.SEQUENTIAL, False): _SequentialState,
    (EnvType.PARALLEL, True): _BatchedParallelState,
    (EnvType.SEQUENTIAL, True): _BatchedSequentialState,
}
"""By form, and by whether the backend is batched."""

"""What every probe does: it drives one backend, and notes what that says in a `RawStep`."""

import abc
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from marl_wrappers.adapters.inspection import declarations_of
from marl_wrappers.arrays.nests import Nest
from marl_wrappers.arrays.spaces import Space, supported_space
from marl_wrappers.core.types import Agent
from marl_wrappers.stepping.books import detached
from marl_wrappers.stepping.building import AnyBooks
from marl_wrappers.testing.steps import JointAction, Place, RawStep


def supported_spaces(spaces: Mapping[Agent, Any]) -> dict[Agent, Space]:
    return {
        agent: supported_space(space, f"The observation space of agent {agent!r}")
        for agent, space in spaces.items()
    }


class Probe(abc.ABC):
    """The backend beneath one of our environments, which must not be stepped itself any more.

    It keeps the backend's own form and agents, and heeds the options that repair a backend.

    Attributes:
        spaces: The observation spaces as they are declared, with any masks.
        constant_sum: What the returns are declared to add up to, or None.
        deterministic: Whether the backend declares that it has no chance.
        takes_seed: False if its convention is to be seeded when it is made.
    """

    used_directly: ClassVar[bool] = False
    """False for an adapter, which only this library calls: it may reuse arrays, for example."""
    can_truncate: ClassVar[bool] = True
    declares_dtypes: ClassVar[bool] = True
    observes_terminated: ClassVar[bool] = True
    """Whether its convention gives a final observation that nobody bootstraps from."""

    def __init__(self, books: AnyBooks) -> None:
        self.adapter: Any = books.adapter
        self.layout = dataclasses.replace(books.layout, env_type=self.adapter.env_type)
        self.options = books.options
        self.takes_seed = True
        self.backend = self.adapter.environment
        self.spaces = supported_spaces(self.adapter.observation_spaces)
        self.constant_sum, self.deterministic = declarations_of(self.adapter)
        self._mask_function = books.options.mask_function()

    def reset(self, place: Place) -> RawStep:
        step = RawStep(self, place)
        self._reset(step, place.seed)
        self.heed_options(step)
        return step

    def step(self, previous: RawStep, place: Place, actions: JointAction) -> RawStep:
        step = previous.following(place)
        self._step(step, actions)
        self.heed_options(step)
        return step

    def heed_options(self, step: RawStep) -> None:
        if (
            step.backend_steps
            and step.backend_steps == self.options.backend_time_limit
            and step.is_last
        ):
            step.truncated |= step.terminated
            step.terminated = set()
        for agent in [*step.movers, *step.truncated] if self._mask_function else ():
            if agent in self.spaces and agent in step.observations and agent not in step.terminated:
                step.see(agent, step.observations[agent], self._mask(agent, None))

    def observe(self, agent: Agent) -> tuple[Any, Any]:
        """The observation and the mask of any agent in play, in a turn-based game."""
        observation, mask = self._observe(agent)
        return observation, self._mask(agent, mask)

    def state(self) -> Any:
        return self.adapter.state()

    def action_space(self, agent: Agent) -> Space:
        return self.layout.group_of(agent).action_space

    def legal_actions(self, agent: Agent, mask: object) -> Nest:
        """Reads a raw mask, or raises one of `CONVERSION_ERRORS`."""
        return self.layout.group_of(agent).mask_reader.one(mask)

    def native(self, agent: Agent, action: Nest) -> Any:
        """An action in the form in which this library passes it to a backend."""
        return self.layout.group_of(agent).checker.one(action, None)

    def state_space(self) -> Space | None:
        return self.adapter.state_space()  # type: ignore[no-any-return]

    def _observe(self, agent: Agent) -> tuple[Any, Any]:
        return copy.deepcopy(self.adapter.observe(agent))  # type: ignore[no-any-return]

    def _mask(self, agent: Agent, own: object) -> Any:
        return detached(self._mask_function(self.backend, agent)) if self._mask_function else own

    @abc.abstractmethod
    def _reset(self, step: RawStep, seed: int) -> None: ...

    @abc.abstractmethod
    def _step(self, step: RawStep, actions: JointAction) -> None: ...

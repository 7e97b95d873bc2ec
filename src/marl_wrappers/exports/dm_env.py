"""`to_dm_env`."""

from collections.abc import Callable
from typing import Any

import dm_env
import numpy as np
from dm_env import StepType

from marl_wrappers.core.environment import AgentSpec, make_environment_spec
from marl_wrappers.core.types import Agent, TimeStep
from marl_wrappers.exports.agent_view import AgentView
from marl_wrappers.exports.base import Exportable, environment_for, needs_reset_if_interrupted
from marl_wrappers.exports.driver import Driver
from marl_wrappers.loops.executor import AnyExecutor


def to_dm_env(
    env: Exportable,
    agent: Agent | None = None,
    opponents: AnyExecutor | None = None,
    *,
    replace_masked: bool = False,
    **options: Any,
) -> "_Everyone | _OneAgent":
    """Returns a `dm_env.Environment` that follows the rules of dm_env strictly.

    Its FIRST timestep has None for the reward and the discount, and its specs describe exactly what
    a timestep holds. Observations are `OLT`s, and `reset` takes a seed and options. Its attribute
    `environment` is the `Environment` beneath.

    Without `agent`, you play all agents. A parallel environment then uses dicts by agent. A
    sequential one goes turn by turn, and `current_agent` says whose turn it is. Its agents must
    have equal specs.

    Args:
        env: A single environment, or its id or factory.
        agent: Shows only this agent's side, as `to_gymnasium` does.
        opponents: With `agent`, the executor that plays the others, as in `to_gymnasium`.
        replace_masked: As in `to_gymnasium`.
        **options: The options of `make`, if `env` is an id or a factory.
    """
    with environment_for(env, "to_dm_env", options) as ours:
        driver = Driver(ours, "to_dm_env", replace_masked)
        if agent is None and opponents is None:
            return _Everyone(driver)
        return _OneAgent(driver, AgentView(driver, agent, opponents))


class _Strict(dm_env.Environment):  # type: ignore[misc]
    """Has one agent's specs, or with None those of all, by agent."""

    def __init__(self, driver: Driver, agent: Agent | None) -> None:
        self._driver = driver
        self.environment = driver.env
        self._agent = agent
        self._specs = make_environment_spec(driver.env).agents
        self._options: dict[str, Any] | None = None

    def _spec(self, field: Callable[[AgentSpec], Any]) -> Any:
        if self._agent is None:
            return {agent: field(specs) for agent, specs in self._specs.items()}
        return field(self._specs[self._agent])

    def observation_spec(self) -> Any:
        return self._spec(lambda specs: specs.observations)

    def action_spec(self) -> Any:
        return self._spec(lambda specs: specs.actions)

    def reward_spec(self) -> Any:
        return self._spec(lambda specs: specs.rewards)

    def discount_spec(self) -> Any:
        return self._spec(lambda specs: specs.discounts)

    def close(self) -> None:
        self.environment.close()


class _Everyone(_Strict):
    def __init__(self, driver: Driver) -> None:
        layout = driver.layout
        if layout.sequential and layout.unequal_spaces():
            raise ValueError(
                f"One spec cannot describe every turn, since the groups {list(layout.groups)} have "
                "unequal spaces. Choose agent=, or apply PadObservations and PadActions."
            )
        super().__init__(driver, layout.agents[0] if layout.sequential else None)

    @property
    def current_agent(self) -> Agent:
        return self.environment.current_agent

    @needs_reset_if_interrupted
    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> TimeStep:
        self._options = options
        return dm_env.restart(self._driver.reset(seed, options).observation)  # type: ignore[no-any-return]

    @needs_reset_if_interrupted
    def step(self, action: object) -> TimeStep:
        if not self._driver.running:
            return self.reset(options=self._options)
        return self._driver.step(action)


class _OneAgent(_Strict):
    def __init__(self, driver: Driver, view: AgentView) -> None:
        super().__init__(driver, view.agent)
        self._view = view

    @needs_reset_if_interrupted
    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> TimeStep:
        self._options = options
        return dm_env.restart(self._view.reset(seed, options))  # type: ignore[no-any-return]

    @needs_reset_if_interrupted
    def step(self, action: object) -> TimeStep:
        if not self._view.running:
            return self.reset(options=self._options)
        seen, reward, discount = self._view.step(action)
        step_type = StepType.LAST if seen.terminal else StepType.MID
        return TimeStep(step_type, np.float32(reward), np.float32(discount), seen)

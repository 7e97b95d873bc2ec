"""The names that code written for Mava 0.1 imports. Behind them, our contract holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marl_wrappers.core.array_env import Layer
from marl_wrappers.core.environment import Environment, add_layer
from marl_wrappers.core.environment_spec import AgentSpec, make_environment_spec
from marl_wrappers.core.nests import select
from marl_wrappers.core.step import FIRST, ArrayStep
from marl_wrappers.core.types import Agent
from marl_wrappers.factory import WrapperEntry, wrap
from marl_wrappers.wrappers.base import Wrapper, top_layer
from marl_wrappers.wrappers.standardize import StandardizeObservation, StandardizeReward

__all__ = [
    "MAEnvironmentSpec",
    "OpenSpielSequentialWrapper",
    "PettingZooAECEnvWrapper",
    "PettingZooParallelEnvWrapper",
    "StandardizeObservationParallel",
    "StandardizeObservationSequential",
    "StandardizeRewardParallel",
    "StandardizeRewardSequential",
]


class _BackendWrapper(Wrapper):
    _form: str

    def __init__(
        self,
        environment: Any,
        env_preprocess_wrappers: Sequence[WrapperEntry] | None = None,
        **options: Any,
    ) -> None:
        entries = env_preprocess_wrappers
        env = wrap(environment, env_type=self._form, env_preprocess_wrappers=entries, **options)
        super().__init__(env)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r})"


class PettingZooParallelEnvWrapper(_BackendWrapper):
    """`wrap` for a PettingZoo parallel environment."""

    _form = "parallel"


class PettingZooAECEnvWrapper(_BackendWrapper):
    """`wrap` for a PettingZoo AEC environment."""

    _form = "sequential"


class OpenSpielSequentialWrapper(_BackendWrapper):
    """`wrap` for a turn-based OpenSpiel game or `rl_environment.Environment`."""

    _form = "sequential"


class StandardizeObservationParallel(StandardizeObservation):
    """`StandardizeObservation(env, over="features")`."""

    def __init__(self, env: Environment) -> None:
        super().__init__(env, over="features")


class StandardizeObservationSequential(StandardizeObservationParallel):
    """`StandardizeObservation(env, over="features")`."""


class _ClipOnEntry(Layer):
    def __init__(self, inner: Layer, low: np.float32, high: np.float32) -> None:
        super().__init__(inner)
        self._bounds = (low, high)

    def on_step(self, step: ArrayStep) -> ArrayStep:
        for block in step.blocks:
            if block.first is not None:
                entered = select(~np.asarray(step.has_type(FIRST)), block.first, False)
                block.reward = np.where(
                    entered, np.clip(block.reward, *self._bounds), block.reward
                )[()]
        return step


class StandardizeRewardParallel(StandardizeReward):
    """`StandardizeReward` whose bounds also hold on an agent's first timestep after FIRST."""

    def __init__(
        self,
        env: Environment,
        lower_bound: float = -10,
        upper_bound: float = 10,
        gamma: float = 0.99,
        per_agent: bool = False,
    ) -> None:
        super().__init__(env, lower_bound, upper_bound, gamma, per_agent)
        add_layer(self, _ClipOnEntry(top_layer(self), self._low, self._high))


class StandardizeRewardSequential(StandardizeRewardParallel):
    """`StandardizeReward` whose bounds also hold on an agent's first timestep after FIRST."""


class MAEnvironmentSpec:
    """`make_environment_spec` under Mava's names. An agent type is a group."""

    def __init__(self, environment: Environment) -> None:
        self._spec = make_environment_spec(environment)

    def get_agent_specs(self) -> dict[Agent, AgentSpec]:
        """The specs by agent."""
        return dict(self._spec.agents)

    def get_agent_type_specs(self) -> dict[str, AgentSpec]:
        """The specs by group."""
        return dict(self._spec.groups)

    def get_extra_specs(self) -> dict[str, Any]:
        """The specs of `extras`."""
        return dict(self._spec.extras)

    def get_agent_ids(self) -> list[Agent]:
        """The possible agents."""
        return list(self._spec.agents)

    def get_agent_types(self) -> list[str]:
        """The groups' names."""
        return list(self._spec.groups)

    def get_agents_by_type(self) -> dict[str, list[Agent]]:
        """The agents of each group."""
        return {name: list(agents) for name, agents in self._spec.members.items()}

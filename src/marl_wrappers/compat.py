"""The names that code written for Mava 0.1 imports. Behind them, our contract holds."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marl_wrappers.arrays.nests import select
from marl_wrappers.core.array_env import Layer
from marl_wrappers.core.environment import (
    AgentSpec,
    Environment,
    EnvironmentSpec,
    add_layer,
    make_environment_spec,
    stack_of,
)
from marl_wrappers.core.step import FIRST, Actions, ArrayStep
from marl_wrappers.core.timesteps import TimestepFormat, format_for
from marl_wrappers.core.types import Agent, EnvTypeName, TimeStep
from marl_wrappers.factory import WrapperEntry, wrap
from marl_wrappers.wrappers.base import Wrapper, top_layer, wrappers_of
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
    _form: EnvTypeName

    def __init__(
        self,
        environment: object,
        env_preprocess_wrappers: Sequence[WrapperEntry] | None = None,
        **options: Any,
    ) -> None:
        if env_preprocess_wrappers is True:  # type: ignore[comparison-overlap]
            raise TypeError("The second argument is the wrappers. Write return_state_info=True.")
        if options.pop("return_state_info", False):
            options["with_state"] = options.get("with_state") or True
        entries = env_preprocess_wrappers
        env = wrap(environment, env_type=self._form, env_preprocess_wrappers=entries, **options)
        super().__init__(env)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r})"


class PettingZooParallelEnvWrapper(_BackendWrapper):
    """Mava's name for `wrap` with a PettingZoo parallel environment.

    The option `return_state_info` means the same as `with_state`.
    """

    _form = "parallel"


class PettingZooAECEnvWrapper(_BackendWrapper):
    """Mava's name for `wrap` with a PettingZoo AEC environment."""

    _form = "sequential"


class OpenSpielSequentialWrapper(_BackendWrapper):
    """Mava's name for `wrap` with a turn-based OpenSpiel game or `rl_environment.Environment`.

    `step` also takes its action in a list, as in `step([4])`.
    """

    _form = "sequential"

    def __init__(
        self,
        environment: object,
        env_preprocess_wrappers: Sequence[WrapperEntry] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(environment, env_preprocess_wrappers, **options)
        _take_listed_actions(self)


class _ListedAction(TimestepFormat):
    """Takes `[4]` for 4. An override of `step` could do so too, but no wrapper would call it."""

    def __init__(self, env: Environment) -> None:
        super().__init__(stack_of(env).layout)
        self._plain = format_for(self._layout)

    def actions(self, action: object, answered: ArrayStep) -> Actions | None:
        if isinstance(action, list | tuple) and len(action) == 1:
            (action,) = action
        return self._plain.actions(action, answered)

    def timestep(self, step: ArrayStep) -> TimeStep:
        return self._plain.timestep(step)


def _take_listed_actions(env: Environment) -> None:
    over_openspiel = any(isinstance(each, OpenSpielSequentialWrapper) for each in wrappers_of(env))
    scalar_actions = all(space.shape == () for space in env.action_spaces.values())
    if over_openspiel and scalar_actions and env.num_envs is None:
        env._timestep_format = _ListedAction(env)


def _check_mava_arguments(load_params: object, alpha: float | None, replacement: str) -> None:
    if load_params:
        raise TypeError(
            "load_params cannot be used, since our statistics are not Mava's. Save them with "
            "env.state_dict(), and load them with env.load_state_dict(state)."
        )
    if alpha is not None:
        raise TypeError(f"alpha cannot be used, so leave it out. {replacement}")


class StandardizeObservationParallel(StandardizeObservation):
    """Mava's name for `StandardizeObservation(env, over="features")`. It refuses `alpha`."""

    def __init__(
        self, env: Environment, load_params: object = None, alpha: float | None = None
    ) -> None:
        _check_mava_arguments(
            load_params,
            alpha,
            "Each observation is scaled by its own mean and deviation. For running statistics, "
            "use marl_wrappers.StandardizeObservation.",
        )
        super().__init__(env, over="features")
        _take_listed_actions(self)


class StandardizeObservationSequential(StandardizeObservationParallel):
    """Mava's name for `StandardizeObservation(env, over="features")`."""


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
    """Mava's name for `StandardizeReward`.

    It also clips the first reward of an agent that enters after the FIRST timestep.
    """

    def __init__(
        self,
        env: Environment,
        lower_bound: float = -10,
        upper_bound: float = 10,
        gamma: float = 0.99,
        per_agent: bool = False,
        *,
        load_params: object = None,
        alpha: float | None = None,
    ) -> None:
        _check_mava_arguments(
            load_params,
            alpha,
            "Rewards are divided by the deviation of the discounted return, with no alpha added "
            "to its variance. To limit them, use lower_bound and upper_bound.",
        )
        super().__init__(env, lower_bound, upper_bound, gamma, per_agent)
        add_layer(self, _ClipOnEntry(top_layer(self), self._low, self._high))
        _take_listed_actions(self)


class StandardizeRewardSequential(StandardizeRewardParallel):
    """Mava's name for `StandardizeReward`. It does the same as `StandardizeRewardParallel`."""


def _bundled(specs: Mapping[Agent, AgentSpec]) -> EnvironmentSpec:
    members: dict[str, list[Agent]] = {}
    for agent in specs:
        members.setdefault(re.sub(r"_\d+$", "", str(agent)), []).append(agent)
    groups = {name: specs[agents[0]] for name, agents in members.items()}
    return EnvironmentSpec(dict(specs), groups, members, extras={})


class MAEnvironmentSpec:
    """`make_environment_spec` under Mava's names. An agent type is a group.

    Args:
        environment: An `Environment`. It is not read if `specs` is given.
        specs: Your own specs by agent. An agent's type is then its name before a trailing `_N`.
        extra_specs: Your own specs of `extras`.
    """

    def __init__(
        self,
        environment: Environment,
        specs: Mapping[Agent, AgentSpec] | None = None,
        extra_specs: Mapping[str, Any] | None = None,
    ) -> None:
        self._spec = _bundled(specs) if specs else make_environment_spec(environment)
        if extra_specs is not None:
            self._spec = self._spec._replace(extras=dict(extra_specs))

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

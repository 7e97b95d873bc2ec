"""`to_gymnasium`."""

from typing import Any

import gymnasium
import numpy as np

from marl_wrappers.arrays.errors import whole_number
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.exports.agent_view import AgentView
from marl_wrappers.exports.base import Exportable, environment_for, needs_reset_if_interrupted
from marl_wrappers.exports.driver import Driver
from marl_wrappers.exports.farama import AgentFormat, InfoKeys, flat_masks, rendering
from marl_wrappers.loops.executor import AnyExecutor


def to_gymnasium(
    env: Exportable,
    agent: Agent | None = None,
    opponents: AnyExecutor | None = None,
    *,
    replace_masked: bool = False,
    info_keys: InfoKeys = None,
    **options: Any,
) -> "GymnasiumExport":
    """Returns a `gymnasium.Env` in which you play one agent of a single environment.

    The reward of a step is all that the agent earned until its next turn. The first step also
    includes what the agent earned before its first turn. The mask is in `info["action_mask"]`, and
    `action_masks()` returns it too. The attribute `environment` is the `Environment` beneath.

    Args:
        env: A single environment, parallel or sequential, or its id or factory.
        agent: The agent that you play. You may leave it out if there is only one.
        opponents: An executor that plays all other agents. By default they choose random legal
            actions. If the executor has a `seed` method, a reset with a seed calls it.
        replace_masked: Plays a random legal action in place of one that the mask forbids. By
            default such an action raises `IllegalActionError`.
        info_keys: The entries of the backend's `info` to pass on. By default all are passed on.
            This does not affect the mask.
        **options: The options of `make`, if `env` is an id or a factory.
    """
    with environment_for(env, "to_gymnasium", options) as ours:
        driver = Driver(ours, "to_gymnasium", replace_masked)
        return GymnasiumExport(driver, agent, opponents, info_keys)


class GymnasiumExport(gymnasium.Env[Any, Any]):
    """What `to_gymnasium` returns."""

    def __init__(
        self,
        driver: Driver,
        agent: Agent | None,
        opponents: AnyExecutor | None,
        info_keys: InfoKeys,
    ) -> None:
        self.environment = driver.env
        self._view = AgentView(driver, agent, opponents)
        self._format = AgentFormat(driver.layout, self._view.agent, info_keys)
        self.observation_space = self._format.observation_space
        self.action_space = self._format.action_space
        self.render_mode, self.metadata = rendering(self.environment)
        self._seen: OLT | None = None

    @needs_reset_if_interrupted
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts an episode and plays the opponents until the agent's first turn."""
        super().reset(seed=None if seed is None else whole_number("seed", seed, 0))
        return self._show(self._view.reset(seed, options))

    @needs_reset_if_interrupted
    def step(self, action: object) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Acts, and plays the opponents until the agent's next turn or its end."""
        if not self._view.running:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset() first.")
        seen, reward, discount = self._view.step(action)
        observation, info = self._show(seen)
        over = bool(seen.terminal)
        return observation, reward, over and not discount, over and bool(discount), info

    def action_masks(self) -> np.ndarray:
        """The latest mask as one flat bool array, True for legal, with branches end to end."""
        if self._seen is None:
            raise gymnasium.error.ResetNeeded("There is no mask yet. Call reset() first.")
        return flat_masks(self.action_space, self._seen.legal_actions)

    def render(self) -> Any:
        """The backend's picture or text."""
        return self.environment.render()

    def close(self) -> None:
        """Closes the environment beneath."""
        self.environment.close()

    def _show(self, seen: OLT) -> tuple[Any, dict[str, Any]]:
        self._seen = seen
        info = self._format.info(self._view.info(), seen.legal_actions)
        return self._format.observation(seen.observation), info

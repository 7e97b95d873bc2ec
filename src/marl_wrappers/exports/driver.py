"""Drives one of our environments for a library that knows nothing of masks."""

from collections.abc import Mapping
from typing import Any

from marl_wrappers.arrays.errors import IllegalActionError
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.types import Agent, MaybeNone, TimeStep
from marl_wrappers.exports.masked_actions import MaskedActions


class Driver:
    """Resets and steps a single environment, and refuses or replaces masked actions."""

    def __init__(
        self, env: Environment, export: str, replace_masked: bool, mask_hint: str = ""
    ) -> None:
        if env.num_envs is not None:
            raise ValueError(
                f"{export} takes a single environment, since that interface has no batch axis. "
                "Export each environment alone. to_gymnasium_vector, to_sb3 and to_behaviors take "
                "a vector."
            )
        self.env = env
        self.layout = stack_of(env).layout
        self._masked = MaskedActions(self.layout, export, replace_masked, mask_hint)
        self.timestep: TimeStep | MaybeNone = None

    @property
    def running(self) -> bool:
        """False before a reset, after LAST and after the backend has raised."""
        started = self.timestep is not None and stack_of(self.env).awaiting() is not None
        return started and not self.timestep.last()

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> TimeStep:
        self.timestep = self.env.reset(seed, options)
        if seed is not None:
            self._masked.seed(int(seed))
        return self.timestep

    def step(self, action: Any, only: Agent | None = None) -> TimeStep:
        """Steps. If `only` names an agent, no other agent's masked action is replaced."""
        try:
            self.timestep = self.env.step(action)
        except IllegalActionError as refusal:
            seen = self.timestep.observation
            by_agent = action
            if self.layout.sequential:
                seen = {self.env.current_agent: seen}
                by_agent = {self.env.current_agent: action}
            if only is not None:
                seen = {only: seen[only]} if only in seen else {}
            if not isinstance(by_agent, Mapping):
                raise
            drawn = self._masked.replacements(by_agent, seen, refusal)
            if not drawn:
                raise
            legal = drawn[self.env.current_agent] if self.layout.sequential else {**action, **drawn}
            self.timestep = self.env.step(legal)
        return self.timestep

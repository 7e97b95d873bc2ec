"""Drives one of our environments for a library that knows nothing of masks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from marl_wrappers.arrays.errors import CONVERSION_ERRORS, IllegalActionError
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.core.types import OLT, Agent, MaybeNone, TimeStep
from marl_wrappers.exports.masked import masked_error
from marl_wrappers.loops.random import random_actions

Method = TypeVar("Method", bound=Callable[..., Any])


def needs_reset_if_interrupted(method: Method) -> Method:
    """For an export's `reset` and `step`, whose own records may then lag behind its environment."""

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except KeyboardInterrupt:
            stack_of(self.environment).abandon()
            raise

    return cast(Method, guarded)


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
        self._export = export
        self._replace_masked = replace_masked
        self._mask_hint = mask_hint
        self._rng = np.random.default_rng()
        self.timestep: TimeStep | MaybeNone = None

    @property
    def running(self) -> bool:
        """False before a reset, after LAST and after the backend has raised."""
        started = self.timestep is not None and stack_of(self.env).awaiting() is not None
        return started and not self.timestep.last()

    def reset(self, seed: Any, options: dict[str, Any] | None) -> TimeStep:
        self.timestep = self.env.reset(seed, options)
        if seed is not None:
            self._rng = np.random.default_rng(derive_seed(int(seed), 2))
        return self.timestep

    def step(self, action: Any, only: Agent | None = None) -> TimeStep:
        """Steps. If `only` names an agent, no other agent's masked action is replaced."""
        try:
            self.timestep = self.env.step(action)
        except IllegalActionError as refusal:
            masked = self._masked_agents(action, only)
            if not masked:
                raise
            if not self._replace_masked:
                raise masked_error(refusal, self._export, self._mask_hint) from None
            drawn = {agent: self._random_action(agent, seen) for agent, seen in masked.items()}
            legal = drawn[self.env.current_agent] if self.layout.sequential else {**action, **drawn}
            self.timestep = self.env.step(legal)
        return self.timestep

    def _masked_agents(self, action: Any, only: Agent | None) -> dict[Agent, OLT]:
        """Those whose action only the mask forbids, and what they have seen."""
        seen = self.timestep.observation
        if self.layout.sequential:
            seen = {self.env.current_agent: seen}
            action = {self.env.current_agent: action}
        if not (self.layout.check_masks and isinstance(action, Mapping)):
            return {}
        return {
            agent: seen[agent]
            for agent, each in action.items()
            if agent in seen and only in (None, agent) and self._is_masked(agent, each, seen[agent])
        }

    def _is_masked(self, agent: Agent, action: Any, seen: OLT) -> bool:
        def fits(legal_actions: Any) -> bool:
            try:
                self.layout.group_of(agent).checker.one(action, legal_actions)
            except CONVERSION_ERRORS:
                return False
            return True

        return not seen.terminal and fits(None) and not fits(seen.legal_actions)

    def _random_action(self, agent: Agent, seen: OLT) -> Any:
        space = self.layout.group_of(agent).action_space
        return random_actions(space, seen.legal_actions, self._rng)

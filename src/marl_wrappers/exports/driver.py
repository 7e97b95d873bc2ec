"""Drives one of our environments for a library that knows nothing of masks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from marl_wrappers.core.environment import Environment, array_env
from marl_wrappers.core.errors import CONVERSION_ERRORS, IllegalActionError, WarnOnce
from marl_wrappers.core.seeding import derive_seed
from marl_wrappers.core.types import OLT, Agent, MaybeNone, TimeStep
from marl_wrappers.loops.random import random_actions

Method = TypeVar("Method", bound=Callable[..., Any])
MASKED_ACTION = (
    "The action {action} of {owner} is masked, so a random legal one is played in its place, now "
    "and whenever this happens again. Choose from the action mask, or pass replace_masked=False to "
    "get an error."
)


def needs_reset_if_interrupted(method: Method) -> Method:
    """For an export's `reset` and `step`, whose own records may then lag behind its environment."""

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except KeyboardInterrupt:
            array_env(self.environment).abandon()
            raise

    return cast(Method, guarded)


class Driver:
    """Resets and steps a single environment, and can stand in legal actions for masked ones."""

    def __init__(self, env: Environment, export: str, replace_masked: bool) -> None:
        if env.num_envs is not None:
            raise ValueError(
                f"{export} takes a single environment, since that interface has no batch axis. "
                "Export each environment alone. to_gymnasium_vector, to_sb3 and to_behaviors take "
                "a vector."
            )
        self.env = env
        self.layout = array_env(env).layout
        self._replace_masked = replace_masked and self.layout.check_masks
        self._rng = np.random.default_rng()
        self._warn_once = WarnOnce()
        self.timestep: TimeStep | MaybeNone = None

    @property
    def running(self) -> bool:
        """False before a reset, after LAST and after the backend has raised."""
        started = self.timestep is not None and array_env(self.env).awaiting() is not None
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
        except IllegalActionError:
            if not self._replace_masked:
                raise
            self.timestep = self.env.step(self._unmasked(action, only))
        return self.timestep

    def _unmasked(self, action: Any, only: Agent | None) -> Any:
        seen = self.timestep.observation
        if self.layout.sequential:
            agent = self.env.current_agent
            return self._legal(agent, action, seen) if only in (None, agent) else action
        if not isinstance(action, Mapping):
            return action
        return {
            agent: self._legal(agent, each, seen[agent]) if only in (None, agent) else each
            for agent, each in action.items()
            if agent in seen
        }

    def _legal(self, agent: Agent, action: Any, seen: OLT) -> Any:
        checker = self.layout.group_of(agent).checker

        def fits(legal_actions: Any) -> bool:
            try:
                checker.one(action, legal_actions)
            except CONVERSION_ERRORS:
                return False
            return True

        if seen.terminal or fits(seen.legal_actions) or not fits(None):
            return action
        self._warn_once("masked", MASKED_ACTION.format(action=action, owner=f"agent {agent!r}"))
        return random_actions(checker.space, seen.legal_actions, self._rng)

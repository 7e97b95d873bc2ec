"""SMAC and PyMARL: a team, whose sizes, observations, masks and state come from `get_` methods."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.adapters.base import PythonAdapter, Resetter, five_values
from marl_wrappers.adapters.conventions import AgentLists, truncate_marked
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.arrays.spaces import Space, unbounded_box
from marl_wrappers.core.types import Agent, ResetOptions
from marl_wrappers.stepping.adapter import JointStep, ParallelAdapter

_METHODS = ("get_env_info", "get_obs", "get_avail_actions", "reset", "step")


def recognises(env: object) -> bool:
    """One that declares its spaces too follows Gym."""
    declares_spaces = hasattr(getattr(env, "action_space", None), "contains")
    return all(hasattr(env, name) for name in _METHODS) and not declares_spaces


class SMACAdapter(PythonAdapter, ParallelAdapter):
    """A dead unit stays in play with its one legal action, as in SMAC, and shares the reward."""

    def __init__(self, env: Raw) -> None:
        self._sizes = env.get_env_info()
        self._lists = AgentLists(self._sizes["n_agents"])
        super().__init__(
            dict.fromkeys(self._lists.agents, _unbounded(self._sizes["obs_shape"])),
            dict.fromkeys(self._lists.agents, spaces.Discrete(self._sizes["n_actions"])),
            env,
        )
        self._reset = Resetter(env)
        self._steps = 0
        self._info: Mapping[str, Any] = {}

    @property
    def has_lost_seed(self) -> bool:
        return self._reset.has_lost_seed

    def reset(self, seed: int | None, options: ResetOptions) -> JointStep:
        self._reset(seed, options)
        self._steps = 0
        self._info = {}
        return self._observe()

    def step(self, actions: dict[Agent, Any]) -> JointStep:
        result = self.environment.step(self._lists.joint(actions))
        self._steps += 1
        if len(result) == 3:
            reward, terminated, self._info = result
            truncated = False
        else:  # later versions of PyMARL return what Gymnasium does
            _, reward, terminated, truncated, self._info = five_values(result)
        infos = self.infos()
        if self._at_unmarked_limit(can_truncate=len(result) == 5):
            infos = {"episode_limit": True}
        terminations, truncations = truncate_marked(
            self._lists.shared(terminated), self._lists.shared(truncated), infos
        )
        return self._observe()._replace(
            rewards=self._lists.rewards(reward), terminations=terminations, truncations=truncations
        )

    @property
    def has_told_its_end(self) -> bool:
        return not {"episode_limit", "battle_won"}.isdisjoint(self.infos()["agent_0"])

    def _at_unmarked_limit(self, can_truncate: bool) -> bool:
        """SMAC marks its limit only if asked to. A battle that is decided on that step is over."""
        if self._steps != self._sizes.get("episode_limit"):
            return False
        info = self.infos()["agent_0"]
        if "episode_limit" in info:
            return False
        if "battle_won" not in info:  # if an attribute has the limit, a copy will tell
            return not (can_truncate or hasattr(self.environment, "episode_limit"))
        return not (info.get("battle_won") or info.get("dead_allies") == len(self._lists.agents))

    def _observe(self) -> JointStep:
        observations = self._lists.by_agent(self.environment.get_obs())
        masks = self._lists.by_agent(self.environment.get_avail_actions())
        return JointStep(observations, legal_actions=masks)

    def state_space(self) -> Space | None:
        return _unbounded(self._sizes["state_shape"]) if "state_shape" in self._sizes else None

    def state(self) -> Any:
        return self.environment.get_state()

    def infos(self) -> Mapping[Agent, Any]:
        return self._lists.shared(self._info)

    def close(self) -> None:
        with contextlib.suppress(NotImplementedError):  # which PyMARL's base class raises
            super().close()


def _unbounded(size: Raw) -> Space:
    return unbounded_box(tuple(np.atleast_1d(size).tolist()), np.float32)

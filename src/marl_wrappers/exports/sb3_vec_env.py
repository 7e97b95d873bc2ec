"""The `VecEnv` that `to_sb3` returns."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from marl_wrappers.arrays.kernels import any_true
from marl_wrappers.arrays.nests import Nest, take
from marl_wrappers.core.attributes import Assign, Call, Has, Read
from marl_wrappers.core.environment import Environment, stack_of, visit_backends
from marl_wrappers.exports.agent_rows import AgentRows
from marl_wrappers.exports.base import needs_reset_if_interrupted
from marl_wrappers.exports.farama import InfoKeys

Indices = int | Sequence[int] | None
_MASKS = "action_masks"
_TRUNCATED = "TimeLimit.truncated"
_SUCCESS = "is_success"


class SB3Export(VecEnv):  # type: ignore[misc]
    """Attributes and methods are those of the backends, except for masks and rendering."""

    def __init__(self, venv: Environment, replace_masked: bool, info_keys: InfoKeys) -> None:
        self.environment = venv
        self._agents = agents = AgentRows(venv, "to_sb3", replace_masked, info_keys)
        self._render_mode = agents.render_mode()
        self._actions: Nest = None
        self._successes: dict[int, Any] = {}
        """Trainers read `is_success` at the episode's end, but an agent may get it earlier."""
        super().__init__(agents.count, agents.format.observation_space, agents.format.action_space)
        self.metadata.update(agents.frame_rate())

    @needs_reset_if_interrupted
    def reset(self) -> Nest:
        options = self._options[0] or None
        step = self._agents.reset(self._seeds[0], options)
        self._successes = {}
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._agents.infos()
        return self._agents.flat(step, "observation")

    def set_options(self, options: dict[str, Any] | list[dict[str, Any]] | None = None) -> None:
        if isinstance(options, list):
            raise ValueError(
                "All rows get the same reset options, so give one dict and no list. "
                "set_attr() can tell rows apart."
            )
        super().set_options(options)

    def step_async(self, actions: Nest) -> None:
        self._actions = actions

    @needs_reset_if_interrupted
    def step_wait(self) -> tuple[Nest, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        agents = self._agents
        step = agents.step(self._actions)
        observations = agents.flat(step, "observation")
        rewards = agents.flat(step, "reward")
        dones = agents.flat(step, "terminal")
        infos = agents.infos()
        for place, info in enumerate(infos):
            info[_TRUNCATED] = False
            if _SUCCESS in info:
                self._successes[place] = info[_SUCCESS]
        if any_true(dones):
            _, truncated = agents.endings(step)
            restarted = agents.restart_ended(step)
            first_infos = agents.infos()
            for place in np.flatnonzero(dones).tolist():
                infos[place]["terminal_observation"] = take(observations, place)
                infos[place][_TRUNCATED] = bool(truncated[place])
                if place in self._successes:
                    infos[place][_SUCCESS] = self._successes.pop(place)
                self.reset_infos[place] = first_infos[place]
            observations = agents.flat(restarted, "observation")
        return observations, rewards, dones, infos

    def action_masks(self) -> np.ndarray:
        """The latest masks, True for legal. Each is flat, with its branches end to end."""
        return self._agents.action_masks()

    def has_attr(self, attr_name: str) -> bool:
        rows = range(self.environment.num_envs or 1)
        ours = attr_name in (_MASKS, "render_mode")
        return ours or all(stack_of(self.environment).visit(Has(attr_name), rows))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        places = self._get_indices(indices)
        if attr_name == "render_mode":
            return [self._render_mode for _ in places]
        if attr_name == _MASKS:
            return [functools.partial(self._mask_at, place) for place in places]
        by_place = self._agents.repeated(visit_backends(self.environment, Read(attr_name)))
        return [by_place[place] for place in places]

    def set_attr(self, attr_name: str, value: object, indices: Indices = None) -> None:
        self._visit(Assign(attr_name, value), indices)

    def env_method(
        self, method_name: str, *args: object, indices: Indices = None, **kwargs: object
    ) -> list[Any]:
        if method_name in (_MASKS, "render"):
            by_place = self.action_masks() if method_name == _MASKS else self.get_images()
            return [by_place[place] for place in self._get_indices(indices)]
        return self._visit(Call(method_name, args, kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def get_images(self) -> list[Any]:
        return self._agents.repeated(self.environment.render())

    def close(self) -> None:
        self.environment.close()

    def _mask_at(self, place: int) -> np.ndarray:
        return self.action_masks()[place]  # type: ignore[no-any-return]

    def _visit(self, visit: Assign | Call, indices: Indices) -> list[Any]:
        """The agents of a row share its backend, which is visited once."""
        places = range(self.num_envs)
        wanted = [places[index] // self._agents.width for index in self._get_indices(indices)]
        rows = sorted(set(wanted))
        everywhere = len(rows) == self.environment.num_envs
        results = visit_backends(self.environment, visit, None if everywhere else rows)
        by_row = dict(zip(rows, results, strict=True))
        return [by_row[row] for row in wanted]

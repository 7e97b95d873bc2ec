"""`to_gymnasium_vector`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from marl_wrappers.adapters.conventions import MASK
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.errors import whole_number
from marl_wrappers.core.nests import unstack
from marl_wrappers.core.step import ArrayStep
from marl_wrappers.core.types import Nest
from marl_wrappers.exports.agent_rows import AgentRows
from marl_wrappers.exports.driver import needs_reset_if_interrupted
from marl_wrappers.exports.farama import InfoKeys
from marl_wrappers.exports.opening import VectorExportable, opened
from marl_wrappers.vector.factory import make_vector

Info = dict[str, Any]


def to_gymnasium_vector(
    venv: VectorExportable, *, replace_masked: bool = True, info_keys: InfoKeys = (), **options: Any
) -> "GymnasiumVectorExport":
    """Returns a Gymnasium `VectorEnv` in which each agent of each row is one environment.

    The agents of row 0 come first, then those of row 1, and so on. When a row's episode has ended,
    the next step resets the row and ignores its actions. This is Gymnasium's default. The masks are
    in `info["action_mask"]`, and `action_masks()` returns them too. The attribute `environment` is
    the vector beneath.

    Args:
        venv: A parallel vector, or what `make_vector` takes. Its agents must have equal spaces, and
            be in play for the whole episode, as they are with `keep_all_agents=True`.
        replace_masked: As in `to_gymnasium`.
        info_keys: The backend's entries to pass on in `info`, or None for all. By default there
            are none, since fetching them slows every step.
        **options: For `make_vector`, such as `num_envs`.
    """
    with opened(venv, "to_gymnasium_vector", options, make_vector) as ours:
        return GymnasiumVectorExport(ours, replace_masked, info_keys)


class GymnasiumVectorExport(gymnasium.vector.VectorEnv):
    """What `to_gymnasium_vector` returns."""

    def __init__(self, venv: Environment, replace_masked: bool, info_keys: InfoKeys) -> None:
        self.environment = venv
        self._agents = agents = AgentRows(venv, "to_gymnasium_vector", replace_masked, info_keys)
        self.num_envs = agents.count
        self.single_observation_space = agents.format.observation_space
        self.single_action_space = agents.format.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.render_mode = agents.render_mode()
        self.metadata = {"render_modes": [] if self.render_mode is None else [self.render_mode]}
        if hasattr(gymnasium.vector, "AutoresetMode"):  # before 1.1 there was no other way
            self.metadata["autoreset_mode"] = gymnasium.vector.AutoresetMode.NEXT_STEP

    @needs_reset_if_interrupted
    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Nest, Info]:
        """Starts an episode in every row. `seed` is one number, or a list with one for each row."""
        if options and "reset_mask" in options:
            raise ValueError(
                "Rows that have ended reset themselves, and reset() starts all rows. "
                "Leave reset_mask out."
            )
        step = self._agents.reset(seed, options)
        if seed is not None:
            super().reset(seed=whole_number("seed", np.ravel(seed).tolist()[0], 0))
        return self._agents.flat(step, "observation"), self._info(step)

    @needs_reset_if_interrupted
    def step(self, actions: Nest) -> tuple[Nest, np.ndarray, np.ndarray, np.ndarray, Info]:
        """Takes an action for each agent of each row."""
        agents = self._agents
        step = agents.step(actions)
        rewards = agents.flat(step, "reward").astype(np.float64)
        return agents.flat(step, "observation"), rewards, *agents.endings(step), self._info(step)

    def action_masks(self) -> np.ndarray:
        """The latest masks, True for legal. Each is flat, with its branches end to end."""
        return self._agents.action_masks()

    def render(self) -> tuple[Any, ...]:
        """For each agent, the picture or text of its row."""
        return tuple(self._agents.repeated(self.environment.render()))

    def close_extras(self, **kwargs: Any) -> None:
        """Closes the vector beneath."""
        self.environment.close()

    def __del__(self) -> None:
        """Gymnasium 1.0 would close the vector here, though the caller may still hold it."""

    def _info(self, step: ArrayStep) -> Info:
        form = self._agents.format
        info: Info = {}
        if form.info_keys != ():
            for place, entries in enumerate(self._agents.infos()):
                self._add_info(info, entries, place)
        legal = self._agents.flat(step, "legal_actions")
        if isinstance(form.action_space, gymnasium.spaces.Discrete):  # all at once, for speed
            return info | {MASK: legal.astype(np.int8), f"_{MASK}": np.ones(self.num_envs, bool)}
        if not isinstance(form.action_space, gymnasium.spaces.Box):
            for place, own in enumerate(unstack(legal)):
                self._add_info(info, form.info({}, own), place)
        return info

"""`to_gymnasium_vector`."""

import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from marl_wrappers.adapters.masks import MASK
from marl_wrappers.arrays.errors import whole_number
from marl_wrappers.arrays.nests import Nest, unstack
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.seeding import SEED_LIMIT
from marl_wrappers.core.step import ArrayStep
from marl_wrappers.exports.agent_rows import AgentRows
from marl_wrappers.exports.base import VectorExportable, environment_for, needs_reset_if_interrupted
from marl_wrappers.exports.farama import InfoKeys
from marl_wrappers.vector.factory import make_vector

Info = dict[str, Any]
_NUMERIC = (int, float, np.number, np.bool_, np.ndarray)


def to_gymnasium_vector(
    venv: VectorExportable,
    *,
    replace_masked: bool = False,
    info_keys: InfoKeys = None,
    **options: Any,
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
        info_keys: The entries of the backend's `info` to pass on. By default all are passed on.
            `[]` is faster, since then none is fetched. This does not affect the mask.
        **options: For `make_vector`, such as `num_envs`.
    """
    with environment_for(venv, "to_gymnasium_vector", options, make_vector) as ours:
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
        self.metadata.update(agents.frame_rate())
        if hasattr(gymnasium.vector, "AutoresetMode"):  # before 1.1 there was no other way
            self.metadata["autoreset_mode"] = gymnasium.vector.AutoresetMode.NEXT_STEP

    @needs_reset_if_interrupted
    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Nest, Info]:
        """Starts an episode in every row.

        `seed` is one number, or a list with an entry for each of the `num_envs` environments or for
        each row. The agents of a row share one game, which gets the first of their seeds.
        """
        if options and "reset_mask" in options:
            raise ValueError(
                "Rows that have ended reset themselves, and reset() starts all rows. "
                "Leave reset_mask out."
            )
        if isinstance(seed, (Sequence, np.ndarray)) and np.ndim(seed) == 1:
            seed = self._row_seeds(list(seed))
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

    def _row_seeds(self, given: list[Any]) -> list[int] | None:
        """As in Gymnasium, an entry may be None. Such a row follows from the earlier seeds."""
        rows = self.num_envs // self._agents.width
        if len(given) not in (self.num_envs, rows):
            raise ValueError(
                f"Got {len(given)} seeds. Give one, or one for each of the {self.num_envs} "
                f"environments, or one for each of the {rows} rows."
            )
        width = len(given) // rows
        by_row: dict[int, int] = {}
        for place, seed in enumerate(given):
            if seed is not None:
                by_row.setdefault(place // width, whole_number("seed", seed, 0))
        if not by_row:
            return None
        drawn = self.np_random.integers(SEED_LIMIT, size=rows).tolist()
        return [by_row.get(row, drawn[row]) for row in range(rows)]

    def _info(self, step: ArrayStep) -> Info:
        form = self._agents.format
        legal = self._agents.flat(step, "legal_actions")
        by_place = self._agents.infos()
        if isinstance(form.action_space, gymnasium.spaces.Discrete):  # all at once, for speed
            masks = {MASK: legal.astype(np.int8), f"_{MASK}": np.ones(self.num_envs, bool)}
            return _vector_info(by_place) | masks
        if not isinstance(form.action_space, gymnasium.spaces.Box):
            by_place = list(map(form.info, by_place, unstack(legal)))
        return _vector_info(by_place)


def _vector_info(by_place: list[Info]) -> Info:
    """Gymnasium's form: an array for each key, and under `_key` the places that have that key.

    Gymnasium's own `_add_info` gives all values the type of the first, so after a 0, 0.5 becomes 0.
    """
    info: Info = {}
    for key in dict.fromkeys(itertools.chain.from_iterable(by_place)):
        values = [each[key] for each in by_place if key in each]
        present = np.array([key in each for each in by_place])
        if all(isinstance(value, dict) for value in values):
            info[key] = _vector_info([each.get(key, {}) for each in by_place])
        else:
            info[key] = _column(values, present)
        info[f"_{key}"] = present
    return info


def _column(values: list[Any], present: np.ndarray) -> np.ndarray:
    """Numbers, or arrays of one shape, are stacked. Anything else stays as it is, in objects."""
    numeric = all(isinstance(value, _NUMERIC) for value in values)
    if numeric and len({getattr(value, "shape", ()) for value in values}) == 1:
        stacked = np.array(values)
        column = np.zeros((len(present), *stacked.shape[1:]), stacked.dtype)
        column[present] = stacked
        return column
    column = np.full(len(present), None, object)
    column[present] = np.fromiter(values, object)
    return column

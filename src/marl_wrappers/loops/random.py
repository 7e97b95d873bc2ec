"""Uniformly random legal play."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.nests import Array, Nest, map_leaves
from marl_wrappers.arrays.spaces import Space, bounds, space_parts
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.types import OLT, Agent
from marl_wrappers.loops.executor import Executor, Phase

_MOST_EXTRA_CHARACTERS = 16


def random_actions(space: Space, legal_actions: Nest, rng: np.random.Generator) -> Nest:
    """Draws random legal actions. They have the same leading axes as the masks.

    A text has random characters of the space's alphabet, at most 16 more than its `min_length`.

    Args:
        space: The Gymnasium action space of one agent.
        legal_actions: The masks, as in an `OLT`.
        rng: The generator to draw from.
    """
    return map_leaves(lambda part, mask: _draw(part, mask, rng), space_parts(space), legal_actions)


def _draw(space: Space, mask: Array, rng: np.random.Generator) -> Array:
    if isinstance(space, spaces.Discrete):
        return _choose(mask, rng) + space.start
    if isinstance(space, spaces.MultiDiscrete):
        choices = np.stack([_choose(branch, rng) for branch in mask], axis=-1)
        return (choices.reshape(choices.shape[:-1] + space.shape) + space.start).astype(space.dtype)
    if isinstance(space, spaces.Text):
        texts = [_draw_text(space, rng) for _ in range(mask.size)]
        return np.array(texts, object).reshape(mask.shape)[()]
    low, high = bounds(space)
    if low.dtype.kind != "f":
        drawn = rng.integers(low, high, mask.shape, low.dtype, endpoint=True)
        return drawn * mask if isinstance(space, spaces.MultiBinary) else drawn
    # Uniform between two bounds, half-normal beyond one, and normal without any.
    below = np.isfinite(low)
    above = np.isfinite(high)
    least = np.where(below, low, 0)
    most = np.where(above, high, 0)
    share = rng.random(mask.shape)
    normal = rng.standard_normal(mask.shape)
    drawn = np.select(
        [below & above, below, above],
        [(1 - share) * least + share * most, least + abs(normal), most - abs(normal)],
        normal,
    )
    return np.clip(drawn.astype(low.dtype), low, high)


def _draw_text(space: spaces.Text, rng: np.random.Generator) -> str:
    longest = min(space.max_length, space.min_length + _MOST_EXTRA_CHARACTERS)
    length = rng.integers(space.min_length, longest, endpoint=True)
    alphabet = space.characters  # which is sorted, so a seed repeats in any process
    return "".join(alphabet[place] for place in rng.integers(len(alphabet), size=length).tolist())


def _choose(mask: np.ndarray, rng: np.random.Generator) -> Array:
    """A uniform choice among the True places of the last axis, or 0 where there is none."""
    if mask.ndim == 1:
        (allowed,) = mask.nonzero()
        return allowed[int(rng.random() * len(allowed))] if len(allowed) else np.int64(0)
    counts = mask.cumsum(-1, np.int32)
    return (counts > rng.random((*mask.shape[:-1], 1)) * counts[..., -1:]).argmax(-1)


class SeededExecutor(Executor):
    """An executor whose random state can be saved, and is not used up by evaluations."""

    def __init__(self, seed: int | None) -> None:
        self._evaluating = False
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        """Restarts the random choices, as if the executor had been made with this seed."""
        rng = np.random.default_rng(seed)
        self._generators = {"train": rng, "eval": rng.spawn(1)[0]}

    def set_phase(self, phase: Phase) -> None:
        """Tells the executor whether the next episodes are `"heatup"`, `"train"` or `"eval"`."""
        self._evaluating = phase == "eval"

    @property
    def _rng(self) -> np.random.Generator:
        return self._generators["eval" if self._evaluating else "train"]

    def state_dict(self) -> dict[str, Array]:
        """Returns all that decides its future choices, as arrays that `np.savez` can store."""
        return {
            f"random/{name}": np.array(json.dumps(generator.bit_generator.state))
            for name, generator in self._generators.items()
        }

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Loads a `state_dict()`. Call it between episodes."""
        expected = self.state_dict().keys()
        if expected != state.keys():
            raise ValueError(
                f"This state comes from another kind of executor or from other agents. It has "
                f"{sorted(state)[:6]}, and {type(self).__name__} needs {sorted(expected)[:6]}."
            )
        for name, generator in self._generators.items():
            generator.bit_generator.state = json.loads(str(state[f"random/{name}"]))


@contextlib.contextmanager
def in_evaluation_phase(executor: object) -> Iterator[None]:
    """Afterwards the executor trains, unless it is one of ours that was evaluating already."""
    stays = isinstance(executor, SeededExecutor) and executor._evaluating
    set_phase = getattr(executor, "set_phase", lambda _: None)
    try:
        set_phase("eval")
        yield
    finally:
        set_phase("eval" if stays else "train")


class RandomExecutor(SeededExecutor):
    """Plays uniformly among the legal actions, in any action space.

    Args:
        env: The environment, whose action spaces are read.
        seed: Fixes the choices.
    """

    def __init__(self, env: Environment, seed: int | None = None) -> None:
        super().__init__(seed)
        self._spaces = env.action_spaces

    def select_action(self, agent: Agent, observation: OLT) -> Any:
        return random_actions(self._spaces[agent], observation.legal_actions, self._rng)

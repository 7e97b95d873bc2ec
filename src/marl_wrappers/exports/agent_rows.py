"""Shows each agent of each row of a parallel vector as one of a trainer's environments."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import CONVERSION_ERRORS, IllegalActionError, WorkerError
from marl_wrappers.arrays.kernels import any_true
from marl_wrappers.arrays.nests import Nest, map_leaves, take
from marl_wrappers.arrays.spaces import holds_text
from marl_wrappers.core.attributes import Read
from marl_wrappers.core.environment import Environment, refuse_overrides, stack_of, visit_backends
from marl_wrappers.core.step import LAST, Actions, ArrayStep, whose
from marl_wrappers.core.types import ResetOptions, Seeds
from marl_wrappers.exports.base import text_actions_refused
from marl_wrappers.exports.farama import AgentFormat, InfoKeys, flat_masks, frame_rate
from marl_wrappers.exports.masked_actions import MaskedActions


class AgentRows:
    """Agent `i` of row `r` has the place `r * len(possible_agents) + i` in every flat array.

    Attributes:
        count: The number of places.
        width: The number of agents in a row.
        format: The spaces that all agents have.
    """

    def __init__(
        self, env: Environment, export: str, replace_masked: bool, info_keys: InfoKeys
    ) -> None:
        _check_exportable(env, export)
        self._env = env
        self._export = export
        self._stack = stack_of(env)
        self._layout = layout = self._stack.layout
        self.width = len(layout.agents)
        self.count = self.width * layout.batch_shape[0]
        self.format = AgentFormat(layout, layout.agents[0], info_keys)
        self._nested_actions = isinstance(self.format.action_space, (spaces.Dict, spaces.Tuple))
        self._masked = MaskedActions(layout, export, replace_masked)
        self._order = np.argsort(np.concatenate(list(layout.numbers.values())))
        self._one_block = next(iter(layout.groups.values())).agents == layout.agents

    def reset(self, seed: Seeds | None, options: ResetOptions) -> ArrayStep:
        self._env.reset(seed, options)
        if seed is not None:
            self._masked.seed_rows(self._stack.status.seeds)
        return self._checked(self.latest())

    def latest(self) -> ArrayStep:
        step = self._stack.awaiting()
        if step is None:
            raise RuntimeError("No episode is under way. Call reset() first.")
        return step

    def step(self, actions: object) -> ArrayStep:
        return self._checked(self._stack.step(self._actions(actions, self.latest())))

    def restart_ended(self, step: ArrayStep) -> ArrayStep:
        """Starts the next episode in the rows that have ended, and gives the step of all rows."""
        (ended,) = step.has_type(LAST).nonzero()
        rows = None if len(ended) == self._layout.num_envs else ended
        if self._layout.holds_rows_still:  # a step, so that `restart=True` covers it
            self._stack.step(None, rows)
        else:
            self._stack.reset(self._stack.status.reset_options, rows)
        return self._checked(self.latest())

    def flat(self, step: ArrayStep, field: str) -> Nest:
        """One field of the blocks. It is a copy, since trainers keep it beyond the next step."""
        return map_leaves(self._flattened, *(getattr(block, field) for block in step.blocks))

    def endings(self, step: ArrayStep) -> tuple[np.ndarray, np.ndarray]:
        """Who has terminated, and who is truncated."""
        terminal = self.flat(step, "terminal")
        truncated = terminal & (self.flat(step, "discount") != 0)
        return terminal ^ truncated, truncated

    def action_masks(self) -> np.ndarray:
        legal = self.flat(self.latest(), "legal_actions")
        return flat_masks(self.format.action_space, legal, (self.count,))

    def infos(self) -> list[dict[str, Any]]:
        """The backends' entries that were asked for."""
        if self.format.info_keys == ():
            return [{} for _ in range(self.count)]
        try:
            by_row = self._env.infos
        except WorkerError as error:
            error.add_note(f"If an info cannot be pickled, give {self._export} info_keys=[].")
            raise
        given = [row.get(agent) for row in by_row for agent in self._layout.agents]
        return [self.format.chosen(info) if info else {} for info in given]

    def repeated(self, by_row: Sequence[object]) -> list[object]:
        return [value for value in by_row for _ in range(self.width)]

    def render_mode(self) -> str | None:
        with contextlib.suppress(AttributeError):
            return visit_backends(self._env, Read("render_mode"))[0]  # type: ignore[no-any-return]
        return None

    def frame_rate(self) -> dict[str, Any]:
        """Entries for an export's `metadata`."""
        return self._stack.visit(frame_rate, [0])[0]  # type: ignore[no-any-return]

    def _flattened(self, *by_group: np.ndarray) -> np.ndarray:
        if self._one_block:
            table = by_group[0].copy()
        else:
            table = np.concatenate(by_group, 1).take(self._order, 1)
        return table.reshape(self.count, *table.shape[2:])

    def _checked(self, step: ArrayStep) -> ArrayStep:
        """These trainers need every agent to live from its row's FIRST to its LAST."""
        for block in step.blocks:
            if not any_true(block.terminal):
                continue
            gone = block.terminal & ~step.has_type(LAST)[:, None]
            if any_true(gone):
                self._stack.abandon()
                owner = whose(self._layout, block, tuple(np.argwhere(gone)[0]))
                raise ValueError(
                    f"{self._export} needs all agents in play for the whole episode, but {owner} "
                    "is out while others play on. Make the vector with keep_all_agents=True."
                )
        return step

    def _actions(self, flat: object, answered: ArrayStep) -> Actions:
        try:
            table = map_leaves(self._by_row, flat) if self._nested_actions else self._by_row(flat)
        except CONVERSION_ERRORS:
            raise IllegalActionError(
                f"{self._export} takes a batch of {self.count} actions, each from "
                f"{self.format.action_space}, not {flat!r:.200}."
            ) from None
        checked = self._masked.checked
        if self._one_block:
            return [checked(table, answered.blocks[0])]
        pairs = zip(self._layout.numbers.values(), answered.blocks, strict=True)
        return [checked(take(table, np.s_[:, numbers]), block) for numbers, block in pairs]

    def _by_row(self, flat: object) -> np.ndarray:
        array = np.asarray(flat)
        if len(array) != self.count:
            raise ValueError("wrong length")
        return array.reshape(-1, self.width, *array.shape[1:])


def _check_exportable(env: Environment, export: str) -> None:
    layout = stack_of(env).layout
    if layout.num_envs is None:
        raise ValueError(f"{export} takes a vector, and {env} is single. Use make_vector().")
    if layout.sequential:
        raise ValueError(
            f"{export} needs agents that act together, and those of {env} take turns. Use "
            "env_type='parallel', or train one side with to_gymnasium."
        )
    if unequal := layout.unequal_spaces():
        raise ValueError(
            f"{export} needs one space for all agents, but {unequal} "
            "Apply PadObservations and PadActions."
        )
    if layout.has_text_actions:
        raise text_actions_refused(export)
    if holds_text(layout.group_of(layout.agents[0]).observation_space):
        raise ValueError(
            f"{export} gives batches of numbers, and these agents observe text. Choose a numeric "
            "observation, or convert it with ObservationLambda."
        )
    refuse_overrides(env, ["step", "reset"], export)

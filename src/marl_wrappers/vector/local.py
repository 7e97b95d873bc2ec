"""Many environments in one process: the whole vector, or one worker's share of it."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from dm_env import StepType

from marl_wrappers.core.actions import checker_for
from marl_wrappers.core.assembly import source_for
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import take
from marl_wrappers.core.source import Actions, AdapterSource, Source
from marl_wrappers.core.stack import Stack
from marl_wrappers.core.statistics import State, common_state, merge_statistics
from marl_wrappers.core.step import Block, Step, join_rows, snapshot
from marl_wrappers.vector.buffer import StepBuffer


def make_rows(
    recipe: Callable[[], Environment], rows: range, like: Layout, made: Sequence[Environment] = ()
) -> list[Stack]:
    """Makes the environments of some rows, beyond those `made` already."""
    stacks = [env._stack for env in made]
    with contextlib.ExitStack() as on_failure:
        for row in rows[len(made) :]:
            stacks.append(on_failure.enter_context(recipe())._stack)
            if difference := like.difference(stacks[-1].layout):
                raise ValueError(f"Row {row} differs from the first environment: {difference}.")
        backends = [
            id(episode.adapter if episode.adapter._can_share_backend else episode.environment())
            for stack in stacks
            for episode in stack.source.episodes  # type: ignore[attr-defined]
        ]
        if len(set(backends)) < len(backends):
            raise ValueError(
                "The factory returned one environment twice. Make a new one each time."
            )
        on_failure.pop_all()
    return stacks


def local_source(
    stacks: list[Stack], first_row: int = 0, buffer: StepBuffer | None = None
) -> "AdapterSource[Any] | WrappedRows":
    """Joins single environments. Observations go straight into `buffer`, if there is one."""
    model = stacks[0].source
    layout = dataclasses.replace(stacks[0].layout, num_envs=len(stacks))
    if not all(stack.bare for stack in stacks):
        return WrappedRows(stacks, layout, first_row, buffer)
    episodes = [stack.source.episodes[0] for stack in stacks]  # type: ignore[attr-defined]
    source = source_for([e.adapter for e in episodes], layout, model.check_masks, model.name)
    for new, old in zip(source.episodes, episodes, strict=True):
        new.seeds = old.seeds  # the factory may have seeded it
    source.first_row = first_row
    if buffer is not None:
        source.observation_buffers = {name: t["observation"] for name, t in buffer.tables.items()}
    return source


class WrappedRows(Source):
    """Environments that have wrappers of their own, so each must build its own step."""

    def __init__(
        self, stacks: list[Stack], layout: Layout, first_row: int, buffer: StepBuffer | None
    ) -> None:
        super().__init__(layout, stacks[0].source.check_masks, stacks[0].source.name)
        self._stacks, self._first_row = stacks, first_row
        self._buffer, self._copy = buffer or StepBuffer(layout), buffer is None
        self._checker = checker_for(next(iter(layout.groups.values())).action_space)
        self._blocks: list[Block] = []
        self._options: dict[str, Any] | None = None
        self._restarting: set[int] = set()
        self.loaded = common_state([stack.loaded_state() for stack in stacks])

    def seed(self, seeds: Sequence[int]) -> None:
        for stack, seed in zip(self._stacks, seeds, strict=True):
            stack.seed(seed)

    def reset(self, options: dict[str, Any] | None) -> Step:
        self._options = options
        self.abandon(range(len(self._stacks)))
        return self.step(None)

    def abandon(self, rows: Sequence[int]) -> None:
        self._restarting.update(rows)

    def step(self, actions: Actions | None) -> Step:
        moves = None
        if actions is not None and self.layout.sequential:
            moves = self._checker.rows(join_rows(self._blocks, actions), 1)
        for row, stack in enumerate(self._stacks):
            latest = stack.source.latest
            try:
                if row in self._restarting or latest is None or actions is None:
                    step = stack.reset(self._options)
                elif moves is not None:
                    step = stack.step(None if latest.blocks[0].terminal else [moves[row]])
                elif latest.step_type is StepType.LAST:
                    step = stack.step(None)
                else:
                    step = stack.step([take(values, row) for values in actions])
            except Exception as error:
                error.add_note(f"Raised in row {self._first_row + row} of the vector.")
                raise
            self._buffer.write(row, step)
        self._restarting.clear()
        step = self._buffer.read(self._copy)
        self._blocks = [snapshot(block) for block in step.blocks]
        return step

    def cut(self, rows: Sequence[int]) -> None:
        for row in rows:
            self._stacks[row].source.cut([0])

    def ask(self, question: str) -> list[Any]:
        return [stack.ask(question)[0] for stack in self._stacks]

    def close(self) -> None:
        for stack in self._stacks:
            stack.close()

    def statistics(self) -> State:
        return merge_statistics((stack.state_dict() for stack in self._stacks), self.loaded)

    def load_statistics(self, state: Mapping[str, np.ndarray]) -> None:
        self.loaded = dict(state)
        for stack in self._stacks:
            stack.load_state_dict(state)

    def set_frozen(self, frozen: bool) -> None:
        for stack in self._stacks:
            stack.set_frozen(frozen)

"""Many environments in one process: the whole vector, or one worker's share of it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import count, repeat
from typing import TypeVar

import numpy as np
from dm_env import StepType

from marl_wrappers.arrays.errors import IllegalActionError
from marl_wrappers.arrays.kernels import byte_array, chained
from marl_wrappers.arrays.nests import Array, Nest, Raw, take
from marl_wrappers.core.array_env import ArrayEnv
from marl_wrappers.core.environment import Environment, refuse_overrides, stack_of
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.rows import map_steps, row_numbers
from marl_wrappers.core.stack import Stack
from marl_wrappers.core.statistics import StatisticsTree
from marl_wrappers.core.step import LAST, Actions, ArrayStep
from marl_wrappers.core.types import Agent, Infos, Origin, ResetOptions, Rows, Saved
from marl_wrappers.stepping.building import books_of, vector_stepper
from marl_wrappers.stepping.stepper import Stepper
from marl_wrappers.wrappers.base import Wrapper, wrappers_of

Result = TypeVar("Result")
RowRecipe = Callable[[int], Environment]
"""Makes the environment of a row, or a batched simulator with the given number of rows."""


def check_wrappers(env: Environment) -> None:
    for wrapper in wrappers_of(env):
        refuse_overrides(wrapper, ["step", "reset", "render", "close"], "a vector", Wrapper)


def make_rows(
    recipes: Sequence[RowRecipe], rows: range, like: Layout, first: Environment | None = None
) -> ArrayEnv:
    """Makes the environments of some rows, of which the `first` may exist, and joins them."""
    singles: list[Stack] = []
    with contextlib.ExitStack() as on_failure:
        for row in rows:
            env = on_failure.enter_context(recipes[row](len(rows)) if first is None else first)
            first = None
            check_wrappers(env)
            if difference := _difference(like, stack_of(env).layout):
                raise ValueError(f"Row {row} differs from the first environment: {difference}.")
            if env.num_envs:  # a batched simulator, which has all the rows
                on_failure.pop_all()
                # A wrapper's `rng` is seeded through the `Stack`.
                return stack_of(env) if isinstance(env, Wrapper) else stack_of(env).inner
            singles.append(stack_of(env))
        books = list(map(books_of, singles))
        backends = {
            id(each.adapter if each.backend.stateless else each.adapter.environment)
            for each in books
        }
        if len(backends) < len(books):
            raise ValueError(
                "The factory returned one environment twice. Make a new one each time."
            )
        on_failure.pop_all()
    if all(isinstance(single.inner, Stepper) for single in singles):
        return vector_stepper(books, rows.start)
    return JoinedRows(singles, rows.start)


def _difference(first: Layout, other: Layout) -> str | None:
    if first.check_masks != other.check_masks:
        return "only one of them checks masks. Give both the same check_actions"
    return first.difference(other)


def _stacked(*values: Array) -> np.ndarray:
    if isinstance(values[0], StepType):  # which NumPy must not see, as `has_type` explains
        return byte_array(values, np.int8)
    return np.array(values, object if isinstance(values[0], str) else None)


class JoinedRows(ArrayEnv):
    """Single environments that have layers of their own, so each must build its own step."""

    def __init__(self, singles: list[Stack], first_row: int) -> None:
        self.layout = dataclasses.replace(singles[0].layout, num_envs=len(singles))
        self.translates_actions = any(single.translates_actions for single in singles)
        self._singles = singles
        self._first_row = first_row
        self._sent_rows: Rows = None

    def seed(self, seeds: Sequence[int]) -> None:
        for single, seed in zip(self._singles, seeds, strict=True):
            single.seed([seed])

    def get_seed_streams(self) -> Saved:
        return [single.get_seed_streams() for single in self._singles]

    def set_seed_streams(self, saved: Saved) -> None:
        for single, part in zip(self._singles, saved, strict=True):
            single.set_seed_streams(part)

    def reset(self, reset_options: ResetOptions, rows: Rows = None) -> ArrayStep:
        steps = self._each(lambda single: single.reset(reset_options), rows)
        return map_steps(_stacked, self.layout, rows, *steps)

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        """Every row translates its actions here, and so before the first one moves in `recv`."""
        separate = self._separate(actions)

        def send(single: Stack) -> None:
            own = next(separate)
            latest = single.status.latest
            assert latest is not None
            idle = latest.blocks[0].terminal if self.layout.sequential else latest.step_type is LAST
            single.send(None if idle else own)

        self._each(send, rows)
        self._sent_rows = rows

    def recv(self) -> ArrayStep:
        steps = self._each(Stack.recv, self._sent_rows)
        return map_steps(_stacked, self.layout, self._sent_rows, *steps)

    def _separate(self, actions: Actions | None) -> Iterator[Actions | None]:
        if actions is None:
            return repeat(None)
        if not self.layout.sequential:
            return ([take(values, place) for values in actions] for place in count())
        (group,) = self.layout.block_groups.values()
        return ([action] for action in group.checker.for_backends(actions[0], 1))

    def _each(self, function: Callable[[Stack], Result], rows: Rows) -> list[Result]:
        results = []
        for row in row_numbers(self.layout, rows).tolist():
            try:
                results.append(function(self._singles[row]))
            except IllegalActionError as error:
                error.args = (f"In row {self._first_row + row}: {error}",)
                raise
            except Exception as error:
                error.add_note(f"Raised in row {self._first_row + row} of the vector.")
                raise
        return results

    def truncate_after_move(self, rows: Sequence[int]) -> None:
        for row in rows:
            self._singles[row].truncate_after_move([0])

    def agents(self) -> list[list[Agent]]:
        return chained(single.agents() for single in self._singles)

    def infos(self) -> list[Infos]:
        return chained(single.infos() for single in self._singles)

    def info_values(self, keys: Sequence[str]) -> np.ndarray:
        return np.concatenate([single.info_values(keys) for single in self._singles])

    def render(self) -> list[Raw]:
        return chained(single.render() for single in self._singles)

    def backends(self) -> list[Raw]:
        return chained(single.backends() for single in self._singles)

    def origin(self) -> Origin:
        return tuple(single.origin() for single in self._singles)

    def snapshot(self) -> Saved:
        return [single.snapshot() for single in self._singles]

    def restore(self, saved: Saved, seeds: Sequence[int] | None) -> None:
        for row, single in enumerate(self._singles):
            single.restore(saved[row], seeds and seeds[row : row + 1])

    def get_statistics(self) -> StatisticsTree:
        return tuple(single.get_statistics() for single in self._singles)

    def set_statistics(self, tree: Nest) -> None:
        for single, part in zip(self._singles, tree, strict=True):
            single.set_statistics(part)

    def close(self) -> None:
        for single in self._singles:
            single.close()

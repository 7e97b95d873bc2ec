"""Refuses bad actions before any backend moves, and says who gave them."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_wrappers.core.actions import checker_for
from marl_wrappers.core.errors import IllegalActionError
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import leaves, take
from marl_wrappers.core.reading import MISFIT, reader_for
from marl_wrappers.core.step import Block, whose
from marl_wrappers.core.types import Nest


class ActionGate:
    """Checks the actions that answer a block, and says who gave a bad one."""

    def __init__(self, layout: Layout, check_masks: bool) -> None:
        self._layout, self.check_masks = layout, check_masks
        self.checkers = {name: checker_for(g.action_space) for name, g in layout.groups.items()}

    def check(self, values: Any, block: Block) -> Nest:
        """Checks actions that have the block's leading axes."""
        if not block.terminal.ndim:
            return self.check_row(values, block, ())
        try:
            return self.check_many(values, block)
        except MISFIT:
            return self.check_rows(self.split(values, block.group, block.terminal.shape), block)

    def check_many(self, values: Any, block: Block) -> Nest:
        """Checks a whole batch at once, and raises one of `MISFIT` without naming anyone."""
        legal = block.legal_actions if self.check_masks else None
        idle = block.terminal if 1 in block.terminal.tobytes() else None
        return self.checkers[block.group].many(values, block.terminal.shape, legal, idle)

    def check_rows(self, values: list[Any], block: Block) -> Nest:
        """Checks a flat list with an action for each row. Slower, but exact about the cause."""
        leading, filler = block.terminal.shape, self.checkers[block.group].filler
        checked = [
            filler if block.terminal[row] else self.check_row(value, block, row)
            for row, value in zip(np.ndindex(leading), values, strict=True)
        ]
        return reader_for(self._layout.groups[block.group].action_spec).many(checked, leading)

    def check_row(self, value: Any, block: Block, row: tuple[int, ...]) -> Any:
        checker = self.checkers[block.group]
        legal = take(block.legal_actions, row) if self.check_masks else None
        try:
            return checker.one(value, legal)
        except MISFIT as error:
            shown = value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value
            stuck = legal is not None and not any(part.any() for part in leaves(legal))
            way_out = " If an empty mask means a pass, use check_actions=False." if stuck else ""
            named = "" if value is None else f" {reprlib.repr(shown)}"
            raise IllegalActionError(
                f"The action{named} of {whose(self._layout, block, row)} is "
                f"illegal: {error}. Allowed: {checker.allowed(legal)}.{way_out}"
            ) from None

    def split(self, values: Any, group: str, leading: tuple[int, ...]) -> list[Any]:
        """Turns a caller's batch into a flat list with an action for each row."""
        if values is None:
            return [None] * math.prod(leading)
        rows = [values]
        nested = isinstance(self.checkers[group].filler, (dict, tuple))
        try:
            for length in leading:
                rows = [part for row in rows for part in _parts(row, length, nested)]
        except MISFIT:
            raise IllegalActionError(
                f"The actions of group {group!r} must have the leading shape {leading}, "
                f"each from {self.checkers[group].space}, but were {reprlib.repr(values)}."
            ) from None
        return rows


def _parts(batch: Any, length: int, nested: bool) -> list[Any]:
    """Splits the first axis of a list, an array or a nest of them."""
    if nested and isinstance(batch, Mapping):
        columns = {key: _parts(part, length, True) for key, part in batch.items()}
        return [{key: column[row] for key, column in columns.items()} for row in range(length)]
    if nested and isinstance(batch, tuple):
        return list(zip(*(_parts(part, length, True) for part in batch), strict=True))
    if len(batch) != length or isinstance(batch, Mapping):
        raise ValueError("wrong length")
    return list(batch)

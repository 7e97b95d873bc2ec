"""Checks what a batched adapter reports, and reads it into the tables of the books."""

import numpy as np
from numpy.typing import ArrayLike

from marl_wrappers.arrays.errors import CONVERSION_ERRORS, BackendError
from marl_wrappers.arrays.kernels import any_true
from marl_wrappers.arrays.reading import cast
from marl_wrappers.stepping.batched.adapter import BatchedStep, BatchedTurn
from marl_wrappers.stepping.batched.books import Orders, Outcome, Report, outcome_of

_BOOL = np.dtype(bool)
_FLOAT64 = np.dtype(np.float64)


def read_outcome(given: BatchedStep | BatchedTurn, playing: np.ndarray, orders: Orders) -> Outcome:
    """`outcome_of` for an adapter's report."""
    shape = playing.T.shape
    report = Report(
        _table("rewards", given.rewards, shape, _FLOAT64),
        _table("terminations", given.terminations, shape, _BOOL),
        _table("truncations", given.truncations, shape, _BOOL),
        None if given.in_play is None else _table("in_play", given.in_play, shape, _BOOL),
    )
    return outcome_of(np, report, playing, orders)


def _table(name: str, given: ArrayLike, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    try:
        array = np.asarray(given)
        if array.shape not in (shape, shape[:1], ()):
            raise ValueError(f"expected the shape {shape} or {shape[:1]}, found {array.shape}")
        if array.dtype != dtype:
            array = cast(array, dtype)
    except CONVERSION_ERRORS as error:
        raise BackendError(
            f"The simulator's {name} do not fit its rows and agents: {error}."
        ) from None
    return np.ascontiguousarray(array.T)


def read_movers(turn: BatchedTurn, staying: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """The movers in the rows `asked`, which must be in play there, and 0 in the others."""
    movers: np.ndarray = np.asarray(turn.agent)
    if movers.shape != asked.shape or movers.dtype.kind not in "iu":
        raise BackendError(
            f"A turn's agent must be {len(asked)} whole numbers, one for each row, but is "
            f"{movers.dtype} of the shape {movers.shape}."
        )
    movers = np.multiply(movers, asked, dtype=np.int64, casting="unsafe")
    chosen = np.arange(len(staying))[:, None] == movers
    wrong = asked & ~(chosen & staying).any(0)
    if any_true(wrong):
        row = wrong.argmax()
        raise BackendError(
            f"In row {row}, the simulator gives the turn to agent number {movers[row]}, which is "
            "not in play."
        )
    return movers  # type: ignore[no-any-return]

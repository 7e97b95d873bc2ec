"""Reads what a batched adapter reports into arrays with an entry for each row and agent."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from marl_wrappers.arrays.errors import CONVERSION_ERRORS, BackendError
from marl_wrappers.arrays.kernels import any_true, for_agents
from marl_wrappers.arrays.reading import cast
from marl_wrappers.stepping.batched.adapter import BatchedStep, BatchedTurn

_BOOL = np.dtype(bool)
_FLOAT64 = np.dtype(np.float64)


class Outcome(NamedTuple):
    """What a report says of each agent, in arrays of `[rows, agents]`.

    Rows that have not moved have no reward and no flag.
    """

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    staying: np.ndarray
    """Who is in play now."""
    unflagged: np.ndarray | None
    """Who has left without a flag. None if the simulator does not say who is in play."""


def read_outcome(
    report: BatchedStep | BatchedTurn, playing: np.ndarray, moved: np.ndarray, started: np.ndarray
) -> Outcome:
    """`playing` holds those who were in play, with none in the rows that have started."""
    shape = playing.shape
    moved = for_agents(moved, shape[1])
    started = for_agents(started, shape[1])
    rewards = np.where(moved, _table("rewards", report.rewards, shape, _FLOAT64), 0.0)
    terminated = moved & _table("terminations", report.terminations, shape, _BOOL)
    truncated = moved & _table("truncations", report.truncations, shape, _BOOL)
    unfinished = ~(terminated | truncated)
    if report.in_play is None:
        return Outcome(rewards, terminated, truncated, (playing | started) & unfinished, None)
    listed = np.where(moved | started, _table("in_play", report.in_play, shape, _BOOL), playing)
    return Outcome(
        rewards, terminated, truncated, listed & unfinished, playing & unfinished & ~listed
    )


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
    return for_agents(array, shape[1]) if array.ndim == 1 else array


def read_movers(turn: BatchedTurn, staying: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """The movers in the rows `asked`, which must be in play there, and 0 in the others."""
    movers: np.ndarray = np.asarray(turn.agent)
    if movers.shape != asked.shape or movers.dtype.kind not in "iu":
        raise BackendError(
            f"A turn's agent must be {len(asked)} whole numbers, one for each row, but is "
            f"{movers.dtype} of the shape {movers.shape}."
        )
    movers = np.multiply(movers, asked, dtype=np.int64, casting="unsafe")
    count = staying.shape[1]
    places = np.arange(0, staying.size, count) + movers
    in_range = movers.view(np.uint64) < count  # where negative numbers are huge
    wrong = asked & ~(in_range & staying.take(places, mode="clip"))
    if any_true(wrong):
        row = wrong.argmax()
        raise BackendError(
            f"In row {row}, the simulator gives the turn to agent number {movers[row]}, which is "
            "not in play."
        )
    return movers  # type: ignore[no-any-return]

"""What a check is, and the two ways in which it can end without passing."""

import dataclasses
import traceback
from collections.abc import Callable
from typing import Any

from marl_wrappers.arrays.errors import with_notes
from marl_wrappers.core.types import Agent
from marl_wrappers.testing.steps import Place


@dataclasses.dataclass(eq=False)
class Skip(Exception):
    """The check could not be exercised. `blocked_by` names a check whose failure is the cause."""

    reason: str
    blocked_by: str | None = None


@dataclasses.dataclass(eq=False)
class Fault(Exception):
    """What a check found. Without a `place`, it is where play has got to."""

    expected: str
    found: str
    agent: Agent | None = None
    place: Place | None = None
    traceback: str | None = None
    fix: str | None = None
    """Replaces the check's own."""

    @classmethod
    def of(cls, error: Exception, place: Place | None) -> "Fault":
        """Any exception as a fault that knows its place and holds on to no environment."""
        if isinstance(error, Fault):
            return dataclasses.replace(error, place=error.place or place)
        movers = list(place.actions[place.number - 1]) if place and place.number else []
        return cls(
            "no exception",
            f"{type(error).__name__}: {with_notes(error)}",
            movers[0] if len(movers) == 1 else None,
            place,
            "".join(traceback.format_exception(error)),
        )


@dataclasses.dataclass(frozen=True)
class Check:
    """A function that raises `Fault` or `Skip`, named after what holds if it does not."""

    function: Callable[[Any], Any]
    fix: str
    warning: bool = False
    unexercised: str | None = None
    """Set for a check of every step: why it is skipped if no step gave it anything to examine."""

    @property
    def name(self) -> str:
        return self.function.__name__


def check(fix: str, *, warning: bool = False) -> Callable[[Callable[[Any], None]], Check]:
    """Declares a check that takes the `Subject`."""
    return lambda function: Check(function, fix, warning)


def step_check(fix: str, *, unexercised: str) -> Callable[[Callable[[Any], bool]], Check]:
    """Declares a check that takes each `RawStep`, and returns whether it examined anything."""
    return lambda function: Check(function, fix, unexercised=unexercised)

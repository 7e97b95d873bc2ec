"""Lets a type checker see the options that a function takes through `**kwargs`."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def checked_like(
    model: Callable[Parameters, object],
) -> Callable[[Callable[..., Result]], Callable[Parameters, Result]]:
    """Makes a checker compare each call with the parameters of `model`. Nothing else changes.

    `Unpack[TypedDict]` cannot do this job, because it would refuse a backend's own keywords.
    """
    return lambda function: function

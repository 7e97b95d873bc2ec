"""The record that tells `make` and `wrap` about one kind of environment."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from marl_wrappers.core.adapter import Adapter
from marl_wrappers.core.types import EnvType, Raw


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """One kind of environment. A package adds its own by a `marl_wrappers.backends` entry point.

    Attributes:
        scheme: What its ids begin with, before the colon. None if it has no ids.
        resolve: From the rest of an id and the `env_type` asked for (or None) to a function that
            makes the environment. That function gets the backend's keywords, and may be pickled.
        ids: Lists the known ids, without the scheme.
        recognises: Whether an object is one of its environments.
        adapt: From such an object and any of `options` to an adapter.
        options: The keywords of `make` and `wrap` that go to `adapt`.
        probe: For the built-in backends, whose raw objects the conformance checks know how to
            drive. Leave it out, and the checks drive your adapter.
        always_check_masks: A masked action is unsafe, so `check_actions=False` has no effect.
        continues_random_stream: One seed fixes all later episodes, so those need none.
        revives_agents: An agent can start several lives in one episode.
        exact_arrays: A turn-based adapter gives masks and `Box` observations as contiguous arrays
            of their exact shape and dtype, so they are copied without a check.
        stateless: The object holds no episode, so the rows of a vector may share one.
    """

    scheme: str | None = None
    resolve: Callable[[str, EnvType | None], Callable[..., Raw]] | None = None
    ids: Callable[[], Iterable[str]] = tuple
    recognises: Callable[[Raw], bool]
    adapt: Callable[..., Adapter]
    options: Sequence[str] = ()
    probe: Callable[..., Any] | None = None
    always_check_masks: bool = False
    continues_random_stream: bool = False
    revives_agents: bool = False
    exact_arrays: bool = False
    stateless: bool = False

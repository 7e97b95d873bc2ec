"""The record that tells `make` and `wrap` about one kind of environment."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.types import EnvType
from marl_wrappers.stepping.adapter import Adapter


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """One kind of environment. A package adds its own by a `marl_wrappers.backends` entry point.

    Attributes:
        scheme: The part of its ids before the colon. None if it has no ids.
        resolve: Takes the rest of an id, and the `env_type` that was asked for or None. It returns
            a function that makes the environment. That function gets the backend's keywords, and
            may be pickled.
        ids: Returns the known ids, without the scheme.
        recognises: Returns whether an object is one of this backend's environments.
        adapt: Takes such an object and any of `options`, and returns an adapter for it.
        options: The keywords of `make` and `wrap` that go to `adapt`.
        always_check_masks: Set it if a masked action is unsafe. Then `check_actions=False` has no
            effect.
        continues_random_stream: Set it if one seed fixes all later episodes. Those then get none.
        revives_agents: Set it if an agent can start several lives in one episode.
        exact_arrays: Set it if a turn-based adapter gives masks and `Box` observations as
            contiguous arrays of their exact shape and dtype. They are then copied without a check.
        keeps_agents: Set it if its convention steps and pays every agent until the episode ends.
            `keep_all_agents` is then True by default.
        tells_time_limits: Set it if the adapter never reports a time limit as termination. The
            environment is then not copied to test that.
        stateless: Set it if the object holds no episode. The rows of a vector may then share one.
    """

    scheme: str | None = None
    resolve: Callable[[str, EnvType | None], Callable[..., Raw]] | None = None
    ids: Callable[[], Iterable[str]] = tuple
    recognises: Callable[[Raw], bool]
    adapt: Callable[..., Adapter]
    options: Sequence[str] = ()
    always_check_masks: bool = False
    continues_random_stream: bool = False
    revives_agents: bool = False
    exact_arrays: bool = False
    keeps_agents: bool = False
    tells_time_limits: bool = False
    stateless: bool = False

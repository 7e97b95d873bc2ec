"""`to_jax`, which is defined apart from its class so that it can be imported without JAX."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from marl_wrappers.arrays.errors import require
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.types import Agent, WithState
from marl_wrappers.factory import closed_on_failure, given_options, make, wrap

if TYPE_CHECKING:
    from marl_wrappers.exports.jax_environment import JaxEnvironment


def to_jax(
    env: object,
    /,
    *,
    groups: Mapping[str, Sequence[Agent]] | None = None,
    with_state: WithState = False,
    check_actions: bool = True,
    keep_all_agents: bool | None = None,
    backend_time_limit: int | Literal[False] | None = None,
    **options: Any,
) -> "JaxEnvironment":
    """Gives an environment of JaxMARL, Pgx or Jumanji as pure functions, which JAX can compile.

    `reset(key)` and `step(state, action)` each return `(state, timestep)`. `current_agent`,
    `extras` and `infos` are functions of the state. Timesteps, actions and specs are those of one
    row of a vector, without the axis of rows. Use `jax.vmap` for many environments.

    Compiled code cannot raise. So an illegal action moves nothing, and gives a reward of NaN.

    Args:
        env: An id or a factory, as for `make`, or an environment of one of these backends.
        **options: They go to the backend or the factory, as in `make`.

    The other arguments are those of `wrap`.

    Raises:
        ValueError: The environment is of another backend, or has a wrapper of this library.
    """
    options |= given_options(
        groups=groups,
        with_state=with_state,
        check_actions=check_actions,
        keep_all_agents=keep_all_agents,
        backend_time_limit=backend_time_limit,
    )
    if not (isinstance(env, str) or callable(env)):
        return _exported(wrap(env, **options))
    made = make(env, **options)
    with closed_on_failure(made):
        return _exported(made)


def _exported(env: Environment) -> "JaxEnvironment":
    """It imports JAX only now, so that a missing backend has named its extra first."""
    export = require("marl_wrappers.exports.jax_environment", "jax")
    return export.JaxEnvironment(env)  # type: ignore[no-any-return]

"""The errors for objects and arguments that no adapter takes, each with its way out."""

import inspect
from collections.abc import Mapping
from numbers import Integral

from marl_wrappers.adapters.inspection import has, instance_of
from marl_wrappers.arrays.errors import BackendError, UnknownOptionsError
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.types import ResetOptions

_OWN_ADAPTER = "subclass ParallelAdapter or SequentialAdapter, and pass that to wrap()"
_OWN_BATCH = "subclass BatchedParallelAdapter"
NO_OPTION_SPLITS = (
    "No option splits arrays with an axis of agents: for those, subclass ParallelAdapter. If this "
    "is a wrapper of Jumanji, pass its `unwrapped` instead."
)

is_jaxmarl = instance_of("jaxmarl.environments.multi_agent_env", "MultiAgentEnv")
is_vmas = instance_of("vmas.simulator.environment.environment", "Environment")


def unknown_kind(env: object) -> TypeError:
    # An environment may be callable too, as a PyTorch module is.
    is_factory = isinstance(env, (str, type)) or (callable(env) and not has(env, "reset", "step"))
    way_out = (
        "For an id or a factory, use make()."
        if is_factory
        else f"For another kind, {_OWN_ADAPTER}."
    )
    return _cannot_wrap(
        env,
        "it is no PettingZoo, OpenSpiel, Gym, RLlib, SMAC, dm_env or Unity environment, nor one of "
        f"JaxMARL, Pgx, Jumanji, VMAS or TextArena. {way_out}",
    )


def refuse_lookalike(env: object) -> None:
    """Refuses what has the methods of one environment, but cannot be driven like one."""
    if reason := _why_not_one(env) or _why_no_reset(env):
        raise _cannot_wrap(env, reason)


def _why_not_one(env: Raw) -> str | None:
    if has(type(env), "all_env_ids", "async_reset"):  # EnvPool, in its Gym and dm_env forms
        return (
            "it is a batch of environments, even with num_envs=1, and no option adapts such a "
            f"pool. To keep it, {_OWN_BATCH}. If Gymnasium has the same game, you can give "
            "make_vector() that id instead."
        )
    if has(env, "single_action_space", "unwrapped") and is_vmas(env.unwrapped):
        return "it is a batch of environments. Pass its `unwrapped`, the simulator itself."
    vector_classes = (instance_of(f"{each}.vector", "VectorEnv") for each in ("gymnasium", "gym"))
    counts_rows = getattr(env, "num_envs", 1) != 1 and has(env, "single_action_space")
    if counts_rows or has(env, "num_envs", "step_wait") or any(of(env) for of in vector_classes):
        return (
            "it is a batch of environments. Give make_vector() the id or a factory of one plain "
            f"environment. If the simulator comes only in batches, {_OWN_BATCH}."
        )
    return None


def _why_no_reset(env: Raw) -> str | None:
    needed = _other_arguments_of_reset(env)
    if not needed:
        return None
    inner = env
    while not is_jaxmarl(inner) and "_env" in getattr(inner, "__dict__", ()):
        inner = inner._env
    if is_jaxmarl(inner):
        return (
            "JaxMARL's wrappers reset at once, which loses the final observation. Pass the "
            f"{type(inner).__name__} inside it, without them. A vector's finished_episodes has "
            "the returns and lengths."
        )
    return (
        f"its reset() needs the arguments {needed}, and no option supplies them. To call it "
        f"yourself, {_OWN_ADAPTER}."
    )


def _other_arguments_of_reset(env: Raw) -> list[str]:
    """Those that it cannot do without, such as the key of a JAX environment."""
    try:
        parameters = inspect.signature(env.reset).parameters
    except (AttributeError, TypeError, ValueError):  # it has none, or one that is written in C
        return []
    return [
        name
        for name, each in parameters.items()
        if each.default is each.empty
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and name not in ("seed", "options")
    ]


def refuse_stacked_agents(env: object, action_space: object) -> None:
    """For one that is taken for one agent, though its action has an entry for each of several."""
    game = getattr(env, "unwrapped", env)
    if getattr(game, "action_space", action_space) != action_space:
        return  # a wrapper has made one agent of them on purpose
    shape = getattr(action_space, "shape", None) or ()
    for name in ("num_agents", "n_agents"):
        count = getattr(game, name, None)
        if isinstance(count, Integral) and count != 1 and count in shape[:1]:
            raise BackendError(
                f"This environment has {name}={count} and one action for them all, so one agent "
                f"would stand for {count}. If it pays one reward and you want that, pass "
                f"multi_agent=False. {NO_OPTION_SPLITS}"
            )


def _cannot_wrap(env: object, reason: str) -> TypeError:
    return TypeError(f"Cannot wrap {env!r:.100}: {reason}")


def refuse_options(options: ResetOptions, reason: str) -> None:
    """For a backend that takes no reset options."""
    if options:
        raise UnknownOptionsError(options, reason)


def refuse_seed(options: Mapping[str, object]) -> None:
    """For a simulator that is seeded at its resets, which would replace this seed."""
    if (seed := options.get("seed")) is not None:
        raise TypeError(
            f"This simulator takes no seed when it is made. Call reset(seed={seed!r}) instead."
        )

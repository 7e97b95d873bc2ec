"""The `Backend` record of each kind of environment. No backend is imported until it is needed."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from marl_wrappers.adapters.inspection import has, instance_of
from marl_wrappers.adapters.refusals import is_jaxmarl, is_vmas, refuse_lookalike, unknown_kind
from marl_wrappers.arrays.errors import import_name, is_import_name, require, require_extra, suggest
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.snapshots import setting_text
from marl_wrappers.core.types import EnvType
from marl_wrappers.stepping.adapter import Adapter, Backend

_ENTRY_POINTS = "marl_wrappers.backends"
_UNITY_METHODS = ("behavior_specs", "get_steps", "set_actions", "reset", "step")


def _later(
    name: str, load: Callable[[str], object] = importlib.import_module
) -> Callable[..., Any]:
    """One of our functions. Its module is imported by `load` when it is called."""
    module, _, function = name.partition(":")

    def call(*args: object, **kwargs: object) -> Any:
        return getattr(load(f"marl_wrappers.{module}"), function)(*args, **kwargs)

    return call


def _has_spaces(env: object, as_methods: bool) -> bool:
    """The observation space may be missing. Then a method counts only beside a list of agents."""
    observed, acted = (getattr(env, f"{kind}_space", None) for kind in ("observation", "action"))
    if acted is None or callable(acted) != as_methods or not has(env, "reset", "step"):
        return False
    if observed is None:
        return not as_methods or has(env, "possible_agents")
    return callable(observed) == as_methods


_is_pettingzoo = instance_of("pettingzoo", "ParallelEnv", "AECEnv")
_is_game = instance_of("pyspiel", "Game")
_is_rl_environment = instance_of("open_spiel.python.rl_environment", "Environment")

# An adapter answers for its own episodes, so several may name one backend.
_ADAPTER = Backend(
    recognises=lambda env: isinstance(env, Adapter), adapt=lambda env: env, stateless=True
)
_OPENSPIEL = Backend(
    scheme="openspiel",
    resolve=_later("adapters.openspiel.games:resolve", lambda ours: require(ours, "open_spiel")),
    ids=_later("adapters.openspiel.games:known_ids"),
    recognises=lambda env: _is_game(env) or _is_rl_environment(env),
    adapt=_later("adapters.openspiel.adapter:adapt"),
    options=["observation_type", "with_history"],
    always_check_masks=True,  # an illegal move can crash the interpreter
    continues_random_stream=True,
    exact_arrays=True,
    tells_time_limits=True,  # its games have none: every end is a rule
    stateless=True,
)
_PETTINGZOO = Backend(
    scheme="pettingzoo",
    resolve=_later("adapters.pettingzoo:resolve", lambda ours: require(ours, "pettingzoo")),
    ids=_later("adapters.pettingzoo:known_ids"),
    recognises=_is_pettingzoo,
    adapt=_later("adapters.pettingzoo:adapt"),
    options=["possible_agents"],
)
# Our own export of a game that continues its stream must not be seeded on each episode either.
_CONTINUING_EXPORT = dataclasses.replace(
    _PETTINGZOO,
    scheme=None,
    recognises=lambda env: _is_pettingzoo(env) and getattr(env, "_continues_random_stream", False),
    continues_random_stream=True,
)
_GYMNASIUM = Backend(
    scheme="gymnasium",
    resolve=functools.partial(_later("adapters.gymnasium:resolve"), "gymnasium"),
    ids=_later("adapters.gymnasium:known_ids"),
    recognises=instance_of("gymnasium", "Env"),
    adapt=_later("adapters.gymnasium:GymAdapter"),
    options=["multi_agent"],
    keeps_agents=True,  # a list has an entry for every agent on every step
)
_GYM = dataclasses.replace(
    _GYMNASIUM,
    scheme="gym",
    resolve=functools.partial(_later("adapters.gymnasium:resolve"), "gym"),
    ids=tuple,
    recognises=instance_of("gym", "Env"),
)
_UNITY = Backend(
    recognises=lambda env: has(env, *_UNITY_METHODS),
    adapt=_later("adapters.unity:UnityAdapter"),
    options=["max_agents", "max_steps"],
    revives_agents=True,
    tells_time_limits=True,
)
_LIKE_PETTINGZOO = dataclasses.replace(
    _PETTINGZOO, scheme=None, recognises=lambda env: _has_spaces(env, as_methods=True)
)
_LIKE_GYM = dataclasses.replace(
    _GYMNASIUM, scheme=None, recognises=lambda env: _has_spaces(env, as_methods=False)
)
_RLLIB = Backend(
    recognises=_later("adapters.rllib:recognises"),
    adapt=_later("adapters.rllib:RLlibAdapter"),
    options=["possible_agents", "multi_agent"],
)
_SMAC = Backend(
    recognises=_later("adapters.smac:recognises"),
    adapt=_later("adapters.smac:SMACAdapter"),
)
_DM_ENV = Backend(
    recognises=_later("adapters.dm_env:recognises"),
    adapt=_later("adapters.dm_env:DmEnvAdapter"),
    options=["multi_agent"],
)


def _of_extra(package: str, recognises: Callable[[Raw], bool], **traits: Any) -> Backend:
    """One that an extra installs. Its package, extra, scheme and our module have one name."""
    ids = _later(f"adapters.{package}:known_ids")
    return Backend(
        scheme=package,
        resolve=_later(f"adapters.{package}:resolve", lambda ours: require_extra(ours, package)),
        ids=lambda: ids() if importlib.util.find_spec(package) else (),
        recognises=recognises,
        adapt=_later(f"adapters.{package}:adapt"),
        **traits,
    )


_BY_CLASS = (
    _ADAPTER,
    _OPENSPIEL,
    _CONTINUING_EXPORT,
    _PETTINGZOO,
    _of_extra("jaxmarl", is_jaxmarl, stateless=True, keeps_agents=True),
    _of_extra("pgx", instance_of("pgx.core", "Env"), stateless=True),
    _of_extra(
        "jumanji", instance_of("jumanji.env", "Environment"), stateless=True, keeps_agents=True
    ),
    _of_extra("vmas", is_vmas),
    _of_extra(
        "textarena",
        instance_of("textarena.core", "Env"),
        options=["num_players"],
        tells_time_limits=True,  # a limit on turns is a rule, which gives a result
    ),
)
_BEFORE_GYM = (_LIKE_PETTINGZOO, _RLLIB, _SMAC)  # they often have Gym's base class too
_FROM_GYM_ON = (_GYMNASIUM, _GYM, _UNITY, _DM_ENV, _LIKE_GYM)
_BUILT_IN = (*_BY_CLASS, *_BEFORE_GYM, *_FROM_GYM_ON)


@functools.cache
def _plug_ins() -> dict[str, importlib.metadata.EntryPoint]:
    return {each.name: each for each in importlib.metadata.entry_points(group=_ENTRY_POINTS)}


def _load(scheme: str) -> Backend:
    backend = _plug_ins()[scheme].load()
    if not isinstance(backend, Backend) or backend.scheme not in (None, scheme):
        raise TypeError(
            f"The entry point {scheme!r} of {_ENTRY_POINTS} must name a marl_wrappers.Backend "
            f"with that scheme, not {backend!r:.100}. Correct or remove the package that has it."
        )
    return backend


def _working_plug_ins() -> Iterator[Backend]:
    """A broken one is an error only for its own ids."""
    for scheme in _plug_ins():
        try:
            backend = _load(scheme)
        except Exception as error:
            warnings.warn(f"The plug-in {scheme!r} cannot be loaded: {error!r}", stacklevel=1)
        else:
            yield backend


def _backend_named(scheme: str) -> Backend | None:
    """Ours come first, so that no plug-in can replace one."""
    ours = next((each for each in _BUILT_IN if each.scheme == scheme), None)
    return _load(scheme) if ours is None and scheme in _plug_ins() else ours


def known_ids() -> list[str]:
    """The ids that the required backends and the plug-ins have registered."""
    backends = (*_BUILT_IN, *_working_plug_ins())
    return [f"{each.scheme}:{name}" for each in backends if each.scheme for name in each.ids()]


class Resolved(NamedTuple):
    factory: Callable[..., Raw]
    adapter_options: set[str]
    """The keywords that go to the adapter, and not to the factory."""


def resolve(target: Raw, env_type: EnvType | None) -> Resolved:
    """Finds the function that makes the backend of an id, or checks a factory."""
    if isinstance(target, str):
        scheme, _, name = target.strip().partition(":")
        backend = _backend_named(scheme)
        if backend is not None and backend.resolve is not None and name:
            # Gym's registries hold games with dicts by agent too.
            options = {*backend.options, *(_RLLIB.options if backend in (_GYMNASIUM, _GYM) else ())}
            return Resolved(backend.resolve(name, env_type), options)
        target = _import_factory(scheme, name)
    if not callable(target):
        raise TypeError(
            f"Expected an id or a function that makes an environment, not {target!r:.100}. "
            "Pass its class or a lambda that makes a new one. To adapt just this one, use wrap()."
        )
    ours = {option for backend in _BUILT_IN for option in backend.options}
    # Far more factories have these keywords than return an environment of Unity or TextArena.
    theirs = {name for name in ("max_steps", "num_players") if _may_take(target, name)}
    return Resolved(target, ours - theirs)


def _may_take(factory: Callable[..., Raw], keyword: str) -> bool:
    try:
        inspect.signature(factory).bind_partial(**{keyword: None})
    except TypeError:
        return False
    except ValueError:  # a function written in C does not say
        pass
    return True


def is_plain_id(text: str) -> bool:
    """Whether an id only picks a game of an installed backend, and names no code of its own."""
    scheme, _, name = text.strip().partition(":")
    backend = _backend_named(scheme)
    if backend is None or backend.resolve is None or not name or ":" in name:
        return False
    return backend in _BUILT_IN or name in backend.ids()  # a plug-in may take any name for a file


def _import_factory(module: str, name: str) -> Raw:
    text = f"{module}:{name}" if name else module
    if module.endswith(".py") and os.path.isfile(module):
        raise ValueError(
            f"{text!r} names a file. Write 'module:factory', without the .py, for a module that "
            "Python can import, and the function or class in it that makes the environment."
        )
    schemes = [*(backend.scheme for backend in _BUILT_IN if backend.scheme), *_plug_ins()]
    if not is_import_name(text):
        ids = known_ids()
        same = [each for each in ids if each.partition(":")[2] == text]
        raise ValueError(
            f"{text!r} is not an environment id.{suggest(text, same or ids, cutoff=0.4)} "
            f"An id is 'backend:name', with a backend from {schemes}, or 'module:factory'."
        )
    try:
        return import_name(text, suggest(module, schemes))
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # it exists, and its own import failed
            raise
        raise ValueError(
            f"In the id {text!r}, {module!r} is neither a backend ({', '.join(schemes)}) nor a "
            f"module that can be imported.{suggest(module, schemes)}"
        ) from None


def _candidates(env: object, name: str | None, options: Mapping[str, Any]) -> Iterator[Backend]:
    """A plug-in adapts what its own ids make, and any object that is of no class that we know."""
    named = _backend_named(name.strip().partition(":")[0]) if name else None
    if named not in (None, *_BUILT_IN):
        yield named
    yield from _BY_CLASS
    if not (_GYMNASIUM.recognises(env) or _GYM.recognises(env)):
        yield from _working_plug_ins()
    refuse_lookalike(env)
    multi_agent, agents = options.get("multi_agent"), options.get("possible_agents")
    if multi_agent and _LIKE_GYM.recognises(env):
        yield dataclasses.replace(_RLLIB, recognises=_later("adapters.rllib:could_be"))
    yield from (each for each in _BEFORE_GYM if each is not _RLLIB or multi_agent is not False)
    if (multi_agent or (multi_agent is None and agents)) and _LIKE_GYM.recognises(env):
        observes = _later("adapters.rllib:observes_unlisted_agents")
        yield dataclasses.replace(_RLLIB, recognises=lambda env: observes(env, agents))
    yield from _FROM_GYM_ON


def backend_of(env: object, name: str | None, options: Mapping[str, Any]) -> Backend:
    """`name` is the id that made it, and `options` are those for its adapter."""
    if not isinstance(env, (str, type)):
        for backend in _candidates(env, name, options):
            if backend.recognises(env):
                return backend
    raise unknown_kind(env)


def settings_of(env: object) -> str:
    """The class of a backend's object, and the arguments that it tells of."""
    if _is_game(env) or _is_rl_environment(env):
        return str(getattr(env, "game", env))
    inner = getattr(env, "unwrapped", env)
    own = getattr(inner, "__dict__", {})
    told = [own.get("_ezpickle_args"), own.get("_ezpickle_kwargs")]
    return f"{type(env).__name__} of {type(inner).__name__} {setting_text(told)}"


def adapt(env: object, backend: Backend, options: dict[str, Any]) -> Adapter:
    known = list(backend.options)
    for option in options.keys() - known:
        raise TypeError(
            f"The option {option!r} does not apply to {type(env).__name__}, whose own options "
            f"are {known}.{suggest(option, known)} If it is an argument of the backend or of your "
            f"factory, give make() a factory that has it: functools.partial(factory, {option}=...)."
        )
    return backend.adapt(env, **options)

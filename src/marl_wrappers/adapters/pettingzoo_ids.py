"""PettingZoo's ids, such as `classic/tictactoe-v3`."""

import contextlib
import functools
import importlib
import importlib.util
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pettingzoo

from marl_wrappers.arrays.errors import require, suggest
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.types import EnvType

_HAS_REGISTRY = hasattr(pettingzoo, "aec_registry")  # since PettingZoo 1.27
_PACKAGES = {
    "atari": "pettingzoo.atari",
    "butterfly": "pettingzoo.butterfly",
    "classic": "pettingzoo.classic",
    "mpe": "mpe2",
    "sisl": "pettingzoo.sisl",
}


def known_ids() -> list[str]:
    if not _HAS_REGISTRY:
        return sorted(_modules())
    with contextlib.suppress(ImportError):
        importlib.import_module("mpe2")
    return sorted({*pettingzoo.aec_registry, *pettingzoo.parallel_registry})


def resolve(name: str, env_type: EnvType | None) -> Callable[..., Raw]:
    """A function that makes the environment, and that works in another process too."""
    if name.startswith("mpe/"):
        require("mpe2", "mpe2", "games")
    found = _from_registry(name) if _HAS_REGISTRY else _from_module(name)
    if not found:
        ids = known_ids()
        same_name = [each for each in ids if each.rpartition("/")[2].startswith(name)]
        hint = f" Did you mean {same_name[0]!r}?" if same_name else suggest(name, ids)
        if not _HAS_REGISTRY:
            hint += " Ids that other packages register need pettingzoo 1.27 or newer."
        raise ValueError(f"PettingZoo has no environment {name!r}.{hint}")
    if env_type is EnvType.PARALLEL and env_type not in found:
        raise ValueError(
            f"{name!r} has no parallel form. Use env_type='sequential', or leave it out."
        )
    build = found[env_type] if env_type in found else next(iter(found.values()))
    return functools.partial(_with_real_frames, build)


def _with_real_frames(build: Callable[..., Raw], /, **options: Any) -> Raw:
    """Some games that observe their screen draw on it only if they have a `render_mode`."""
    env = build(**options)
    if "render_mode" in options or getattr(env, "render_mode", "unknown") is not None:
        return env
    can_draw = "rgb_array" in getattr(env, "metadata", {}).get("render_modes", ())
    agents = getattr(env, "possible_agents", ())
    if not (can_draw and any(_holds_image(env.observation_space(agent)) for agent in agents)):
        return env
    # The first is dropped unused. Closing it would quit pygame for every game in this process.
    return build(**options, render_mode="rgb_array")


def _holds_image(space: Raw) -> bool:
    if (parts := getattr(space, "spaces", None)) is not None:
        return any(map(_holds_image, parts.values() if isinstance(parts, Mapping) else parts))
    is_grid = space.dtype == np.uint8 and len(space.shape or ()) in (2, 3)
    return bool(is_grid and np.max(getattr(space, "high", 0)) == 255)


def _from_registry(name: str) -> dict[EnvType, Callable[..., Raw]]:
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    found: dict[EnvType, Callable[..., Raw]] = {}
    for form, registry in ((EnvType.PARALLEL, "parallel"), (EnvType.SEQUENTIAL, "aec")):
        with contextlib.suppress(PettingZooRegistryError):
            found[form] = functools.partial(_make, registry, pettingzoo.spec(registry, name))
    return found


def _make(registry: Any, spec: Any, /, **options: Any) -> Raw:
    from pettingzoo.env_registry.exceptions import FailedToImport

    try:
        return pettingzoo.make(registry, spec, **options)
    except FailedToImport as error:
        raise _missing(spec.id, error.__cause__) from error


def _missing(name: str, cause: BaseException | None) -> ImportError:
    family = name.partition("/")[0]
    has_extra = _PACKAGES.get(family, "").startswith("pettingzoo.")
    command = f" with: pip install 'pettingzoo[{family}]'" if has_extra else "."
    return ImportError(f"{name} needs more packages ({cause}). Install them{command}")


def _modules() -> dict[str, str]:
    """Without a registry, each id is a module, such as `pettingzoo.classic.tictactoe_v3`."""
    found = {}
    for family, package in _PACKAGES.items():
        spec = importlib.util.find_spec(package)
        for module in pkgutil.iter_modules(spec.submodule_search_locations if spec else []):
            if match := re.fullmatch(r"(\w+)_(v\d+)", module.name):
                found[f"{family}/{match[1]}-{match[2]}"] = f"{package}.{module.name}"
    return found


def _from_module(name: str) -> dict[EnvType, Callable[..., Raw]]:
    modules = _modules()
    name = re.sub(r"_(v\d+)$", r"-\1", name)
    matches = [each for each in modules if name in (each, each.rpartition("-")[0])]
    if not matches:
        return {}
    try:
        module = importlib.import_module(modules[matches[0]])
    except ImportError as error:
        raise _missing(matches[0], error) from error
    return {
        form: functools.partial(_call, module.__name__, function)
        for form, function in ((EnvType.PARALLEL, "parallel_env"), (EnvType.SEQUENTIAL, "env"))
        if function in vars(module)
    }


def _call(module: str, function: str, /, **options: Any) -> Raw:
    return getattr(importlib.import_module(module), function)(**options)

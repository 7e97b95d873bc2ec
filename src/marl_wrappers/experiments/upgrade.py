"""Loads the pickles in older checkpoints, which name private modules as they were then.

When a class that a pickled executor can hold is moved or changes its attributes, say so here.
"""

import importlib
import pickle
import types
from typing import Any

import numpy as np

import marl_wrappers
from marl_wrappers.arrays.spaces import AnyText
from marl_wrappers.batches.description import Description
from marl_wrappers.batches.summaries import EpisodeTable
from marl_wrappers.rollouts.asking import Memories
from marl_wrappers.rollouts.caller import PolicyCaller
from marl_wrappers.rollouts.executor import Contexts
from marl_wrappers.rollouts.scores import PlayerResult

_PUBLIC = ("marl_wrappers", "marl_wrappers.experiments")
_UNUSED_PARTS = {f"marl_wrappers.core.{name}" for name in ("gate", "actions", "reading")}
"""Version 0.1 stored a `PolicyExecutor` with objects of these, which it no longer needs."""


class _StoredPolicyCaller(PolicyCaller):
    """It turns into a `PolicyCaller` as it gets its attributes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if gate := state.pop("_gate", None):  # version 0.1, which had only plain functions
            state.update(_agents=vars(gate)["_layout"].agents, _check_masks=gate.check_masks)
            del state["checker"]
        vars(self).update(takes_context=False, memory_model=None, memory_form=None, fixed_rows=None)
        vars(self).update(state)
        self.__class__ = PolicyCaller  # type: ignore[assignment]


class _StoredPlayerResult(PlayerResult):
    """Version 0.2 kept no values by episode."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"returns": np.zeros(0), "infos": {}} | state)
        object.__setattr__(self, "__class__", PlayerResult)


_MOVED = {
    "AnyText": AnyText,
    "Contexts": Contexts,
    "Description": Description,
    "EpisodeTable": EpisodeTable,
    "Memories": Memories,
    "PlayerResult": _StoredPlayerResult,
    "PolicyCaller": _StoredPolicyCaller,
}
"""By their stored name, the classes in a `PolicyExecutor`, a batch, an evaluation and a space."""


def _subimport(module: str) -> types.ModuleType:
    """With a script's function, cloudpickle stores each submodule that its names could spell."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        if not module.startswith("marl_wrappers."):
            raise
        return marl_wrappers


class UpgradingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if module in _UNUSED_PARTS:
            return types.SimpleNamespace
        if (package, name) == ("cloudpickle", "subimport"):
            return _subimport
        if package == "marl_wrappers":
            if name in _MOVED:
                return _MOVED[name]
            for public in map(importlib.import_module, _PUBLIC):  # wherever it is defined today
                if name in public.__all__:
                    return getattr(public, name)
        return super().find_class(module, name)

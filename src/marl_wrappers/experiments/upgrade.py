"""Loads the pickles in older checkpoints, which name private modules as they were then.

When a class that a pickled executor can hold is moved or changes its attributes, say so here.
"""

import pickle
import types
from typing import Any

import marl_wrappers
from marl_wrappers.arrays.spaces import AnyText
from marl_wrappers.batches.description import Description
from marl_wrappers.batches.summaries import EpisodeTable
from marl_wrappers.rollouts.asking import Memories
from marl_wrappers.rollouts.caller import PolicyCaller
from marl_wrappers.rollouts.executor import Contexts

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


_MOVED = {
    "AnyText": AnyText,
    "Contexts": Contexts,
    "Description": Description,
    "EpisodeTable": EpisodeTable,
    "Memories": Memories,
    "PolicyCaller": _StoredPolicyCaller,
}
"""The private classes in a `PolicyExecutor`, a `SampleBatch` and a space, by their stored name."""


class UpgradingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in _UNUSED_PARTS:
            return types.SimpleNamespace
        if module.partition(".")[0] == "marl_wrappers":
            if name in _MOVED:
                return _MOVED[name]
            if name in dir(marl_wrappers):  # wherever it is defined today
                return getattr(marl_wrappers, name)
        return super().find_class(module, name)

"""Stores a state that is no nest of arrays and plain values. Loading it runs code."""

import contextlib
import io
import pickletools
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np

from marl_wrappers.core.environment import Environment
from marl_wrappers.experiments.upgrade import UpgradingUnpickler

_PICKLE = "pickle"


def pickle_to_arrays(state: object, env: Environment) -> dict[str, np.ndarray]:
    pickler = _Pickler(buffer := io.BytesIO())
    pickler.env = env
    pickler.dump(state)
    return {_PICKLE: np.frombuffer(buffer.getvalue(), np.uint8)}


def unpickle_from_arrays(arrays: Mapping[str, np.ndarray], env: Environment) -> Any:
    unpickler = _Unpickler(io.BytesIO(arrays[_PICKLE].tobytes()))
    unpickler.env = env
    return unpickler.load()


def names_in_pickle(arrays: Mapping[str, np.ndarray]) -> list[str]:
    """What it imports, read without running it. This is for a message: a pickle can hide names."""
    names = []
    pushed: list[object] = [None, None]
    memo: list[object] = []
    with contextlib.suppress(ValueError, LookupError):
        for operation, argument, _ in pickletools.genops(arrays[_PICKLE].tobytes()):
            if operation.name == "GLOBAL":
                names.append(str(argument).replace(" ", ":"))
            elif operation.name == "STACK_GLOBAL":
                names.append("{}:{}".format(*pushed))
            if operation.name == "MEMOIZE":
                memo.append(pushed[-1])
            elif operation.name != "FRAME":
                recalled = operation.name.endswith("GET")
                pushed = [pushed[-1], memo[int(str(argument))] if recalled else argument]
    return list(dict.fromkeys(names))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Stores a reference in place of the environment, which executors often hold."""

    env: Environment

    def persistent_id(self, value: Any) -> str | None:
        return "env" if value is self.env else None


class _Unpickler(UpgradingUnpickler):
    env: Environment

    def persistent_load(self, reference: Any) -> Environment:
        return self.env

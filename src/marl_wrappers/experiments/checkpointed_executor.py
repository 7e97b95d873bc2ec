"""A run's executor: what it is shown in each phase, and how it is saved."""

import io
import pickle
import types
import warnings
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np

from marl_wrappers.core.environment import Environment
from marl_wrappers.experiments.building import BUILT_IN_EXECUTORS, make_executor
from marl_wrappers.experiments.checkpoints import Checkpoint
from marl_wrappers.loops.executor import Executor, Phase, complete, for_evaluation
from marl_wrappers.loops.random import RandomExecutor

_ARRAYS = "arrays"
_PICKLED_STATE = "pickled state"
PICKLED_EXECUTOR = "pickled executor"
_UNSAVED = "what it learns is not kept, and --resume plays those episodes again"
_RETIRED_MODULES = {f"marl_wrappers.core.{name}" for name in ("gate", "actions", "reading")}


class CheckpointedExecutor:
    def __init__(self, name: str, arguments: Mapping[str, Any], env: Environment, seed: int):
        self._executor = make_executor(name, arguments, env, seed)
        self._env = env
        kinds = {kind: known for known, kind in BUILT_IN_EXECUTORS.items()}
        self.name = kinds.get(type(self._executor), name)
        self._has_state = hasattr(self._executor, "state_dict")
        if self._has_state != hasattr(self._executor, "load_state_dict"):
            raise ValueError(f"{name} needs both state_dict() and load_state_dict(), or neither.")

    @property
    def executor(self) -> Any:
        """The user's own object."""
        return self._executor

    def for_episode(self, phase: Phase, seed: int) -> Executor:
        """What the loop drives. Heatup only shows the executor outcomes; evaluation shows none."""
        if hasattr(self._executor, "set_phase"):
            self._executor.set_phase(phase)
        if phase == "eval":
            return for_evaluation(self._executor)
        executor = complete(self._executor)
        if phase == "train":
            return executor
        view = RandomExecutor(self._env, seed)
        for method in ("observe_first", "observe"):
            setattr(view, method, getattr(executor, method))
        return view

    def metrics(self) -> Mapping[Any, Any]:
        return getattr(self._executor, "get_metrics", dict)()

    def export(self, otherwise: str = _UNSAVED) -> tuple[str, dict[str, np.ndarray]] | None:
        """The form in which the executor is stored and its arrays, or None after a warning."""
        state = self._executor.state_dict() if self._has_state else self._executor
        if self._has_state and _is_flat(state):
            return _ARRAYS, dict(state)
        pickler = _Pickler(buffer := io.BytesIO())
        pickler.env = self._env
        try:
            pickler.dump(state)
        except Exception as error:
            warnings.warn(
                f"The executor {self.name} cannot be saved ({error}), so {otherwise}. Give it "
                "state_dict() and load_state_dict().",
                stacklevel=1,
            )
            return None
        form = _PICKLED_STATE if self._has_state else PICKLED_EXECUTOR
        return form, {"pickle": np.frombuffer(buffer.getvalue(), np.uint8)}

    def load(self, checkpoint: Checkpoint, keep_random: bool) -> None:
        saver = checkpoint.executor_name
        form = checkpoint.executor_form
        built_in = bool({saver, self.name} & BUILT_IN_EXECUTORS.keys())
        if saver != self.name and (built_in or form != _ARRAYS):
            raise ValueError(
                f"The checkpoint comes from the executor {saver}, not {self.name}. "
                f"Use --executor {saver}."
            )
        if (built_in and form != _ARRAYS) or self._has_state == (form == PICKLED_EXECUTOR):
            raise ValueError(f"The checkpoint holds {form}, which {self.name} does not load.")
        state: Any = checkpoint.executor
        if form != _ARRAYS:
            unpickler = _Unpickler(io.BytesIO(state["pickle"].tobytes()))
            unpickler.env = self._env
            state = unpickler.load()
        elif keep_random:
            own = self._executor.state_dict()
            state = state | {key: own[key] for key in own if key.startswith("random/")}
        if self._has_state:
            self._executor.load_state_dict(state)
        else:
            self._executor = state


def _is_flat(state: Any) -> bool:
    return isinstance(state, Mapping) and all(
        isinstance(key, str) and type(value) is np.ndarray and not value.dtype.hasobject
        for key, value in state.items()
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Stores a reference in place of the environment, which executors often hold."""

    env: Environment

    def persistent_id(self, value: Any) -> str | None:
        return "env" if value is self.env else None


class _Unpickler(pickle.Unpickler):
    env: Environment

    def find_class(self, module: str, name: str) -> Any:
        # The first release stored a PolicyExecutor with private parts that it no longer needs.
        if module in _RETIRED_MODULES:
            return types.SimpleNamespace
        return super().find_class(module, name)

    def persistent_load(self, reference: Any) -> Environment:
        return self.env

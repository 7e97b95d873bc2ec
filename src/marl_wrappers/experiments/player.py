"""A run's executor or learner: what it is shown in each phase, and how it is saved."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from marl_wrappers.core.copying import pickles_by_default
from marl_wrappers.core.environment import Environment
from marl_wrappers.experiments.building import BUILT_IN_EXECUTORS, is_our_executor, make_player
from marl_wrappers.experiments.checkpoints import (
    ARRAYS,
    ATTRIBUTES,
    NEST,
    PICKLED_EXECUTOR,
    PICKLED_FORMS,
    PICKLED_STATE,
    WHOLE_FORMS,
    Checkpoint,
)
from marl_wrappers.experiments.learners import as_executor
from marl_wrappers.experiments.settings import Role
from marl_wrappers.experiments.states import (
    NotANestError,
    is_plain_array,
    nest_from_arrays,
    nest_to_arrays,
    pickle_to_arrays,
    unpickle_from_arrays,
)
from marl_wrappers.experiments.trust import Trust, code_in_state
from marl_wrappers.loops.executor import Executor, Phase, complete, for_evaluation, is_executor
from marl_wrappers.loops.random import RandomExecutor
from marl_wrappers.rollouts.executor import Contexts


class Player:
    """Makes an executor or a learner by name, and moves its state to and from checkpoints.

    Attributes:
        own: The user's own object.
    """

    def __init__(
        self, role: Role, name: str, arguments: Mapping[str, object], env: Environment, seed: int
    ) -> None:
        self.own = make_player(role, name, arguments, env, seed)
        self.role = role
        self._env = env
        self._contexts: Contexts | None = None
        kinds = {kind: known for known, kind in BUILT_IN_EXECUTORS.items()}
        self.name = kinds.get(type(self.own), name)
        self._has_state = hasattr(self.own, "state_dict")
        if self._has_state != hasattr(self.own, "load_state_dict"):
            raise ValueError(f"{name} needs both state_dict() and load_state_dict(), or neither.")

    def set_phase(self, phase: Phase) -> None:
        if hasattr(self.own, "set_phase"):
            self.own.set_phase(phase)

    def for_episode(self, env: Environment, phase: Phase, seed: int) -> Executor:
        """What the loop drives. Heatup only shows the executor outcomes; evaluation shows none.

        A learner plays a single environment only in an evaluation against another player.
        """
        self.set_phase(phase)
        if self.role == "learner" or not is_executor(self.own):
            self._contexts = self._contexts or Contexts(env)
            return as_executor(self.own, env, self._contexts, seed)
        if phase == "eval":
            return for_evaluation(self.own)
        executor = complete(self.own)
        if phase == "train":
            return executor
        view = RandomExecutor(env, seed)
        for method in ("observe_first", "observe"):
            setattr(view, method, getattr(executor, method))
        return view

    def metrics(self) -> Mapping[str, object]:
        return getattr(self.own, "get_metrics", dict)()

    def export(self) -> tuple[str, dict[str, np.ndarray]]:
        """The form in which the executor is stored, and its arrays. A pickle is the last resort."""
        state = self.own.state_dict() if self._has_state else self.own
        if state is None and self.role == "learner":  # most likely a forgotten `return`
            raise ValueError(
                f"The state_dict() of the learner {self.name} returned None, so its checkpoints "
                "would hold nothing. Return its state, or {} if it has none."
            )
        if self._has_state and _is_flat(state):
            return ARRAYS, dict(state)
        with contextlib.suppress(NotANestError):
            if self._has_state:
                return NEST, nest_to_arrays(state, self._env)
            if _is_only_attributes(state):
                return ATTRIBUTES, nest_to_arrays((type(state).__name__, vars(state)), self._env)
        try:
            arrays = pickle_to_arrays(state, self._env)
        except Exception as error:
            raise ValueError(
                f"The {self.role} {self.name} cannot be saved ({error}). Give it a state_dict() of "
                "arrays and plain values, and load_state_dict(). Or give --keep-checkpoints 0, "
                "and what it learns is not kept."
            ) from error
        return PICKLED_STATE if self._has_state else PICKLED_EXECUTOR, arrays

    def load(self, checkpoint: Checkpoint, source: Path, trust: Trust, keep_random: bool) -> None:
        form = checkpoint.executor_form
        trust.check(code_in_state(form, checkpoint.executor), source)
        self._check_saver(checkpoint.role, checkpoint.executor_name, form)
        state: Any = checkpoint.executor
        if form in PICKLED_FORMS:
            state = unpickle_from_arrays(state, self._env)
        elif form != ARRAYS:
            state = nest_from_arrays(state, self._env)
        if form == PICKLED_EXECUTOR:
            self.own = state
        elif form == ATTRIBUTES:
            self._set_attributes(*state)
        else:
            if keep_random and isinstance(state, dict):
                own = self.own.state_dict()
                state.update({key: own[key] for key in own if str(key).startswith("random/")})
            self.own.load_state_dict(state)

    def _set_attributes(self, class_name: str, attributes: dict[str, object]) -> None:
        if class_name != type(self.own).__name__:
            raise ValueError(
                f"The checkpoint holds a {class_name}, but {self.name} has made a "
                f"{type(self.own).__name__}. Give the --set that it was learned with."
            )
        vars(self.own).clear()
        vars(self.own).update(attributes)

    def _check_saver(self, role: Role, saver: str, form: str) -> None:
        built_in = bool({saver, self.name} & BUILT_IN_EXECUTORS.keys())
        if saver != self.name and (built_in or form != ARRAYS):
            raise ValueError(
                f"The checkpoint comes from the {role} {saver}, not {self.name}. Use --{role} "
                f"{saver}{'' if is_our_executor(saver) else ', if you trust that code'}."
            )
        if (built_in and form != ARRAYS) or self._has_state == (form in WHOLE_FORMS):
            raise ValueError(
                f"The checkpoint has the form {form!r}, which {self.name} cannot load."
            )


def _is_flat(state: object) -> bool:
    return isinstance(state, Mapping) and all(
        isinstance(key, str) and is_plain_array(value) for key, value in state.items()
    )


def _is_only_attributes(executor: object) -> bool:
    """Whether a pickle would hold nothing but the name of its class and `vars(executor)`."""
    kind = type(executor)
    # Any other class is pickled with the variables that its methods use.
    importable = kind.__module__ != "__main__" and kind is getattr(
        sys.modules.get(kind.__module__), kind.__qualname__, None
    )
    return (
        importable
        and hasattr(executor, "__dict__")
        and pickles_by_default(kind)
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
    )

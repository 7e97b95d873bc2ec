"""A source with the hooks of its wrappers, stepped in array form."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from marl_wrappers.core.layout import Layout
from marl_wrappers.core.seeding import row_seeds
from marl_wrappers.core.source import Actions, Source
from marl_wrappers.core.statistics import FIELDS, Moments, State, checked_state
from marl_wrappers.core.step import Step

StepHook = Callable[[Step], None]
ActionHook = Callable[[Actions], Actions]


class Stack:
    """Runs actions down through a flat list of hooks to the source, and each step back up.

    A wrapper's stack extends the stack below it and shares its source. The source remembers
    which stack drives the episode, since only that one's hooks have seen all of it. While a step
    runs there is no driver, so none is left if it fails.
    """

    def __init__(self, source: Source, step_hooks: tuple[StepHook, ...] = ()) -> None:
        self.source, self.layout = source, source.layout
        self.moments: dict[str, Moments] = {}
        self._step_hooks = step_hooks
        self._action_hooks: tuple[ActionHook, ...] = ()
        self._lineage: tuple[object, ...] = (object(),)

    def extended(
        self,
        layout: Layout,
        step_hook: StepHook | None = None,
        action_hook: ActionHook | None = None,
    ) -> "Stack":
        stack = copy.copy(self)
        stack.layout, stack.moments = layout, dict(self.moments)
        stack._lineage = (*self._lineage, object())
        if step_hook is not None:
            stack._step_hooks = (*self._step_hooks, step_hook)
        if action_hook is not None:
            stack._action_hooks = (action_hook, *self._action_hooks)
        return stack

    @property
    def bare(self) -> bool:
        return not (self._step_hooks or self._action_hooks)

    def seed(self, seed: Any) -> None:
        self._check_open()
        self._check_idle()
        self.source.seed(row_seeds(seed, self.layout.num_envs))

    def reset(self, options: dict[str, Any] | None, seed: Any = None) -> Step:
        self._check_open()
        source = self.source
        if source.in_flight:  # workers have taken that step, so every source must
            source.in_flight, source.driver = False, None
            source.recv()
        if seed is not None:
            source.seed(row_seeds(seed, self.layout.num_envs))
        source.driver, source.options = None, options and copy.copy(options)
        return self._finish(source.reset(source.options))

    def begin(self) -> Step:
        """The reset that a step stands for when this stack has no episode to continue."""
        self._check_open()
        if self.source.driver is None and self.source.latest is not None:
            raise RuntimeError("An earlier step failed, so its episode cannot go on. Call reset().")
        return self.reset(self.source.options)

    def awaiting(self) -> Step | None:
        """The step that the next actions answer, or None if a reset must come first."""
        source = self.source
        driver = source.driver
        if driver is self._lineage and not source.in_flight:
            return source.latest
        self._check_idle()
        if driver is not None and driver[: len(self._lineage)] == self._lineage:
            raise RuntimeError(
                "This episode was started through a wrapper around this environment. "
                "Step that wrapper, or call reset() here."
            )
        return None

    def step(self, actions: Actions | None) -> Step:
        """Takes checked actions, or None if nobody acts. It is `send` and `recv` with no calls."""
        if actions is not None:
            for hook in self._action_hooks:
                actions = hook(actions)
        source = self.source
        source.driver = None
        step = source.step(actions)
        for step_hook in self._step_hooks:
            step_hook(step)
        source.latest, source.driver = step, self._lineage
        return step

    def send(self, actions: Actions | None) -> None:
        if actions is not None:
            for hook in self._action_hooks:
                actions = hook(actions)
        self.source.driver = None
        self.source.send(actions)
        self.source.driver, self.source.in_flight = self._lineage, True

    def recv(self) -> Step:
        if not self.source.in_flight or self.source.driver is not self._lineage:
            raise RuntimeError("There is nothing to receive. Call send(actions) before recv().")
        self.source.driver, self.source.in_flight = None, False
        return self._finish(self.source.recv())

    def _finish(self, step: Step) -> Step:
        for hook in self._step_hooks:
            hook(step)
        self.source.latest, self.source.driver = step, self._lineage
        return step

    def ask(self, question: str) -> list[Any]:
        if question != "environment":
            self._check_open()
            self._check_idle()
        return self.source.ask(question)

    def close(self) -> None:
        if not self.source.closed:
            self.source.closed, self.source.driver, self.source.in_flight = True, None, False
            self.source.close()

    def _check_open(self) -> None:
        if self.source.closed:
            raise RuntimeError("This environment is closed. Make a new one.")

    def _check_idle(self) -> None:
        if self.source.in_flight:
            raise RuntimeError("A step that send() began is under way. Call recv() first.")

    def state_dict(self) -> State:
        state = self.source.statistics()
        for name, moments in self.moments.items():
            for field, value in zip(FIELDS, moments.export(), strict=True):
                state[f"{name}/{field}"] = np.array(value, np.float64)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        checked = checked_state(state, like=self.state_dict())
        self.source.loaded.update(checked)
        for name, moments in self.moments.items():
            moments.restore(*(checked.pop(f"{name}/{field}") for field in FIELDS))
        self.source.load_statistics(checked)

    def loaded_state(self) -> State:
        """The part of the statistics that was loaded rather than seen here."""
        loaded = self.source.loaded
        return {key: loaded.get(key, 0 * value) for key, value in self.state_dict().items()}

    def set_frozen(self, frozen: bool) -> None:
        self.source.set_frozen(frozen)
        for moments in self.moments.values():
            moments.frozen = frozen

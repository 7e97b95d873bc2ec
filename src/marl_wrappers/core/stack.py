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
    which stack drives the episode, since only that one's hooks have seen all of it.
    """

    def __init__(self, source: Source, step_hooks: tuple[StepHook, ...] = ()) -> None:
        self.source, self.layout = source, source.layout
        self.moments: dict[str, Moments] = {}
        self._step_hooks = step_hooks
        self._action_hooks: tuple[ActionHook, ...] = ()
        self._lineage: tuple[object, ...] = (object(),)
        self._sent: tuple[object, ...] = (*self._lineage, "sent")

    def extended(
        self,
        layout: Layout,
        step_hook: StepHook | None = None,
        action_hook: ActionHook | None = None,
    ) -> "Stack":
        stack = copy.copy(self)
        stack.layout, stack.moments = layout, dict(self.moments)
        stack._lineage = (*self._lineage, object())
        stack._sent = (*stack._lineage, "sent")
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
        if seed is not None:
            self.source.seed(row_seeds(seed, self.layout.num_envs))
        self.source.driver, self.source.options = None, options and copy.copy(options)
        return self._finish(self.source.reset(self.source.options))

    def awaiting(self) -> Step | None:
        """The step that the next actions answer, or None if a reset must come first."""
        source = self.source
        driver = source.driver
        if driver is self._lineage:
            return source.latest
        self._check_idle()
        if driver is not None and driver[: len(self._lineage)] == self._lineage:
            raise RuntimeError(
                "This episode was started through a wrapper around this environment. "
                "Step that wrapper, or call reset() here."
            )
        return None

    def step(self, actions: Actions | None) -> Step:
        """Takes checked actions, or None if nobody acts."""
        if actions is not None:
            for hook in self._action_hooks:
                actions = hook(actions)
        source = self.source
        source.driver = None  # if anything raises from here on, the episode cannot continue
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
        self.source.driver = self._sent

    def recv(self) -> Step:
        if self.source.driver is not self._sent:
            raise RuntimeError("There is nothing to receive. Call send(actions) before recv().")
        self.source.driver = None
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
            self.source.closed, self.source.driver = True, None
            self.source.close()

    def _check_open(self) -> None:
        if self.source.closed:
            raise RuntimeError("This environment is closed. Make a new one.")

    def _check_idle(self) -> None:
        if self.source.driver is not None and self.source.driver[-1] == "sent":
            raise RuntimeError("A step that send() began is under way. Call recv() first.")

    def state_dict(self) -> State:
        state = self.source.statistics()
        for name, moments in self.moments.items():
            for field, value in zip(FIELDS, moments.export(), strict=True):
                state[f"{name}/{field}"] = np.array(value, np.float64)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        checked = checked_state(state, like=self.state_dict())
        for name, moments in self.moments.items():
            moments.restore(*(checked.pop(f"{name}/{field}") for field in FIELDS))
        self.source.load_statistics(checked)

    def set_frozen(self, frozen: bool) -> None:
        self.source.set_frozen(frozen)
        for moments in self.moments.values():
            moments.frozen = frozen

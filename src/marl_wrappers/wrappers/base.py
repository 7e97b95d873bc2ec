"""The wrapper bases. They deal with absent agents and episode starts, so hooks only do maths."""

import reprlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.errors import IllegalActionError
from marl_wrappers.core.gate import ActionGate
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import map_leaves, select
from marl_wrappers.core.reading import MISFIT, cast
from marl_wrappers.core.source import Actions
from marl_wrappers.core.spaces import Space, supported_space
from marl_wrappers.core.stack import ActionHook, StepHook
from marl_wrappers.core.step import Block, Step, snapshot
from marl_wrappers.core.types import Nest


class NotAdaptedError(TypeError):
    """One of our wrappers was given something other than one of our environments."""


class Wrapper(Environment):
    """An environment around another one. By itself it changes nothing.

    Attributes:
        env: The environment beneath.
    """

    _arguments: str
    _exact = False
    """Whether `transform` is known to give fresh values that fit, so that none need checking."""

    _widens_bounds = False
    """Whether its continuous action bounds, or those beneath, are wider than some agent's own."""

    def __init_subclass__(cls) -> None:
        if "transform" in vars(cls) and "_exact" not in vars(cls):
            cls._exact = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        wrapper = super().__new__(cls)
        shown = [reprlib.repr(value) for value in args[1:]]
        shown += [f"{key}={reprlib.repr(value)}" for key, value in kwargs.items() if key != "env"]
        wrapper._arguments = "".join(f", {text}" for text in shown)
        return wrapper

    def __init__(self, env: Environment) -> None:
        if not isinstance(env, Environment):
            raise NotAdaptedError(
                f"{type(self).__name__} takes one of our environments, not {env!r:.100}. "
                "Pass it through make() or wrap() first."
            )
        refuse_overrides(env, ("step", "reset"), "a wrapper around it")
        self.env, self._widens_bounds = env, getattr(env, "_widens_bounds", False)
        super().__init__(env._stack.extended(env._layout))

    def _attach(
        self,
        step_hook: StepHook | None,
        layout: Layout | None = None,
        action_hook: ActionHook | None = None,
    ) -> None:
        """Adds hooks to this wrapper's stack, with the layout of what they produce."""
        stack = self._stack.extended(layout or self._layout, step_hook, action_hook)
        Environment.__init__(self, stack)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r}{self._arguments})"

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def refuse_overrides(env: Any, methods: tuple[str, ...], caller: str) -> None:
    """For callers that run a stack's hooks, and would silently skip these methods."""
    while isinstance(env, Wrapper):
        for name in methods:
            if getattr(type(env), name) is not getattr(Wrapper, name):
                raise TypeError(
                    f"{type(env).__name__} overrides {name}(), which {caller} would never call. "
                    "Put the logic in the transform() of an ObservationWrapper, ActionWrapper or "
                    "RewardWrapper, or in a wrapper of the backend."
                )
        env = env.env


class ObservationWrapper(Wrapper):
    """Changes observations. Override `transform`, and `transform_space` if the space changes.

    Set any attribute that `transform_space` reads before calling `super().__init__(env)`.
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        owner = f"The space from {type(self).__name__}"
        spaces = {
            name: supported_space(self.transform_space(group.observation_space, name), owner)
            for name, group in self._layout.groups.items()
        }
        layout = self._layout.with_spaces("observation_space", spaces)
        self._groups = layout.groups
        self._transforms = {name: self._transform_for(name) for name in layout.groups}
        self._attach(self._on_step, layout)

    def transform_space(self, space: Space, group: str) -> Space:
        """Returns a group's new Gymnasium observation space. Called once for each group."""
        return space

    def transform(self, observation: Nest, block: Block) -> Nest:
        """Returns new observations, with the same leading axes. Padding rows are restored after."""
        raise NotImplementedError(f"{type(self).__name__} must override transform().")

    def _transform_for(self, group: str) -> Callable[[Nest, Block], Nest]:
        if self._exact:
            return self.transform
        return lambda observation, block: self._fitted(self.transform(observation, block), block)

    def _on_step(self, step: Step) -> None:
        for block in step.blocks:
            observation = self._transforms[block.group](block.observation, block)
            if block.present is not None:
                padding = self._groups[block.group].blank_observation
                observation = select(block.present, observation, padding)
            block.observation = observation

    def _fitted(self, observation: Nest, block: Block) -> Nest:
        leading = block.terminal.shape

        def fit(spec: Any, value: Any) -> Any:
            array = np.array(value, object if spec.dtype.hasobject else None)
            if array.dtype != spec.dtype:
                array = cast(array, spec.dtype)
            if array.shape != leading + spec.shape:
                raise ValueError(f"the shape is {array.shape}, not {leading + spec.shape}")
            return array if array.ndim else array[()]

        try:
            return map_leaves(fit, self._groups[block.group].observation_spec, observation)
        except MISFIT as error:
            raise ValueError(
                f"{type(self).__name__} gave group {block.group!r} observations that do not fit "
                f"its space: {error}. Keep the leading axes {leading}, and declare any new shape "
                "or dtype in transform_space()."
            ) from None


class RewardWrapper(Wrapper):
    """Changes rewards. Override `transform`.

    The result counts for agents that are in play or have just finished, but not on FIRST, nor on
    an agent's first timestep if that carries no reward.
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        self._attach(self._on_step)

    def transform(self, reward: Any, block: Block) -> Any:
        """Returns new rewards of the same shape. `block.rewarded` tells which of them count."""
        raise NotImplementedError(f"{type(self).__name__} must override transform().")

    def _on_step(self, step: Step) -> None:
        for block in step.blocks:
            before = block.reward
            reward = self.transform(before, block) if self._exact else self._fitted(before, block)
            if block.first is not None or block.present is not None:
                reward = np.where(block.rewarded, reward, before)[()]
            block.reward = reward

    def _fitted(self, before: Any, block: Block) -> Any:
        # A copy, because `raw_reward` may be the same array and a hook might write to it.
        result = self.transform(before.copy(), block)
        if result is None or np.shape(result) not in ((), before.shape):
            raise ValueError(
                f"{type(self).__name__} turned rewards of shape {before.shape} into "
                f"{reprlib.repr(result)}. Return a number for each."
            )
        return np.full(before.shape, result, np.float32)[()]


class ActionWrapper(Wrapper):
    """Changes actions. Override `transform`, and `transform_space` if the space changes.

    The caller's actions are checked against the new space, and the results against the old. If
    it moves discrete actions about, override `transform_legal_actions` to move the masks too.
    Set any attribute that `transform_space` reads before calling `super().__init__(env)`.
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        self._inner = inner = self._layout
        self._gate = ActionGate(inner, self._stack.source.check_masks)
        self._blocks: list[Block] = []
        owner = f"The space from {type(self).__name__}"
        spaces = {
            name: supported_space(self.transform_space(group.action_space, name), owner, text=False)
            for name, group in inner.groups.items()
        }
        layout = inner.with_spaces("action_space", spaces)
        self._new_masks = {
            name: group.legal_spec
            for name, group in layout.groups.items()
            if group.legal_spec != inner.groups[name].legal_spec
        }
        self._attach(self._on_step, layout, self._on_actions)

    def transform_space(self, space: Space, group: str) -> Space:
        """Returns a group's new Gymnasium action space. Called once for each group."""
        return space

    def transform(self, action: Nest, block: Block) -> Nest:
        """Turns the caller's actions, with the block's leading axes, into those beneath."""
        raise NotImplementedError(f"{type(self).__name__} must override transform().")

    def transform_legal_actions(self, legal_actions: Nest, block: Block) -> Nest:
        """Returns masks for the new space. By default they are kept, or all True if reshaped."""
        spec = self._new_masks.get(block.group)
        if spec is None:
            return legal_actions
        live = np.asarray(block.discount != 0)
        return map_leaves(lambda leaf: np.logical_and.outer(live, np.ones(leaf.shape, bool)), spec)

    def _on_step(self, step: Step) -> None:
        self._blocks = [snapshot(block) for block in step.blocks]
        for block in step.blocks:
            block.legal_actions = self.transform_legal_actions(block.legal_actions, block)

    def _on_actions(self, actions: Actions) -> Actions:
        # Copies, because wrappers above may keep the actions and a hook might write to them.
        try:
            return [
                self._gate.check(self.transform(map_leaves(np.array, action), block), block)
                for action, block in zip(actions, self._blocks, strict=True)
            ]
        except IllegalActionError as error:
            error.add_note(f"That action is what {type(self).__name__} made of the one given.")
            raise

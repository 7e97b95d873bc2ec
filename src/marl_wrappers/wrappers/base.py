"""The classes that wrappers derive from. Each adds a layer that calls its hooks."""

import math
import reprlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from marl_wrappers.arrays.nests import Nest, map_leaves, zeros
from marl_wrappers.arrays.sizes import bytes_of, check_size
from marl_wrappers.arrays.spaces import KnownSpace, Space, supported_space
from marl_wrappers.core.array_env import Layer
from marl_wrappers.core.environment import Environment, add_layer, refuse_overrides, stack_of
from marl_wrappers.core.layout import Layout, step_bytes
from marl_wrappers.core.snapshots import WrapperSettings
from marl_wrappers.core.stack import Stack
from marl_wrappers.core.step import Block
from marl_wrappers.wrappers.layers import ActionLayer, ObservationLayer, RewardLayer

_SMALLER = "Use fewer environments, or smaller spaces."


class NotAdaptedError(TypeError):
    """One of our wrappers was given something other than one of our environments."""


class _NotSetUp:
    """Stands in for what `Wrapper.__init__` sets, to say why it is missing.

    It is put on the instance, since a descriptor on the class would slow down every step.
    """

    _wrapper_name = ""

    def __init__(self, wrapper_name: str) -> None:
        self._wrapper_name = wrapper_name

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{self._wrapper_name} is not set up. Call super().__init__(env) in its __init__, "
            "before anything uses the wrapper."
        )


class Wrapper(Environment):
    """The base class of all wrappers: an environment around another one.

    By itself it changes nothing. To change values, subclass `ObservationWrapper`, `RewardWrapper`
    or `ActionWrapper`.

    Attributes:
        env: The environment beneath.

    Examples:
        >>> import marl_wrappers as mw
        >>> class Announced(mw.Wrapper):
        ...     def close(self):
        ...         print("Closing", self.env)
        ...         super().close()
        >>> Announced(mw.make("openspiel:tic_tac_toe")).close()
        Closing <openspiel:tic_tac_toe, sequential>
    """

    _arguments: str
    _snapshot_settings: WrapperSettings

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        wrapper = super().__new__(cls)
        wrapper._stack = wrapper._timestep_format = cast(Any, _NotSetUp(cls.__name__))
        shown = [reprlib.repr(value) for value in args[1:]]
        shown += [f"{key}={reprlib.repr(value)}" for key, value in kwargs.items() if key != "env"]
        wrapper._arguments = "".join(f", {text}" for text in shown)
        wrapper._snapshot_settings = WrapperSettings(cls, args, kwargs)
        return wrapper

    def __init__(self, env: Environment) -> None:
        check_adapted(self, env)
        refuse_overrides(env, ["step", "reset"], "a wrapper around it")
        self.env = env
        stack = stack_of(env)
        wrappers = (*stack.wrappers, (self, self._snapshot_settings))
        super().__init__(Stack(stack.inner, stack.status, wrappers))

    @cached_property
    def rng(self) -> np.random.Generator:
        """A generator that belongs to this wrapper. It restarts whenever the environment is seeded.

        Around a vector, all rows share it.
        """
        stack = stack_of(self)
        return stack.status.generator(len(stack.wrappers))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r}{self._arguments})"

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def check_adapted(wrapper: Wrapper, env: object) -> None:
    if not isinstance(env, Environment):
        raise NotAdaptedError(
            f"{type(wrapper).__name__} takes one of our environments, not {env!r:.100}. "
            "Pass it through make() or wrap() first."
        )


def wrappers_of(env: Environment) -> Iterator[Wrapper]:
    """The wrappers of an environment, from the outermost in."""
    while isinstance(env, Wrapper):
        yield env
        env = env.env


def top_layer(wrapper: Wrapper) -> Layer:
    """The layer that a wrapper has added last."""
    return cast(Layer, stack_of(wrapper).inner)


def declare_memory(wrapper: Wrapper, group: str, spec: Nest) -> Nest:
    """Arrays of `[envs, agents, ...]` that a wrapper keeps between steps, for `block.index`."""
    layer = top_layer(wrapper)
    members = layer.layout.members_shape(group)
    check_size(
        f"The memory of {type(wrapper).__name__}", math.prod(members) * bytes_of(spec), _SMALLER
    )
    layer.memory[group] = zeros(spec, members)
    return layer.memory[group]


def _check_step(wrapper_name: str, layout: Layout) -> None:
    check_size(f"One step under {wrapper_name}", step_bytes(layout), _SMALLER)


class ObservationWrapper(Wrapper):
    """The base class for wrappers that change observations.

    Override `transform`, and also `transform_space` if the space changes. If `transform_space`
    reads an attribute, set that attribute before you call `super().__init__(env)`.

    Examples:
        >>> import marl_wrappers as mw
        >>> from gymnasium import spaces
        >>> class RowOfTheLake(mw.ObservationWrapper):
        ...     def transform_space(self, space, group):
        ...         return spaces.Discrete(4)
        ...
        ...     def transform(self, observation, block):
        ...         return observation // 4
        >>> env = RowOfTheLake(mw.make("gymnasium:FrozenLake-v1", is_slippery=False))
        >>> timestep = env.reset()
        >>> timestep = env.step({"agent_0": 1})  # down to square 4, which is in row 1
        >>> print(timestep.observation["agent_0"].observation)
        1
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        inner = stack_of(env).inner
        name = type(self).__name__
        spaces = {}
        for key, group in inner.layout.groups.items():
            try:
                space = self.transform_space(group.observation_space, key)
            except ValueError as error:
                if type(error) is not ValueError:
                    raise
                raise ValueError(
                    f"{name} cannot apply to the observation of {group.agents[0]!r}: {error}"
                ) from error
            spaces[key] = supported_space(space, f"The space from {name}")
        layout = inner.layout.with_spaces("observation_space", spaces)
        _check_step(name, layout)
        add_layer(self, ObservationLayer(inner, layout, name, self.transform))

    def transform_space(self, space: KnownSpace, group: str) -> Space:
        """Returns a group's new Gymnasium observation space. Called once for each group."""
        return space  # type: ignore[no-any-return]

    def transform(self, observation: Nest, block: Block) -> Nest:
        """Returns one group's new observations, with the same leading axes.

        The rows of absent agents are set back to padding afterwards.
        """
        raise NotImplementedError(f"{type(self).__name__} must override transform().")


class RewardWrapper(Wrapper):
    """The base class for wrappers that change rewards. Override `transform`.

    The new reward is used for agents that are in play or have just finished. It is not used on the
    FIRST timestep. Nor is it used on an agent's own first timestep, if that has no reward.

    Examples:
        >>> import marl_wrappers as mw
        >>> class Doubled(mw.RewardWrapper):
        ...     def transform(self, reward, block):
        ...         return 2 * reward
        >>> env = Doubled(mw.make("openspiel:matrix_pd"))
        >>> timestep = env.reset()
        >>> timestep = env.step({"player_0": 0, "player_1": 0})  # the game pays 5 to each
        >>> print(timestep.reward["player_0"])
        10.0
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        inner = stack_of(env).inner
        add_layer(self, RewardLayer(inner, inner.layout, type(self).__name__, self.transform))

    def transform(self, reward: Any, block: Block) -> Any:
        """Returns new rewards of the same shape. `block.rewarded` tells which of them count."""
        raise NotImplementedError(f"{type(self).__name__} must override transform().")


class ActionWrapper(Wrapper):
    """The base class for wrappers that change actions.

    Override `transform`, and also `transform_space` if the space changes. If the wrapper gives
    discrete actions other numbers, override `transform_legal_actions` to change the masks in the
    same way. If `transform_space` reads an attribute, set that attribute before you call
    `super().__init__(env)`.

    The caller's actions are checked against the new space, and the results of `transform` against
    the old space.

    Examples:
        >>> import marl_wrappers as mw
        >>> class Reversed(mw.ActionWrapper):
        ...     def transform(self, action, block):
        ...         return 8 - action
        ...
        ...     def transform_legal_actions(self, legal_actions, block):
        ...         return legal_actions[..., ::-1]
        >>> env = Reversed(mw.make("openspiel:tic_tac_toe", with_history=True))
        >>> timestep = env.reset()
        >>> timestep = env.step(0)
        >>> env.infos["player_0"]["history"]  # the game got the last square
        [8]
        >>> print(timestep.observation.legal_actions.astype(int))
        [0 1 1 1 1 1 1 1 1]
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        inner = stack_of(env).inner
        name = type(self).__name__
        spaces = {
            key: supported_space(
                self.transform_space(group.action_space, key), f"The space from {name}"
            )
            for key, group in inner.layout.groups.items()
        }
        layout = inner.layout.with_spaces("action_space", spaces)
        _check_step(name, layout)
        self._new_masks = {
            key: group.legal_spec
            for key, group in layout.groups.items()
            if group.legal_spec != inner.layout.groups[key].legal_spec
        }
        add_layer(
            self,
            ActionLayer(
                inner,
                layout,
                name,
                self.transform,
                self.transform_legal_actions,
            ),
        )

    def transform_space(self, space: KnownSpace, group: str) -> Space:
        """Returns a group's new Gymnasium action space. Called once for each group."""
        return space  # type: ignore[no-any-return]

    def transform(self, action: Nest, block: Block) -> Nest:
        """Turns the caller's actions into actions for the environment beneath.

        They have the leading axes of the block.
        """
        raise NotImplementedError(f"{type(self).__name__} must override transform().")

    def transform_legal_actions(self, legal_actions: Nest, block: Block) -> Nest:
        """Returns the masks for the new action space.

        By default the masks stay as they are. If the new space needs masks of another shape, the
        default allows every action.
        """
        spec = self._new_masks.get(block.group)
        if spec is None:
            return legal_actions
        live = np.asarray(block.discount != 0)
        return map_leaves(lambda leaf: np.logical_and.outer(live, np.ones(leaf.shape, bool)), spec)

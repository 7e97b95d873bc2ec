"""The classes that wrappers derive from. Each adds a layer that calls its hooks."""

import reprlib
from collections.abc import Iterator
from typing import Any, Self, cast

import numpy as np

from marl_wrappers.core.array_env import Layer
from marl_wrappers.core.environment import Environment, add_layer, array_env, refuse_overrides
from marl_wrappers.core.lifecycle import Lifecycle
from marl_wrappers.core.nests import map_leaves, zeros
from marl_wrappers.core.snapshots import WrapperSettings
from marl_wrappers.core.spaces import KnownSpace, Space, supported_space
from marl_wrappers.core.step import Block
from marl_wrappers.core.types import Nest
from marl_wrappers.wrappers.layers import ActionLayer, ObservationLayer, RewardLayer
from marl_wrappers.wrappers.splitting import Hook


class NotAdaptedError(TypeError):
    """One of our wrappers was given something other than one of our environments."""


class _SeededGenerator:
    """Makes `Wrapper.rng` on first use. It has no `__set__`, so a subclass's own `rng` hides it."""

    def __get__(self, wrapper: "Wrapper | None", owner: type) -> np.random.Generator:
        if wrapper is None:
            raise AttributeError("Only an instance has rng.")
        stack = array_env(wrapper)
        return stack.status.generator(len(stack.wrappers))


class Wrapper(Environment):
    """An environment around another one. By itself it changes nothing.

    Attributes:
        env: The environment beneath.
        rng: A NumPy generator of this wrapper's own, which restarts whenever the environment is
            given a seed. Around a vector, all rows share it.
    """

    rng = _SeededGenerator()
    _arguments: str
    __settings: WrapperSettings  # under a name that no subclass can have

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        wrapper = super().__new__(cls)
        shown = [reprlib.repr(value) for value in args[1:]]
        shown += [f"{key}={reprlib.repr(value)}" for key, value in kwargs.items() if key != "env"]
        wrapper._arguments = "".join(f", {text}" for text in shown)
        wrapper.__settings = WrapperSettings(cls, args, kwargs)
        return wrapper

    def __init__(self, env: Environment) -> None:
        check_adapted(self, env)
        refuse_overrides(env, ["step", "reset"], "a wrapper around it")
        self.env = env
        stack = array_env(env)
        wrappers = (*stack.wrappers, (self, self.__settings))
        super().__init__(Lifecycle(stack.inner, stack.status, wrappers))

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
    return cast(Layer, array_env(wrapper).inner)


def _hook(wrapper: Wrapper, name: str) -> Hook:
    """A user's hook is looked up on every call, since it may be replaced on the instance."""
    hook: Hook = getattr(wrapper, name)

    def latest_hook(value: Nest, block: Block) -> Nest:
        return getattr(wrapper, name)(value, block)

    return hook if hasattr(hook, "trusted") else latest_hook


def declare_memory(wrapper: Wrapper, group: str, spec: Nest) -> Nest:
    """Arrays of `[envs, agents, ...]` that a wrapper keeps between steps, for `block.index`."""
    layer = top_layer(wrapper)
    layer.memory[group] = zeros(spec, layer.layout.members_shape(group))
    return layer.memory[group]


class ObservationWrapper(Wrapper):
    """Changes observations. Override `transform`, and `transform_space` if the space changes.

    Set any attribute that `transform_space` reads before calling `super().__init__(env)`.
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        inner = array_env(env).inner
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
        add_layer(self, ObservationLayer(inner, layout, name, _hook(self, "transform")))

    def transform_space(self, space: KnownSpace, group: str) -> Space:
        """Returns a group's new Gymnasium observation space. Called once for each group."""
        return space  # type: ignore[no-any-return]

    def transform(self, observation: Nest, block: Block) -> Nest:
        """Returns new observations, with the same leading axes. Padding rows are restored after."""
        raise NotImplementedError(f"{type(self).__name__} must override transform().")


class RewardWrapper(Wrapper):
    """Changes rewards. Override `transform`.

    The result counts for agents that are in play or have just finished, but not on FIRST, nor on
    an agent's first timestep if that carries no reward.
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        inner = array_env(env).inner
        add_layer(
            self, RewardLayer(inner, inner.layout, type(self).__name__, _hook(self, "transform"))
        )

    def transform(self, reward: Any, block: Block) -> Any:
        """Returns new rewards of the same shape. `block.rewarded` tells which of them count."""
        raise NotImplementedError(f"{type(self).__name__} must override transform().")


class ActionWrapper(Wrapper):
    """Changes actions. Override `transform`, and `transform_space` if the space changes.

    The caller's actions are checked against the new space, and the results against the old. If
    it moves discrete actions about, override `transform_legal_actions` to move the masks too.
    Set any attribute that `transform_space` reads before calling `super().__init__(env)`.
    """

    def __init__(self, env: Environment) -> None:
        super().__init__(env)
        inner = array_env(env).inner
        name = type(self).__name__
        spaces = {
            key: supported_space(
                self.transform_space(group.action_space, key), f"The space from {name}", text=False
            )
            for key, group in inner.layout.groups.items()
        }
        layout = inner.layout.with_spaces("action_space", spaces)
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
                _hook(self, "transform"),
                _hook(self, "transform_legal_actions"),
            ),
        )

    def transform_space(self, space: KnownSpace, group: str) -> Space:
        """Returns a group's new Gymnasium action space. Called once for each group."""
        return space  # type: ignore[no-any-return]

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

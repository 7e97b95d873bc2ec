"""The environment in array form. Everything between the adapters and the caller has this type."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from marl_wrappers.arrays.nests import Nest, Raw, map_leaves, put
from marl_wrappers.core.attributes import Visit, visit_rows
from marl_wrappers.core.infos import read_info_values
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.statistics import Statistic, StatisticsTree
from marl_wrappers.core.step import Actions, ArrayStep
from marl_wrappers.core.types import Agent, Infos, Origin, ResetOptions, Rows, Saved


class ArrayEnv(abc.ABC):
    """One or many environments, each of which starts its next episode on the step after LAST.

    `rows` names some environments of a vector, at least one. The others stand still, and actions
    and results cover only those that are named. A method that returns a list has an item for each
    environment, even if there is only one.

    Attributes:
        layout: The agents, their groups and their spaces.
        translates_actions: Whether a layer changes actions, so that `send` may refuse some.
    """

    layout: Layout
    translates_actions = False

    @abc.abstractmethod
    def seed(self, seeds: Sequence[int]) -> None:
        """Seeds each environment's next episode, and through it all later ones."""

    @abc.abstractmethod
    def get_seed_streams(self) -> Saved:
        """A copy of all that `seed` replaces."""

    @abc.abstractmethod
    def set_seed_streams(self, saved: Saved) -> None:
        """Lets the streams of `get_seed_streams` go on, from each environment's next episode."""

    @abc.abstractmethod
    def reset(self, reset_options: ResetOptions, rows: Rows = None) -> ArrayStep:
        """Starts episodes. The first call must start all environments."""

    @abc.abstractmethod
    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        """Takes checked actions, or None if nobody acts. If it raises, nothing has moved."""

    @abc.abstractmethod
    def recv(self) -> ArrayStep:
        """Completes the step that `send` began."""

    def step(self, actions: Actions | None, rows: Rows = None) -> ArrayStep:
        self.send(actions, rows)
        return self.recv()

    def discard(self) -> None:
        """Takes the place of `recv` before a reset. No layer sees the step."""
        self.recv()

    @abc.abstractmethod
    def truncate_after_move(self, rows: Sequence[int]) -> None:
        """Makes the next move the last of the current episode in these environments."""

    @abc.abstractmethod
    def agents(self) -> list[list[Agent]]:
        """The agents that are in play, or that wait for their closing turn."""

    @abc.abstractmethod
    def infos(self) -> list[Infos]:
        """Copies of the backends' latest `info` dicts."""

    def info_values(self, keys: Sequence[str]) -> np.ndarray:
        """The numbers under these keys of `infos`, as `[environments, agents, keys]`."""
        return read_info_values(self.infos(), self.layout.agents, keys)

    def info_keys(self) -> set[str]:
        """The keys that some agent has in `infos`."""
        return {str(key) for infos in self.infos() for info in infos.values() for key in info}

    @abc.abstractmethod
    def render(self) -> list[Raw]:
        """Each backend's picture or text."""

    @abc.abstractmethod
    def backends(self) -> list[Raw]:
        """The backends' own objects."""

    def visit(self, visit: Visit, rows: Sequence[int]) -> list[Any]:
        """Applies a function to the backends of some rows, in whichever process they are."""
        return visit_rows(visit, self.backends(), rows)

    @abc.abstractmethod
    def origin(self) -> Origin:
        """Texts that say how it was made. A snapshot fits only where they are equal."""

    @abc.abstractmethod
    def snapshot(self) -> Saved:
        """A copy of all that decides the steps to come, except for running statistics."""

    @abc.abstractmethod
    def restore(self, saved: Saved, seeds: Sequence[int] | None) -> None:
        """Takes a snapshot of the same origin. With seeds, all chance to come is drawn anew."""

    def get_statistics(self) -> StatisticsTree:
        return ()

    def set_statistics(self, tree: StatisticsTree) -> None:  # noqa: B027
        """Takes a tree that is nested like that of `get_statistics`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Releases the backends."""


class StatisticHolder(Protocol):
    """The part of a layer that owns one set of running statistics."""

    def get(self) -> Statistic: ...

    def set(self, statistic: Statistic) -> None: ...


class Layer(ArrayEnv):
    """An `ArrayEnv` around another one. It passes on every call that it does not override.

    Override `send` to change actions on their way down, and `on_step` to change steps on their way
    up. `on_step` may call `inner.step` and `inner.reset` as often as it likes.

    Attributes:
        inner: The environment beneath.
        memory: The arrays, with an axis of environments first, that it keeps between steps.
        remembered: The names of other attributes that a snapshot must hold. Their values are
            replaced, and never changed in place.
        statistics: Its running statistics, by name.
    """

    remembered: ClassVar[tuple[str, ...]] = ()

    def __init__(self, inner: ArrayEnv, layout: Layout | None = None) -> None:
        self.inner = inner
        self.layout = layout or inner.layout
        self.translates_actions = inner.translates_actions
        self.memory: dict[str, Nest] = {}
        self.statistics: dict[str, StatisticHolder] = {}
        if type(self).send is Layer.send:  # so that actions skip this layer without a call
            self.send = inner.send  # type: ignore[method-assign]

    def on_step(self, step: ArrayStep) -> ArrayStep:
        return step

    def seed(self, seeds: Sequence[int]) -> None:
        self.inner.seed(seeds)

    def get_seed_streams(self) -> Saved:
        return self.inner.get_seed_streams()

    def set_seed_streams(self, saved: Saved) -> None:
        self.inner.set_seed_streams(saved)

    def reset(self, reset_options: ResetOptions, rows: Rows = None) -> ArrayStep:
        return self.on_step(self.inner.reset(reset_options, rows))

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        self.inner.send(actions, rows)

    def recv(self) -> ArrayStep:
        return self.on_step(self.inner.recv())

    def discard(self) -> None:
        self.inner.discard()

    def truncate_after_move(self, rows: Sequence[int]) -> None:
        self.inner.truncate_after_move(rows)

    def agents(self) -> list[list[Agent]]:
        return self.inner.agents()

    def infos(self) -> list[Infos]:
        return self.inner.infos()

    def info_values(self, keys: Sequence[str]) -> np.ndarray:
        return self.inner.info_values(keys)

    def info_keys(self) -> set[str]:
        return self.inner.info_keys()

    def render(self) -> list[Raw]:
        return self.inner.render()

    def backends(self) -> list[Raw]:
        return self.inner.backends()

    def visit(self, visit: Visit, rows: Sequence[int]) -> list[Any]:
        return self.inner.visit(visit, rows)

    def origin(self) -> Origin:
        return self.inner.origin()

    def snapshot(self) -> Saved:
        inner = self.inner.snapshot()
        memory = map_leaves(np.array, self.memory) if self.memory else None
        return inner, memory, {name: getattr(self, name) for name in self.remembered}

    def restore(self, saved: Saved, seeds: Sequence[int] | None) -> None:
        inner, memory, attributes = saved
        self.inner.restore(inner, seeds)
        if memory:
            put(self.memory, ..., memory)
        vars(self).update(attributes)

    def get_statistics(self) -> StatisticsTree:
        return self.inner.get_statistics(), *(each.get() for each in self.statistics.values())

    def set_statistics(self, tree: Nest) -> None:
        self.inner.set_statistics(tree[0])
        for holder, statistic in zip(self.statistics.values(), tree[1:], strict=True):
            holder.set(statistic)

    def close(self) -> None:
        self.inner.close()


def beneath(env: ArrayEnv) -> Iterator[ArrayEnv]:
    """Everything beneath an environment, from the top down."""
    while isinstance(env, Layer):
        env = env.inner
        yield env

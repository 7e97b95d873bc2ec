"""The top layer of every environment, which knows whether its episodes can go on."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from marl_wrappers.arrays.nests import leaves
from marl_wrappers.core.array_env import ArrayEnv, Layer, beneath
from marl_wrappers.core.copying import AttributeCopy
from marl_wrappers.core.rows import merge_rows
from marl_wrappers.core.seeding import wrapper_generator
from marl_wrappers.core.snapshots import WrapperSettings
from marl_wrappers.core.step import Actions, ArrayStep
from marl_wrappers.core.types import Origin, ResetOptions, Rows, Saved


@dataclasses.dataclass(slots=True)
class Status:
    """Whether the episodes can go on. An environment shares it with all the wrappers around it.

    It is in one of five states:

    - New: there is no `latest` step and no `driver`. A step starts the episodes.
    - Playing: `driver` is set, and the next actions answer `latest`.
    - Sent: `sender` is set. Only `recv`, `reset` or `close` may move on from here.
    - Broken: there is a `latest` step, but no `driver` and no `sender`. Only `reset` or `restore`
      lets play go on.
    - Closed: `closed` is set, for good.

    Every reset and step clears `driver` first, and sets it last. So one that fails or is
    interrupted ends the playing state without any handler. Only a refused action keeps it.

    Attributes:
        name: What messages call the environment.
        latest: The latest step of every environment.
        driver: The outermost layer through which the episodes are played. Only it and the layers
            beneath have seen every step.
        sender: The outermost layer whose step waits for the caller's `recv`.
        reset_options: Those of the latest reset of all environments.
        listener: Gets every step.
        seeds: The latest seeds that were given, one for each environment.
        generators: The `rng` of each wrapper that has asked for one, by the wrapper's depth.
        sampled: The latest step to which a worker or `evaluate` has moved the episodes.
    """

    name: str
    latest: ArrayStep | None = None
    driver: ArrayEnv | None = None
    sender: ArrayEnv | None = None
    reset_options: ResetOptions = None
    listener: Callable[[ArrayStep], None] | None = None
    closed: bool = False
    seeds: Sequence[int] | None = None
    generators: dict[int, np.random.Generator] = dataclasses.field(default_factory=dict)
    sampled: ArrayStep | None = None

    def generator(self, depth: int) -> np.random.Generator:
        if depth not in self.generators:
            self.generators[depth] = wrapper_generator(self.seeds, depth)
        return self.generators[depth]


class SavedStack(NamedTuple):
    """The snapshot of a stack: that of the layers beneath, and its part of the `Status`."""

    inner: Saved
    wrappers: "WrapperMemory | None"
    """None if all wrappers are ours, which keep their memory in their layers."""
    latest: ArrayStep | None
    playable: bool
    """Whether the episodes could go on from `latest`."""
    reset_options: ResetOptions
    seeds: Sequence[int] | None


class Stack(Layer):
    """The top layer, which keeps the `Status` up to date. `stack_of` returns it.

    An environment and each wrapper around it have their own stack, and share one status. A stack
    may step only while the status's `driver` is its own `inner`: otherwise some layer would miss a
    step. Call `awaiting` to learn whether to step or to reset.

    Attributes:
        wrappers: Its environment's wrappers with their settings, from the innermost out.
    """

    def __init__(
        self,
        inner: ArrayEnv,
        status: Status,
        wrappers: tuple[tuple[Any, WrapperSettings], ...] = (),
    ) -> None:
        super().__init__(inner)
        self.status = status
        self.wrappers = wrappers
        self._has_users_wrapper = not all(_is_ours(wrapper) for wrapper, _ in wrappers)

    def awaiting(self) -> ArrayStep | None:
        """The step that the next actions answer, or None if a reset must come first."""
        status = self.status
        if status.driver is self.inner:
            return status.latest
        self.check_idle()
        if status.driver is not None and self.inner in beneath(status.driver):
            raise RuntimeError(
                "This episode was started through a wrapper around this environment. "
                "Step that wrapper, or call reset() here."
            )
        return None

    def seed(self, seeds: Sequence[int]) -> None:
        self._seed_wrappers(seeds)
        self.inner.seed(seeds)

    def get_seed_streams(self) -> Saved:
        status = self.status
        states = {depth: each.bit_generator.state for depth, each in status.generators.items()}
        return self.inner.get_seed_streams(), status.seeds, states

    def set_seed_streams(self, saved: Saved) -> None:
        inner, seeds, states = saved
        self._seed_wrappers(seeds)  # for the generators that have been made since
        for depth, state in states.items():
            self.status.generators[depth].bit_generator.state = state
        self.inner.set_seed_streams(inner)

    def _seed_wrappers(self, seeds: Sequence[int] | None) -> None:
        self.status.seeds = seeds
        for depth, generator in self.status.generators.items():  # in place: a wrapper may hold it
            generator.bit_generator.state = wrapper_generator(seeds, depth).bit_generator.state

    def origin(self) -> Origin:
        return self.inner.origin(), *(str(settings) for _, settings in self.wrappers)

    def snapshot(self) -> SavedStack:
        status = self.status
        memory = WrapperMemory(self) if self._has_users_wrapper else None
        return SavedStack(
            inner=self.inner.snapshot(),
            wrappers=memory,
            latest=status.latest and status.latest.detached(),
            playable=status.driver is self.inner,
            reset_options=status.reset_options,
            seeds=status.seeds,
        )

    def restore(self, saved: SavedStack, seeds: Sequence[int] | None) -> None:
        status = self.status
        status.driver = None
        status.reset_options = saved.reset_options
        status.seeds = saved.seeds
        self.inner.restore(saved.inner, seeds)
        if saved.wrappers is not None:
            saved.wrappers.restore(self, seeds)
        if seeds is not None:
            self._seed_wrappers(seeds)
        status.latest = saved.latest and saved.latest.detached()
        status.driver = self.inner if saved.playable else None

    def reset_for_step(self) -> ArrayStep:
        """The reset that a step stands for when there is no episode to continue."""
        self.check_unbroken()
        return self.reset(self.status.reset_options)

    def reset(self, reset_options: ResetOptions, rows: Rows = None) -> ArrayStep:
        status = self.status
        if status.driver is None:
            self.finish_sent_step()
        status.driver = None
        reset_options = reset_options and copy.copy(reset_options)
        if rows is None:
            status.reset_options = reset_options
        return self.on_step(self.inner.reset(reset_options, rows))

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        self.status.driver = None
        try:
            self.inner.send(actions, rows)
        except Exception:
            self.status.driver = self.inner  # no row has moved
            raise

    def step(self, actions: Actions | None, rows: Rows = None) -> ArrayStep:
        """The same as `send` and then `recv`, inlined for speed."""
        status = self.status
        status.driver = None
        try:
            self.inner.send(actions, rows)
        except Exception:
            status.driver = self.inner
            raise
        step = self.inner.recv()
        if rows is not None or status.listener is not None:
            return self.on_step(step)
        status.latest = step
        status.driver = self.inner
        return step

    def on_step(self, step: ArrayStep) -> ArrayStep:
        status = self.status
        if status.listener is not None:
            status.listener(step)
        if step.rows is None or status.latest is None:
            status.latest = step
        else:
            status.latest = merge_rows(self.layout, status.latest, step)
        status.driver = self.inner
        return step

    def finish_sent_step(self) -> None:
        """Drops a step that was sent and never received.

        Workers have played it already, so every other environment plays it too.
        """
        if (sender := self.status.sender) is not None:
            self.status.sender = None
            sender.discard()
        self.check_idle()

    def abandon(self) -> None:
        """Demands a reset, since the caller may have missed a step that was taken."""
        self.status.driver = None

    def check_unbroken(self) -> None:
        """Raises if an earlier step has failed or was interrupted."""
        if self.status.driver is None and self.status.latest is not None:
            raise RuntimeError(
                "An earlier step failed or was interrupted, so its episode cannot go on. "
                "Call reset()."
            )

    def check_idle(self) -> None:
        """Raises if the environment is closed, or if a step waits for `recv`."""
        if self.status.closed:
            raise RuntimeError("This environment is closed. Make a new one.")
        if self.status.sender is not None:
            raise RuntimeError("A step that send() began is under way. Call recv() first.")

    def close(self) -> None:
        status = self.status
        if not status.closed:
            status.closed = True
            status.driver = status.sender = None
            self.inner.close()


def _is_ours(wrapper: object) -> bool:
    return type(wrapper).__module__.startswith("marl_wrappers.")


class WrapperMemory:
    """The part of a snapshot that holds users' wrappers, which keep their memory in attributes."""

    def __init__(self, stack: Stack) -> None:
        self._attributes = AttributeCopy(_users_wrappers(stack), _not_copied(stack))
        self._random_states = [each.bit_generator.state for each in _generators(stack)]

    def restore(self, stack: Stack, seeds: Sequence[int] | None) -> None:
        self._attributes.restore(
            _users_wrappers(stack), _not_copied(stack), seeds[0] if seeds else None
        )
        for generator, state in zip(_generators(stack), self._random_states, strict=True):
            generator.bit_generator.state = state


def _users_wrappers(stack: Stack) -> list[object]:
    return [wrapper for wrapper, _ in stack.wrappers if not _is_ours(wrapper)]


def _generators(stack: Stack) -> list[np.random.Generator]:
    return [stack.status.generator(depth + 1) for depth in range(len(stack.wrappers))]


def _not_copied(stack: Stack) -> list[object]:
    """All of the environment that a wrapper may refer to. Each part looks after its own state."""
    kept: list[object] = [*_generators(stack)]
    wrappers = [wrapper for wrapper, _ in stack.wrappers]
    for env in (wrappers[0].env, *wrappers):
        kept += [env, env._stack, env._timestep_format]
    for layer in beneath(stack):
        kept += [layer, layer.layout, layer.layout.groups]
        if isinstance(layer, Layer):
            kept += [*leaves(layer.memory), *layer.statistics.values()]
    with contextlib.suppress(AttributeError):  # those in workers cannot be referred to
        for backend in stack.backends():
            kept += [backend, getattr(backend, "unwrapped", backend)]
    return kept

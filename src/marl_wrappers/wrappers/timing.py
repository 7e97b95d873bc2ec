"""Wrappers that make actions linger and observations arrive late."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import IllegalActionError, whole_number
from marl_wrappers.arrays.kernels import any_true
from marl_wrappers.arrays.masks import allowed
from marl_wrappers.arrays.nests import Array, Nest, map_leaves, put, select, take, zeros
from marl_wrappers.arrays.spaces import Space, batched_spec, space_parts
from marl_wrappers.core.array_env import ArrayEnv, Layer
from marl_wrappers.core.environment import Environment, add_layer, stack_of
from marl_wrappers.core.rows import block_index, row_numbers
from marl_wrappers.core.seeding import RowStreams
from marl_wrappers.core.step import FIRST, Actions, ArrayStep, Block, first_flags
from marl_wrappers.core.types import Rows, Saved
from marl_wrappers.wrappers.base import ObservationWrapper, Wrapper, declare_memory
from marl_wrappers.wrappers.context import check_frames, pushed_frames
from marl_wrappers.wrappers.layers import trusted


class StickyActions(Wrapper):
    """With the given probability, repeats an agent's previous action in place of its new one.

    The previous action is the one that was really played, and it is repeated only if it is still
    legal. Each agent has its own random draws, which follow the seed of its environment.

    Examples:
        >>> import marl_wrappers as mw
        >>> lake = mw.make("gymnasium:FrozenLake-v1", is_slippery=False)
        >>> env = mw.StickyActions(lake, probability=1)
        >>> timestep = env.reset()
        >>> timestep = env.step({"agent_0": 2})  # right, to square 1
        >>> timestep = env.step({"agent_0": 0})  # left, but the agent goes right again
        >>> print(timestep.observation["agent_0"].observation)
        2
    """

    def __init__(self, env: Environment, probability: float) -> None:
        if not 0 <= probability <= 1:
            raise ValueError(
                f"StickyActions' probability must be between 0 and 1, not {probability!r}."
            )
        super().__init__(env)
        stack = stack_of(env)
        add_layer(self, _StickyLayer(stack.inner, probability, stack.status.seeds))


class _StickyLayer(Layer):
    """Each step decides whose next action `sticks`, so a refused action changes no draw."""

    def __init__(self, inner: ArrayEnv, probability: float, seeds: Sequence[int] | None) -> None:
        stream = inner.layout.random_layers
        layout = dataclasses.replace(inner.layout, random_layers=stream + 1)
        super().__init__(inner, layout)
        self._probability = probability
        self._streams = RowStreams(layout.num_envs or 1, stream)
        if seeds is not None:
            self._streams.seed(seeds)
        self.memory["streams"] = self._streams.keys
        self.memory["agent"] = np.zeros(layout.batch_shape, np.int64)
        self.memory["previous"] = {}
        self.memory["possible"] = {}
        self.memory["sticks"] = {}
        for name, group in layout.block_groups.items():
            members = (*layout.batch_shape, len(group.agents))
            self.memory["previous"][name] = zeros(group.action_spec, members)
            put(self.memory["previous"][name], ..., group.checker.filler)
            self.memory["possible"][name] = np.zeros(members, bool)
            self.memory["sticks"][name] = np.zeros(members, bool)
            if group.padded_bits:
                self.memory.setdefault("masks", {})[name] = zeros(group.legal_spec, members)

    def seed(self, seeds: Sequence[int]) -> None:
        self._streams.seed(seeds)
        self.inner.seed(seeds)

    def get_seed_streams(self) -> Saved:
        return self.inner.get_seed_streams(), self._streams.keys.copy()

    def set_seed_streams(self, saved: Saved) -> None:
        inner, self._streams.keys[:] = saved
        self.inner.set_seed_streams(inner)

    def restore(self, saved: Saved, seeds: Sequence[int] | None) -> None:
        super().restore(saved, seeds)
        if seeds is None:
            return
        rows = row_numbers(self.layout, None)
        self._streams.seed(seeds)
        self._streams.start_episodes(rows)
        # The next action is yet to come, so it is drawn anew too, by counters that no step uses.
        for name, group in self.layout.block_groups.items():
            counters = np.array([[-1 - self.layout.seats[agent].number for agent in group.agents]])
            possible = self.memory["possible"][name]
            draws = self._streams.uniform(rows, counters).reshape(possible.shape)
            self.memory["sticks"][name][...] = possible & (draws < self._probability)

    def send(self, actions: Actions | None, rows: Rows = None) -> None:
        places = [] if actions is None else self._places(rows)
        played = [self._played(*place, given) for place, given in zip(places, actions or ())]
        self._sent = list(zip(places, played))
        try:
            self.inner.send(actions and played, rows)
        except IllegalActionError as error:
            error.add_note(
                "StickyActions may have repeated that action, since no mask forbids it. If so, put "
                "StickyActions beneath the wrapper that changes actions."
            )
            raise

    def recv(self) -> ArrayStep:
        for (name, index), played in self._sent:
            put(self.memory["previous"][name], index, played)
        return super().recv()

    def on_step(self, step: ArrayStep) -> ArrayStep:
        layout = self.layout
        rows = row_numbers(layout, step.rows)
        self._streams.start_episodes(rows[np.reshape(step.has_type(FIRST), -1)])
        if layout.sequential:
            self.memory["agent"][... if step.rows is None else rows] = step.agent
        for block in step.blocks:
            counters = np.reshape(step.moves, (-1, 1))
            if not layout.sequential:
                counters = counters * len(layout.agents) + layout.numbers[block.group]
            draws = self._streams.uniform(rows, counters).reshape(block.terminal.shape)
            previous = take(self.memory["previous"][block.group], block.index)
            group = layout.group_named(block.group)
            legal = self._with_padding(block) if group.padded_bits else block.legal_actions
            possible = allowed(group.action_space, previous, legal)
            possible = possible & ~(block.terminal | first_flags(block))
            self.memory["possible"][block.group][block.index] = possible
            self.memory["sticks"][block.group][block.index] = possible & (draws < self._probability)
        return step

    def _with_padding(self, block: Block) -> Nest:
        """The masks for the previous action. A masked bit that it was allowed to set is padding."""

        def widened(part: Space, now: Nest, before: Nest) -> Nest:
            return now | ~before if isinstance(part, spaces.MultiBinary) else now

        masks = self.memory["masks"][block.group]
        parts = space_parts(self.layout.group_named(block.group).action_space)
        legal = map_leaves(widened, parts, block.legal_actions, take(masks, block.index))
        put(masks, block.index, block.legal_actions)
        return legal

    def _places(self, rows: Rows) -> list[tuple[str, Any]]:
        """The group and the index of each block that the actions answer."""
        layout = self.layout
        agent = self.memory["agent"][... if rows is None else rows]
        if layout.sequential and layout.num_envs is None:
            seat = layout.seats[layout.agents[agent]]
            return [(seat.group, seat.slot)]
        return [(name, block_index(layout, rows, agent)) for name in layout.block_groups]

    def _played(self, name: str, index: Any, given: Nest) -> Nest:
        sticks = self.memory["sticks"][name][index]
        if not any_true(sticks):
            return given
        previous = take(self.memory["previous"][name], index)
        if sticks.ndim:
            return select(sticks, previous, given)
        return self.layout.groups[name].checker.one(previous, None)


class DelayObservation(ObservationWrapper):
    """Gives each agent the observation that it had `n` of its timesteps ago.

    Until it has had that many, it gets its first observation. The masks are not delayed.

    Examples:
        >>> import marl_wrappers as mw
        >>> env = mw.DelayObservation(mw.make("gymnasium:FrozenLake-v1", is_slippery=False), 1)
        >>> timestep = env.reset()
        >>> for square in (1, 2, 3):
        ...     timestep = env.step({"agent_0": 2})  # to the right
        ...     print("on", square, "sees", timestep.observation["agent_0"].observation)
        on 1 sees 0
        on 2 sees 1
        on 3 sees 2
    """

    def __init__(self, env: Environment, n: int) -> None:
        n = whole_number("DelayObservation's n", n, 0)
        super().__init__(env)
        check_frames(f"DelayObservation's n={n}", env, n + 1)
        self._frames = {
            name: declare_memory(self, name, batched_spec(group.observation_spec, (n + 1,)))
            for name, group in stack_of(env).layout.groups.items()
        }

    @trusted
    def transform(self, observation: Nest, block: Block) -> Nest:
        return map_leaves(functools.partial(_oldest, block), self._frames[block.group], observation)


def _oldest(block: Block, memory: np.ndarray, newest: Array) -> Array:
    return pushed_frames(block, memory, newest).take(0, block.terminal.ndim)

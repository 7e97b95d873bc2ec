"""`to_behaviors`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import optree
from dm_env import specs
from gymnasium import spaces

from marl_wrappers.arrays.errors import BackendError, IllegalActionError, suggest
from marl_wrappers.arrays.nests import Nest, leaves
from marl_wrappers.arrays.reading import cast
from marl_wrappers.arrays.spaces import bounds, space_parts
from marl_wrappers.core.environment import Environment, refuse_overrides, stack_of
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import Block, present_flags
from marl_wrappers.core.types import Seeds
from marl_wrappers.exports.base import (
    VectorExportable,
    environment_for,
    needs_reset_if_interrupted,
    text_actions_refused,
)
from marl_wrappers.exports.behavior_steps import (
    ActionSpec,
    ActionTuple,
    BehaviorSpec,
    DecisionSteps,
    ObservationSpec,
    TerminalSteps,
)
from marl_wrappers.exports.masked_actions import MaskedActions
from marl_wrappers.factory import make
from marl_wrappers.vector.factory import make_vector
from marl_wrappers.wrappers.splitting import GroupSplitter


def to_behaviors(
    env: VectorExportable, *, replace_masked: bool = False, **options: Any
) -> "Behaviors":
    """Gives a single environment or a vector the interface of ML-Agents' `BaseEnv`.

    Each group of agents becomes a behaviour. The agent `possible_agents[i]` in row `r` has the id
    `r * len(possible_agents) + i`. When an episode ends, the next one starts without a call to
    `reset`.

    Args:
        env: An environment, or its id or factory.
        replace_masked: As in `to_gymnasium`.
        **options: The options of `make`. With `num_envs` or a list of factories, they go to
            `make_vector`.
    """
    maker = make_vector if "num_envs" in options or isinstance(env, (list, tuple)) else make
    with environment_for(env, "to_behaviors", options, maker) as ours:
        refuse_overrides(ours, ["step", "reset"], "to_behaviors")
        return Behaviors(ours, replace_masked)


class _GroupConverter:
    """Converts one group's blocks to batches, and its flat actions back to its action space."""

    def __init__(self, layout: Layout, name: str) -> None:
        group = layout.groups[name]
        if layout.has_text_actions:
            raise text_actions_refused("to_behaviors")
        paths, sensors, _ = optree.tree_flatten_with_path(group.observation_spec)
        if any(isinstance(sensor, specs.StringArray) for sensor in sensors):
            raise ValueError(
                f"Group {name!r} observes text, and a behaviour's observations are numbers. "
                "Choose a numeric observation, or convert it with ObservationLambda."
            )
        self._parts, self._structure = optree.tree_flatten(space_parts(group.action_space))
        self._columns: list[tuple[slice, np.ndarray | None]] = []
        """For each part: its columns, and if they are discrete, the values of their choice 0."""
        size = 0
        branches: list[int] = []
        for part in self._parts:
            low, high = bounds(part)
            if low.dtype.kind == "f":
                self._columns.append((slice(size, size + low.size), None))
                size += low.size
            elif isinstance(part, spaces.Box):
                raise ValueError(
                    f"Group {name!r} acts in {part}, whose whole numbers are neither continuous "
                    "nor branches. Declare it as MultiDiscrete, or convert it in an ActionWrapper."
                )
            else:
                self._columns.append((slice(len(branches), len(branches) + low.size), low))
                branches += (high.astype(np.int64) - low + 1).ravel().tolist()
        observations = [
            ObservationSpec(sensor.shape or (1,), "/".join(map(str, path)))
            for path, sensor in zip(paths, sensors, strict=True)
        ]
        self.spec = BehaviorSpec(observations, ActionSpec(size, tuple(branches)))
        rows = np.arange(layout.num_envs or 1).reshape(*layout.batch_shape, 1)
        self._ids = (rows * len(layout.agents) + layout.numbers[name]).astype(np.int32)

    def _rows(
        self, block: Block, chosen: np.ndarray | np.bool_
    ) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Observations, rewards and ids. A scalar `chosen` gives one turn its batch axis."""
        ids = self._ids[block.index][chosen]
        pairs = zip(leaves(block.observation), self.spec.observation_specs, strict=True)
        obs = [
            _as_float32(array[chosen], block.group).reshape(len(ids), *spec.shape)
            for array, spec in pairs
        ]
        return obs, block.reward[chosen], ids

    def decisions(self, block: Block) -> DecisionSteps:
        acting = ~block.terminal
        obs, reward, ids = self._rows(block, acting)
        masks = []
        by_part = self._structure.flatten_up_to(block.legal_actions)
        for part, legal in zip(self._parts, by_part, strict=True):
            if isinstance(part, spaces.MultiBinary):
                forbidden = ~legal[acting].reshape(len(ids), np.prod(part.shape)).T
                masks += list(np.stack([np.zeros_like(forbidden), forbidden], -1))
            elif not isinstance(part, spaces.Box):
                masks += [~branch[acting] for branch in leaves(legal)]
        return DecisionSteps(obs, reward, ids, masks or None)

    def endings(self, block: Block) -> tuple[np.ndarray, ...]:
        """The rewards, interruptions, ids and observations of agents that have just finished."""
        ended = block.terminal & present_flags(block)
        obs, reward, ids = self._rows(block, ended)
        return reward, block.discount[ended] != 0, ids, *obs

    def nested(self, actions: ActionTuple, block: Block) -> Nest:
        """Spreads the deciding agents' actions over a block's rows."""
        acting = ~block.terminal
        parts = []
        for part, (columns, low) in zip(self._parts, self._columns, strict=True):
            given = (actions.continuous if low is None else actions.discrete)[:, columns]
            given = given.reshape(len(given), *part.shape)
            values = given if low is None else given + low
            spread = np.zeros(acting.shape + part.shape, values.dtype)
            spread[acting] = values
            parts.append(spread)
        return self._structure.unflatten(parts)


def _as_float32(array: np.ndarray, group: str) -> np.ndarray:
    try:
        return cast(array, np.dtype(np.float32))
    except ValueError as error:
        raise BackendError(
            f"A behaviour's observations are float32, but for group {group!r}, {error}. Make that "
            "smaller with ObservationLambda."
        ) from None


class Behaviors:
    """What `to_behaviors` returns. It has the methods of ML-Agents' `BaseEnv`.

    Attributes:
        behavior_specs: A `BehaviorSpec` for each group.
        environment: Our environment.
    """

    def __init__(self, env: Environment, replace_masked: bool) -> None:
        self.environment = env
        self._stack = stack_of(env)
        layout = self._stack.layout
        self._splitter = GroupSplitter(layout)
        self._masked = MaskedActions(layout, "to_behaviors", replace_masked)
        self._behaviors = {name: _GroupConverter(layout, name) for name in layout.groups}
        self.behavior_specs = {name: each.spec for name, each in self._behaviors.items()}
        self._asking: dict[str, DecisionSteps] = {}
        self._ended: dict[str, list[tuple[np.ndarray, ...]]] = {}
        self._actions: dict[str, ActionTuple] = {}

    @needs_reset_if_interrupted
    def reset(self, seed: Seeds | None = None, options: dict[str, Any] | None = None) -> None:
        """Starts an episode everywhere, with the arguments of `Environment.reset`."""
        self.environment.reset(seed, options)
        if seed is not None:
            self._masked.seed_rows(self._stack.status.seeds)
        self._gather()

    def get_steps(self, behavior_name: str) -> tuple[DecisionSteps, TerminalSteps]:
        """The agents that need an action, and those that have finished since the last step.

        An id that is in both has ended one episode and begun the next.
        """
        if behavior_name not in self.behavior_specs:
            known = list(self.behavior_specs)
            hint = suggest(str(behavior_name), known)
            raise KeyError(f"The behaviours are {known}, not {behavior_name!r}.{hint}")
        if not self._asking:
            raise RuntimeError("There are no steps yet. Call reset() first.")
        spec = self.behavior_specs[behavior_name]
        if behavior_name not in self._asking:  # made here, so that a turn costs nothing for others
            self._asking[behavior_name] = DecisionSteps.empty(spec)
            self._actions[behavior_name] = spec.action_spec.empty_action(0)
        return self._asking[behavior_name], _joined(self._ended.get(behavior_name, ()), spec)

    def set_actions(self, behavior_name: str, action: ActionTuple) -> None:
        """Sets a row of actions for each deciding agent, in the order of the `DecisionSteps`."""
        self._set(behavior_name, slice(None), len(self.get_steps(behavior_name)[0]), action)

    def set_action_for_agent(self, behavior_name: str, agent_id: int, action: ActionTuple) -> None:
        """Sets one deciding agent's action, which has one row."""
        rows = self.get_steps(behavior_name)[0].agent_id_to_index
        if agent_id not in rows:
            raise IndexError(f"Agent {agent_id} needs no decision. These do: {list(rows)}.")
        self._set(behavior_name, [rows[agent_id]], 1, action)

    @needs_reset_if_interrupted
    def step(self) -> None:
        """Acts, and runs on until some agent needs a decision. An action not set is all zeros.

        Raises:
            IllegalActionError: Nothing has moved. Set other actions and step again.
        """
        latest = self._stack.awaiting()
        if latest is None or not self._asking:
            self.reset(options=self._stack.status.reset_options)
            return

        def checked(_: Nest, block: Block) -> Nest:
            actions = self._behaviors[block.group].nested(self._actions[block.group], block)
            return self._masked.checked(actions, block)

        terminals = [block.terminal for block in latest.blocks]
        self._stack.step(self._splitter.map_actions(checked, terminals, latest))
        self._gather()

    def close(self) -> None:
        """Closes the environment beneath."""
        self.environment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set(self, name: str, rows: slice | list[int], count: int, action: ActionTuple) -> None:
        kept = self._actions[name]
        expected = [(count, kept.continuous.shape[1]), (count, kept.discrete.shape[1])]
        found = [np.shape(getattr(action, part, ())) for part in ("continuous", "discrete")]
        if found != expected:
            raise IllegalActionError(
                f"The behaviour {name!r} takes an ActionTuple with the continuous shape "
                f"{expected[0]} and the discrete shape {expected[1]}, not {action!r:.200}."
            )
        checked = ActionTuple(action.continuous, action.discrete)
        kept.continuous[rows] = checked.continuous
        kept.discrete[rows] = checked.discrete

    def _gather(self) -> None:
        self._asking = {}
        self._ended = {}
        self._actions = {}
        step = self._stack.awaiting()
        while step is not None:
            blocks = self._splitter.blocks(step)
            for block in blocks:
                if block.terminal.any():
                    endings = self._behaviors[block.group].endings(block)
                    self._ended.setdefault(block.group, []).append(endings)
            if not all(block.terminal.all() for block in blocks):
                break
            self.environment.step(None)
            step = self._stack.awaiting()
        self._asking = {each.group: self._behaviors[each.group].decisions(each) for each in blocks}
        for name, asking in self._asking.items():
            self._actions[name] = self.behavior_specs[name].action_spec.empty_action(len(asking))


def _joined(endings: Sequence[tuple[np.ndarray, ...]], spec: BehaviorSpec) -> TerminalSteps:
    if not endings:
        return TerminalSteps.empty(spec)
    reward, interrupted, ids, *obs = map(np.concatenate, zip(*endings, strict=True))
    return TerminalSteps(obs, reward, interrupted, ids)

"""The `Environment` that users hold, its specs, and the ways from it to its `Stack`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import dm_env
import numpy as np
from dm_env import specs

from marl_wrappers.arrays.nests import Array, Nest
from marl_wrappers.arrays.spaces import KnownSpace, batched_spec, spec_of
from marl_wrappers.core.array_env import Layer
from marl_wrappers.core.attributes import Assign, Call, Has, Read
from marl_wrappers.core.layout import Group, Layout
from marl_wrappers.core.rows import chosen_rows
from marl_wrappers.core.seeding import row_seeds
from marl_wrappers.core.snapshots import Snapshot, check_origin
from marl_wrappers.core.stack import Stack
from marl_wrappers.core.statistics import merged_state, with_frozen, with_loaded
from marl_wrappers.core.step import LAST, ArrayStep, FinishedEpisode
from marl_wrappers.core.timesteps import format_for
from marl_wrappers.core.types import (
    OLT,
    Agent,
    EnvType,
    MaybeNone,
    Origin,
    RowNumbers,
    Seeds,
    TimeStep,
)

REWARD_SPEC = specs.Array((), np.float32, "reward")
DISCOUNT_SPEC = specs.BoundedArray((), np.float32, 0, 1, "discount")


def olt_spec(group: Group) -> OLT:
    return OLT(group.observation_spec, group.legal_spec, specs.Array((), bool, "terminal"))


if TYPE_CHECKING:  # dm_env has no types, and an untyped base would let any misspelt method pass
    _Base = object
else:
    _Base = dm_env.Environment


class Environment(_Base):
    """A multi-agent environment with the interface of dm_env.

    You get one from `make`, `wrap`, `make_vector` or a wrapper. A vector steps many environments as
    one, and each of them is called a row. In a vector, `agents`, `num_agents`, `infos`, `render()`
    and `environment` give a list with an entry for each row.
    """

    _first_sent = False
    """Whether `send` found no episode, so that `recv` must start one."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._timestep_format = format_for(stack.layout)

    def reset(self, seed: Seeds | None = None, options: dict[str, Any] | None = None) -> TimeStep:
        """Starts an episode and returns its FIRST timestep, which has reward 0 and discount 1.

        Args:
            seed: Fixes this episode and all later ones. A vector also takes a seed for each row.
            options: Passed to the backend, now and whenever `step` starts an episode.
        """
        try:
            if seed is not None:
                self._stack.finish_sent_step()
                self._stack.seed(_row_seeds(self, seed))
            return self._timestep_format.timestep(self._stack.reset(options))
        except KeyboardInterrupt:
            self._stack.abandon()
            raise

    def step(self, action: Any) -> TimeStep:
        """Plays the actions and returns the next timestep.

        On a new environment, and after a LAST timestep, it ignores `action` and starts an episode.

        Args:
            action: In a parallel environment, a dict by agent. In a sequential one, the action of
                the current agent. A parallel vector takes a dict by group, with arrays of the shape
                `[envs, agents, ...]`. A sequential vector takes one array of `[envs, ...]`.

        Raises:
            IllegalActionError: An action is not allowed. Nothing has moved, and the episode can go
                on.
        """
        stack = self._stack
        latest = stack.status.latest if stack.status.driver is stack.inner else stack.awaiting()
        try:
            if latest is None:
                return self._timestep_format.timestep(stack.reset_for_step())
            actions = self._timestep_format.actions(action, latest)
            return self._timestep_format.timestep(stack.step(actions))
        except KeyboardInterrupt:
            stack.abandon()
            raise

    def send(self, action: Any) -> None:
        """Begins a step and does not wait for it. Call `recv` for the timestep.

        It checks the actions, and worker processes then start to play them.
        """
        if overrides(self, "step") and not (overrides(self, "send") or overrides(self, "recv")):
            refuse_overrides(self, ["step"], "send() and recv()")
        latest = self._stack.awaiting()
        self._first_sent = latest is None
        if latest is None:
            self._stack.check_unbroken()
        else:
            self._stack.send(self._timestep_format.actions(action, latest))
            self._stack.status.sender = self._stack.inner

    def recv(self) -> TimeStep:
        """Waits for the step that `send` began, and returns its timestep."""
        stack = self._stack
        try:
            first_sent = self._first_sent
            self._first_sent = False
            if first_sent and stack.awaiting() is None:
                return self._timestep_format.timestep(stack.reset_for_step())
            if stack.status.sender is not stack.inner:
                raise RuntimeError(
                    "There is nothing to receive. Call send(actions) before recv(), or reset() if "
                    "a step failed or was interrupted."
                )
            stack.status.sender = None
            return self._timestep_format.timestep(stack.recv())
        except KeyboardInterrupt:
            stack.abandon()
            raise

    def seed(self, seed: Seeds) -> None:
        """Seeds the next episode, whether `reset` or `step` starts it, and all later ones."""
        self._stack.check_idle()
        self._stack.seed(_row_seeds(self, seed))

    def render(self) -> Any:
        """Returns the backend's picture or text, according to its `render_mode`."""
        self._stack.check_idle()
        return _by_row(self, self._stack.render())

    def snapshot(self) -> Snapshot:
        """Saves the current position, so that `restore` can go back to it.

        The snapshot holds the state of the backend, the random generators and the memory of the
        wrappers. This includes what is hidden from the agents. It holds no running statistics.

        Raises:
            TypeError: The backend or a wrapper cannot be copied. The episode can go on.
        """
        if self._stack.awaiting() is None:
            raise RuntimeError("No episode is under way. Call reset() before snapshot().")
        return Snapshot(self._snapshot_origin, self._stack.snapshot())

    def restore(self, snapshot: Snapshot, seed: Seeds | None = None) -> TimeStep:
        """Goes back to a snapshot, and returns the timestep that was the latest at that moment.

        Args:
            snapshot: A snapshot of this environment, or of one that was made the same way.
            seed: A new seed for all random events from here on. Without it, the same actions lead
                to the same future.

        Raises:
            ValueError: The snapshot is of another kind of environment. Nothing has changed.
        """
        stack = self._stack
        stack.check_idle()
        check_origin(snapshot, self._snapshot_origin)
        seeds = None if seed is None else _row_seeds(self, seed)
        try:
            stack.restore(snapshot.saved, seeds)
            self._first_sent = False
            return self._timestep_format.timestep(stack.status.latest)  # type: ignore[arg-type]
        except KeyboardInterrupt:
            stack.abandon()
            raise

    def call(
        self,
        name: str,
        *args: Any,
        rows: RowNumbers | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Calls a method of the backend, or reads an attribute. A vector returns a list by row.

        Args:
            name: The name of the method or attribute. If the backend has wrappers of its own, the
                outermost one that has this name is used.
            *args: The method's arguments.
            rows: Calls only these rows of a vector, in this order. A batched simulator refuses this
                argument. It is called once in each process, and that result counts for all its
                rows.
            kwargs: The method's keyword arguments.

        Raises:
            AttributeError: A backend does not have the name. No backend was called, and the
                episodes can go on.
        """
        return _by_row(self, visit_backends(self, Call(name, args, kwargs or {}), rows))

    def set_attr(self, name: str, value: Any, rows: RowNumbers | None = None) -> None:
        """Sets an attribute on each backend. The attribute must exist already.

        `name` and `rows` mean the same as in `call`. If a vector with `restart=True` replaces a
        worker, the attribute is set again on that worker's rows.
        """
        visit_backends(self, Assign(name, value), rows)

    def close(self) -> None:
        """Releases the backend and any workers. Closing again does nothing."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return self._stack.status.name

    def __reduce__(self) -> Any:
        raise TypeError(
            "An environment cannot be pickled or copied, since backends lose their episode that "
            "way. Send its id or a function that makes it."
        )

    @property
    def env_type(self) -> EnvType:
        """Whether the agents act together (`"parallel"`) or in turns (`"sequential"`)."""
        return self._layout.env_type

    @property
    def num_envs(self) -> int | MaybeNone:
        """The number of rows of a vector, or None for a single environment."""
        return self._layout.num_envs

    @property
    def possible_agents(self) -> list[Agent]:
        """Every agent that can ever be in play."""
        return list(self._layout.agents)

    @property
    def groups(self) -> dict[str, list[Agent]]:
        """The agents of each group, by the group's name. The agents of a group have equal specs."""
        return {name: list(group.agents) for name, group in self._layout.groups.items()}

    @property
    def agents(self) -> list[Any]:
        """The agents that are in play, and those that still wait for their closing timestep.

        Before the first reset, these are all possible agents.
        """
        if self._latest is None:
            everyone = [self.possible_agents for _ in range(self.num_envs or 1)]
            return everyone if self.num_envs else everyone[0]
        self._stack.check_idle()
        return _by_row(self, self._stack.agents())  # type: ignore[no-any-return]

    @property
    def num_agents(self) -> Any:
        """The length of `agents`."""
        return [len(row) for row in self.agents] if self.num_envs else len(self.agents)

    @property
    def current_agent(self) -> Any:
        """The agent to which the latest timestep belongs, in a sequential environment.

        A vector gives an array of indices into `possible_agents`.
        """
        if not self._layout.sequential:
            raise AttributeError("A parallel environment has no current_agent. Use `agents`.")
        step = self._latest
        if step is None:
            return None
        return step.agent.copy() if self.num_envs else self._layout.agents[step.agent]

    def agent_iter(self, max_iter: int = 2**63) -> Iterator[Agent]:
        """Yields the agent of each timestep of this episode, including the LAST timestep.

        If you call `step` on that last turn, the next episode starts, as it always does after LAST.
        """
        if not self._layout.sequential or self.num_envs:
            raise TypeError("agent_iter() is for a single sequential environment.")
        if self._latest is None:
            raise RuntimeError("Call reset() before agent_iter().")
        for _ in range(max_iter):
            last = self.env_done()
            yield self.current_agent
            if last:
                return

    def env_done(self) -> Any:
        """Returns whether the latest timestep was LAST. A vector returns an array."""
        if self._latest is None:
            return np.zeros(self.num_envs, bool) if self.num_envs else False
        return self._latest.has_type(LAST)

    @property
    def extras(self) -> dict[str, Any]:
        """The latest global state, as `{"state": ...}`. It is empty without `with_state`."""
        step = self._latest
        return {} if step is None or step.state is None else {"state": step.state}

    @property
    def finished_episodes(self) -> list[FinishedEpisode]:
        """The episodes that ended with a vector's latest timestep, with lengths and raw returns."""
        if self.num_envs is None:
            raise AttributeError("Only a vector has finished_episodes. A loop reports the same.")
        return [] if self._latest is None else list(self._latest.finished)

    @property
    def infos(self) -> Any:
        """A copy of the latest `info` dicts that the backend gave, by agent."""
        self._stack.check_idle()
        return _by_row(self, self._stack.infos())

    @property
    def environment(self) -> Any:
        """The backend's own environment object."""
        return _by_row(self, self._stack.backends())

    @cached_property
    def observation_spaces(self) -> dict[Agent, KnownSpace]:
        """Each agent's Gymnasium observation space, without masks or leading axes."""
        return {a: self._layout.group_of(a).observation_space for a in self._layout.agents}

    @cached_property
    def action_spaces(self) -> dict[Agent, KnownSpace]:
        """Each agent's Gymnasium action space, without leading axes."""
        return {a: self._layout.group_of(a).action_space for a in self._layout.agents}

    def observation_spec(self) -> Any:
        """Returns a dict with an `OLT` of dm_env specs for each agent.

        The specs of a vector have the structure and the shapes of the observations that it returns.
        """
        return self._specs(olt_spec)

    def action_spec(self) -> Any:
        """Returns the specs of the actions, arranged like those of `observation_spec`."""
        return self._specs(lambda group: group.action_spec)

    def reward_spec(self) -> Any:
        """Returns the float32 specs of the rewards, arranged like those of `observation_spec`."""
        return self._specs(lambda _: REWARD_SPEC)

    def discount_spec(self) -> Any:
        """Returns the float32 specs of the discounts, arranged like those of `observation_spec`."""
        return self._specs(lambda _: DISCOUNT_SPEC)

    def extra_spec(self) -> dict[str, Any]:
        """The specs of `extras`."""
        space = self._layout.state_space
        if space is None:
            return {}
        return {"state": batched_spec(spec_of(space), self._layout.batch_shape)}

    def state_dict(self) -> dict[str, Array]:
        """Returns a copy of the running statistics of all wrappers. `np.savez` can store it."""
        return merged_state(self._stack.get_statistics())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces all running statistics with those of a `state_dict()`.

        Raises:
            ValueError: The state does not fit this environment. Nothing has changed.
        """
        self._stack.set_statistics(with_loaded(self._stack.get_statistics(), state))

    def freeze(self) -> None:
        """Stops updating all running statistics. The wrappers still scale by them."""
        self._stack.set_statistics(with_frozen(self._stack.get_statistics(), True))

    def unfreeze(self) -> None:
        """Resumes updating all running statistics."""
        self._stack.set_statistics(with_frozen(self._stack.get_statistics(), False))

    @cached_property
    def _snapshot_origin(self) -> Origin:
        """What a snapshot must have been taken from, to fit this environment."""
        if not overrides(self, "restore"):  # it would give a timestep that they have not changed
            refuse_overrides(self, ["step", "reset"], "restore()")
        groups = self._layout.groups.items()
        spaces = (
            f"{name} {g.agents} in {g.observation_space}, {g.action_space}" for name, g in groups
        )
        return f"num_envs={self.num_envs}", self._stack.origin(), tuple(spaces)

    @property
    def _layout(self) -> Layout:
        return self._stack.layout

    @property
    def _latest(self) -> ArrayStep | None:
        return self._stack.status.latest

    def _specs(self, spec: Callable[[Group], Nest]) -> Any:
        layout = self._layout
        if self.num_envs is not None:
            return specs_of_blocks(layout, spec)
        by_group = {name: spec(group) for name, group in layout.groups.items()}
        return {agent: by_group[seat.group] for agent, seat in layout.seats.items()}


def specs_of_blocks(layout: Layout, spec: Callable[[Group], Nest]) -> Nest:
    """With the leading axes of a step's arrays: by group, or just once if agents take turns."""
    groups = layout.groups.items()
    by_group = {name: batched_spec(spec(each), layout.leading_shape(name)) for name, each in groups}
    return next(iter(by_group.values())) if layout.sequential else by_group


def _row_seeds(env: Environment, seed: Seeds) -> list[int]:
    return row_seeds(seed, env.num_envs, env._layout.reseeds)


def _by_row(env: Environment, values: Sequence[object]) -> Any:
    return values if env.num_envs else values[0]


def visit_backends(
    env: Environment, visit: Assign | Call | Read, rows: RowNumbers | None = None
) -> list[Any]:
    """Visits the backends of some rows, if all of them have the attribute."""
    stack = env._stack
    stack.check_idle()
    rows = chosen_rows(stack.layout, rows)
    try:
        for row, found in zip(rows, stack.visit(Has(visit.name), rows)):
            if not found:
                place = f" of row {row}" if env.num_envs else ""
                raise AttributeError(
                    f"The backend{place} has no attribute {visit.name!r}. Only the backend and its "
                    "own wrappers are searched, and no attribute is created."
                )
        return stack.visit(visit, rows)
    except KeyboardInterrupt:  # which may have stopped a backend in the middle of a change
        stack.abandon()
        raise


def stack_of(env: Environment) -> Stack:
    """The array form of an environment. Before you step it, call `refuse_overrides`."""
    return env._stack


def add_layer(env: Environment, layer: Layer) -> None:
    """Makes a layer around `stack_of(env).inner` part of a wrapper that is being built."""
    env._stack = Stack(layer, env._stack.status, env._stack.wrappers)
    env._timestep_format = format_for(layer.layout)


@contextlib.contextmanager
def frozen(env: Environment) -> Iterator[None]:
    """Freezes the statistics for a while. Any that were frozen before stay so."""
    before = env._stack.get_statistics()
    try:
        env.freeze()
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # a broken vector must not hide the cause
            env._stack.set_statistics(before)
        raise
    env._stack.set_statistics(before)


def overrides(env: Environment, method: str, base: type = Environment) -> bool:
    """Whether the environment's class has its own version of a method of `base`."""
    return getattr(type(env), method) is not getattr(base, method)


def refuse_overrides(
    env: Environment, methods: Sequence[str], caller: str, base: type = Environment
) -> None:
    """For callers that step the array form, and would silently skip these methods."""
    for method in methods:
        if overrides(env, method, base):
            raise TypeError(
                f"{type(env).__name__} overrides {method}(), which {caller} would never call. "
                "Put the logic in the transform() of an ObservationWrapper, ActionWrapper or "
                "RewardWrapper, or in a wrapper of the backend."
            )


class AgentSpec(NamedTuple):
    """The specs of one agent's timesteps and actions. `observations` is an `OLT` of specs."""

    observations: OLT
    actions: Nest
    rewards: Any
    discounts: Any


class EnvironmentSpec(NamedTuple):
    """An environment's specs, without any leading axes.

    Attributes:
        agents: An `AgentSpec` by agent.
        groups: An `AgentSpec` by group. It describes one member of the group.
        members: The agents of each group.
        extras: The specs of `extras`.
    """

    agents: dict[Agent, AgentSpec]
    groups: dict[str, AgentSpec]
    members: dict[str, list[Agent]]
    extras: dict[str, Any]


def make_environment_spec(env: Environment) -> EnvironmentSpec:
    """Returns the specs by agent and by group. For a vector, they describe a single row."""
    layout = stack_of(env).layout
    groups = {
        name: AgentSpec(olt_spec(group), group.action_spec, REWARD_SPEC, DISCOUNT_SPEC)
        for name, group in layout.groups.items()
    }
    agents = {agent: groups[seat.group] for agent, seat in layout.seats.items()}
    extras = {} if layout.state_space is None else {"state": spec_of(layout.state_space)}
    return EnvironmentSpec(agents, groups, env.groups, extras)

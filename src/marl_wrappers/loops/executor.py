"""What a loop asks of the code that acts and learns."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol, TypeAlias

from marl_wrappers.arrays.errors import IllegalActionError
from marl_wrappers.core.types import OLT, Agent, TimeStep

Phase: TypeAlias = Literal["heatup", "train", "eval"]
Observations: TypeAlias = dict[Agent, OLT] | Any
"""With `Any`, an override may declare a `dict` or a `Mapping`, and pass either to `super()`."""


class SelectsAction(Protocol):
    def select_action(self, agent: Agent, observation: OLT, /) -> Any: ...


class SelectsActions(Protocol):
    def select_actions(self, observations: dict[Agent, OLT], /) -> Mapping[Agent, Any]: ...


AnyExecutor: TypeAlias = SelectsAction | SelectsActions
"""An `Executor`, or another object that has one of its two methods for acting."""


class Executor:
    """Chooses actions and learns from their outcomes. A loop calls its methods.

    The same executor works in parallel and in sequential environments. Subclass this class, or
    write any class with these methods. Only `select_action` is required. In both kinds of
    environment, the timesteps that it gets hold dicts by agent, with only the agents that the call
    is about.
    """

    def select_action(self, agent: Agent, observation: OLT) -> Any:
        """Returns one agent's action."""
        raise NotImplementedError(f"{type(self).__name__} must override select_action().")

    def select_actions(self, observations: Observations) -> dict[Agent, Any]:
        """Returns an action for each agent that acts now. Override it to choose in one batch."""
        return {agent: self.select_action(agent, seen) for agent, seen in observations.items()}

    def observe_first(self, timestep: TimeStep, extras: dict[str, Any]) -> None:
        """Receives the first observation of agents that have just entered, before they act."""

    def observe(
        self, actions: dict[Agent, Any], next_timestep: TimeStep, next_extras: dict[str, Any]
    ) -> None:
        """Receives the outcome of each action, exactly once.

        In a turn-based game, the outcome comes at the agent's next turn.
        """

    def update(self) -> None:
        """Learns. A loop calls it once for each step, after `observe` has got the outcomes."""


def is_executor(given: object) -> bool:
    return hasattr(given, "select_action") or hasattr(given, "select_actions")


def actions_from(executor: Executor, acting: Mapping[Agent, OLT]) -> dict[Agent, Any]:
    """Asks an executor, and returns the actions of exactly these agents."""
    chosen = executor.select_actions(dict(acting))
    missing = [a for a in acting if not isinstance(chosen, Mapping) or a not in chosen]
    if missing:
        raise IllegalActionError(
            f"select_actions must return a dict with an action for each of {list(acting)}, "
            f"but gave none for {missing}."
        )
    return {agent: chosen[agent] for agent in acting}


def for_evaluation(executor: object) -> Executor:
    """A view of an executor that acts and sees agents enter, but learns nothing."""
    completed = complete(executor)
    view = Executor()
    for name in ("observe_first", "select_actions"):
        setattr(view, name, getattr(completed, name))
    return view


def complete(executor: object) -> Executor:
    """Gives an object the executor methods that it lacks."""
    if isinstance(executor, Executor):
        return executor
    if isinstance(executor, type) or not is_executor(executor):
        raise TypeError(
            f"An executor is an object with select_action(agent, observation), not {executor!r}."
        )
    completed = Executor()
    for name in ("select_action", "select_actions", "observe_first", "observe", "update"):
        if hasattr(executor, name):
            setattr(completed, name, getattr(executor, name))
    return completed

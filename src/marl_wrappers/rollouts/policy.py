"""What users give as policies: plain functions, or a `Policy` with a context and memory."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from marl_wrappers.arrays.nests import Nest
from marl_wrappers.core.types import OLT, Agent


class PolicyContext(NamedTuple):
    """Says where each row of a policy's input comes from. The policy may keep or change the arrays.

    Attributes:
        env_index: The index of the environment in the vector. With an `ExternalMultiAgentEnv`, it
            is a number that no other open episode has.
        agent_index: The agent's place in `possible_agents`.
        episode_id: The episode's id, as in the batch's column `"episode_id"`.
        t: The number of joint steps or moves that the episode has had so far.
        first: True on the agent's first step after it has entered the game.
        state: The global state under `with_state`, and otherwise None.
        memory: The memory from the agent's previous decision, or else the initial memory. It is
            None if the policy has no `initial_memory`.
    """

    env_index: NDArray[np.int64]
    agent_index: NDArray[np.int64]
    episode_id: NDArray[np.int64]
    t: NDArray[np.int64]
    first: NDArray[np.bool_]
    state: Nest
    memory: Nest


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Decision:
    """A policy's answer. Every array has an entry for each row that the policy was given.

    Attributes:
        actions: The actions.
        memory: Each agent's next memory, if the policy has an `initial_memory`.
        columns: More columns for the batch, such as log-probabilities.
    """

    actions: Nest
    memory: Nest = None
    columns: Mapping[str, Nest] | None = None


class Policy(abc.ABC):
    """The base class for a policy that needs memory, or more than the observation.

    You can use it wherever a plain function is accepted as a policy.

    Example:
        ```python
        class Counting(mw.Policy):
            def initial_memory(self):
                return np.int64(0)

            def act(self, seen, context):
                return mw.Decision(seen.legal_actions.argmax(-1), memory=context.memory + 1)
        ```

    Attributes:
        fixed_shape: With True, every call has the same number of rows, so that a compiled policy
            compiles once. There is a row for each agent that the policy could play in each
            environment, or one for each environment if agents take turns. A row that needs no
            action is padding: it is `terminal`, its mask is all True, and its answer is ignored.
    """

    fixed_shape: bool = False

    def initial_memory(self) -> Nest:
        """Returns the memory with which one agent starts, each time that it enters a game.

        It is an array, or dicts and tuples of arrays. None means that the policy has no memory.
        """
        return None

    @abc.abstractmethod
    def act(self, seen: OLT, context: PolicyContext) -> Decision | Any:
        """Chooses an action for each row of `seen`, and returns a `Decision`.

        A policy without memory may also return what a plain function returns.
        """


AnyPolicy: TypeAlias = Policy | Callable[[OLT], Any] | None
Policies: TypeAlias = Mapping[str, AnyPolicy] | AnyPolicy
PolicyMapping: TypeAlias = Callable[[Agent], str] | None

DEFAULT = "default"
"""The name of a policy that is given alone."""


def by_name(policies: Policies) -> dict[str, AnyPolicy]:
    """Checks what a user gave as policies, and names one that comes alone."""
    named = dict(policies) if isinstance(policies, Mapping) else {DEFAULT: policies}
    for name, policy in named.items():
        plays = policy is None or isinstance(policy, Policy) or callable(policy)
        uncalled = isinstance(policy, type) and issubclass(policy, Policy)
        if not isinstance(name, str) or not plays or uncalled:
            raise TypeError(
                "policies must be a function from a batched OLT to actions, an instance of Policy, "
                f"None for random play, or a dict of those by name, but {name!r} is "
                f"{policy!r:.100}."
            )
    return named

"""Tabular Q-learning, for small games."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.nests import Array, Nest, leaves
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.labels import labels_of
from marl_wrappers.core.types import OLT, Agent, TimeStep
from marl_wrappers.loops.random import SeededExecutor
from marl_wrappers.loops.specs import misfit, specs_as_text

_KEY_BYTES = 16
_ENTRY = np.dtype([("row", f"V{_KEY_BYTES}"), ("action", "<i8"), ("value", "<f8")])


class QLearningExecutor(SeededExecutor):
    """Independent tabular Q-learning: a table for each agent, with a row for each observation.

    It learns in `update`, so a loop with `should_update=False` leaves the tables as they are.

    Args:
        env: An environment with `Discrete` actions.
        learning_rate: The fraction by which a value moves towards its target in one update.
        gamma: The discount for each action of the agent.
        epsilon: The chance of a random legal action. Play is greedy after `set_phase("eval")`,
            or with the attribute set to 0.
        seed: Seeds the exploration, and the choice between actions of equal value.
    """

    def __init__(
        self,
        env: Environment,
        learning_rate: float = 0.2,
        gamma: float = 0.99,
        epsilon: float = 0.2,
        seed: int | None = None,
    ) -> None:
        for name, value in (
            ("learning_rate", learning_rate),
            ("gamma", gamma),
            ("epsilon", epsilon),
        ):
            if not (isinstance(value, (int, float, np.number)) and 0 <= value <= 1):
                raise ValueError(f"{name} must be a number between 0 and 1, not {value!r}.")
        self._starts = {}
        for agent, space in env.action_spaces.items():
            if not isinstance(space, spaces.Discrete):
                raise ValueError(f"Q-learning needs Discrete actions, but {agent!r} has {space}.")
            self._starts[agent] = int(space.start)
        self._specs = specs_as_text(env)
        self.learning_rate = learning_rate
        self.gamma = gamma
        self.epsilon = epsilon
        super().__init__(seed)
        # By agent, observation and action. Only actions that were tried take room.
        self._tables: dict[Agent, dict[bytes, dict[int, float]]] = {a: {} for a in self._starts}
        self._rows: dict[Agent, bytes] = {}
        self._outcomes: dict[Agent, tuple[bytes, int, float, float, OLT]] = {}

    def select_action(self, agent: Agent, observation: OLT) -> int:
        self._outcomes.clear()  # any that `update` was meant to learn from, it has by now
        row = _row_key(observation.observation)
        choices = self._legal(agent, observation)
        if self._evaluating or self._rng.random() >= self.epsilon:
            known = self._tables[agent].get(row, {})
            values = [known.get(action, 0.0) for action in choices]
            best = max(values)
            choices = [a for a, value in zip(choices, values, strict=True) if value == best]
        return choices[int(self._rng.random() * len(choices))]

    def observe_first(self, timestep: TimeStep, extras: dict[str, Any]) -> None:
        self._rows.update(
            {a: _row_key(seen.observation) for a, seen in timestep.observation.items()}
        )

    def observe(
        self, actions: dict[Agent, Any], next_timestep: TimeStep, next_extras: dict[str, Any]
    ) -> None:
        _, rewards, discounts, observations = next_timestep
        for agent, action in actions.items():
            outcome = float(rewards[agent]), float(discounts[agent]), observations[agent]
            self._outcomes[agent] = (self._rows[agent], int(action), *outcome)
            self._rows[agent] = _row_key(observations[agent].observation)

    def update(self) -> None:
        for agent, (row, action, reward, discount, next_seen) in self._outcomes.items():
            table = self._tables[agent]
            target = reward
            if discount > 0:
                known = table.get(_row_key(next_seen.observation), {})
                values = (known.get(each, 0.0) for each in self._legal(agent, next_seen))
                target += self.gamma * discount * max(values, default=0.0)
            known = table.setdefault(row, {})
            value = known.get(action, 0.0)
            known[action] = value + self.learning_rate * (target - value)
        self._outcomes.clear()

    def get_metrics(self) -> dict[str, float]:
        """Returns the current `epsilon`, and the number of rows of all tables as `table_rows`."""
        return {
            "epsilon": 0.0 if self._evaluating else self.epsilon,
            "table_rows": sum(map(len, self._tables.values())),
        }

    def state_dict(self) -> dict[str, Array]:
        """The tables, their specs and the random state, as arrays that `np.savez` can store."""
        state = super().state_dict() | {"specs": np.array(json.dumps(self._specs))}
        labels = labels_of(list(self._tables))
        for agent, table in self._tables.items():
            entries = ((row, *tried) for row, known in table.items() for tried in known.items())
            state[f"table/{labels[agent]}"] = np.fromiter(entries, _ENTRY)
        return state

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Loads a `state_dict()`. Call it between episodes.

        `learning_rate`, `gamma` and `epsilon` stay as they are.

        Raises:
            ValueError: The state was learned with other agents, observations or actions.
        """
        specs = state.get("specs", np.array(json.dumps(self._specs)))  # older states have none
        if cause := misfit(json.loads(str(specs)), self._specs):
            raise ValueError(
                f"This state does not fit the environment: {cause}. Load it for the game and the "
                "wrappers that it was learned with."
            )
        super().load_state_dict({**state, "specs": specs})
        self._outcomes.clear()
        labels = labels_of(list(self._tables))
        for agent, table in self._tables.items():
            table.clear()
            # A state may have one table for agents that read alike.
            entries = state.get(f"table/{labels[agent]}", state[f"table/{agent}"])
            for row, action, value in entries.tolist():
                table.setdefault(row, {})[action] = value

    def _legal(self, agent: Agent, observation: OLT) -> list[int]:
        legal: list[int] = (observation.legal_actions.nonzero()[0] + self._starts[agent]).tolist()
        return legal


def _row_key(observation: Nest) -> bytes:
    """A digest, so that a row's size does not depend on the observation's."""
    digest = hashlib.blake2b(digest_size=_KEY_BYTES)
    for leaf in leaves(observation):
        digest.update(leaf.encode() + b"\0" if isinstance(leaf, str) else leaf.tobytes())
    return digest.digest()

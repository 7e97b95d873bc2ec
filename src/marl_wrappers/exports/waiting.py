"""What an agent sees and has earned while it waits for its turn. Timesteps show neither."""

from typing import Any

import numpy as np

from marl_wrappers.adapters.pettingzoo import PettingZooAECAdapter
from marl_wrappers.arrays.nests import Nest
from marl_wrappers.arrays.reading import reward_amount
from marl_wrappers.arrays.spaces import blank
from marl_wrappers.core.array_env import beneath
from marl_wrappers.core.environment import Environment, frozen, overrides, stack_of
from marl_wrappers.core.step import MID, ArrayStep, Block
from marl_wrappers.core.types import Agent
from marl_wrappers.stepping.building import books_of
from marl_wrappers.wrappers.layers import ObservationLayer, RewardLayer


class WaitingAgents:
    """Reads the books beneath the wrappers of a single turn-based environment.

    Attributes:
        views_are_plain: Whether no wrapper can change an observation.
    """

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._books: Any = books_of(stack_of(env))
        layers = list(beneath(stack_of(env)))[::-1]
        self._observation_layers = [each for each in layers if isinstance(each, ObservationLayer)]
        self._own_step = overrides(env, "step")
        self.views_are_plain = not (self._own_step or self._observation_layers)
        self._rewards_are_plain = not (
            self._own_step or any(isinstance(each, RewardLayer) for each in layers)
        )

    def earnings(self) -> dict[Agent, float]:
        """What each has earned since its latest turn, unless a wrapper is yet to change that."""
        if not self._rewards_are_plain:
            return {}
        earned = self._books.owed()
        if isinstance(adapter := self._books.adapter, PettingZooAECAdapter):
            unreported = adapter.unreported_rewards()
            for agent in earned:
                earned[agent] += reward_amount(agent, unreported.get(agent, 0))
        # Rounded as on a timestep, so that nothing is left over when the turn comes.
        return {agent: float(np.float32(amount)) for agent, amount in earned.items() if amount}

    def view(self, agent: Agent) -> Nest:
        """What an agent in play would see if its first turn came now."""
        if self._own_step:
            raise RuntimeError(
                f"Agent {agent!r} has had no turn yet, and {type(self._env).__name__} overrides "
                "step(), so its observation is unknown. Put the logic in the transform() of an "
                "ObservationWrapper, ActionWrapper or RewardWrapper."
            )
        observation = self._books.view(agent)
        if observation is None:  # it is kept, but not in the backend's game
            observation = blank(self._books.layout.group_of(agent).observation_spec)
        if self._observation_layers:
            with frozen(self._env):
                for layer in self._observation_layers:
                    observation = self._through(layer, agent, observation)
        return observation

    def _through(self, layer: ObservationLayer, agent: Agent, observation: Nest) -> Nest:
        """The layer's memory of the agent starts anew on its real first turn."""
        seat = layer.layout.seats[agent]
        block = Block(
            group=seat.group,
            index=seat.slot,
            observation=observation,
            legal_actions=layer.layout.group_of(agent).mask_reader.nothing,
            terminal=np.False_,
            reward=np.float32(0),
            raw_reward=np.float32(0),
            discount=np.float32(1),
            present=None,
            first=np.True_,
        )
        moves = latest.moves if (latest := stack_of(self._env).awaiting()) else 0
        step = layer.on_step(ArrayStep(MID, [block], moves, seat.number, state=None))
        return step.blocks[0].observation

"""Each agent's return before any reward wrapper, in a loop's episode."""

from typing import Any

from dm_env import TimeStep

from marl_wrappers.core.environment import Environment, array_env
from marl_wrappers.core.step import ArrayStep
from marl_wrappers.core.types import Agent


class RawReturns:
    """A loop's observer.

    Attributes:
        by_agent: The returns of the latest episode.
    """

    def __init__(self) -> None:
        self.by_agent: dict[Agent, float] = {}

    def observe_first(self, env: Environment, timestep: TimeStep) -> None:
        layout = array_env(env).layout
        status = array_env(env).status
        loops_listener = status.listener
        returns = self.by_agent = dict.fromkeys(layout.agents, 0.0)

        def add(step: ArrayStep) -> None:
            if loops_listener is not None:
                loops_listener(step)
            if layout.sequential:
                returns[layout.agents[step.agent]] += float(step.blocks[0].raw_reward)
                return
            for block in step.blocks:
                agents = layout.groups[block.group].agents
                for agent, reward in zip(agents, block.raw_reward.tolist(), strict=True):
                    returns[agent] += reward

        status.listener = add  # which the loop removes after the episode

    def observe(self, env: Environment, timestep: TimeStep, action: Any) -> None:
        """Has nothing to do, since one timestep may stand for several steps."""

    def get_metrics(self) -> dict[str, Any]:
        return {}

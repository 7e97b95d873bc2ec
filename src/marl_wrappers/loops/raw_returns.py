"""The returns of a loop's episode before any reward wrapper."""

from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import ArrayStep


class RawReturns:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.by_agent = dict.fromkeys(layout.agents, 0.0)
        self.total = 0.0

    def add(self, step: ArrayStep) -> None:
        layout = self._layout
        paid = 0.0
        for block in step.blocks:
            rewards = block.raw_reward.ravel().tolist()
            if any(rewards):
                paid += sum(rewards)
                own = [layout.agents[step.agent]] if layout.sequential else None
                for agent, reward in zip(
                    own or layout.groups[block.group].agents, rewards, strict=True
                ):
                    self.by_agent[agent] += reward
        self.total += paid

"""The text that stands for an agent in a result or a stored state."""

from collections.abc import Sequence

from marl_wrappers.core.types import Agent


def labels_of(agents: Sequence[Agent]) -> dict[Agent, str]:
    """An agent that reads like an earlier one, as "1" does after 1, gets a number: `1 (2)`."""
    names = set(map(str, agents))
    labels: dict[Agent, str] = {}
    taken: set[str] = set()
    for agent in agents:
        label = str(agent)
        number = 1
        while label in taken or (number > 1 and label in names):
            number += 1
            label = f"{agent} ({number})"
        labels[agent] = label
        taken.add(label)
    return labels

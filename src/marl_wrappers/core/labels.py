"""The text that stands for an agent in a result or a stored state."""

from collections.abc import Container, Sequence

from marl_wrappers.core.types import Agent


def unused_label(text: str, taken: Container[str]) -> str:
    """The text, or else the text with the lowest number that is free, as in `1 (2)`."""
    label = text
    number = 1
    while label in taken:
        number += 1
        label = f"{text} ({number})"
    return label


def labels_of(agents: Sequence[Agent]) -> dict[Agent, str]:
    """An agent that reads like an earlier one, as "1" does after 1, gets a number."""
    taken = set(map(str, agents))
    met: set[str] = set()
    labels: dict[Agent, str] = {}
    for agent in agents:
        text = str(agent)
        labels[agent] = unused_label(text, taken) if text in met else text
        met.add(text)
        taken.add(labels[agent])
    return labels

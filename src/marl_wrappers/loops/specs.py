"""Tells whether what was learned in one environment can be used in another."""

from collections.abc import Mapping

import optree
from gymnasium import spaces

from marl_wrappers.arrays.spaces import KnownSpace, space_parts
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.labels import labels_of


def specs_as_text(env: Environment) -> dict[str, str]:
    """Each agent's observations and actions, without the bounds of a `Box`. Files store this."""
    labels = labels_of(env.possible_agents)
    texts = {}
    for first, *others in env.groups.values():
        observations = _described(env.observation_spaces[first])
        text = f"observations {observations} and actions {_described(env.action_spaces[first])}"
        texts.update({labels[agent]: text for agent in (first, *others)})
    return texts


def misfit(learned: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """The first difference between two `specs_as_text`. A new agent may be like any earlier one."""
    for agent, text in now.items():
        earlier = [learned[agent]] if agent in learned else list(learned.values())
        if text not in earlier:
            return f"{agent} has {text}, but it was learned with {earlier[0]}"
    return None


def _described(space: KnownSpace) -> str:
    paths, parts, _ = optree.tree_flatten_with_path(space_parts(space))
    return ", ".join(
        "".join(f"{key}: " for key in path) + _plain(part)
        for path, part in zip(paths, parts, strict=True)
    )


def _plain(space: KnownSpace) -> str:
    if isinstance(space, spaces.Discrete):
        return f"{space.start} to {space.start + space.n - 1}"
    if isinstance(space, spaces.MultiDiscrete):
        return f"{space.start.tolist()} to {(space.start + space.nvec - 1).tolist()}"
    return "text" if isinstance(space, spaces.Text) else f"{space.dtype}{list(space.shape)}"

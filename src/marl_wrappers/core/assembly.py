"""Builds the source that steps a list of adapters."""

from collections.abc import Mapping, Sequence
from typing import Any

from marl_wrappers.core.adapter import Adapter
from marl_wrappers.core.gathering import ParallelBatchSource, ParallelSource
from marl_wrappers.core.layout import Group, Layout, make_groups
from marl_wrappers.core.sequential import SequentialBatchSource, SequentialSource
from marl_wrappers.core.source import AdapterSource
from marl_wrappers.core.spaces import supported_space
from marl_wrappers.core.types import Agent


def layout_of(
    adapter: Adapter, groups: Mapping[str, Sequence[Agent]] | None, with_state: bool
) -> Layout:
    agents = tuple(adapter.observation_spaces)
    if not agents or set(agents) != set(adapter.action_spaces):
        raise ValueError(
            "An environment needs at least one agent, each with both spaces. It has observation "
            f"spaces for {list(agents)} and action spaces for {list(adapter.action_spaces)}."
        )
    loners = [
        Group(
            (agent,),
            supported_space(adapter.observation_spaces[agent], f"{agent!r}'s observation space"),
            supported_space(adapter.action_spaces[agent], f"{agent!r}'s action space", text=False),
        )
        for agent in agents
    ]
    state_space = None
    if with_state:
        declared = adapter.state_space()
        if declared is None:
            raise ValueError(
                "with_state=True needs a global state, and this environment has no state() "
                "method. Leave the option out, or give the environment state() and state_space."
            )
        state_space = supported_space(declared, "The global state's space")
    return Layout(adapter.env_type, agents, make_groups(loners, groups), state_space)


def source_for(
    adapters: Sequence[Any], layout: Layout, check_masks: bool, name: str
) -> AdapterSource[Any]:
    check_masks = check_masks or adapters[0]._always_check_masks
    single, batch = (
        (SequentialSource, SequentialBatchSource)
        if layout.sequential
        else (ParallelSource, ParallelBatchSource)
    )
    return (single if layout.num_envs is None else batch)(adapters, layout, check_masks, name)

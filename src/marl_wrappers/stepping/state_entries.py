"""The global state of `state_keys`: entries that the backend puts into every observation."""

from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import CONVERSION_ERRORS, BackendError, suggest
from marl_wrappers.arrays.nests import Raw, leaves, map_leaves
from marl_wrappers.arrays.spaces import Space, same_space, supported_space
from marl_wrappers.core.types import Agent


def split_spaces(
    declared: Mapping[Agent, object], keys: Sequence[str]
) -> tuple[dict[Agent, Space], Space]:
    """Each agent's observation space without these entries, and the space of a dict of them.

    A reader takes only the entries that its space has, so nothing else need remove them.
    """
    entries = {agent: _entries_of(agent, space, keys) for agent, space in declared.items()}
    first, shared = next(iter(entries.items()))
    own: dict[Agent, Space] = {}
    for agent, parts in entries.items():
        for key in keys:
            if not same_space(parts[key], shared[key]):
                raise ValueError(
                    f"state_keys names {key!r}, which is {shared[key]} for agent {first!r} and "
                    f"{parts[key]} for {agent!r}. Name only entries that all agents share."
                )
        own[agent] = spaces.Dict([(key, part) for key, part in parts.items() if key not in keys])
    return own, spaces.Dict([(key, shared[key]) for key in keys])


def _entries_of(agent: Agent, declared: object, keys: Sequence[str]) -> dict[str, Space]:
    space = supported_space(declared, f"The observation space of agent {agent!r}")
    if not isinstance(space, spaces.Dict):
        raise ValueError(
            f"state_keys takes entries out of a dict, but agent {agent!r} observes {space}. For a "
            "global state, use with_state=True or with_state='observations'."
        )
    for key in keys:
        if key not in list(space):
            raise ValueError(
                f"state_keys names {key!r}, but agent {agent!r} observes only {list(space)}."
                f"{suggest(str(key), map(str, space))} Name only entries that all agents share."
            )
    if all(key in keys for key in space):
        raise ValueError(
            f"state_keys would leave agent {agent!r} nothing to observe. Leave one of "
            f"{list(space)} out of it, or use with_state='observations'."
        )
    return dict(space.spaces)


def shared_entries(views: Mapping[Agent, Raw], keys: Sequence[str]) -> dict[str, Raw]:
    """The entries of one step's observations. If two agents' differed, one would be lost."""
    first, *others = views
    state = {key: _entry(first, views[first], key) for key in keys}
    for agent in others:
        for key, value in state.items():
            if not _equal(value, _entry(agent, views[agent], key)):
                raise BackendError(
                    f"Agents {first!r} and {agent!r} observe different values under {key!r}, so it "
                    "is no global state. Leave it out of state_keys."
                )
    return state


def _entry(agent: Agent, view: Raw, key: str) -> Raw:
    try:
        return view[key]
    except CONVERSION_ERRORS:
        raise BackendError(
            f"The observation of agent {agent!r} has no entry {key!r}, which its space declares "
            "and state_keys names. Give it on every step."
        ) from None


def _equal(first: Raw, second: Raw) -> bool:
    def same(one: Raw, other: Raw) -> bool:
        if isinstance(one, str):
            return bool(one == other)
        return np.array_equal(one, other, equal_nan=np.asarray(one).dtype.kind == "f")

    try:
        return first is second or all(leaves(map_leaves(same, first, second)))
    except CONVERSION_ERRORS:  # they are nested differently
        return False

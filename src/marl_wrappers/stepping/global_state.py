"""The two global states that are built from observations: all of them, or their `state_keys`."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import CONVERSION_ERRORS, BackendError, suggest
from marl_wrappers.arrays.flattening import Flattener
from marl_wrappers.arrays.nests import Nest, Raw, Shape, leaves, map_leaves
from marl_wrappers.arrays.reading import cast
from marl_wrappers.arrays.spaces import Space, box, same_space, supported_space
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.types import Agent

_FLOAT32 = np.dtype(np.float32)


class ObservedState:
    """The global state of `with_state="observations"`: all agents' observations, end to end.

    Each agent has its own columns of a float32 vector. The columns of an absent agent are zeros.
    """

    def __init__(self, layout: Layout) -> None:
        by_group = {name: Flattener(each.observation_space) for name, each in layout.groups.items()}
        self._flatteners = {agent: by_group[seat.group] for agent, seat in layout.seats.items()}
        self._columns = dict(self._columns_in_order())
        low = np.concatenate([each.space.low for each in self._flatteners.values()])
        high = np.concatenate([each.space.high for each in self._flatteners.values()])
        with np.errstate(over="ignore"):  # a bound beyond float32 becomes infinite
            self.space = box(np.minimum(low, 0), np.maximum(high, 0), low.shape, _FLOAT32)

    def zeros(self, leading: Shape) -> np.ndarray:
        return np.zeros(leading + self.space.shape, _FLOAT32)

    def write(self, state: np.ndarray, agent: Agent, seen: Nest, rows: np.ndarray | None) -> None:
        """Fills in an agent's columns: of one state, or of some rows of a batch of states."""
        try:
            flat = cast(self._flatteners[agent](seen, () if rows is None else rows.shape), _FLOAT32)
        except ValueError as error:
            raise BackendError(
                f"The observation of agent {agent!r} cannot go into the state: {error}"
            ) from None
        state[... if rows is None else rows, self._columns[agent]] = flat

    def _columns_in_order(self) -> Iterator[tuple[Agent, slice]]:
        start = 0
        for agent, flattener in self._flatteners.items():
            end = start + flattener.space.shape[0]
            yield agent, slice(start, end)
            start = end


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

"""Finds a backend's masks: in an observation, in an info, in a flat vector or a team's table."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from marl_wrappers.arrays.errors import BackendError
from marl_wrappers.arrays.nests import Nest, Raw, leaves, map_leaves
from marl_wrappers.arrays.reading import DEMANDED_BIT
from marl_wrappers.arrays.spaces import Space, class_names, space_parts
from marl_wrappers.core.types import Agent

MASK = "action_mask"
NO_MASKS: Mapping[Agent, Any] = {}
_EARLIER_ACTION = re.compile("last|prev|past", re.IGNORECASE)
"""The name of an entry that shows an earlier action. One-hot, it has the shape of a mask."""


class MaskSplitter:
    """Takes the masks out of observations and infos, and out of the observation spaces."""

    def __init__(
        self, declared: Mapping[Agent, Any], action_spaces: Mapping[Agent, Any] | None = None
    ) -> None:
        self.spaces = dict(declared)
        self.kept_entries: dict[Agent, list[Any]] = {}
        """For each agent that observes a dict, its keys but the mask's."""
        self.mask_entries: dict[Agent, Any] = {}
        """For each agent that observes a dict, the key under which it may hold a mask."""
        for agent, space in declared.items():
            parts = getattr(space, "spaces", None)
            if isinstance(parts, Mapping):  # its values may hold a mask that it does not declare
                kept = self.kept_entries[agent] = [key for key in parts if key != MASK]
                self.mask_entries[agent] = MASK
                if action_spaces and MASK not in parts:
                    self.mask_entries[agent] = _find_mirror(parts, action_spaces[agent]) or MASK
                self.spaces[agent] = (
                    parts["observation"]
                    if kept == ["observation"]
                    else type(space)([(key, parts[key]) for key in kept])
                )

    def has_undeclared_mask(self, agent: Agent, observation: object) -> bool:
        """Whether the space declares only what is in the entry "observation", beside a mask."""
        return (
            isinstance(observation, dict)
            and MASK in observation
            and "observation" in observation
            and "observation" not in self.kept_entries.get(agent, ())
        )

    def split(self, agent: Agent, observation: Any, info: Any) -> tuple[Any, Any]:
        kept = self.kept_entries.get(agent)
        mask = None
        if self.has_undeclared_mask(agent, observation):
            mask = observation[MASK]
            observation = observation["observation"]
        elif kept is not None and observation is not None:
            if not isinstance(observation, Mapping) or any(k not in observation for k in kept):
                raise BackendError(
                    f"The observation of agent {agent!r} must be a dict with the entries {kept}, "
                    f"as its space declares, but was {observation!r:.200}."
                )
            mask = observation.get(MASK, observation.get(self.mask_entries[agent]))
            if kept == ["observation"]:
                observation = observation["observation"]
        if mask is None and isinstance(info, Mapping):
            mask = info.get(MASK)
        return observation, mask

    def split_all(
        self, observations: Mapping[Agent, Any], infos: Mapping[Agent, Any]
    ) -> tuple[Mapping[Agent, Any], Mapping[Agent, Any]]:
        plain = {}
        masks = {}
        for agent, observation in observations.items():
            plain[agent], mask = self.split(agent, observation, infos and infos.get(agent))
            if mask is not None:
                masks[agent] = mask
        return plain, masks


def _find_mirror(entries: Mapping[str, Space], action_space: object) -> str | None:
    """The entry of an observation space that has a mask for each key of a `Dict` of actions."""
    if "Dict" not in class_names(action_space):
        return None
    found = [
        key
        for key, space in entries.items()
        if _mirrors(space, action_space) and not _EARLIER_ACTION.search(str(key))
    ]
    if len(found) > 1:
        raise ValueError(
            f"Each of the observation's entries {found} looks like the masks of its actions. Put "
            "the masks in an entry named 'action_mask'."
        )
    return found[0] if found else None


def _mirrors(seen: Raw, action: Raw) -> bool:
    seen_kinds, action_kinds = class_names(seen), class_names(action)
    if "Dict" in action_kinds:
        return (
            "Dict" in seen_kinds
            and set(seen.spaces) == set(action.spaces)
            and all(_mirrors(seen[key], action[key]) for key in action.spaces)
        )
    if "Discrete" in action_kinds:
        choices = action.n
    elif "MultiDiscrete" in action_kinds:
        choices = action.nvec.sum()
    else:
        return False
    unit_box = "Box" in seen_kinds and (seen.low == 0).all() and (seen.high == 1).all()
    return bool((unit_box or "MultiBinary" in seen_kinds) and seen.shape == (choices,))


def differ_in_size(action_spaces: Mapping[Agent, Raw]) -> bool:
    """Whether all are `Discrete`, and some have more actions than others."""
    declared = action_spaces.values()
    all_discrete = all("Discrete" in class_names(space) for space in declared)
    return all_discrete and len({int(space.n) for space in declared}) > 1


def widened_to_masks(
    action_spaces: dict[Agent, Raw], masks: Mapping[Agent, Raw]
) -> dict[Agent, Raw]:
    """Gives all agents the largest of their `Discrete` spaces, if every mask has its length.

    Cutting the masks would not do: SMAClite's healers can take more actions than they declare.
    """
    largest = max(action_spaces.values(), key=lambda space: int(space.n))
    if all(np.shape(masks.get(agent, ())) == (largest.n,) for agent in action_spaces):
        return dict.fromkeys(action_spaces, largest)
    return action_spaces


class FlatMasks:
    """Reads MaskablePPO's form: the masks of all parts of an action, end to end."""

    def __init__(self, action_space: Space) -> None:
        self._parts = space_parts(action_space)
        self._sizes = [_flat_size(part) for part in leaves(self._parts)]
        self._cuts = np.cumsum(self._sizes)[:-1]

    def split(self, given: Raw) -> Nest:
        """The masks, nested like the action. They may also come as a list of vectors."""
        if given is None or isinstance(given, Mapping):
            return given
        in_pieces = isinstance(given, (list, tuple)) and len(given) > 0 and np.ndim(given[0]) > 0
        flat = np.concatenate(given, axis=None) if in_pieces else np.ravel(given)
        if len(flat) != sum(self._sizes):
            raise BackendError(
                f"action_masks() must give {sum(self._sizes)} flags, one for each choice in each "
                f"part of the action, but gave {len(flat)}."
            )
        pieces = iter(np.split(flat, self._cuts) if len(self._cuts) else [flat])
        return map_leaves(lambda part: _mask_of(part, next(pieces)), self._parts)


def _flat_size(part: Space) -> int:
    if isinstance(part, spaces.Discrete):
        return int(part.n)
    if isinstance(part, spaces.MultiDiscrete):
        return int(part.nvec.sum())
    entries = math.prod(part.shape or ())
    return 2 * entries if isinstance(part, spaces.MultiBinary) else entries


def _mask_of(part: Space, flags: np.ndarray) -> np.ndarray:
    if isinstance(part, (spaces.Discrete, spaces.MultiDiscrete)):
        return flags
    if not isinstance(part, spaces.MultiBinary):
        return flags.reshape(part.shape or ())
    may_be_zero, may_be_one = flags[::2] != 0, flags[1::2] != 0
    if (may_be_one & ~may_be_zero).any():
        raise BackendError(f"The mask of action_masks() cannot be used: {DEMANDED_BIT}.")
    return may_be_one.reshape(part.shape)  # type: ignore[no-any-return]

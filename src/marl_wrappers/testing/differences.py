"""Finds where two plays part, and says how."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from marl_wrappers.testing.check import Fault
from marl_wrappers.testing.steps import RawStep, fingerprint


def first_difference(pairs: Iterable[tuple[RawStep, RawStep]], when: str) -> Fault | None:
    """Each pair is an earlier step and its repetition."""
    for first, second in pairs:
        expected = first.outcome()
        found = second.outcome()
        for key in {**expected, **found}:
            if expected.get(key) == found.get(key):
                continue
            field, agent = key
            if key not in first.fingerprints and key not in second.fingerprints:
                shown = f"{found.get(key)} instead of {expected.get(key)}"
            elif key in first.fingerprints and not first.observations:
                shown = f"another {field}. Lower max_steps to see how: it was too large to keep"
            elif field == "observation":
                shown = describe(
                    field, first.observations.get(agent), second.observations.get(agent)
                )
            else:
                shown = describe(field, first.masks.get(agent), second.masks.get(agent))
            same = f"the same {field} from the same seed and actions {when}"
            return Fault(same, shown, agent, second.place)
    return None


def describe(name: str, expected: Any, found: Any) -> str:
    """The first part in which two values differ, with its path."""
    parts = _parts(found)
    if parts and parts.keys() == _parts(expected).keys():
        for key, part in _parts(expected).items():
            if fingerprint(part) != fingerprint(parts[key]):
                return describe(f"{name}[{key!r}]", part, parts[key])
    if isinstance(expected, np.ndarray) and isinstance(found, np.ndarray) and found.ndim:
        if (expected.shape, expected.dtype) != (found.shape, found.dtype):
            was = f"{expected.dtype} {expected.shape}"
            return f"{name} is {found.dtype} {found.shape} instead of {was}"
        both_nan = (expected != expected) & (found != found)
        places = np.argwhere((expected != found) & ~both_nan).tolist()
        if places:
            first = tuple(places[0])
            return (
                f"{name}{places[0]} is {found[first]!s} instead of {expected[first]!s} "
                f"({len(places)} of {found.size} entries differ)"
            )
    return f"{name} is {found!r:.200} instead of {expected!r:.200}"


def _parts(value: object) -> Mapping[object, object]:
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}

"""What `set_attr` has set on the backends of a vector, kept so that a new worker can set it too."""

import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import cloudpickle

from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.attributes import Assign, Has, Read, visit_rows

Place: TypeAlias = tuple[str, int]
"""An attribute's name, and a row of the vector."""
Assignments: TypeAlias = dict[Place, bytes]
"""The pickled `Assign` of each place, oldest first, since one setter may undo another."""


def with_later(earlier: Assignments, later: Assignments) -> Assignments:
    return {place: each for place, each in earlier.items() if place not in later} | later


def of_rows(assignments: Assignments, rows: range) -> Assignments:
    return {(name, row): each for (name, row), each in assignments.items() if row in rows}


def differing(first: Assignments, second: Assignments) -> list[Place]:
    return [place for place in first | second if first.get(place) != second.get(place)]


def one_by_one(assignments: Assignments) -> Iterator[Assignments]:
    """The part of each `set_attr`."""
    for _, entries in itertools.groupby(assignments.items(), key=lambda entry: entry[1]):
        yield dict(entries)


def assign(assignments: Assignments, backends: Sequence[Raw], first_row: int) -> Assignments:
    """Sets the attributes that exist, and returns the rest."""
    missing: Assignments = {}
    for part in one_by_one(assignments):
        (name, _), pickled = next(iter(part.items()))
        rows = [row for _, row in part]
        found = dict(zip(rows, visit_rows(Has(name), backends, rows, first_row)))
        missing |= {(name, row): pickled for row in rows if not found[row]}
        if ready := [row for row in rows if found[row]]:
            visit_rows(pickle.loads(pickled), backends, ready, first_row)
    return missing


def read_back(places: Iterable[Place], backends: Sequence[Raw], first_row: int) -> Assignments:
    """Assignments of the values that the backends have now, as far as those can be sent."""
    by_backend: dict[tuple[str, int], bytes | None] = {}  # a batched simulator serves many rows
    found: Assignments = {}
    for name, row in places:
        backend = backends[row - first_row]
        if (name, id(backend)) not in by_backend:
            by_backend[name, id(backend)] = _current(name, backend)
        if (pickled := by_backend[name, id(backend)]) is not None:
            found[name, row] = pickled
    return found


def _current(name: str, backend: Raw) -> bytes | None:
    try:
        return cloudpickle.dumps(Assign(name, Read(name)(backend)))  # type: ignore[no-any-return]
    except Exception:  # `set_attr` cannot have set what is missing or cannot be sent
        return None

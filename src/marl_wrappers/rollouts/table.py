"""Storage that grows by one step at a time, and is read when a batch is cut."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from marl_wrappers.arrays.kernels import all_equal, any_true, new_tuple
from marl_wrappers.arrays.nests import Nest, put, take, take_rows

_FEW = 256


class Table:
    """Entries under ascending numbers. Their values are a nest of arrays with one entry each.

    Adding only notes the arrays, which nobody may change afterwards. They are copied into place
    when the table is next read, so reading costs what is new, however much is held.

    Args:
        empty: Values without entries, which show the shapes.
    """

    def __init__(self, empty: Nest) -> None:
        self._added: list[tuple[np.ndarray, Nest]] = []
        self._held: tuple[np.ndarray, Nest] = np.zeros(0, np.int64), empty
        self._room = self._held
        """The same arrays, with space for more entries at their end."""

    def add(self, numbers: np.ndarray, values: Nest, only: np.ndarray | None = None) -> None:
        """Takes entries, or just those where `only` is True."""
        if only is None or all_equal(only, True):
            self._added.append((numbers, values))
        elif any_true(only):
            self._added.append(take_rows((numbers, values), only.nonzero()[0]))

    def read(self) -> tuple[np.ndarray, Nest]:
        """All numbers and values. These arrays are the table's own, so changes to them stay."""
        if self._added:
            used = len(self._held[0])
            size = used + sum(len(numbers) for numbers, _ in self._added)

            room = _extended(self._room, self._added, used, size)
            self._room, self._held, self._added = room, take(room, slice(size)), []
        return self._held

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """Where `read` has these numbers, which must all be in the table."""
        held = self.read()[0]
        newer = held[len(held) // 2 :]
        if len(numbers) < _FEW or not len(held) or newer[-1] - newer[0] >= len(newer):
            return held.searchsorted(numbers)
        # The newer numbers have no gaps, so counting back from the last beats a search.
        places: np.ndarray = (numbers - (held[-1] + 1 - len(held))).clip(0, len(held) - 1)
        missed = np.flatnonzero(held[places] != numbers)
        places[missed] = held.searchsorted(numbers[missed])
        return places

    def get(self, numbers: np.ndarray) -> Nest:
        """A copy of the values under these numbers, which must all be in the table."""
        return take_rows(self.read()[1], self.places(numbers))

    def find(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each number, whether it is in the table. And the places of those that are."""
        held = self.read()[0]
        if not len(held):
            return np.zeros(len(numbers), bool), held
        places = self.places(numbers)
        found = held.take(places, mode="clip") == numbers
        return found, places[found]

    def keep(self, numbers: np.ndarray) -> None:
        """Forgets all entries but those under these ascending numbers."""
        kept = take_rows(self.read(), self.find(numbers)[1])
        self._held = take(self._room, slice(len(kept[0])))
        put(self._held, ..., kept)  # in the same room, since fresh memory is slow to touch


def _extended(room: Nest, parts: Sequence[Nest], used: int, size: int) -> Nest:
    """The room, or a larger one, with the parts written between the entries `used` and `size`."""
    if room is None:
        return None
    if isinstance(room, tuple):  # field by field, which is faster than a walk over every part
        fields = zip(room, zip(*parts, strict=True), strict=True)
        return new_tuple(type(room), [_extended(*field, used, size) for field in fields])
    if isinstance(room, dict):
        return {key: _extended(room[key], [p[key] for p in parts], used, size) for key in room}
    dtypes = set(map(attrgetter("dtype"), parts))
    dtype = np.result_type(*dtypes, *([room.dtype] if used else []))
    if size > len(room) or dtype != room.dtype:
        earlier = room[:used]
        room = np.empty((size + max(used, size // 8), *room.shape[1:]), dtype)
        room[:used] = earlier
    np.concatenate(parts, out=room[used:size])
    return room


def lengthened(array: np.ndarray, length: int, value: int = 0) -> np.ndarray:
    """The array with at least this many entries. New ones hold `value`."""
    if length <= len(array):
        return array
    added = max(length - len(array), len(array))  # doubling keeps many small steps cheap
    return np.concatenate([array, np.full((added, *array.shape[1:]), value, array.dtype)])

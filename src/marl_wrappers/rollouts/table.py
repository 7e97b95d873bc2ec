"""Storage that grows by one step at a time, and is read when a batch is cut."""

import numpy as np

from marl_wrappers.arrays.kernels import all_equal, any_true
from marl_wrappers.arrays.nests import Nest, map_leaves, take, take_rows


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

            def extended(room: np.ndarray, *parts: np.ndarray) -> np.ndarray:
                dtypes = {part.dtype for part in parts}
                dtype = np.result_type(*dtypes, *([room.dtype] if used else []))
                if size > len(room) or dtype != room.dtype:
                    earlier = room[:used]
                    room = np.empty((size + used, *room.shape[1:]), dtype)
                    room[:used] = earlier
                np.concatenate(parts, out=room[used:size])
                return room

            room = map_leaves(extended, self._room, *self._added)
            self._room, self._held, self._added = room, take(room, slice(size)), []
        return self._held

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """Where `read` has these numbers, which must all be in the table."""
        return self.read()[0].searchsorted(numbers)

    def get(self, numbers: np.ndarray) -> Nest:
        """A copy of the values under these numbers, which must all be in the table."""
        return take_rows(self.read()[1], self.places(numbers))

    def has(self, numbers: np.ndarray) -> np.ndarray:
        """For each number, whether it is in the table."""
        held = self.read()[0]
        if not len(held):
            return np.zeros(len(numbers), bool)
        found: np.ndarray = held.take(self.places(numbers), mode="clip") == numbers
        return found

    def keep(self, numbers: np.ndarray) -> None:
        """Forgets all entries but those under these ascending numbers."""
        places = self.places(numbers[self.has(numbers)])
        self._room = self._held = take_rows(self.read(), places)


def lengthened(array: np.ndarray, length: int, value: int = 0) -> np.ndarray:
    """The array with at least this many entries. New ones hold `value`."""
    if length <= len(array):
        return array
    added = max(length - len(array), len(array))  # doubling keeps many small steps cheap
    return np.concatenate([array, np.full((added, *array.shape[1:]), value, array.dtype)])

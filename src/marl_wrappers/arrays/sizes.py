"""The rule on sizes: a setting that would allocate more than `MAX_BYTES` is refused beforehand."""

import math
from decimal import Decimal

from marl_wrappers.arrays.nests import Nest, leaves

_GIB = 2**30
MAX_BYTES = 4 * _GIB
MAX_ACTION_CHARACTERS = 2**24

SPACE_COPIES = 6
"""A `Box` and its spec hold this many arrays of one value's shape: four bounds and two of flags."""
_TEXT_BYTES = 64
"""A short string, with the pointer to it."""


def check_size(setting: str, size: int, way_out: str) -> None:
    """Call it before allocating `size` bytes. `setting` is the subject of the error's sentence."""
    if size > MAX_BYTES:
        gib = Decimal(size) / _GIB  # a float could overflow
        raise ValueError(
            f"{setting} would take {gib:,.2f} GiB, and the limit is {MAX_BYTES // _GIB} GiB. "
            + way_out
        )


def bytes_of(spec: Nest) -> int:
    """The size of one value of a nest of specs or arrays. Python's integers cannot overflow."""
    return sum(
        math.prod(map(int, leaf.shape))
        * (_TEXT_BYTES if leaf.dtype.hasobject else leaf.dtype.itemsize)
        for leaf in leaves(spec)
    )

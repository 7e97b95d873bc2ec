"""The rule on sizes: a setting that would allocate more than `MAX_BYTES` is refused beforehand."""

import math
from decimal import Decimal

from marl_wrappers.core.layout import Layout
from marl_wrappers.core.nests import leaves
from marl_wrappers.core.spaces import spec_of
from marl_wrappers.core.types import Nest

_GIB = 2**30
MAX_BYTES = 4 * _GIB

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


def step_bytes(layout: Layout) -> int:
    """The observations, masks, actions and states of one step, with their spaces."""
    size = 0
    for name, group in layout.block_groups.items():
        entry = bytes_of((group.observation_spec, group.legal_spec, group.action_spec))
        size += (math.prod(layout.leading_shape(name)) + SPACE_COPIES) * entry
    if layout.state_space is not None:
        size += ((layout.num_envs or 1) + SPACE_COPIES) * bytes_of(spec_of(layout.state_space))
    return size


def check_rows(layout: Layout) -> None:
    """For a vector that is about to be made."""
    check_size(
        f"One step with num_envs={layout.num_envs}",
        step_bytes(layout),
        "Use fewer environments, or shrink the observations inside the factory.",
    )

"""What `snapshot` returns, and how to tell whether two environments were made the same way."""

import pickle
import reprlib
import zlib
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Space

from marl_wrappers.core.types import Origin, Raw, Saved

_WRITTEN_OUT = (str, bytes, Number, np.generic, np.dtype, Space, type, type(None))


class Snapshot:
    """A position of an environment, for its `restore`."""

    __slots__ = ("origin", "saved")

    def __init__(self, origin: Origin, saved: Saved) -> None:
        self.origin = origin
        self.saved = saved

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps((self.origin, self.saved))  # type: ignore[no-any-return]

    def __setstate__(self, pickled: bytes) -> None:
        self.origin, self.saved = pickle.loads(pickled)


def check_origin(snapshot: Any, origin: Origin) -> None:
    if not isinstance(snapshot, Snapshot):
        raise TypeError(f"restore() takes what snapshot() returned, not {reprlib.repr(snapshot)}.")
    if snapshot.origin is not origin and snapshot.origin != origin:
        pairs = zip(_texts(snapshot.origin), _texts(origin))
        theirs, ours = next((pair for pair in pairs if pair[0] != pair[1]), ("more", "less"))
        raise ValueError(
            f"The snapshot is of an environment that was made differently: that one has "
            f"{theirs:.300}, where this one has {ours:.300}. Make both with the same arguments "
            "and wrappers."
        )


def _texts(origin: Origin) -> Iterator[str]:
    for part in origin:
        yield from [part] if isinstance(part, str) else _texts(part)
    yield "nothing more"


def setting_text(value: Raw) -> str:
    """Equal for equal settings, in any process. Of a function or an object it tells the kind."""
    if isinstance(value, _WRITTEN_OUT):
        return repr(value)
    if isinstance(value, Mapping):
        entries = sorted(f"{key}={setting_text(part)}" for key, part in value.items())
        return f"({', '.join(entries)})"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(setting_text, value))}]"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"an array of {value.shape} with the checksum {zlib.crc32(value.tobytes())}"
    return f"a {type(value).__name__}"

"""What `snapshot` returns, and how to tell whether two environments were made the same way."""

import inspect
import pickle
import reprlib
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Number
from os.path import commonprefix

import cloudpickle
import numpy as np
from gymnasium import Space

from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.types import Origin, Saved

_WRITTEN_OUT = (str, bytes, Number, np.generic, np.dtype, Space, type, type(None))
_MOST_ENTRIES = 1000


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


def check_origin(snapshot: object, origin: Origin) -> None:
    """Raises unless the snapshot is of an environment that was made the same way."""
    if not isinstance(snapshot, Snapshot):
        raise TypeError(f"restore() takes what snapshot() returned, not {reprlib.repr(snapshot)}.")
    if snapshot.origin is not origin and snapshot.origin != origin:
        pairs = zip(_texts(snapshot.origin), _texts(origin))
        theirs, ours = next((pair for pair in pairs if pair[0] != pair[1]), ("more", "less"))
        shared = len(commonprefix([theirs, ours]))  # noqa: RUF071 (these are no paths)
        if shared > 200:
            theirs, ours = (f"...{text[shared - 100 :]}" for text in (theirs, ours))
        raise ValueError(
            f"The snapshot is of an environment that was made differently: that one has "
            f"{theirs:.300}, where this one has {ours:.300}. Make both with the same arguments "
            "and wrappers."
        )


def _texts(origin: Origin) -> Iterator[str]:
    for part in origin:
        yield from [part] if isinstance(part, str) else _texts(part)
    yield "nothing more"


def setting_text(value: Raw, depth: int = 3) -> str:
    """Equal for equal settings, in any process. Of a function or an object it tells the kind.

    Every environment and wrapper asks it, so it reads only the start of what is large or deep.
    """
    if isinstance(value, _WRITTEN_OUT):
        return repr(value)
    if type(value) is dict and depth:
        items = islice(value.items(), _MOST_ENTRIES)
        entries = sorted(f"{setting_text(k, 0)}: {setting_text(v, depth - 1)}" for k, v in items)
        return f"{{{', '.join(entries)}}}"
    if type(value) in (list, tuple) and depth:
        return f"[{', '.join(setting_text(part, depth - 1) for part in value[:_MOST_ENTRIES])}]"
    if type(value) is np.ndarray and not value.dtype.hasobject:
        checksum = zlib.crc32(value.flat[:_MOST_ENTRIES].tobytes())
        return f"an array of {value.shape} with the checksum {checksum}"
    return f"a {type(value).__name__}"


class WrapperSettings:
    """A wrapper's class and its arguments, as they were when it was made."""

    def __init__(self, kind: type, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        self._kind = kind
        self._positional = list(map(setting_text, args))
        self._by_name = {name: setting_text(value) for name, value in kwargs.items()}

    def __str__(self) -> str:
        """The same however the arguments were given."""
        signature = inspect.signature(self._kind.__init__)  # type: ignore[misc]
        defaults = {name: setting_text(each.default) for name, each in signature.parameters.items()}
        given = defaults | signature.bind_partial("", *self._positional, **self._by_name).arguments
        settings = [f"{name}={text}" for name, text in given.items() if name not in ("self", "env")]
        return f"{self._kind.__name__}({', '.join(settings)})"

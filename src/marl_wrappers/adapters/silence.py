"""For backends that print when they are imported."""

import contextlib
import io
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drops what is printed, and leaves the streams as they were."""
    # JaxMARL sets both streams back to Python's first ones, which would cut off a notebook's.
    names = ("stdout", "__stdout__", "stderr")
    streams = {name: getattr(sys, name) for name in names}
    sys.stdout = sys.__stdout__ = io.StringIO()  # type: ignore[misc, assignment]
    try:
        yield
    finally:
        for name, stream in streams.items():
            setattr(sys, name, stream)

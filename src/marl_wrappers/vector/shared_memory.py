"""Memory that an owner shares with its workers."""

import mmap
import os
import sys
import tempfile
import uuid
import weakref


class SharedMemory:
    """It has no path, so the system frees it with the last process, however that ends.

    Attributes:
        descriptors: Those that a worker must inherit before it can call `map`.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self.descriptors: list[int] = []
        try:
            if sys.platform == "win32":
                self._name = uuid.uuid4().hex
            else:
                descriptor = _nameless_file()
                weakref.finalize(self, os.close, descriptor)
                os.ftruncate(descriptor, size)
                self.descriptors.append(descriptor)
            self.buffer = self.map()
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot get {size:,} bytes of shared memory ({error.strerror}). Use fewer "
                "environments or num_workers=0, or raise the limits that `ulimit -a` shows.",
            ) from error

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "buffer"}

    def map(self) -> mmap.mmap:
        if sys.platform == "win32":
            return mmap.mmap(-1, self._size, tagname=self._name)
        return mmap.mmap(self.descriptors[0], self._size)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # Linux. It takes no room in /dev/shm, which is often small
        return os.memfd_create("marl-wrappers")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())

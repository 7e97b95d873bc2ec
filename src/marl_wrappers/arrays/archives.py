"""Writes and reads the `.npz` files of batches and checkpoints. No damage passes for data."""

import contextlib
import io
import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy


def json_bytes(value: object) -> bytes:
    """JSON that gives any text back unchanged. As escapes, two lone surrogates would join."""
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "surrogatepass")


def has_foreign_dtype(array: np.ndarray) -> bool:
    """Whether another package has added it, as JAX adds bfloat16. It would load as raw bytes."""
    return array.dtype.isbuiltin == 2


def write_arrays(
    file: Path | BinaryIO, arrays: Mapping[str, np.ndarray], *, compress: bool = False
) -> None:
    """`np.savez` without pickle, which that function can refuse only in newer NumPy releases."""
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:  # the fastest level
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                npy.write_array(entry, array, allow_pickle=False)


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """The array that is stored under this name. Damage raises many kinds of exception.

    `np.load` trusts an array's header: it allocates what that declares, and may stop reading
    before the end, where the checksum is compared.
    """
    data = archive.read(f"{name}.npy")
    file = io.BytesIO(data)
    is_version_1 = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(file, max_header_size=len(data))
    if math.prod(shape) * dtype.itemsize != len(data) - file.tell():
        raise ValueError(f"the array {name!r} does not hold the {shape} values that it declares")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False, max_header_size=len(data))


@contextlib.contextmanager
def replacing(path: Path, draft: Path) -> Iterator[Path]:
    """Yields `draft` to be written. It replaces `path` once all of it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.unlink(missing_ok=True)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())

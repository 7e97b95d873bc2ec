"""One policy's rows as a Parquet file, which docs/formats.md specifies.

A *model* is a policy's columns without any row. It keeps their nesting, shapes and dtypes, so the
file needs only plain types that every tool knows.

pyarrow is an extra, so it is imported where it is used.
"""

import io
import itertools
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from marl_wrappers.arrays.nests import Nest
from marl_wrappers.batches.columns import Columns, LeafPath, Leaves, by_path, children, row_bytes
from marl_wrappers.core.labels import unused_label

# A row group is the least that a reader can fetch, so small ones let a shuffle mix well.
_GROUP_BYTES = 2**20
_GROUP_ROWS = 2**10
_TEXT_KINDS = "OTU"
# Parquet's text is UTF-8, which has no lone surrogates. U+FFFF is reserved for uses like this one.
_TO_ESCAPE = re.compile("[\ud800-\udfff\uffff]")
_ESCAPE = re.compile("\uffff([0-9a-f]{4})")


class FileIndex(NamedTuple):
    """Where a file has its data. A *span* is a start, a length and the CRC-32 of those bytes.

    Attributes:
        footer: The span from the last column to the end of the file.
        spans: `[row groups, columns, 3]`.
        rows: The rows of each row group.
        sizes: The bytes that each row group takes in memory.
    """

    footer: np.ndarray
    spans: np.ndarray
    rows: np.ndarray
    sizes: np.ndarray


def form_in_words(leaf: np.ndarray) -> str:
    """Equal for arrays that can share a column."""
    kind = leaf.dtype.kind
    values = "text" if kind in _TEXT_KINDS else "bytes" if kind == "S" else _native(leaf.dtype)
    return f"{values} of the shape {leaf.shape[1:]}"


def encode(model: Columns, columns: Columns) -> tuple[memoryview, FileIndex]:
    """The file for at least one row. `model` decides the order and the names of its columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    arrays = by_path(columns)
    ends = np.cumsum(sum(map(row_bytes, arrays.values())))
    edges = [0]
    while (start := edges[-1]) < len(ends):
        fitting = int(ends.searchsorted((ends[start - 1] if start else 0) + _GROUP_BYTES, "right"))
        edges.append(min(max(fitting, start + 1), start + _GROUP_ROWS))

    def group(start: int, stop: int) -> Any:
        rows = {path: leaf[start:stop] for path, leaf in arrays.items()}
        return pa.Table.from_struct_array(_to_arrow(model, rows, ()))

    file = io.BytesIO()
    # Dictionaries and statistics take several times as long, and zstd finds the repeats anyway.
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(file, group(0, 1).schema, **options) as writer:
        for start, stop in itertools.pairwise(edges):
            writer.write_table(group(start, stop))
    spans = _spans(pq.read_metadata(file), model)
    data = file.getbuffer()
    checked = np.array([[_with_checksum(data, *span) for span in own] for own in spans], np.int64)
    footer = _with_checksum(data, spans[-1][-1][1], len(data))
    sizes = np.diff(ends[np.array(edges[1:]) - 1], prepend=0)
    return data, FileIndex(np.array(footer, np.int64), checked, np.diff(edges), sizes)


class Reader:
    """Reads some columns of a file. It checks each byte before pyarrow gets to parse it.

    Args:
        model: The one with which the file was written.
        wanted: The model of the columns to read, with the dtypes of this file's own batch.
    """

    def __init__(self, file: BinaryIO, index: FileIndex, model: Columns, wanted: Columns) -> None:
        import pyarrow.parquet as pq

        self._file = file
        self._rows = index.rows
        self._model = model
        self._wanted = by_path(wanted)
        fields = list(_fields(model))
        self._fields = [(key, name) for key, name, _ in fields if key in wanted]
        self._spans = index.spans[:, [key in wanted for key, _, _ in fields]]
        if file.seek(0, io.SEEK_END) != index.footer[:2].sum():
            raise ValueError("its size has changed")
        self._check(*index.footer.tolist())
        self._parquet = pq.ParquetFile(file, pre_buffer=False)

    def read(self, groups: range) -> Iterator[Leaves]:
        """The rows of these row groups, about two groups at a time. They may be read-only."""
        for span in self._spans[groups].reshape(-1, 3).tolist():
            self._check(*span)
        names = [name for _, name in self._fields]
        # So little at a time stays in the processor's cache.
        size = math.ceil(2 * self._rows[groups].mean())
        for rows in self._parquet.iter_batches(size, list(groups), names, use_threads=False):
            found: Leaves = {}
            for key, name in self._fields:
                found.update(self._from_arrow(self._model[key], rows[name], (key,)))
            yield found

    def _check(self, start: int, length: int, checksum: int) -> None:
        self._file.seek(start)
        if zlib.crc32(self._file.read(length)) != checksum:
            raise ValueError(f"the {length} bytes from {start} on do not match their checksum")

    def _from_arrow(
        self, model: Nest, array: Any, path: LeafPath
    ) -> Iterator[tuple[LeafPath, np.ndarray]]:
        if isinstance(model, np.ndarray):
            yield path, _leaf_from_arrow(self._wanted[path], array)
            return
        for position, (key, _, part) in enumerate(_fields(model)):
            yield from self._from_arrow(part, array.field(position), (*path, key))


def _fields(model: Nest) -> Iterator[tuple[Any, str, Nest]]:
    """Each part with its key and its name. Parquet has no place for a part without any array."""
    taken: set[str] = set()
    for key, part in children(model):
        if by_path(part):
            name = unused_label(_escaped(str(key)) or "_", taken)  # DuckDB needs a name
            taken.add(name)
            yield key, name, part


def _to_arrow(model: Nest, arrays: Leaves, path: LeafPath) -> Any:
    import pyarrow as pa

    if isinstance(model, np.ndarray):
        return _leaf_to_arrow(arrays[path])
    parts = {name: _to_arrow(part, arrays, (*path, key)) for key, name, part in _fields(model)}
    # Parquet spends time on every value that might be null.
    fields = [pa.field(name, part.type, nullable=False) for name, part in parts.items()]
    return pa.StructArray.from_arrays(list(parts.values()), fields=fields)


def _leaf_to_arrow(leaf: np.ndarray) -> Any:
    """A value or a flat list for each row."""
    import pyarrow as pa

    flat = leaf.ravel()
    if leaf.dtype.kind in _TEXT_KINDS:
        values = pa.array(list(map(_escaped, flat.tolist())), pa.string())
    elif leaf.dtype.kind == "S":
        values = pa.array(flat.tolist(), pa.binary())
    elif leaf.dtype.kind == "b":  # NumPy packs and unpacks bits many times faster than pyarrow
        bits = pa.py_buffer(np.packbits(flat, bitorder="little"))
        values = pa.Array.from_buffers(pa.bool_(), len(flat), [None, bits])
    else:
        numbers = flat.astype(_native(leaf.dtype), copy=False).view(_number_type(leaf.dtype))
        # Not every reader knows Parquet's float16.
        values = pa.array(numbers.astype(np.float32) if numbers.dtype == np.float16 else numbers)
    if leaf.ndim == 1 and len(values) == len(leaf):
        return values
    offsets = np.arange(len(leaf) + 1) * (len(values) // len(leaf))
    kind = pa.list_(pa.field("element", values.type, nullable=False))
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, kind)


def _leaf_from_arrow(model: np.ndarray, array: Any) -> np.ndarray:
    values = array.values if array.type.num_fields else array
    dtype = model.dtype
    if dtype.kind in _TEXT_KINDS:
        flat = np.array(list(map(_unescaped, values.to_pylist())), dtype)
    elif dtype.kind == "S":
        flat = np.array(values.to_pylist(), dtype)
    elif dtype.kind == "b":
        bits = np.frombuffer(values.buffers()[1], np.uint8)
        flat = np.unpackbits(bits, bitorder="little")[values.offset :][: len(values)].view(bool)
    else:
        numbers = values.to_numpy().astype(_number_type(dtype), copy=False)
        flat = numbers.view(_native(dtype)).astype(dtype, copy=False)
    return flat.reshape(len(array), *model.shape[1:])


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "V" else dtype.newbyteorder("=")


def _number_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of Parquet's as which the bytes of a value are read."""
    if dtype.kind in "iuf" and dtype.itemsize <= 8:
        return _native(dtype)
    if dtype.kind == "c" and dtype.itemsize <= 16:
        return np.dtype(f"f{dtype.itemsize // 2}")
    return np.dtype(np.int64 if dtype.kind in "mM" else np.uint8)


def _escaped(text: str) -> str:
    if text.isascii():
        return text
    return _TO_ESCAPE.sub(lambda found: f"\uffff{ord(found[0]):04x}", text)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text) if "\uffff" in text else text


def _spans(metadata: Any, model: Columns) -> list[list[tuple[int, int]]]:
    """The start and the end of each column in each row group. A column's leaves are adjacent."""
    counts = (len(by_path(part)) for _, _, part in _fields(model))
    edges = list(itertools.pairwise(itertools.accumulate(counts, initial=0)))

    def span(first: Any, last: Any) -> tuple[int, int]:
        return first.data_page_offset, last.data_page_offset + last.total_compressed_size

    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [
        [span(group.column(start), group.column(stop - 1)) for start, stop in edges]
        for group in groups
    ]


def _with_checksum(data: memoryview, start: int, end: int) -> tuple[int, int, int]:
    return start, end - start, zlib.crc32(data[start:end])

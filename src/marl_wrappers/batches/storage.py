"""The stored form of a batch, which docs/formats.md specifies.

An `.npz` file holds numbered arrays and a `header`: the bytes of a JSON object in which trees of
nodes say what each array is.
"""

import json
import os
import uuid
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from marl_wrappers.arrays.archives import (
    has_foreign_dtype,
    json_bytes,
    read_array,
    replacing,
    write_arrays,
)
from marl_wrappers.arrays.nests import Nest
from marl_wrappers.batches.columns import plain_array
from marl_wrappers.batches.description import Description
from marl_wrappers.batches.padded import STATES
from marl_wrappers.batches.summaries import EpisodeSummary, EpisodeTable, comparable

FORMAT = "marl_wrappers.SampleBatch"
VERSION = 3


class BatchParts(NamedTuple):
    columns: dict[str, dict[str, Nest]]
    env_steps: int
    description: Description | None
    episodes: Iterable[EpisodeSummary]
    metadata: dict[str, Any]


def place_of(path: Iterable[object]) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def check_storable(array: np.ndarray | None, place: str) -> None:
    """Refuses an array that would not load as itself."""
    if array is None or (array.dtype.hasobject and not all(isinstance(v, str) for v in array.flat)):
        raise ValueError(
            f"Cannot save {place} without pickle: it holds objects other than strings. "
            "Turn them into numbers or text, or delete the column."
        )
    if has_foreign_dtype(array):
        raise ValueError(
            f"Cannot save {place}: NumPy itself has no {array.dtype}, so it would load as raw "
            "bytes. Convert it first, as with astype(np.float32)."
        )


def _json_array(value: Any) -> np.ndarray:
    return np.frombuffer(json_bytes(value), np.uint8)


class _Writer:
    """Makes nodes, and collects their arrays."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        self._pools: dict[tuple[np.dtype[Any], tuple[int, ...]], tuple[str, dict[bytes, int]]] = {}

    def arrays(self) -> dict[str, np.ndarray]:
        for (dtype, shape), (name, rows) in self._pools.items():
            self._arrays[name] = np.frombuffer(b"".join(rows), dtype).reshape(-1, *shape)
        return self._arrays

    def columns(self, nest: Nest, path: tuple[Any, ...] = ()) -> dict[str, Any]:
        place = place_of(path)
        if isinstance(nest, tuple):
            return {"tuple": [self.columns(part, (*path, n)) for n, part in enumerate(nest)]}
        if isinstance(nest, dict):
            if not all(isinstance(key, (str, int)) for key in nest):
                raise ValueError(f"Cannot save {place}: the keys {list(nest)} must be str or int.")
            return {"dict": [[key, self.columns(part, (*path, key))] for key, part in nest.items()]}
        array = plain_array(nest)
        check_storable(array, place)
        if path[1] in STATES and array.nbytes and not array.dtype.hasobject:
            return self._shared(array)
        if path[1] in STATES and array.nbytes and array.ndim == 1:
            return self._shared_text(array)
        return self._array(array)

    def data(self, value: Any, place: str) -> dict[str, Any]:
        """A node for plain data, in which lists and single values stay what they are."""
        if isinstance(value, np.generic):
            if value.dtype.kind in "mMV":  # as a Python value, it would lose its unit or its fields
                raise ValueError(
                    f"Cannot save {place}: {value!r:.100} would load as something else. Make it an "
                    "array with np.asarray()."
                )
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return {"value": value}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, np.ndarray):
            if type(value) not in (np.ndarray, np.memmap):
                raise ValueError(
                    f"Cannot save {place}: a {type(value).__name__} would load as a plain array. "
                    "Store np.asarray() of it, and any mask under a key of its own."
                )
            check_storable(value, place)
            return self._array(value)
        if isinstance(value, list | tuple):
            parts = [self.data(part, f"{place}[{n}]") for n, part in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": parts}
        if isinstance(value, Mapping):
            items = [(key, part, f"{place}[{key!r}]") for key, part in value.items()]
            return {"pairs": [[self.data(k, at), self.data(part, at)] for k, part, at in items]}
        raise ValueError(
            f"Cannot save {place} without pickle: it is {value!r:.100}. Use numbers, text, None, "
            "arrays, and lists, tuples or dicts of those."
        )

    def _add(self, array: np.ndarray) -> str:
        name = str(len(self._arrays))
        self._arrays[name] = array
        return name

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        if not array.dtype.hasobject:
            return {"array": self._add(array)}
        name = self._add(_json_array(array.tolist()))
        return {"text": name} if array.size else {"text": name, "shape": array.shape}

    def _shared(self, array: np.ndarray) -> dict[str, Any]:
        """Stores equal rows once. It goes by their bytes, since users may change these columns."""
        form = array.dtype, array.shape[1:]
        if form not in self._pools:
            self._pools[form] = self._add(array[:0]), {}
        name, known = self._pools[form]
        rows = np.ascontiguousarray(array).reshape(len(array), -1)
        numbers = [known.setdefault(row.tobytes(), len(known)) for row in rows]
        smallest = np.min_scalar_type(len(known))
        return {"shared": name, "rows": self._add(np.array(numbers, smallest))}

    def _shared_text(self, texts: np.ndarray) -> dict[str, Any]:
        known: dict[str, int] = {}
        numbers = [known.setdefault(text, len(known)) for text in texts]
        rows = np.array(numbers, np.min_scalar_type(len(known)))
        return {"text": self._add(_json_array(list(known))), "rows": self._add(rows)}


class _Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._pools: dict[str, np.ndarray] = {}

    def build(self, node: Mapping[str, Any]) -> Any:
        match node:
            case {"value": value}:
                return value
            case {"bytes": digits}:
                return bytes.fromhex(digits)
            case {"dict": items}:
                return {key: self.build(part) for key, part in items}
            case {"pairs": items}:
                return {self.build(key): self.build(part) for key, part in items}
            case {"tuple": parts}:
                return tuple(map(self.build, parts))
            case {"list": parts}:
                return list(map(self.build, parts))
            case {"text": name}:
                text = np.array(json.loads(read_array(self._archive, name).tobytes()), object)
                if "rows" in node:
                    return text[read_array(self._archive, node["rows"])]
                return text.reshape(node.get("shape", text.shape))
            case {"shared": name, "rows": rows}:
                if name not in self._pools:
                    self._pools[name] = read_array(self._archive, name)
                return self._pools[name][read_array(self._archive, rows)]
        return read_array(self._archive, node["array"])


def write(path: str | os.PathLike[str], batch: BatchParts, agents_as_text: bool) -> None:
    writer = _Writer()
    about = {"metadata": batch.metadata, "description": None, "episodes": _episode_data(batch)}
    if batch.description is not None:
        about["description"] = batch.description.to_data(agents_as_text)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "env_steps": batch.env_steps,
        "columns": writer.columns(batch.columns),
        **{name: writer.data(value, name) for name, value in about.items()},
    }
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    with replacing(target, draft), draft.open("xb") as file:
        write_arrays(file, writer.arrays() | {"header": _json_array(header)}, compress=True)


def _episode_data(batch: BatchParts) -> Any:
    """Arrays by agent if the description names the episodes' agents, and otherwise a list."""
    episodes = list(batch.episodes)
    agents = None if batch.description is None else batch.description.agents
    keys = list(episodes[0].infos) if episodes else []
    if not episodes or any((list(e.returns), list(e.infos)) != (agents, keys) for e in episodes):
        return episodes
    names: dict[str, int] = {}
    line_ups = [[names.setdefault(n, len(names)) for n in e.policies.values()] for e in episodes]
    return {
        "names": list(names),
        "ids": np.array([each.episode_id for each in episodes], np.int64),
        "lengths": np.array([each.length for each in episodes], np.int64),
        "returns": np.array([list(each.returns.values()) for each in episodes], np.float64),
        "line_ups": np.array(line_ups, np.min_scalar_type(len(names))),
        "info_keys": keys,
        "infos": np.array([list(each.infos.values()) for each in episodes], np.float64),
    }


def read(path: str | os.PathLike[str]) -> BatchParts:
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            has_header = "header.npy" in archive.namelist()
            header = json.loads(read_array(archive, "header").tobytes()) if has_header else {}
            if header.get("format") != FORMAT:
                problem = (
                    "it is damaged, or an archive of something else. Give a file that save() wrote"
                )
            elif header["version"] not in range(1, VERSION + 1):
                problem = (
                    f"it has format version {header['version']}, and this release reads up to "
                    f"{VERSION}. Upgrade marl-wrappers"
                )
            else:
                return _build(header, _Reader(archive))
        except MemoryError:
            raise
        except Exception as error:  # damage can surface as nearly anything in zipfile or NumPy
            problem = f"it is cut off, damaged or no .npz file ({error}). Load another copy"
    raise ValueError(f"Cannot load {os.fspath(path)} as a SampleBatch: {problem}.")


def _summary(*fields: Any) -> EpisodeSummary:
    summary = EpisodeSummary(*fields)  # version 2 has no infos
    return summary._replace(infos=comparable(summary.infos.items()))


def _build(header: dict[str, Any], reader: _Reader) -> BatchParts:
    columns = reader.build(header["columns"])
    if header["version"] == 1:
        return BatchParts(columns, header["env_steps"], None, (), {})
    data = reader.build(header["description"])
    episodes = reader.build(header["episodes"])
    return BatchParts(
        columns,
        header["env_steps"],
        None if data is None else Description.from_data(data),
        EpisodeTable(data["agents"], **episodes)
        if isinstance(episodes, dict)
        else [_summary(*each) for each in episodes],
        reader.build(header["metadata"]),
    )

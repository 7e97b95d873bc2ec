"""The stored form of a batch.

An `.npz` file holds numbered arrays and a `header`: the bytes of a JSON object with `format`,
`version`, `env_steps` and `columns`. That last is a tree of `{"dict": [[key, tree], ...]}`,
`{"tuple": [tree, ...]}`, `{"array": name}` and `{"text": name}`. An array of text is stored as the
bytes of a JSON list. If it is empty, its node also has the `shape`.
"""

import json
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from marl_wrappers.core.archives import json_bytes, read_array
from marl_wrappers.core.files import replacing
from marl_wrappers.core.types import Nest

FORMAT = "marl_wrappers.SampleBatch"
VERSION = 1


def _json_array(value: Any) -> np.ndarray:
    return np.frombuffer(json_bytes(value), np.uint8)


def _describe(nest: Nest, place: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """Moves the arrays of a nest into `arrays`, and returns its tree."""
    if isinstance(nest, tuple):
        return {"tuple": [_describe(part, f"{place}[{n}]", arrays) for n, part in enumerate(nest)]}
    if isinstance(nest, dict):
        if not all(isinstance(key, (str, int)) for key in nest):
            raise ValueError(f"Cannot save {place}: the keys {list(nest)} must be str or int.")
        return {"dict": [[k, _describe(v, f"{place}[{k!r}]", arrays)] for k, v in nest.items()]}
    array = np.asarray(nest)
    name = str(len(arrays))
    if not array.dtype.hasobject:
        arrays[name] = array
        return {"array": name}
    if not all(isinstance(value, str) for value in array.flat):
        raise ValueError(
            f"Cannot save {place} without pickle: it holds objects other than strings. "
            "Turn them into numbers or text, or delete the column."
        )
    arrays[name] = _json_array(array.tolist())
    return {"text": name} if array.size else {"text": name, "shape": array.shape}


def _build(tree: Mapping[str, Any], archive: zipfile.ZipFile) -> Nest:
    if "dict" in tree:
        return {key: _build(part, archive) for key, part in tree["dict"]}
    if "tuple" in tree:
        return tuple(_build(part, archive) for part in tree["tuple"])
    if "text" in tree:
        text = np.array(json.loads(read_array(archive, tree["text"]).tobytes()), object)
        return text.reshape(tree.get("shape", text.shape))
    return read_array(archive, tree["array"])


def write(path: str | os.PathLike[str], columns: Nest, env_steps: int) -> None:
    arrays: dict[str, Any] = {}
    header = {"format": FORMAT, "version": VERSION, "env_steps": env_steps}
    arrays["header"] = _json_array(header | {"columns": _describe(columns, "batch", arrays)})
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    with replacing(target, draft), draft.open("xb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read(path: str | os.PathLike[str]) -> tuple[Nest, int]:
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            has_header = "header.npy" in archive.namelist()
            header = json.loads(read_array(archive, "header").tobytes()) if has_header else {}
            if header.get("format") != FORMAT:
                problem = (
                    "it is damaged, or an archive of something else. Give a file that save() wrote"
                )
            elif header["version"] != VERSION:
                problem = (
                    f"it has format version {header['version']}, and this release reads version "
                    f"{VERSION}. Upgrade marl-wrappers"
                )
            else:
                return _build(header["columns"], archive), header["env_steps"]
        except MemoryError:
            raise
        except Exception as error:  # damage can surface as nearly anything in zipfile or NumPy
            problem = f"it is cut off, damaged or no .npz file ({error}). Load another copy"
    raise ValueError(f"Cannot load {os.fspath(path)} as a SampleBatch: {problem}.")

"""Reads a YAML or JSON file that a person wrote."""

import collections
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 64_000


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them. YAML 1.1 takes `1e-3` for text and `010` for eight."""


def _decimal(loader: _Loader, node: yaml.ScalarNode) -> int:
    return int(node.value) if node.value.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _decimal)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?\d+$"), "+-0")
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"),
    "+-.0123456789",
)


def read_config(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is too large: a config may have {MAX_BYTES:,} bytes.")
    try:
        if path.suffix.lower() == ".json":
            return json.loads(data, object_pairs_hook=_json_object)
        loader = _Loader(data)
        root = loader.get_single_node()
        if root is None:
            raise ValueError("it is empty")
        _check_nodes(root)
        return loader.construct_document(root)
    except RecursionError:
        raise ValueError(f"Cannot read {path}: it is nested too deeply.") from None
    except (UnicodeError, yaml.reader.ReaderError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Save it as UTF-8 text.") from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"Cannot read {path} as YAML{line}: {error.problem}.") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Cannot read {path} as JSON, which has no comments or trailing commas: {error}."
        ) from None
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _check_nodes(root: yaml.Node) -> None:
    """Walks the document as its aliases spell it out, before anything is built from it."""
    waiting = [root]
    size = 0
    while waiting:
        node = waiting.pop()
        size += len(node.value)
        if size > 2 * MAX_BYTES:
            raise ValueError("it is too large once its aliases are spelled out. Use fewer.")
        if isinstance(node, yaml.MappingNode):
            _check_unique(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            waiting.extend(part for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            waiting.extend(node.value)


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _check_unique(key for key, _ in pairs)
    return dict(pairs)


def _check_unique(keys: Iterable[str]) -> None:
    for key, count in collections.Counter(keys).most_common(1):
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice. Keep one.")

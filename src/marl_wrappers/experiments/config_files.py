"""Reads a YAML or JSON file that a person wrote."""

import collections
import copy
import json
import re
from collections.abc import Iterable
from pathlib import Path

from ruamel import yaml

MAX_BYTES = 64_000
_TAG = "tag:yaml.org,2002:"
_OLD_BOOLEAN = re.compile("yes|no|on|off", re.IGNORECASE)
_OLD_NUMBER = re.compile(r"[-+]?\d[\d_]*(:[0-5]?\d)+(\.[\d_]*)?")
"""YAML 1.1 counts in sixties, and takes 1:30 for 90."""
_MISSED_FLOAT = re.compile(r"[-+]?\.\d+[eE]\d+")
"""YAML 1.2 has `.5e3` as a number, but ruamel.yaml takes it for text."""


def read_config(path: Path) -> object:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is too large: a config may have {MAX_BYTES:,} bytes.")
    try:
        if path.suffix.lower() == ".json":
            # Python 3.14 reads deeper nests than Python code can walk, and copying walks them.
            return copy.deepcopy(json.loads(data, object_pairs_hook=_json_object))
        return _load_yaml(data)
    except RecursionError:
        raise ValueError(f"Cannot read {path}: it is nested too deeply.") from None
    except (UnicodeError, yaml.reader.ReaderError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Save it as UTF-8 text.") from None
    except yaml.error.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Replace its no-break spaces with plain ones." if "\xa0".encode() in data else ""
        raise ValueError(f"Cannot read {path} as YAML{line}: {error.problem}.{hint}") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Cannot read {path} as JSON, which has no comments or trailing commas: {error}."
        ) from None
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _load_yaml(data: bytes) -> object:
    loader = yaml.YAML(typ="safe", pure=True)  # the optional C parser knows only YAML 1.1
    try:
        root = loader.compose(data)
        if root is None:
            raise ValueError("it is empty")
        if loader.version not in (None, (1, 2)):  # which would make 010 eight
            raise ValueError("it is read as YAML 1.2. Remove its %YAML line.")
        _check_nodes(root)
        return loader.constructor.construct_document(root)
    except (LookupError, TypeError, OverflowError, AssertionError) as error:  # as from `!!bool x`
        raise ValueError(f"a value does not fit its YAML type ({error}).") from None


def _check_nodes(root: yaml.Node) -> None:
    """Walks the document as its aliases spell it out, before anything is built from it."""
    # With each node, its depth in the outermost list. The values of lessons are at depth 1.
    waiting = [(root, 0)]
    size = 0
    while waiting:
        node, depth = waiting.pop()
        size += len(node.value)
        if size > 2 * MAX_BYTES:
            raise ValueError("it is too large once its aliases are spelled out. Use fewer.")
        if isinstance(node, yaml.MappingNode):
            _check_unique(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            for key, value in node.value:
                waiting += [(key, 0), (value, depth and depth + 1)]
        elif isinstance(node, yaml.SequenceNode):
            waiting.extend((item, depth + 1) for item in node.value)
        elif isinstance(node, yaml.ScalarNode) and not (node.style or node.ctag.handle):
            _check_plain(node, depth)  # it has no quotes and no `!!tag`


def _check_plain(node: yaml.Node, depth: int) -> None:
    """Keeps what was meant as a number or a boolean from passing as text."""
    where = f"line {node.start_mark.line + 1}: {node.value}"
    if _OLD_NUMBER.fullmatch(node.value):
        raise ValueError(f"{where} is no number. Write one, or put text in quotes.")
    if depth > 1 and _OLD_BOOLEAN.fullmatch(node.value):  # no parameter's type will decide
        raise ValueError(
            f"{where} could be text or a boolean. Write true or false, or put text in quotes."
        )
    if node.tag == f"{_TAG}timestamp":
        node.tag = f"{_TAG}str"
    elif _MISSED_FLOAT.fullmatch(node.value):
        node.tag = f"{_TAG}float"


def _json_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    _check_unique(key for key, _ in pairs)
    return dict(pairs)


def _check_unique(keys: Iterable[str]) -> None:
    for key, count in collections.Counter(keys).most_common(1):
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice. Keep one.")

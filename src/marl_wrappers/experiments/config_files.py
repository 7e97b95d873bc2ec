"""Reads a YAML or JSON file that a person wrote."""

import collections
import copy
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 64_000
_TAG = "tag:yaml.org,2002:"
_OLD_BOOLEANS = ("yes", "no", "on", "off")


class _Loader(yaml.SafeLoader):
    """Reads values as people mean them. YAML 1.1 takes `1e-3` for text and `010` for eight."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, ValueError, AttributeError, TypeError):  # as from `!!bool x`
            kind = node.tag.removeprefix(_TAG)
            raise _refusal(node, f"{node.value!r:.60} is no {kind}") from None


def _refusal(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _number(loader: _Loader, node: yaml.ScalarNode) -> float:
    if ":" in node.value:  # YAML 1.1 counts in sixties, and takes 1:30 for 90
        raise _refusal(node, f"{node.value} is no number. Write one, or put text in quotes")
    if node.tag == f"{_TAG}float":
        return loader.construct_yaml_float(node)
    digits = node.value.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor(f"{_TAG}int", _number)
_Loader.add_constructor(f"{_TAG}float", _number)
_Loader.add_constructor(f"{_TAG}timestamp", lambda _, node: str(node.value))
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?\d+(_\d+)*$"), "+-0")
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), "+-.0123456789"
)


def read_config(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is too large: a config may have {MAX_BYTES:,} bytes.")
    try:
        if path.suffix.lower() == ".json":
            # Python 3.14 reads deeper nests than Python code can walk, and copying walks them.
            return copy.deepcopy(json.loads(data, object_pairs_hook=_json_object))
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
        hint = " Replace its no-break spaces with plain ones." if "\xa0".encode() in data else ""
        raise ValueError(f"Cannot read {path} as YAML{line}: {error.problem}.{hint}") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Cannot read {path} as JSON, which has no comments or trailing commas: {error}."
        ) from None
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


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
                if _is_old_boolean(key):  # the name of an argument
                    key.tag = f"{_TAG}str"
                waiting += [(each, depth and depth + 1) for each in (key, value)]
        elif isinstance(node, yaml.SequenceNode):
            waiting.extend((item, depth + 1) for item in node.value)
        elif _is_old_boolean(node) and depth == 1:  # the type of its parameter will decide
            node.tag = f"{_TAG}str"
        elif _is_old_boolean(node) and depth:
            problem = f"{node.value} could be text or a boolean"
            raise _refusal(node, f"{problem}. Write true or false, or put text in quotes")


def _is_old_boolean(node: yaml.Node) -> bool:
    return node.tag == f"{_TAG}bool" and str(node.value).lower() in _OLD_BOOLEANS


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _check_unique(key for key, _ in pairs)
    return dict(pairs)


def _check_unique(keys: Iterable[str]) -> None:
    for key, count in collections.Counter(keys).most_common(1):
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice. Keep one.")

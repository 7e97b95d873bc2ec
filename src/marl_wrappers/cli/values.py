"""Reads `KEY=VALUE` text. Values are literals, and nothing is evaluated."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER_WITH_COMMA = re.compile(r"[-+]?\d+(,\d+)+(\.\d+)?")
_COMMENT = re.compile(r"[^'\"]*#")
_WRAPPER = re.compile(r"([^=]*?)(?::\s*(\w+\s*=.*)?)?", re.DOTALL)
# Up to a comma that the next key follows, outside quotes.
_ARGUMENT = re.compile(r"""((?:'[^']*'|"[^"]*"|.)+?)(?:,(?=\s*\w+\s*=)|$)""", re.DOTALL)


def literal(text: str) -> Any:
    """A Python or JSON literal, or else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _COMMENT.match(text):  # Python would read `1#2` as 1
        return text
    for read in (ast.literal_eval, json.loads, int, float):
        with (
            contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),  # the parser's, about text like `2in`
        ):
            return read(text)
    return text


def keywords(flag: str, pairs: Iterable[str]) -> dict[str, Any]:
    from marl_wrappers.experiments.text_arguments import Quoted  # too slow for --help

    read = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if key.startswith("-") and flag == "--env-args":
            raise ValueError(f"--env-args takes all that follows it, so put {key} before it.")
        if not (equals and key.replace("-", "_").isidentifier()):
            raise ValueError(f"{flag} takes KEY=VALUE, not {pair!r}.")
        name = key.replace("-", "_")
        if name in read:
            raise ValueError(f"{flag} has {name} twice. Keep one.")
        if _NUMBER_WITH_COMMA.fullmatch(text):
            raise ValueError(
                f"{flag} {pair} could be one number or several. Write a number without commas, "
                "several in brackets, or text in quotes."
            )
        value = literal(text)
        read[name] = Quoted(value) if isinstance(value, str) and value != text else value
    return read


def wrappers(texts: Iterable[str]) -> list[tuple[str, dict[str, Any]]]:
    """Splits each `NAME[:KEY=VALUE,...]`, where a name may be `module:function`."""
    read = []
    for text in texts:
        if not (match := _WRAPPER.fullmatch(text.strip())):
            raise ValueError(f"--wrapper takes NAME or NAME:KEY=VALUE,..., not {text!r}.")
        read.append((match[1], keywords("--wrapper", _ARGUMENT.findall(match[2] or ""))))
    return read

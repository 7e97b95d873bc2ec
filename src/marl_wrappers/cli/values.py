"""Reads `KEY=VALUE` text. Values are literals, and nothing is evaluated."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_YES_OR_NO = ("yes", "no", "on", "off")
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
    read = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if key.startswith("-") and flag == "--env-args":
            raise ValueError(f"--env-args takes all that follows it, so put {key} before it.")
        if not (equals and key.replace("-", "_").isidentifier()):
            raise ValueError(f"{flag} takes KEY=VALUE, not {pair!r}.")
        name = key.replace("-", "_")
        if name in read:
            warnings.warn(f"{flag} has {name} twice, and only {pair} counts.", stacklevel=1)
        read[name] = literal(text)
        if advice := _doubt(text, read[name]):
            warnings.warn(f"{flag} {pair} is read as {read[name]!r}. {advice}", stacklevel=1)
    return read


def _doubt(text: str, value: Any) -> str | None:
    """Advice, if the writer may have meant another value than this."""
    if text.lower() in _YES_OR_NO:
        return "That is text, which counts as true. Write true or false, or put text in quotes."
    if _NUMBER_WITH_COMMA.fullmatch(text):
        return "Write a number without commas, or several in brackets."
    if value == text and text.startswith(("[", "(", "{")):
        return "That is text, since it is no Python or JSON literal. Check its brackets and quotes."
    return None


def wrappers(texts: Iterable[str]) -> list[tuple[str, dict[str, Any]]]:
    """Splits each `NAME[:KEY=VALUE,...]`, where a name may be `module:function`."""
    read = []
    for text in texts:
        if not (match := _WRAPPER.fullmatch(text.strip())):
            raise ValueError(f"--wrapper takes NAME or NAME:KEY=VALUE,..., not {text!r}.")
        read.append((match[1], keywords("--wrapper", _ARGUMENT.findall(match[2] or ""))))
    return read

"""The arguments that several commands share, and how their `KEY=VALUE` text is read.

Values are literals, and nothing is evaluated.
"""

import ast
import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

ENV_ARGS = "--env-args"
INTERRUPTED = 130
"""The exit status after Ctrl-C or `kill`."""


def option(help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False, **more)


def count(help: str, metavar: str = "N", least: int = 1) -> Any:
    def read(text: str) -> int:
        with contextlib.suppress(ValueError, OverflowError):
            number = int(text) if text.isdecimal() else float(text)  # as for 1e6
            # A reader may take 1.000 for a thousand.
            if number == int(number) >= least and ("." not in text or "e" in text.lower()):
                return int(number)
        raise BadParameter(f"{text!r} is no whole number of at least {least}.")

    return option(help, metavar, parser=read)


def _drop_color(given: bool) -> None:
    if given:
        os.environ["NO_COLOR"] = "1"


Env = Annotated[
    str, Argument(metavar="ENV", help="An id, such as openspiel:kuhn_poker, or module:factory.")
]
EnvArgs = Annotated[
    list[str] | None,
    option("Arguments of the environment. Takes all that follows.", "KEY=VALUE ...", ENV_ARGS),
]
Wrappers = Annotated[
    list[str] | None,
    option("A wrapper, such as FrameStack:n=4. Repeatable.", "NAME[:KEY=VALUE,...]", "--wrapper"),
]
Seed = Annotated[int | None, option("Fixes the result.", "N", min=0)]
NoColor = Annotated[
    bool, option("Plain text, as with NO_COLOR.", None, "--no-color", callback=_drop_color)
]
Debug = Annotated[bool, option("Show tracebacks.", None, "--debug")]
Quiet = Annotated[bool, option("Print only warnings and errors.", None, "--quiet", "-q")]


_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER_WITH_COMMA = re.compile(r"[-+]?\d+(,\d+)+(\.\d+)?")
_COMMENT = re.compile(r"[^'\"]*#")
_WRAPPER = re.compile(r"([^=]*?)(?::\s*(\w+\s*=.*)?)?", re.DOTALL)
# Up to a comma that the next key follows, outside quotes.
_ARGUMENT = re.compile(r"""((?:'[^']*'|"[^"]*"|.)+?)(?:,(?=\s*\w+\s*=)|$)""", re.DOTALL)


def _literal(text: str) -> object:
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


def read_keywords(flag: str, pairs: Iterable[str]) -> dict[str, object]:
    from marl_wrappers.experiments.text_arguments import Quoted  # too slow for --help

    read = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if key.startswith("-") and flag == ENV_ARGS:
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
        value = _literal(text)
        read[name] = Quoted(value) if isinstance(value, str) and value != text else value
    return read


def read_wrappers(texts: Iterable[str]) -> list[tuple[str, dict[str, object]]]:
    """Splits each `NAME[:KEY=VALUE,...]`, where a name may be `module:function`."""
    read = []
    for text in texts:
        if not (match := _WRAPPER.fullmatch(text.strip())):
            raise ValueError(f"--wrapper takes NAME or NAME:KEY=VALUE,..., not {text!r}.")
        read.append((match[1], read_keywords("--wrapper", _ARGUMENT.findall(match[2] or ""))))
    return read

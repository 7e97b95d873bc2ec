"""The arguments that several commands share."""

import os
from typing import Annotated, Any

from typer import Argument, Option

ENV_ARGS = "--env-args"


def option(help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False, **more)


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

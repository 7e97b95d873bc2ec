"""What a stored run or checkpoint may import, call and unpickle."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from marl_wrappers.adapters.registry import is_plain_id
from marl_wrappers.arrays.errors import is_import_name
from marl_wrappers.experiments.building import is_our_executor, our_wrapper
from marl_wrappers.experiments.checkpoints import PICKLED_FORMS, Checkpoint
from marl_wrappers.experiments.settings import Role, Settings, names_a_run
from marl_wrappers.experiments.states import names_in_pickle

# An argument such as `module:function`, `module.Class` or a path: its receiver may run that.
_REFERENCE = re.compile(r"\w[:.][^\W\d]|[/\\]")
_PICKLE = "a pickle that imports"
_NETWORK = "allow_network"
"""With this argument, a game downloads files or calls a service on the user's account."""


class Code(NamedTuple):
    """Something that would run. Giving a name as one `kind` does not allow it as another."""

    kind: str
    name: str


@dataclasses.dataclass(frozen=True)
class Trust:
    """It comes from the caller alone, and is never stored.

    Attributes:
        everything: The caller's `trust`.
        given: What the caller has named too.
    """

    everything: bool
    given: frozenset[Code] = frozenset()

    def __post_init__(self) -> None:
        if not isinstance(self.everything, bool):  # the text "no" would count as true
            raise TypeError(f"trust must be True or False, not {self.everything!r}.")

    def check(self, named: Iterable[Code], source: Path | str, resuming: bool = False) -> None:
        """Refuses code that only `source` names."""
        if self.everything:
            return
        foreign = [each for each in dict.fromkeys(named) if each not in self.given]
        if not foreign:
            return
        listed = "; ".join(f"{kind} {name!r:.2000}" for kind, name in foreign)
        can_repeat = resuming and all(each.kind != _PICKLE for each in foreign)
        raise ValueError(
            f"Opening {source} would run code that only its files name: {listed}. If you trust "
            "whoever made them, add --trust, or trust=True in Python."
            + (" Or repeat the command that began the run, with --resume." if can_repeat else "")
        )


def code_in_settings(settings: Settings, fields: Collection[str] | None = None) -> Iterator[Code]:
    """All that is not ours in these fields, or in all. Finding it imports none of it."""
    named = {
        "env": [] if is_plain_id(settings.env) else [Code("the environment", settings.env)],
        "env_args": _references(settings.env_args),
        "wrappers": _code_in_wrappers(settings),
        "executor": code_in_player("executor", settings.executor, {}),
        "learner": code_in_player("learner", settings.learner, {}) if settings.learner else [],
        "executor_args": _references(settings.executor_args),
        "curriculum": _references(settings.curriculum and settings.curriculum.parameters),
    }
    if settings.eval_opponent is not None and not names_a_run(settings.eval_opponent):
        named["eval_opponent"] = code_in_player("executor", settings.eval_opponent, {})
    for field, code in named.items():
        if fields is None or field in fields:
            yield from code


def code_in_player(role: Role, name: str, arguments: Mapping[str, object]) -> Iterator[Code]:
    if role != "executor" or not is_our_executor(name):
        yield Code(f"the {role}", name)
    yield from _references(arguments)


def code_in_state(form: str, arrays: Mapping[str, np.ndarray]) -> Iterator[Code]:
    if form in PICKLED_FORMS:
        yield Code(_PICKLE, ", ".join(names_in_pickle(arrays)))


def code_in_checkpoint(checkpoint: Checkpoint) -> Iterator[Code]:
    """What its own run needs from it to resume."""
    yield from code_in_state(checkpoint.executor_form, checkpoint.executor)
    if header := checkpoint.opponent_header:
        yield from code_in_player(header["role"], header["name"], header["arguments"])
        yield from code_in_state(header["form"], checkpoint.opponent)


def _code_in_wrappers(settings: Settings) -> Iterator[Code]:
    for name, arguments in settings.wrappers:
        if our_wrapper(name) is None:  # ours take no argument for a name or a path
            yield Code("the wrapper", name)
            yield from _references(arguments)


def _references(value: object) -> Iterator[Code]:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    if isinstance(value, str):
        if is_import_name(value) or _REFERENCE.search(value):
            yield Code("the argument", value)
    elif isinstance(value, Collection):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _references(item)
    if isinstance(value, Mapping):
        for key, given in value.items():
            # The value is part of the name, so that a caller's "no" allows no file's True.
            if str(key).replace("-", "_") == _NETWORK and given:
                yield Code("a use of the network, by", f"{_NETWORK}={given!r}")

"""The base of everything that is validated, and short messages for what fails."""

import ast
import json
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
import pydantic
from pydantic_core import ErrorDetails

from marl_wrappers.arrays.errors import suggest

_TAG = "$literal"


def _stored(value: object) -> object:
    """JSON would turn a tuple into a list and a number key into text, so those are spelled out."""
    try:
        if repr(json.loads(json.dumps(value))) == repr(value):
            return value
    except TypeError:
        pass
    return {_TAG: repr(value)}


def _literal(value: object) -> object:
    stored = _stored(value.item() if isinstance(value, np.generic) else value)
    if not (isinstance(stored, dict) and stored.keys() == {_TAG}):
        return stored
    try:
        return ast.literal_eval(stored[_TAG])
    except (ValueError, SyntaxError):
        raise ValueError("must be a number, text, a boolean, or a container of those") from None


ArgumentValue = Annotated[Any, pydantic.AfterValidator(_literal), pydantic.PlainSerializer(_stored)]
"""An argument's value, which a resumed run gets back with the same type."""


def with_underscores(given: Mapping[str, object]) -> dict[str, object]:
    """Spells the keys as Python's names are spelled."""
    spelled = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name in spelled:
            raise ValueError(f"the key {name!r} is given twice")
        spelled[name] = value
    return spelled


def _underscored(key: object) -> object:
    return key.replace("-", "_") if isinstance(key, str) else key


class Config(pydantic.BaseModel):
    """A mapping with known keys, in which `-` and `_` are the same."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            raise ValueError(f"expected keys with values, not {reprlib.repr(given)}")
        known = list(cls.model_fields)
        for key in given:
            name = str(key).replace("-", "_")
            if name not in known:
                hint = suggest(name.lower(), known) or f" The keys are {known}."
                raise ValueError(f"unknown key {key!r}.{hint}")
        return with_underscores(given)

    @classmethod
    def checked(cls, given: object, source: str) -> Self:
        """Validates `given`, or raises a `ValueError` that names the source, place and cause."""
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            faults = [_described(fault, given) for fault in error.errors()[:3]]
            raise ValueError(f"In {source}, {' Also '.join(faults)}") from None


def _place(fault: ErrorDetails, given: object) -> str:
    """The path to a fault in the user's own keys, without the levels that we have added."""
    path = []
    for part in fault["loc"]:
        if isinstance(given, Mapping):
            keys = {name: key for key in given for name in (_underscored(key), key)}
            if part in keys:
                path.append(keys[part])
                given = given[keys[part]]
        else:
            path.append(part)
    if fault["type"] == "missing" and isinstance(given, Mapping):
        path.append(fault["loc"][-1])
    return ".".join(map(str, path))


def _described(fault: ErrorDetails, given: object) -> str:
    place = _place(fault, given)
    text = fault["msg"].removeprefix("Value error, ")
    if fault["type"] not in ("value_error", "missing"):
        text += f", not {reprlib.repr(fault['input'])}"
    return (f"{place}: " if place else "") + text + ("" if text[-1] in ".?" else ".")

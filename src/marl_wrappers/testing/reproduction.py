"""Writes the lines of Python that bring a finding back."""

import functools
import math
import sys
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from marl_wrappers.factory import Recipe

_OWN_KEYWORDS = {"seed", "max_steps", "isolate", "hang_timeout"}


class _NoSourceError(Exception):
    """The value has no name to import and no literal, as a lambda has none."""


def reproduction(
    check: str, factory: Any, make_options: Mapping[str, object], settings: Mapping[str, object]
) -> str:
    """A call of `reproduce` with its imports. `settings` are that function's own keywords."""
    if isinstance(factory, Recipe):
        make_options = {**factory.backend_options, **factory.wrap_options, **make_options}
        factory = factory.name or factory.factory
    imports = {"from marl_wrappers.testing import reproduce"}
    notes = []

    def source(name: str, value: object) -> str:
        try:
            return _source(value, imports)
        except _NoSourceError:
            notes.append(f"# Set `{name}` to what you gave the checks.")
            return name

    target = source("factory", factory)
    options = [f"{name}={source(name, value)}" for name, value in make_options.items()]
    if _OWN_KEYWORDS & make_options.keys():
        imports.add("import marl_wrappers")
        target = f"lambda: marl_wrappers.make({', '.join([target, *options])})"
        options = []
    own = [f"{name}={source(name, value)}" for name, value in settings.items()]
    call = f"reproduce({', '.join([target, repr(check), *own, *options])})"
    return "\n".join([*sorted(imports), *notes, call])


def _source(value: Any, imports: set[str]) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str) and isinstance(value, Enum):
        value = value.value
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or type(value) in (bool, int, float, str, bytes):
        return repr(value)
    if type(value) is list:
        return f"[{', '.join(_source(part, imports) for part in value)}]"
    if type(value) is tuple:
        parts = ", ".join(_source(part, imports) for part in value)
        return f"({parts},)" if len(value) == 1 else f"({parts})"
    if type(value) is dict:
        items = (f"{_source(key, imports)}: {_source(value[key], imports)}" for key in value)
        return f"{{{', '.join(items)}}}"
    if isinstance(value, functools.partial):
        given = [_source(part, imports) for part in (value.func, *value.args)]
        given += [f"{name}={_source(part, imports)}" for name, part in value.keywords.items()]
        imports.add("import functools")
        return f"functools.partial({', '.join(given)})"
    module = getattr(value, "__module__", "")
    name = getattr(value, "__qualname__", "")
    if not name or getattr(sys.modules.get(module), name, None) is not value:
        raise _NoSourceError
    if module == "__main__":  # a script cannot be imported without running it
        imports.add(f"# Run this where {name} is defined.")
        return name
    imports.add(f"import {module}")
    return f"{module}.{name}"

"""What every export does with its first argument: an environment, or an id with options."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from marl_wrappers.core.environment import Environment
from marl_wrappers.factory import closed_on_failure, make

Exportable: TypeAlias = Environment | str | Callable[..., Any]
VectorExportable: TypeAlias = Exportable | Sequence[str | Callable[..., Any]]


@contextlib.contextmanager
def opened(
    env: VectorExportable,
    export: str,
    options: Mapping[str, Any],
    maker: Callable[..., Environment] = make,
) -> Iterator[Environment]:
    """The environment to export. If it is made here and the export fails, it is closed again."""
    if isinstance(env, Environment):
        if options:
            raise TypeError(
                f"{export} got {list(options)}, but {env} is made already. Give such options to "
                "the call that made it, or give the export an id."
            )
        yield env
    elif isinstance(env, (str, list, tuple)) or callable(env):
        made = maker(env, **options)
        with closed_on_failure(made):
            yield made
    else:
        raise TypeError(
            f"{export} takes an environment from make() or wrap(), an id or a factory, "
            f"not {env!r:.100}."
        )

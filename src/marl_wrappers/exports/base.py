"""What every export does: it takes an environment or makes one, and guards it against Ctrl-C."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.factory import closed_on_failure, make

Method = TypeVar("Method", bound=Callable[..., Any])
Exportable: TypeAlias = Environment | str | Callable[..., Any]
VectorExportable: TypeAlias = Exportable | Sequence[str | Callable[..., Any]]


@contextlib.contextmanager
def environment_for(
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


def text_actions_refused(export: str) -> ValueError:
    return ValueError(
        f"{export} takes actions as numbers, and these actions hold text. Let an ActionLambda turn "
        "numbers into the text, or use to_pettingzoo, to_gymnasium or to_dm_env."
    )


def needs_reset_if_interrupted(method: Method) -> Method:
    """For an export's `reset` and `step`, whose own records may then lag behind its environment."""

    @functools.wraps(method)
    def guarded(self: Any, *args: object, **kwargs: object) -> Any:
        try:
            return method(self, *args, **kwargs)
        except KeyboardInterrupt:
            stack_of(self.environment).abandon()
            raise

    return cast(Method, guarded)

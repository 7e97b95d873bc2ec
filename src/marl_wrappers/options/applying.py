"""Puts an adapter around a backend's own for each option that was given."""

import dataclasses
from typing import Any

from marl_wrappers.core.adapter import Adapter
from marl_wrappers.core.batched_adapter import BatchedAdapter
from marl_wrappers.core.errors import import_name, is_import_name, whole_number
from marl_wrappers.options import masks, observed_state, time_limit
from marl_wrappers.stepping.building import SteppingOptions


@dataclasses.dataclass(frozen=True)
class WrapOptions(SteppingOptions):
    backend_time_limit: int | None = None
    legal_actions_fn: masks.LegalActionsFn | str | None = None


def with_options(adapter: Any, options: WrapOptions) -> Adapter:
    """The time limit comes first, since the masks depend on who is truncated."""
    batched = isinstance(adapter, BatchedAdapter)
    form = (adapter.env_type, batched)
    if options.backend_time_limit is not None:
        limit = whole_number("backend_time_limit", options.backend_time_limit)
        adapter = time_limit.ADAPTERS[form](adapter, limit)
    if isinstance(options.with_state, str):
        if options.with_state != "observations":
            raise ValueError(
                f"with_state must be True, False or 'observations', not {options.with_state!r}."
            )
        adapter = observed_state.ADAPTERS[form](adapter, options.keep_all_agents)
    if options.legal_actions_fn is not None:
        if batched:
            raise ValueError(
                "legal_actions_fn is for one environment at a time, and this is a batched "
                "simulator. Give the masks in its adapter."
            )
        adapter = masks.ADAPTERS[adapter.env_type](adapter, _function(options.legal_actions_fn))
    return adapter  # type: ignore[no-any-return]


def _function(given: masks.LegalActionsFn | str) -> masks.LegalActionsFn:
    function = import_name(given) if isinstance(given, str) and is_import_name(given) else given
    if not callable(function):
        raise TypeError(
            "legal_actions_fn must be a function of (backend, agent), or the name of one as "
            f"'module:function', not {given!r:.100}."
        )
    return function

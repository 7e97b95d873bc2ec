"""What a run asks of a learner: its methods, its policies and its `worker_options`."""

import dataclasses
import inspect
from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

import numpy as np

from marl_wrappers.arrays.errors import suggest
from marl_wrappers.arrays.nests import Raw
from marl_wrappers.core.environment import Environment, stack_of
from marl_wrappers.core.infos import checked_keys
from marl_wrappers.experiments.building import options_for_make, wrapper_entries
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.factory import Recipe, WrapperEntry
from marl_wrappers.loops.executor import Executor, is_executor
from marl_wrappers.loops.loggers import scalar
from marl_wrappers.rollouts.batch_size import BatchSize
from marl_wrappers.rollouts.executor import Contexts, LineUpExecutor
from marl_wrappers.rollouts.policy import Policies, Policy
from marl_wrappers.rollouts.roster import Roster
from marl_wrappers.rollouts.worker import RolloutWorker

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(RolloutWorker).parameters.items()
    if parameter.kind is not parameter.VAR_KEYWORD
}
_CHOSEN_BY_THE_RUN = ("id_or_factory", "policies", "seed", "worker_index")
_OF_THE_VECTOR = ("num_envs", "num_workers", "timeout", "restart", "vector_wrappers")
_LIKELY_MISSPELT = 0.85


@dataclasses.dataclass(frozen=True)
class WorkerOptions:
    """A learner's `worker_options`, with the defaults of `RolloutWorker` filled in.

    Attributes:
        make: The keywords for `make`.
        vector: Those that shape the vector.
        sampling: Those that say who plays, and how batches are cut.
    """

    make: dict[str, Any]
    vector: dict[str, Any]
    sampling: dict[str, Any]

    @classmethod
    def of(cls, holder: object) -> Self:
        """Reads them from a learner, or from its factory."""
        given = getattr(holder, "worker_options", {})
        if isinstance(given, property):  # only the learner itself can tell
            given = {}
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise ValueError(
                f"worker_options must be a dict of keywords for RolloutWorker, not {given!r:.100}."
            )
        if taken := [key for key in given if key in _CHOSEN_BY_THE_RUN]:
            raise ValueError(f"The run chooses {taken} itself. Leave that out of worker_options.")
        make = {key: value for key, value in given.items() if key not in _DEFAULTS}
        for key in make:
            if hint := suggest(key, _DEFAULTS, _LIKELY_MISSPELT):
                raise ValueError(f"worker_options has the unknown key {key!r}.{hint}")
        sampling = {
            key: given.get(key, default)
            for key, default in _DEFAULTS.items()
            if key not in _CHOSEN_BY_THE_RUN
        }
        vector = {key: sampling.pop(key) for key in _OF_THE_VECTOR}
        return cls(make, vector, sampling)

    def recipe(self, settings: Settings) -> Recipe:
        """Here and in `for_vector`, a flag goes before the learner's own option."""
        arguments = self.make | settings.env_args
        return Recipe.of(settings.env, options_for_make(settings.env, arguments, ()))

    def for_vector(self, settings: Settings) -> dict[str, Any]:
        flags = {"num_envs": settings.num_envs, "num_workers": settings.env_workers}
        given = {name: value for name, value in flags.items() if value is not None}
        if settings.env_workers == 0:
            given["restart"] = False  # there is no process to replace
        wrappers = [*wrapper_entries(settings.wrappers), *(self.vector["vector_wrappers"] or ())]
        return self.vector | given | {"vector_wrappers": wrappers}

    def info_keys(self, settings: Settings) -> list[str]:
        return checked_keys([*settings.info, *checked_keys(self.sampling["info_keys"])])

    def batch_size(self) -> BatchSize:
        names = ("rollout_fragment_length", "batch_mode", "count_steps_by")
        return BatchSize.of(*(self.sampling[name] for name in names))

    def roster(self, env: Environment, policies: Policies, seed: int, records: bool) -> Roster:
        return Roster(
            stack_of(env).layout,
            policies,
            self.sampling["policy_mapping_fn"],
            seed,
            matchmaker=self.sampling["matchmaker"],
            record=self.sampling["record"] if records else (),
        )


def has_policies(player: object) -> bool:
    return isinstance(player, Policy) or hasattr(player, "policies")


def policies_of(learner: Raw) -> Policies:
    """They are asked for after each batch, since a learner may replace or add some."""
    policies: Policies = getattr(learner, "policies", learner)
    return policies


def own_wrappers(player: object) -> list[WrapperEntry]:
    """The wrappers that come with a learner. An executor has none."""
    options = WorkerOptions.of(player)
    inner = options.make.get("env_preprocess_wrappers")
    return [*(inner or ()), *(options.vector["vector_wrappers"] or ())]


def check_learner(name: str, learner: object, is_saved: bool) -> None:
    if not has_policies(learner):
        hint = " An executor goes with --executor." if is_executor(learner) else ""
        raise ValueError(
            f"The learner {name} cannot act. Let it subclass Policy and have act(seen, context), "
            f"or give it `policies`, as a RolloutWorker takes them.{hint}"
        )
    if not callable(getattr(learner, "learn", None)):
        raise ValueError(f"The learner {name} needs a method learn(batch).")
    if is_saved and not hasattr(learner, "state_dict"):
        raise ValueError(
            f"The learner {name} needs state_dict() and load_state_dict(state), for its "
            "checkpoints. Or give --keep-checkpoints 0, and what it learns is not kept."
        )


def checked_metrics(returned: object) -> dict[str, object]:
    """What `learn` has returned, as plain values that hold on to no tensor."""
    if not isinstance(returned, Mapping | None):
        raise ValueError(
            f"learn() may return a dict of numbers, such as {{'loss': 0.5}}, not {returned!r:.100}."
        )
    metrics = {name: scalar(value) for name, value in (returned or {}).items()}
    for name, value in metrics.items():
        if not isinstance(value, Real | np.bool_ | str | None):
            raise ValueError(
                f"learn() returned {value!r:.100} under {name!r}. Return one number, such as its "
                "mean."
            )
    return metrics


def as_executor(learner: object, env: Environment, contexts: Contexts, seed: int) -> Executor:
    """A learner's policies for one episode of a single environment."""
    options = WorkerOptions.of(learner)
    roster = options.roster(env, policies_of(learner), seed, records=True)
    line_up = roster.line_up(0)
    if roster.fixed is None:  # a league's frozen opponents do not stand for the learner
        line_up = np.where(roster.recorded[line_up], line_up, roster.recorded.argmax())
    return LineUpExecutor(roster, line_up, contexts)

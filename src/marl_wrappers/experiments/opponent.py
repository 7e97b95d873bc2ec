"""The fixed opponent of a run's evaluations."""

import dataclasses
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.errors import is_import_name
from marl_wrappers.experiments import checkpoints
from marl_wrappers.experiments.checkpointed_executor import CheckpointedExecutor
from marl_wrappers.experiments.checkpoints import Checkpoint
from marl_wrappers.experiments.origin import earlier_settings, warn_of_differences
from marl_wrappers.experiments.settings import Settings
from marl_wrappers.loops.executor import Executor
from marl_wrappers.loops.labels import labels_of
from marl_wrappers.loops.loop import Observer, make_loop, raw_returns_of

SEAT = "seat"
_UNSAVED = "--resume makes this opponent anew"


def names_a_run(opponent: Any) -> bool:
    """Whether `eval_opponent` is a path, and neither `random` nor `module:factory`."""
    if isinstance(opponent, str):
        return opponent != "random" and not is_import_name(opponent)
    return isinstance(opponent, os.PathLike)


class Opponent:
    """It is saved in the run's checkpoints, so a resumed run needs no other run's files.

    Args:
        saved: The checkpoint from which the run resumes, if any.
    """

    def __init__(
        self, settings: Settings, env: Environment, seed: int, saved: Checkpoint | None
    ) -> None:
        if len(env.possible_agents) < 2:
            raise ValueError(f"{env} has one agent, so it has no seat for an --eval-opponent.")
        self._settings = settings
        self._env = env
        self._labels = labels_of(env.possible_agents)
        self._source: Checkpoint | None = None
        name = str(settings.eval_opponent)
        arguments = {}
        state = None
        if saved and (header := saved.opponent_header):
            name = header["name"]
            arguments = _with_arguments(settings, header["arguments"]).executor_args
            state = dataclasses.replace(
                saved, executor_name=name, executor_form=header["form"], executor=saved.opponent
            )
        elif names_a_run(name):
            self._source = state = checkpoints.load(Path(name))
            earlier = earlier_settings(settings, state, Path(name))
            name = state.executor_name
            arguments = earlier.executor_args if earlier else {}
        stored = settings.model_copy(update={"executor_args": arguments}).model_dump()
        self._arguments = stored["executor_args"]
        self._executor = CheckpointedExecutor(name, arguments, env, seed)
        if state:
            self._executor.load(state, keep_random=state is self._source)

    def warn_of_misfit(self) -> None:
        """Of a run that learned in another environment than the one in which it is to play."""
        if self._source is None:
            return
        path = Path(str(self._settings.eval_opponent))
        warn_of_differences(_with_arguments(self._settings, {}), self._source, path)
        if any("/observation." in key for key in self._source.statistics):
            warnings.warn(
                f"The opponent {path} learned under running statistics of its own, but here it "
                "sees observations as this run's statistics scale them.",
                stacklevel=1,
            )

    def play(self, executor: Executor, seat: int, observers: Iterable[Observer]) -> dict[str, Any]:
        """One episode in all seats but one. The means in its result are those of that seat."""
        agents = self._env.possible_agents
        players = dict.fromkeys(agents, self._executor.for_episode("eval", seed=0))
        players[agents[seat]] = executor
        loop = make_loop(self._env, players, observers=observers)
        result = loop.run_episode()
        label = self._labels[agents[seat]]
        return result | {
            "mean_episode_return": result[f"return/{label}"],
            "mean_raw_return": raw_returns_of(loop)[agents[seat]],
            SEAT: label,
        }

    def added_to(self, checkpoint: Checkpoint) -> Checkpoint:
        if (exported := self._executor.export(_UNSAVED)) is None:
            return checkpoint
        form, arrays = exported
        header = {"name": self._executor.name, "arguments": self._arguments, "form": form}
        return dataclasses.replace(checkpoint, opponent_header=header, opponent=arrays)


def _with_arguments(settings: Settings, arguments: dict[str, Any]) -> Settings:
    """Settings know how to read stored arguments back with the types that they had."""
    return Settings.checked(settings.model_dump() | {"executor_args": arguments}, "the opponent")

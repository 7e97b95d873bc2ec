"""The fixed opponent of a run's evaluations."""

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from marl_wrappers.core.environment import Environment
from marl_wrappers.core.labels import labels_of
from marl_wrappers.experiments import checkpoints
from marl_wrappers.experiments.building import our_wrapper
from marl_wrappers.experiments.checkpoints import Checkpoint
from marl_wrappers.experiments.learners import has_policies, own_wrappers
from marl_wrappers.experiments.player import Player
from marl_wrappers.experiments.restoring import check_fit, earlier_settings, wrapper_meanings
from marl_wrappers.experiments.settings import Role, Settings, names_a_run
from marl_wrappers.experiments.trust import Trust, code_in_player, code_in_state
from marl_wrappers.factory import WrapperEntry
from marl_wrappers.loops.executor import Executor, complete
from marl_wrappers.loops.loop import Observer, make_loop, raw_returns_of
from marl_wrappers.wrappers.base import RewardWrapper
from marl_wrappers.wrappers.episodes import TimeLimit, ValidateSpecs
from marl_wrappers.wrappers.standardize import standardized_apart

SEAT = "seat"
_UNSEEN_WRAPPERS = (RewardWrapper, TimeLimit, ValidateSpecs)
"""These change neither what an agent observes nor what its actions mean."""


class Opponent:
    """It is saved in the run's checkpoints, so a resumed run needs no other run's files.

    Args:
        env: A single environment.
        rival: The run's own executor or learner.
        saved: The checkpoint from which the run resumes, if any.
    """

    def __init__(
        self,
        settings: Settings,
        env: Environment,
        rival: Player,
        seed: int,
        saved: Checkpoint | None,
        trust: Trust,
    ) -> None:
        if len(env.possible_agents) < 2:
            raise ValueError(f"{env} has one agent, so it has no seat for an --eval-opponent.")
        self._settings = settings
        self._env = env
        self._labels = labels_of(env.possible_agents)
        self._statistics: dict[str, np.ndarray] = {}
        name = str(settings.eval_opponent)
        source = Path(name)
        role: Role = "executor"
        arguments = {}
        state = None
        resuming = saved is not None and saved.opponent_header is not None
        if saved and (header := saved.opponent_header):
            self._statistics = saved.opponent_statistics
            if names_a_run(name) and not self._statistics and _of_observations(saved.statistics):
                self._take_statistics(_source_of_version_2(source), source)
            role, name = header["role"], header["name"]
            arguments = _with_arguments(settings, header["arguments"]).executor_args
            state = dataclasses.replace(
                saved,
                role=role,
                executor_name=name,
                executor_form=header["form"],
                executor=saved.opponent,
            )
        elif names_a_run(name):
            state = checkpoints.load(source)
            earlier = self._take_statistics(state, source)
            role, name = state.role, state.executor_name
            arguments = earlier.executor_args if earlier else {}
        pickled = code_in_state(state.executor_form, state.executor) if state else ()
        trust.check([*code_in_player(role, name, arguments), *pickled], f"the opponent {source}")
        stored = settings.model_copy(update={"executor_args": arguments}).model_dump()
        self._arguments = stored["executor_args"]
        self._player = Player(role, name, arguments, env, seed)
        player = self._player.own
        if not has_policies(player):
            complete(player)  # refuses anything that cannot act
        if state or own_wrappers(player):
            _check_wrappers(source, own_wrappers(player), own_wrappers(rival.own))
        if state:
            self._player.load(state, source, trust, keep_random=not resuming)

    def _take_statistics(self, checkpoint: Checkpoint, path: Path) -> Settings | None:
        """Makes sure that the opponent observes as it did in its run, whose settings it returns."""
        earlier = earlier_settings(self._settings, checkpoint, path)
        if earlier and _seen_wrappers(earlier) != _seen_wrappers(self._settings):
            raise ValueError(
                f"The opponent {path} learned under the wrappers {_seen_wrappers(earlier)}, and "
                f"would play under {_seen_wrappers(self._settings)}. Give the same --wrapper."
            )
        self._statistics = _of_observations(checkpoint.statistics)
        if any(key.split("/")[2] == "state" for key in self._statistics):
            raise ValueError(
                f"The opponent {path} has running statistics of the global state, but one state "
                "serves both players. Train both without include_state."
            )
        with self._own_scaling(()):  # refuses statistics that do not fit
            return earlier

    def _own_scaling(self, agents: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
        if not self._statistics:
            return contextlib.nullcontext()
        return standardized_apart(self._env, set(agents), self._env.state_dict() | self._statistics)

    def play(
        self, executor: Executor, seat: int, seed: int, observers: Iterable[Observer]
    ) -> dict[str, Any]:
        """One episode in all seats but one. The means in its result are those of that seat."""
        agents = self._env.possible_agents
        players = dict.fromkeys(agents, self._player.for_episode(self._env, "eval", seed))
        players[agents[seat]] = executor
        loop = make_loop(self._env, players, observers=observers)
        with self._own_scaling(players.keys() - {agents[seat]}):
            result = loop.run_episode()
        label = self._labels[agents[seat]]
        return result | {
            "mean_episode_return": result[f"return/{label}"],
            "mean_raw_return": raw_returns_of(loop)[agents[seat]],
            SEAT: label,
        }

    def added_to(self, checkpoint: Checkpoint) -> Checkpoint:
        form, arrays = self._player.export()
        header = {
            "role": self._player.role,
            "name": self._player.name,
            "arguments": self._arguments,
            "form": form,
        }
        return dataclasses.replace(
            checkpoint,
            opponent_header=header,
            opponent=arrays,
            opponent_statistics=self._statistics,
        )


def check_opponent_fits(settings: Settings, env: Environment, trust: Trust) -> None:
    if names_a_run(settings.eval_opponent):
        path = Path(str(settings.eval_opponent))
        check_fit(settings, env, checkpoints.load(path), path, trust)


def _check_wrappers(
    source: Path, learned: Iterable[WrapperEntry], now: Iterable[WrapperEntry]
) -> None:
    """For those in a learner's `worker_options`, which no settings show."""

    def seen(entries: Iterable[WrapperEntry]) -> list[WrapperEntry]:
        return [
            (wrapper, given or {})
            for wrapper, given in entries
            if not (isinstance(wrapper, type) and issubclass(wrapper, _UNSEEN_WRAPPERS))
        ]

    if seen(learned) != seen(now):
        raise ValueError(
            f"The opponent {source} has the wrappers {seen(learned)} in its worker_options, and "
            f"this run has {seen(now)}. Give both the same, or give them with --wrapper."
        )


def _of_observations(statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        key: value
        for key, value in statistics.items()
        if key.partition("/")[2].startswith("observation.")
    }


def _seen_wrappers(settings: Settings) -> list[tuple[str, dict[str, Any]]]:
    return [
        (name, arguments)
        for name, arguments in wrapper_meanings(settings)
        if not issubclass(our_wrapper(name) or object, _UNSEEN_WRAPPERS)
    ]


def _source_of_version_2(path: Path) -> Checkpoint:
    """A checkpoint of version 2 has its opponent, but not the opponent's statistics."""
    if not path.is_file():
        raise ValueError(
            f"This run did not store the running statistics of its opponent, and {path} is gone. "
            "Put that file back, or start another run from this one with --restore."
        )
    return checkpoints.load(path)


def _with_arguments(settings: Settings, arguments: dict[str, Any]) -> Settings:
    """Settings know how to read stored arguments back with the types that they had."""
    return Settings.checked(settings.model_dump() | {"executor_args": arguments}, "the opponent")

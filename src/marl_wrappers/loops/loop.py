"""Runs an executor over an environment, episode by episode."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Protocol

from tqdm import tqdm

from marl_wrappers.arrays.errors import whole_number
from marl_wrappers.core.environment import Environment, frozen, stack_of
from marl_wrappers.core.labels import labels_of
from marl_wrappers.core.layout import Layout
from marl_wrappers.core.step import ArrayStep
from marl_wrappers.core.types import Agent, EnvType, TimeStep
from marl_wrappers.loops.executor import AnyExecutor, complete, is_executor
from marl_wrappers.loops.loggers import Loggers, writers_of
from marl_wrappers.loops.seating import SeatedExecutors, by_agent
from marl_wrappers.loops.transitions import RUNNING, Transitions

_PROGRESS_AFTER_SECONDS = 2


class Counter:
    """Counts things by name, such as episodes and steps. Several loops may share one.

    Args:
        **counts: Totals to start from, as when a run resumes.
    """

    def __init__(self, **counts: int) -> None:
        self._counts = counts

    def increment(self, **counts: int) -> dict[str, int]:
        """Adds to the named totals and returns all totals."""
        for name, count in counts.items():
            self._counts[name] = self._counts.get(name, 0) + count
        return self.get_counts()

    def get_counts(self) -> dict[str, int]:
        """Returns a copy of the totals."""
        return dict(self._counts)


class Observer(Protocol):
    """Watches the episodes of a loop, and adds metrics to their results.

    It sees every timestep, including the closing timesteps of a turn-based game.
    """

    def observe_first(self, env: Environment, timestep: TimeStep) -> None:
        """Sees the FIRST timestep."""
        return  # without a statement, a checker would make every subclass override it

    def observe(self, env: Environment, timestep: TimeStep, action: Any) -> None:
        """Sees each later timestep, with what was passed to `step`."""
        return

    def get_metrics(self) -> Mapping[str, Any]:
        """Returns the metrics of the episode that has just ended."""


class RawReturns:
    """Adds up the rewards of one episode as they were before any reward wrapper."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.by_agent = dict.fromkeys(layout.agents, 0.0)
        self.total = 0.0

    def add(self, step: ArrayStep) -> None:
        layout = self._layout
        paid = 0.0
        for block in step.blocks:
            rewards = block.raw_reward.ravel().tolist()
            if any(rewards):
                paid += sum(rewards)
                own = [layout.agents[step.agent]] if layout.sequential else None
                for agent, reward in zip(
                    own or layout.groups[block.group].agents, rewards, strict=True
                ):
                    self.by_agent[agent] += reward
        self.total += paid


class EnvironmentLoop:
    """Lets an executor play episodes in an environment. Every episode begins with a reset.

    Args:
        env: A single environment.
        executor: An `Executor`, or any object with `select_action`. It may also be a dict of
            executors by agent or by group. Each of them then sees only its own agents.
        counter: Counts `episodes` and `steps`. By default the loop has its own.
        logger: Gets each episode's result: an object with `write`, a function such as
            `wandb.log`, or a list of those. By default nothing is written anywhere.
        should_update: With False, the loop never calls the executor's `update`, and running
            statistics are frozen while it plays.
        label: The name on the progress bar. A terminal shows the bar when a run takes more than two
            seconds.
        observers: Objects with the methods of `Observer`, which add metrics to each result.
    """

    _env_type: ClassVar[EnvType | None] = None

    def __init__(
        self,
        env: Environment,
        executor: AnyExecutor | Mapping[Agent, AnyExecutor],
        counter: Counter | None = None,
        logger: Loggers = None,
        should_update: bool = True,
        label: str = "train_loop",
        observers: Iterable[Observer] = (),
    ) -> None:
        _check_single(env)
        if self._env_type not in (None, env.env_type):
            raise ValueError(f"{env} does not fit a {type(self).__name__}. Use make_loop().")
        if isinstance(executor, Mapping) and not is_executor(executor):
            layout = stack_of(env).layout
            executor = SeatedExecutors(by_agent(layout, executor, "The dict of executors"))
        self._env = env
        self._executor = complete(executor)
        self._counter = Counter() if counter is None else counter
        self._writers = writers_of(logger)
        self._should_update = should_update
        self._label = label
        self._observers = tuple(observers)
        self._labels = labels_of(env.possible_agents)

    def run_episode(self) -> dict[str, Any]:
        """Plays one episode, logs its result and returns it.

        Returns:
            `episode_length`, `mean_episode_return`, `mean_raw_return` (before our reward
            wrappers), `return/<agent>`, `steps_per_second`, the counter's totals and the
            observers' metrics.
        """
        started = time.perf_counter()
        with contextlib.nullcontext() if self._should_update else frozen(self._env):
            first = self._env.reset()
            self._raw_returns = RawReturns(stack_of(self._env).layout)
            transitions = Transitions(self._env, self._executor)
            running = RUNNING.set(transitions)
            try:
                length, returns = self._play(transitions, first)
            finally:
                RUNNING.reset(running)
                stack_of(self._env).status.listener = None
        result = {
            "episode_length": length,
            "mean_episode_return": sum(returns.values()) / len(returns),
            "mean_raw_return": self._raw_returns.total / len(returns),
            **{f"return/{self._labels[agent]}": total for agent, total in returns.items()},
            "steps_per_second": length / (time.perf_counter() - started),
            **self._counter.increment(episodes=1, steps=length),
        }
        for observer in self._observers:
            result.update(observer.get_metrics())
        for write in self._writers:
            write(result)
        return result

    def run(self, num_episodes: int | None = None, num_steps: int | None = None) -> None:
        """Plays whole episodes. Give exactly one of the two arguments.

        Args:
            num_episodes: The number of episodes to play.
            num_steps: Plays until this call has taken at least this many steps.
        """
        if (num_episodes is None) == (num_steps is None):
            raise ValueError("Give run() either num_episodes or num_steps.")
        unit = "episode" if num_steps is None else "step"
        total = whole_number(f"num_{unit}s", num_episodes if num_steps is None else num_steps, 0)
        done = 0
        with tqdm(
            total=total, desc=self._label, unit=unit, delay=_PROGRESS_AFTER_SECONDS, disable=None
        ) as progress:
            while done < total:
                length = self.run_episode()["episode_length"]
                advance = min(1 if num_steps is None else length, total - done)
                progress.update(advance)
                done += advance

    def _play(self, transitions: Transitions, timestep: TimeStep) -> tuple[int, dict[Agent, float]]:
        """The episode's length, and each agent's return."""
        env = self._env
        status = stack_of(env).status
        sequential = env.env_type is EnvType.SEQUENTIAL
        returns = dict.fromkeys(env.possible_agents, 0.0)
        for observer in self._observers:
            observer.observe_first(env, timestep)
        acting = transitions.deliver(timestep)
        length = 0
        while not timestep.last():
            action: Any = None
            if acting:
                length += 1
                action = transitions.select(acting)
                action = action[env.current_agent] if sequential else action
            # A wrapper that overrides `step` may take several steps for one, and those count. An
            # executor that searches takes steps too, and those do not.
            status.listener = self._raw_returns.add
            timestep = env.step(action)
            status.listener = None
            rewards = {env.current_agent: timestep.reward} if sequential else timestep.reward
            for agent, reward in rewards.items():
                returns[agent] += float(reward)
            acting = transitions.deliver(timestep)
            for observer in self._observers:
                observer.observe(env, timestep, action)
            if self._should_update and (acting or timestep.last()):  # closing turns come first
                self._executor.update()
        return length, returns


class ParallelEnvironmentLoop(EnvironmentLoop):
    """The `EnvironmentLoop` for a parallel environment."""

    _env_type = EnvType.PARALLEL


class SequentialEnvironmentLoop(EnvironmentLoop):
    """The `EnvironmentLoop` for a sequential environment."""

    _env_type = EnvType.SEQUENTIAL


def make_loop(
    env: Environment,
    executor: AnyExecutor | Mapping[Agent, AnyExecutor],
    counter: Counter | None = None,
    logger: Loggers = None,
    should_update: bool = True,
    label: str = "train_loop",
    observers: Iterable[Observer] = (),
) -> EnvironmentLoop:
    """Returns the loop that fits the environment. It takes the arguments of `EnvironmentLoop`."""
    _check_single(env)
    loop = SequentialEnvironmentLoop if env.env_type == "sequential" else ParallelEnvironmentLoop
    return loop(env, executor, counter, logger, should_update, label, observers)


def raw_returns_of(loop: EnvironmentLoop) -> dict[Agent, float]:
    """Each agent's return before any reward wrapper, in the loop's latest episode."""
    return loop._raw_returns.by_agent


def _check_single(env: object) -> None:
    if not isinstance(env, Environment):
        raise TypeError(f"A loop takes an environment from make() or wrap(), not {env!r:.100}.")
    if env.num_envs is not None:
        raise ValueError("A loop runs a single environment. For a vector, use RolloutWorker.")

"""Ten times the agents, groups, policies or rows should take about ten times as much."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
from gymnasium import spaces

import marl_wrappers as mw
from benchmarks.null import NullEnv
from benchmarks.rollouts import stand_still
from benchmarks.single import episodes, our_stack
from benchmarks.timing import Row, Work, peak_bytes, race
from benchmarks.vector import ours


class Round(mw.SequentialAdapter):
    """Agents that each form a group take turns for ever, and do no work."""

    def __init__(self, agents: int) -> None:
        self._turns = [mw.Turn(f"agent{number}") for number in range(agents)]
        names = [turn.agent for turn in self._turns]
        seen = dict.fromkeys(names, spaces.Box(0, 1, (4,)))
        super().__init__(seen, dict.fromkeys(names, spaces.Discrete(2)))

    def reset(self, seed, options):
        self._moves = 0
        return self._turns[0]

    def step(self, action):
        self._moves += 1
        return self._turns[self._moves % len(self._turns)]

    def observe(self, agent):
        return np.zeros(4, np.float32), None


def one_round(agents: int) -> Work:
    factory = functools.partial(Round, agents)
    policies = {f"agent{number}": stand_still for number in range(agents)}
    wrappers = [(mw.FrameStack, {"n": 2})]
    worker = mw.RolloutWorker(factory, policies, None, agents, vector_wrappers=wrappers)
    return lambda: bool(worker.sample())


def regrouped(agents: int) -> Work:
    raw = NullEnv(agents)
    env = mw.wrap(raw, groups={agent: [agent] for agent in raw.possible_agents})
    return episodes(mw.PadObservations(env, {"all": raw.possible_agents}), 10)


def vector_step(envs: int) -> Work:
    work = ours(NullEnv, 100, 0, contextlib.ExitStack(), envs)
    return lambda: work() // envs


def rotating(agents: int) -> Work:
    env = mw.wrap(NullEnv(agents), env_preprocess_wrappers=[(mw.TimeLimit, {"max_steps": 1})])
    players = {f"player{number}": stand_still for number in range(agents)}
    return lambda: len(mw.evaluate(env, players, 10, rotate_seats=True)) // agents


class Staggered(NullEnv):
    """Its episodes differ in length, so those of a vector end at different times."""

    def reset(self, seed=None, options=None):
        first = super().reset(seed, options)
        self._steps = -(seed % 200)
        return first


def whole_episodes() -> Iterator[Row]:
    def sampling(envs: int) -> Work:
        mode = "complete_episodes"
        worker = mw.RolloutWorker(Staggered, stand_still, batch_mode=mode, num_envs=envs, seed=0)
        for _ in range(2 * envs):  # until the starts of the episodes are spread out
            worker.sample()
        return lambda: worker.sample().agent_steps

    times = race({"320": sampling(320), "16": sampling(16)}, 11, seconds=0.2)
    work = "a row of complete_episodes: 320 environments against 16, time"
    yield Row(work, times.ratio("320", "16"), 1.5, None, times.microseconds(2), True)


def global_state() -> Iterator[Row]:
    factory = functools.partial(NullEnv, 400)
    sizes = []

    def sample() -> int:
        with mw.RolloutWorker(factory, stand_still, None, 8, with_state="observations") as worker:
            sizes.append(sum(column.nbytes for column in worker.sample()["default"].values()))
        return 1

    peak = peak_bytes(lambda: sample)
    work = "the peak of a worker with a global state and 400 agents, against its batch"
    yield Row(work, peak / sizes[0], 1.2, None, f"{peak // 1024:,} KiB", True)


def tenfold(name: str, build: Callable[[int], Work], size: int) -> Iterator[Row]:
    large = str(10 * size)
    times = race({large: build(10 * size), str(size): build(size)}, 11)
    work = f"{name}: {large} against {size}"
    yield Row(f"{work}, time", times.ratio(large, str(size)), 12, None, times.microseconds(), True)
    many = peak_bytes(lambda: build(10 * size))
    few = peak_bytes(lambda: build(size))
    detail = f"{many // 1024:,} and {few // 1024:,} KiB"
    yield Row(f"{work}, memory", many / few, 12, None, detail, True)


PARTS = [
    functools.partial(tenfold, "null agents under three wrappers", our_stack, 64),
    functools.partial(tenfold, "null agents in a group each, joined by padding", regrouped, 100),
    functools.partial(tenfold, "null environments in a vector", vector_step, 16),
    functools.partial(tenfold, "a round of turns, with a group and a policy each", one_round, 100),
    functools.partial(tenfold, "players that rotate through the seats", rotating, 30),
    whole_episodes,
    global_state,
]

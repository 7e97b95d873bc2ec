"""A snapshot and a restore, beside one of our steps and two of OpenSpiel's own copies."""

import random
import statistics
from collections.abc import Iterator

import psutil

import marl_wrappers as mw
from benchmarks.single import our_game
from benchmarks.timing import Row, Work, race

_CALLS = 100


def in_mid_game(name: str):
    """An environment after 12 random moves, and the raw state that has the same history."""
    env = mw.make(f"openspiel:{name}")
    state = env.environment.new_initial_state()
    env.reset()
    choose = random.Random(0).choice
    for _ in range(12):
        move = choose(state.legal_actions())
        state.apply_action(move)
        env.step(move)
    return env, state


def repeated(call) -> Work:
    def work():
        for _ in range(_CALLS):
            call()
        return _CALLS

    return work


def cost_rows() -> Iterator[Row]:
    for name in ("connect_four", "chess"):
        env, state = in_mid_game(name)
        times = race(
            {
                "snapshot and restore": repeated(lambda env=env: env.restore(env.snapshot())),
                "two clones": repeated(lambda state=state: (state.clone(), state.clone())),
                "a move": our_game(mw.make(f"openspiel:{name}")),
            }
        )
        rounds = zip(*times.rounds.values(), strict=True)
        moves = statistics.median((both - clones) / move for both, clones, move in rounds)
        work = f"{name}: a snapshot and a restore beyond two `clone()` calls, against a move"
        yield Row(work, moves, 3, 1, times.microseconds(), cost=True)


def memory_rows() -> Iterator[Row]:
    env, _ = in_mid_game("connect_four")
    sizes = []
    for count in (10_000, 990_000):
        for _ in range(count):
            env.restore(env.snapshot())
        sizes.append(psutil.Process().memory_info().rss)
    detail = f"resident memory grew by {(sizes[1] - sizes[0]) // 1024} KiB"
    work = "memory after a million snapshots and restores, against 10,000"
    yield Row(work, sizes[1] / sizes[0], 1.01, None, detail, cost=True)


PARTS = cost_rows, memory_rows

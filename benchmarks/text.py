"""Whole episodes of TextArena's games, beside the raw game. Both make it anew for each episode."""

import itertools
from collections.abc import Iterator

import marl_wrappers as mw
from benchmarks.timing import Row, Work, race

DRAWN_GAME = ["[4]", "[0]", "[2]", "[6]", "[3]", "[5]", "[1]", "[7]", "[8]"]
SHORTEST_WIN = ["[0]", "[3]", "[1]", "[4]", "[2]"]
THREE_SHOWDOWNS = ["[bet]", "[call]"] * 3


def raw_episodes(name: str, moves: list[str]) -> Work:
    import textarena

    seeds = itertools.count()

    def work():
        game = textarena.make(name)
        game.reset(2, next(seeds))
        for move in moves:
            game.get_observation()
            done, _ = game.step(move)
        assert done
        game.close()
        return 1

    return work


def our_episodes(name: str, moves: list[str]) -> Work:
    env = mw.make(f"textarena:{name}")
    env.seed(0)

    def work():
        env.reset()
        for move in [*moves, None]:  # the last step gives the second player its result
            timestep = env.step(move)
        assert timestep.last()
        return 1

    return work


def rows() -> Iterator[Row]:
    for name, episode, moves, must, aim in (
        ("TicTacToe-v0", "9 moves", DRAWN_GAME, 4, 2),
        ("TicTacToe-v0", "5 moves", SHORTEST_WIN, 4, 2),
        ("KuhnPoker-v0", "6 moves that draw from `random`", THREE_SHOWDOWNS, None, None),
    ):
        times = race({"ours": our_episodes(name, moves), "raw": raw_episodes(name, moves)})
        work = f"TextArena's {name}: an episode of {episode}, against the raw game"
        yield Row(work, times.ratio("ours", "raw"), must, aim, times.microseconds(), cost=True)

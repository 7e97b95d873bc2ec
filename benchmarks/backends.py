"""One game on each backend that has it, all through this library: `python -m benchmarks.backends`.

It needs JAX and PyTorch, as in the environment that `make test-all` sets up.
"""

import functools
from collections.abc import Iterator

import marl_wrappers as mw
from benchmarks.simulators import joint_steps, turns
from benchmarks.timing import Row, Work, print_table, race

# The first backend of each game is the one that the others are measured against.
GAMES = {
    "Connect Four": {
        "PettingZoo": ("pettingzoo:classic/connect_four-v3", {}),
        "OpenSpiel": ("openspiel:connect_four", {}),
        "Pgx": ("pgx:connect_four", {}),
    },
    "Go, 9x9": {
        "OpenSpiel": ("openspiel:go", {"board_size": 9}),
        "Pgx": ("pgx:go_9x9", {}),
    },
    "chess": {
        "OpenSpiel": ("openspiel:chess", {}),
        "Pgx": ("pgx:chess", {}),
    },
    "simple_spread": {
        "mpe2": ("pettingzoo:mpe/simple_spread-v4", {}),
        "JaxMARL": ("jaxmarl:MPE_simple_spread_v3", {}),
        "VMAS": ("vmas:simple_spread", {"continuous_actions": False, "max_steps": 25}),
    },
}


def alone(env) -> Work:
    """A whole episode of random play."""
    loop = mw.make_loop(env, mw.RandomExecutor(env, seed=0))
    env.seed(0)
    return lambda: loop.run_episode()["episode_length"]


def work_for(env_id: str, options: dict, rows: int) -> Work:
    if rows == 1:
        return alone(mw.make(env_id, **options))
    vector = mw.make_vector(env_id, rows, **options)
    work = turns(vector) if vector.env_type == "sequential" else joint_steps(vector)
    # In its first episode each environment is watched for the global generators, which costs time.
    watched = set(range(rows))
    while watched:
        work()
        watched -= {episode.row for episode in vector.finished_episodes}
    return work


def compare(game: str, rows: int) -> Iterator[Row]:
    sides = {name: work_for(*made_from, rows) for name, made_from in GAMES[game].items()}
    for work in sides.values():
        work()  # which compiles
    times = race(sides, rounds=9, seconds=0.5)
    first, *others = sides
    for other in others:
        work = f"{game}, {rows} at once: {other} against {first}"
        yield Row(work, times.ratio(first, other), None, None, times.microseconds())


if __name__ == "__main__":
    print_table(functools.partial(compare, game, rows) for game in GAMES for rows in (1, 16, 256))

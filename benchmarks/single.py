"""Single environments and wrappers, beside SuperSuit and OpenSpiel's `rl_environment`."""

import random
import statistics
from collections.abc import Iterator

import gymnasium
import numpy as np
import psutil
import supersuit
from open_spiel.python import rl_environment

import marl_wrappers as mw
from benchmarks.null import NullEnv
from benchmarks.timing import Row, Work, race

# With the observation that is our default, which the peer is told to use too.
GAMES = {
    **dict.fromkeys(["tic_tac_toe", "connect_four", "go", "chess", "backgammon"], "OBSERVATION"),
    **dict.fromkeys(["kuhn_poker", "leduc_poker"], "INFORMATION_STATE"),
    "hanabi": "OBSERVATION",
}
SPREAD = "pettingzoo:mpe/simple_spread-v4"
FORAGING = "lbforaging:Foraging-8x8-2p-2f-v3"


def episodes(env, length: int) -> Work:
    """One episode of ours or of PettingZoo's, with fixed actions."""
    actions = dict.fromkeys(env.possible_agents, 1)

    def work():
        env.reset()
        for _ in range(length):
            env.step(actions)
        return length

    return work


def our_stack(agents: int) -> Work:
    env = mw.NormalizeObservation(mw.CastObservation(mw.wrap(NullEnv(agents)), np.float64))
    return episodes(mw.RewardLambda(env, lambda reward: reward * 0.5), 100)


def supersuit_stack(agents: int) -> Work:
    env = supersuit.normalize_obs_v0(supersuit.dtype_v0(NullEnv(agents), np.float64))
    return episodes(supersuit.reward_lambda_v0(env, lambda reward: reward * 0.5), 100)


def our_game(env) -> Work:
    choose = random.Random(0).choice
    env.seed(0)

    def work():
        moves = 0
        timestep = env.reset()
        while not timestep.last():
            _, mask, terminal = timestep.observation
            if terminal:
                timestep = env.step(None)
            else:
                timestep = env.step(choose(mask.nonzero()[0].tolist()))
                moves += 1
        return moves

    return work


def peer_game(name: str) -> Work:
    kind = rl_environment.ObservationType[GAMES[name]]
    env = rl_environment.Environment(name, observation_type=kind)
    choose = random.Random(0).choice
    num_actions = env.action_spec()["num_actions"]
    env.seed(0)

    def work():
        moves = 0
        timestep = env.reset()
        while not timestep.last():
            seen = timestep.observations
            player = seen["current_player"]
            np.asarray(seen["info_state"][player], np.float32)
            np.zeros(num_actions, bool)[seen["legal_actions"][player]] = True
            timestep = env.step([choose(seen["legal_actions"][player])])
            moves += 1
        return moves

    return work


def stack_rows() -> Iterator[Row]:
    bare = episodes(NullEnv(), 100)
    times = race({"ours": our_stack(8), "SuperSuit": supersuit_stack(8), "bare": bare})
    work = "null, 8 agents, cast + normalise + reward lambda, against SuperSuit"
    label = "Three wrappers on a null environment\nagainst SuperSuit"
    yield Row(work, times.ratio("SuperSuit", "ours"), 28, 38, times.microseconds(), label=label)


def game_rows() -> Iterator[Row]:
    ratios = {}
    for name in GAMES:
        times = race({"ours": our_game(mw.make(f"openspiel:{name}")), "peer": peer_game(name)}, 21)
        ratios[name] = times.ratio("peer", "ours")
    detail = ", ".join(f"{name} {ratio:.1f}x" for name, ratio in ratios.items())
    mean = statistics.geometric_mean(ratios.values())
    work = "a move in 8 games, against `rl_environment`: geometric mean"
    label = "A move in 8 OpenSpiel games\nagainst rl_environment"
    yield Row(work, mean, 3.3, 4, detail, label=label)
    worst = min(ratios, key=ratios.get)
    yield Row("the same: worst game", ratios[worst], 1.5, 2, worst)


def standardisation_rows() -> Iterator[Row]:
    for name in ("openspiel:tic_tac_toe", "pettingzoo:classic/tictactoe-v3"):
        wrapped = mw.StandardizeObservation(mw.make(name))
        times = race({"standardised": our_game(wrapped), "unwrapped": our_game(mw.make(name))})
        work = f"{name} standardised, against unwrapped"
        yield Row(work, times.ratio("standardised", "unwrapped"), 3, 2, times.microseconds(), True)


def spread_rows() -> Iterator[Row]:
    ours, bare = mw.StandardizeObservation(mw.make(SPREAD)), mw.make(SPREAD).environment
    times = race({"ours": episodes(ours, 25), "bare": episodes(bare, 25)}, 301, 0.01)
    work = "simple_spread adapted and standardised, against bare"
    yield Row(work, times.ratio("ours", "bare"), 1.15, 1.05, times.microseconds(), True)


def time_limit_rows() -> Iterator[Row]:
    """Nobody moves, so every episode reaches the limit of 50 steps."""

    def standing_still(truncates: bool, **options) -> Work:
        raw = gymnasium.make(FORAGING, disable_env_checker=True)
        env = mw.wrap(gymnasium.wrappers.TimeLimit(raw, 49) if truncates else raw, **options)
        actions = dict.fromkeys(env.possible_agents, 0)

        def work():
            env.reset()
            for _ in range(50 - truncates):
                env.step(actions)
            return 50 - truncates

        return work

    for truncates, work, most in (
        (False, "lbforaging with the time-limit test, against without", 1.25),
        (True, "the same, once the backend has reported a truncation itself", 1.05),
    ):
        without = standing_still(truncates, backend_time_limit=False)
        times = race({"with": standing_still(truncates), "without": without}, 101, 0.02)
        yield Row(work, times.ratio("with", "without"), most, None, times.microseconds(), True)


def memory_rows() -> Iterator[Row]:
    env = mw.FrameStack(mw.StandardizeObservation(mw.wrap(NullEnv())), 4)
    work, sizes = episodes(mw.RewardLambda(env, abs), 100), []
    for count in (100, 9_900):
        for _ in range(count):
            work()
        sizes.append(psutil.Process().memory_info().rss)
    detail = f"resident memory grew by {(sizes[1] - sizes[0]) // 1024} KiB"
    yield Row(
        "memory after a million steps, against 10,000",
        sizes[1] / sizes[0],
        1.01,
        None,
        detail,
        True,
    )


PARTS = stack_rows, game_rows, standardisation_rows, spread_rows, time_limit_rows, memory_rows

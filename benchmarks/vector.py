"""Vectors, beside a bare loop, SuperSuit, PufferLib and OpenSpiel's `SyncVectorEnv`.

PufferLib needs PyTorch, so it takes part only if it is installed.
"""

import contextlib
import functools
import importlib.util
import multiprocessing
import random
from collections.abc import Callable, Iterator

import numpy as np
import psutil
import supersuit
from open_spiel.python import rl_agent, rl_environment, vector_env

import marl_wrappers as mw
from benchmarks.null import NullEnv
from benchmarks.single import SPREAD
from benchmarks.timing import Race, Row, Work, race

ENVS = 16


def repeated(step: Callable[[], object], calls: int, env_steps: int) -> Work:
    """One episode in every row. A call that only resets takes time but counts as no step."""

    def work():
        for _ in range(calls):
            step()
        return env_steps

    return work


def ours(make, length, workers, cleanup, envs=ENVS, **options) -> Work:
    vector = cleanup.enter_context(mw.make_vector(make, envs, workers, **options))
    vector.reset(seed=0)
    actions = {name: np.ones(spec.shape, int) for name, spec in vector.action_spec().items()}
    return repeated(functools.partial(vector.step, actions), length + 1, envs * length)


def bare(make, length, workers, cleanup, envs=ENVS) -> Work:
    raw = [make() for _ in range(envs)]
    actions = dict.fromkeys(raw[0].possible_agents, 1)

    def work():
        for env in raw:
            env.reset()
        for _ in range(length):
            for env in raw:
                env.step(actions)
        return envs * length

    return work


def two_bare_loops(make, length, workers, cleanup) -> Work:
    """What two cores give when they never wait for each other within an episode: the ceiling."""

    def serve(connection):
        half = bare(make, length, 0, cleanup, ENVS // 2)
        while connection.recv():
            connection.send(half())

    context, pipes = multiprocessing.get_context("fork"), []
    for _ in range(2):
        near, far = context.Pipe()
        context.Process(target=serve, args=(far,)).start()
        cleanup.callback(near.send, False)
        pipes.append(near)

    def work():
        for pipe in pipes:
            pipe.send(True)
        return sum(pipe.recv() for pipe in pipes)

    return work


def super_suit(make, length, workers, cleanup) -> Work:
    single = supersuit.pettingzoo_env_to_vec_env_v1(make())
    vector = supersuit.concat_vec_envs_v1(single, ENVS, num_cpus=workers)
    cleanup.callback(vector.close)
    vector.reset(seed=0)
    step = functools.partial(vector.step, np.ones(vector.num_envs, int))
    return repeated(step, length, ENVS * length)


def puffer(make, length, workers, cleanup) -> Work:
    import pufferlib

    def create(buf=None, seed=0):
        return pufferlib.emulation.PettingZooPufferEnv(make(), buf=buf)

    backend = {"backend": "Multiprocessing", "num_workers": workers, "overwork": True}
    vector = pufferlib.vector.make(
        create, num_envs=ENVS, **(backend if workers else {"backend": "Serial"})
    )
    cleanup.callback(vector.close)
    vector.reset(seed=0)
    step = functools.partial(vector.step, np.ones(vector.action_space.shape, np.int32))
    return repeated(step, length + 1, ENVS * length)


PEERS = {"SuperSuit": super_suit}
if importlib.util.find_spec("pufferlib"):
    PEERS["PufferLib"] = puffer


def contest(builders, make, length: int, workers: int) -> Race:
    """Each side's workers are suspended outside its turn, since some spin while they wait."""
    me, sides, children = psutil.Process(), {}, {}

    @contextlib.contextmanager
    def during(side):
        signal_all(children[side], "resume")
        yield
        signal_all(children[side], "suspend")

    with contextlib.ExitStack() as cleanup:
        for side, build in builders.items():
            before = set(me.children())
            sides[side] = build(make, length, workers, cleanup)
            children[side] = set(me.children()) - before
            cleanup.callback(signal_all, children[side], "resume")
        return race(sides, 31, 0.1, during)


def signal_all(processes, method: str) -> None:
    for process in processes:
        getattr(process, method)()


def parallel_rows() -> Iterator[Row]:
    everyone = {"ours": ours, "bare": bare, **PEERS}
    times = contest(everyone, NullEnv, 100, 0)
    for peer in PEERS:
        must, aim = {"SuperSuit": (6, 8), "PufferLib": (2, 4)}[peer]
        work = f"16 null, in process, against {peer}"
        label = f"16 null environments\nagainst {peer}"
        yield Row(work, times.ratio(peer, "ours"), must, aim, times.microseconds(), label=label)
    everyone = {"two bare loops": two_bare_loops, **everyone}
    times = contest(everyone, lambda: mw.make(SPREAD).environment, 25, 2)
    work = "16 simple_spread, 2 workers, against"
    yield Row(f"{work} a bare loop", times.ratio("bare", "ours"), 1.6, 1.95, times.microseconds())
    ceiling = times.ratio("bare", "two bare loops")
    yield Row("the ceiling: two independent bare loops against one", ceiling, None, None, "")
    best = min(PEERS, key=lambda peer: times.ratio(peer, "ours"))
    label = f"16 of simple_spread, 2 workers\nagainst {best}"
    yield Row(f"{work} the best peer", times.ratio(best, "ours"), 1.15, None, best, label=label)


def image_rows() -> Iterator[Row]:
    images = functools.partial(NullEnv, image=True)
    sides = {"ours": ours, "ours with copy=False": functools.partial(ours, copy=False), **PEERS}
    for workers, where in ((0, "in process"), (2, "2 workers")):
        racing = sides if workers else {"ours": ours, **PEERS}
        times = contest(racing, images, 100, workers)
        best = min(PEERS, key=lambda peer: times.ratio(peer, "ours"))
        work = f"16 null with 84x84x3 images, {where}, against the best peer ({best})"
        label = f"16 null with images, {where}\nagainst {best}"
        yield Row(work, times.ratio(best, "ours"), None, None, times.microseconds(), label=label)


def connect_four_rows() -> Iterator[Row]:
    games, rng, choose = 256, np.random.default_rng(0), random.Random(0).choice
    vector = mw.make_vector("openspiel:connect_four", games)
    peer = vector_env.SyncVectorEnv(
        [rl_environment.Environment("connect_four") for _ in range(games)]
    )
    space, latest = vector.action_spaces["player_0"], {"ours": vector.reset(), "peer": peer.reset()}

    def our_step():
        _, legal, terminal = latest["ours"].observation
        latest["ours"] = vector.step(mw.random_actions(space, legal, rng))
        return games - np.count_nonzero(terminal)

    def peer_step():
        seen = [(each.observations, each.current_player()) for each in latest["peer"]]
        np.array([each["info_state"][player] for each, player in seen], np.float32)
        moves = [choose(each["legal_actions"][player]) for each, player in seen]
        latest["peer"] = peer.step([rl_agent.StepOutput(move, None) for move in moves], True)[0]
        return games

    times = race({"ours": our_step, "SyncVectorEnv": peer_step})
    work = "256 games of connect_four, in process, against `SyncVectorEnv`"
    label = "256 games of Connect Four\nagainst SyncVectorEnv"
    yield Row(work, times.ratio("SyncVectorEnv", "ours"), 8, 12, times.microseconds(), label=label)


PARTS = parallel_rows, image_rows, connect_four_rows

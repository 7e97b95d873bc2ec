"""Large and long runs: `python -m benchmarks.stress`. Each case has a process of its own."""

import functools
import gc
import os
import resource
import subprocess
import sys
import time

import numpy as np
import psutil

import marl_wrappers as mw
from benchmarks.null import NullEnv


def timed(make, steps: int) -> str:
    started = time.perf_counter()
    with make() as env:
        timestep, rng = env.reset(seed=0), np.random.default_rng(0)
        ready, stepping = time.perf_counter() - started, 0.0
        space = env.action_spaces[env.possible_agents[0]]
        for _ in range(steps):
            seen = timestep.observation
            if env.env_type == "sequential":
                action = mw.random_actions(space, seen.legal_actions, rng)
            else:
                action = {
                    key: mw.random_actions(space, seen[key].legal_actions, rng) for key in seen
                }
            started = time.perf_counter()
            timestep = env.step(action)
            stepping += time.perf_counter() - started
    return f"ready in {ready:.2f} s, {stepping / steps * 1e3:.2f} ms a step"


def standardised(env):
    return mw.FrameStack(mw.StandardizeReward(mw.StandardizeObservation(env)), 4)


def long_rollout() -> str:
    with mw.RolloutWorker(NullEnv, None, None, 2048, num_envs=64, seed=0) as worker:
        sizes = []
        for batches in (50, 950):
            for _ in range(batches):
                worker.sample()
            sizes.append(psutil.Process().memory_info().rss)
    return f"memory changed by {(sizes[1] - sizes[0]) / 2**20:+.1f} MiB after the first twentieth"


def open_and_close() -> str:
    def held() -> np.ndarray:
        gc.collect()
        me = psutil.Process()
        shared = sum("memfd" in each.path for each in me.memory_maps(grouped=False))
        return np.array([len(me.children()), me.num_fds(), shared + len(os.listdir("/dev/shm"))])

    mw.make_vector(NullEnv, 1, 1).close()  # so that imports are done
    before = held()
    for _ in range(200):
        with mw.make_vector(NullEnv, 4, 2) as vector:
            vector.reset()
    return "left {} processes, {} descriptors, {} shared memory".format(*held() - before)


IMAGES = functools.partial(NullEnv, image=True)
CASES = {
    "1,000 agents, standardised and stacked": lambda: timed(
        lambda: standardised(mw.wrap(NullEnv(1000))), 200
    ),
    "1,024 environments of 8 agents, standardised and stacked": lambda: timed(
        lambda: standardised(mw.make_vector(NullEnv, 1024)), 200
    ),
    "1,024 environments of 8 agents, 2 workers": lambda: timed(
        lambda: mw.make_vector(NullEnv, 1024, 2), 200
    ),
    "16,384 games of tic-tac-toe": lambda: timed(
        lambda: mw.make_vector("openspiel:tic_tac_toe", 16_384), 12
    ),
    "93,123 actions (colored_trails)": lambda: timed(
        lambda: mw.make("openspiel:colored_trails"), 200
    ),
    "64 games with 93,123 actions": lambda: timed(
        lambda: mw.make_vector("openspiel:colored_trails", 64), 14
    ),
    "64 environments of 8 agents with 84x84x3 images, stacked, 2 workers": lambda: timed(
        lambda: mw.FrameStack(mw.make_vector(IMAGES, 64, 2), 4), 100
    ),
    "16 million rows from a RolloutWorker": long_rollout,
    "200 times opening and closing 2 workers": open_and_close,
}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        result = CASES[sys.argv[1]]()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"| {sys.argv[1]} | {result} | {peak} MiB |")
    else:
        print("| Case | Result | Peak memory of the main process |\n|---|---|---|", flush=True)
        for case in CASES:
            subprocess.run([sys.executable, "-m", "benchmarks.stress", case], check=True)

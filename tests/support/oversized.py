"""Tries every public argument that could scale memory at 10**9, under a cap on memory and time.

test_sizes.py runs this module in a process of its own. It prints what each call has raised.
"""

import json
import resource
import sys

import numpy as np
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers import experiments, testing
from marl_wrappers.cli.app import main
from tests.adapters.unity_scene import respawning
from tests.rollouts.games import Clock, Simulator, play_clock
from tests.support.batched import BatchedParallel
from tests.support.scripted import Fixed

N = 10**9
CLOCK = "tests.rollouts.games:Clock"
ATARI = spaces.Box(0, 255, (210, 160, 3), np.uint8)


class Wide(mw.BatchedParallelAdapter):
    """A simulator that fills its arrays as soon as it knows its rows."""

    def __init__(self):
        super().__init__({"a": spaces.Box(0, 1, (10**6,))}, {"a": spaces.Discrete(2)})

    def allocate(self, num_envs):
        self.seen = np.ones((num_envs, 10**6), np.float32)

    reset = step = report = None


def seeing(space):
    return mw.wrap(Fixed(space))


def batch(*args, **options):
    with mw.RolloutWorker(*(args or [Clock]), **options) as worker:
        return worker.sample()


def late_batch():
    rows = batch()
    for name in ("t", "next_t"):
        rows["default"][name][-1] += N
    return rows


def episode(env):
    mw.make_loop(env, mw.RandomExecutor(env)).run_episode()


def command(line):
    sys.argv = ["marl-wrappers", *line.split()]
    try:
        main()
    except SystemExit as end:
        if end.code:
            raise ValueError(end.code) from None


def run(flags):
    command(f"run {CLOCK} --force --quiet --episodes 1 {flags}")


# By what the error must say. The limit is 4 GiB, unless the text names another.
REFUSED = {
    f"FrameStack's n={N}": [
        lambda: mw.FrameStack(seeing(None), N),
        lambda: mw.FrameStack(seeing(spaces.MultiBinary(1)), N, concatenate=True),
        lambda: mw.FrameStack(seeing(spaces.Text(5)), N),
        lambda: mw.FrameStack(mw.make_vector("openspiel:tic_tac_toe", 2), np.int64(N)),
        lambda: command(f"inspect {CLOCK} --wrapper FrameStack:n={N}"),
        lambda: run(f"--wrapper FrameStack:n={N}"),
    ],
    f"FrameStack's n={N**40}": [lambda: mw.FrameStack(seeing(None), N**40)],
    f"DelayObservation's n={N}": [lambda: mw.DelayObservation(seeing(spaces.MultiBinary(1)), N)],
    f"height={N}": [lambda: mw.ResizeObservation(seeing(ATARI), N, 1)],
    f"width={N}": [lambda: mw.ResizeObservation(seeing(ATARI), 1, N)],
    f"Discrete({N})": [lambda: mw.FlattenObservation(seeing(spaces.Discrete(N)))],
    "under ActionLambda": [lambda: mw.ActionLambda(seeing(None), int, spaces.Discrete(N))],
    "under ObservationLambda": [
        lambda: mw.ObservationLambda(mw.make_vector(Fixed, 64), abs, spaces.Box(0, 1, (10**7,)))
    ],
    f"max_agents={N // 10}": [lambda: mw.wrap(respawning(), max_agents=N // 10)],
    f"max_agents={{'ball': {N}}}": [lambda: mw.wrap(respawning(), max_agents={"ball": N})],
    "One step with num_envs=16000": [
        lambda: mw.make_vector(Wide, 16_000),
        lambda: mw.make_vector(lambda: mw.FrameStack(seeing(ATARI), 4), 16_000),
    ],
    "memory with num_envs=16000": [
        lambda: mw.make_vector(lambda: mw.DelayObservation(seeing(None), 10**5), 16_000)
    ],
    f"at most 16384 environments and 256 workers, not num_envs={N}": [
        lambda: mw.make_vector(Clock, N),
        lambda: mw.make_vector(BatchedParallel, N),
        lambda: batch(num_envs=N),
        lambda: command(f"collect {CLOCK} -o rows.npz --steps 1 --num-envs {N}"),
    ],
    "at most 16384 environments and 256 workers, not num_envs=1000 and num_workers=1000": [
        lambda: mw.make_vector(Clock, 1000, N),
        lambda: batch(num_envs=1000, num_workers=N),
        lambda: command(f"collect {CLOCK} -o rows.npz --steps 1 --num-envs 1000 --num-workers {N}"),
    ],
    f"at most 16384 actors, not num_actors={N}": [lambda: mw.RayRolloutPool(Clock, num_actors=N)],
    f"rollout_fragment_length={N}": [
        lambda: batch(rollout_fragment_length=N),
        lambda: batch(rollout_fragment_length=N * 1000),
        lambda: batch(Clock, None, None, N, "complete_episodes", "agent_steps"),
        lambda: batch("openspiel:tic_tac_toe", None, None, N),
        lambda: batch(lambda: Simulator(play_clock), None, None, N),
        lambda: experiments.collect(CLOCK, "rows.npz", steps=N),
        lambda: command(f"collect {CLOCK} -o rows.npz --steps {N}"),
    ],
    f"length={N}": [lambda: batch().sequences(N), lambda: batch().sequences(N**3)],
    "episodes() of the shape": [lambda: late_batch().episodes()],
    f"episodes={N}": [lambda: mw.evaluate(mw.make(Clock), episodes=N)],
    f"eval_episodes={N}": [lambda: run(f"--eval-every 1 --eval-episodes {N}")],
    "num_runs: Input should be less than or equal to 1000": [lambda: run(f"--num-runs {N}")],
    f"max_steps={N}": [
        lambda: testing.check_environment(Clock, max_steps=N),
        lambda: testing.reproduce(Clock, "closes_twice", max_steps=N),
        lambda: command(f"check {CLOCK} --max-steps {N}"),
    ],
    f"n_agents={N}": [
        lambda: mw.ActionSpec.create_discrete([2]).empty_action(N),
        lambda: mw.ActionSpec.create_continuous(1).random_action(N),
    ],
}

# These numbers only bound something, so they cost nothing.
ACCEPTED = [
    lambda: episode(mw.FrameSkip(mw.TimeLimit(mw.make(Clock), N), N)),
    lambda: episode(mw.make(Clock, backend_time_limit=N)),
    lambda: mw.wrap(respawning(), max_steps=N).reset(),
    lambda: list(batch().minibatches(N)),
    lambda: mw.SampleBatch({}, env_steps=N),
    lambda: batch(lambda: Simulator(play_clock, max_open_episodes=N), timeout=N),
    lambda: run(f"--steps {N} --heatup-steps {N} --save-freq {N} --keep-checkpoints {N}"),
    lambda: run(f"--eval-every {N} --checkpoint-secs {N} --seed {N} --run-id last"),
    lambda: command(f"plot runs/last --quiet --smooth {N}"),
]


def outcome(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    with open("/proc/self/statm") as pages:
        in_use = int(pages.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 3 * 2**28,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    refused = [(text, outcome(call)) for text, calls in REFUSED.items() for call in calls]
    print(json.dumps({"refused": refused, "accepted": list(map(outcome, ACCEPTED))}))

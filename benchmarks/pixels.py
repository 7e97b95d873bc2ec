"""The pixel stack and the Stable-Baselines3 vector, beside SuperSuit's.

It needs Stable-Baselines3, so it runs in the environment of `tests/trainers`.
"""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import supersuit
from gymnasium import spaces

import marl_wrappers as mw
from benchmarks.null import NullEnv
from benchmarks.timing import Row, print_table, race

ENVS = 16


class NullAtari(NullEnv):
    """Two agents that see frames of an Atari game's size."""

    def __init__(self) -> None:
        super().__init__(agents=2)
        self.np_random = np.random.default_rng(0)  # which SuperSuit's frame skip reads
        self._observation_space = spaces.Box(0, 255, (210, 160, 3), np.uint8, seed=0)
        self._observations = {a: self._observation_space.sample() for a in self.possible_agents}


def episodes(step, actions, calls: int, env_steps: int):
    """One episode in every row. A call that only resets takes time but counts as no step."""

    def work():
        for _ in range(calls):
            step(actions)
        return env_steps

    return work


def their_vector(env, **options):
    return supersuit.concat_vec_envs_v1(
        supersuit.pettingzoo_env_to_vec_env_v1(env), ENVS, **options
    )


def pixel_rows() -> Iterator[Row]:
    ours = mw.GrayscaleObservation(mw.FrameSkip(mw.make_vector(NullAtari, ENVS), 4))
    ours = mw.FrameStack(mw.ResizeObservation(ours, 84, 84), 4, concatenate=True)
    theirs = supersuit.color_reduction_v0(supersuit.frame_skip_v0(NullAtari(), 4), "full")
    theirs = their_vector(supersuit.frame_stack_v2(supersuit.resize_v1(theirs, 84, 84), 4))
    with contextlib.closing(ours), contextlib.closing(theirs):
        seen = ours.reset(seed=0).observation["agent"].observation
        assert seen.shape[2:] == theirs.reset(seed=0)[0].shape[1:]
        sides = {
            "ours": episodes(ours.step, {"agent": np.ones((ENVS, 2), int)}, 26, ENVS * 25),
            "SuperSuit": episodes(theirs.step, np.ones(ENVS * 2, int), 25, ENVS * 25),
        }
        times = race(sides, 15)
    work = "16 null with 210x160x3 frames: skip 4, grey, 84x84, stack 4, against SuperSuit"
    yield Row(work, times.ratio("SuperSuit", "ours"), 1.5, 3, times.microseconds())


def sb3_rows() -> Iterator[Row]:
    vectors = {
        "ours": mw.to_sb3(NullEnv, num_envs=ENVS),
        "SuperSuit": their_vector(NullEnv(), base_class="stable_baselines3"),
    }
    whole_episodes = functools.partial(episodes, calls=100, env_steps=ENVS * 100)
    sides = {}
    for side, vector in vectors.items():
        vector.reset()
        sides[side] = whole_episodes(vector.step, np.ones(vector.num_envs, int))
    times = race(sides)
    work = "`to_sb3` on 16 null, against SuperSuit's Stable-Baselines3 vector"
    yield Row(work, times.ratio("SuperSuit", "ours"), 3, 5, times.microseconds())


if __name__ == "__main__":
    print_table([pixel_rows, sb3_rows])

"""A simulator of your own in NumPy, which steps a thousand games in one call."""

from typing import Any

import numpy as np
from gymnasium import spaces

import marl_wrappers as mw

AGENTS = ["walker_0", "walker_1"]
LENGTH, TIME_LIMIT = 9, 20


class Rendezvous(mw.BatchedParallelAdapter):
    """Two walkers on a line go left, stay or go right. They both earn 1 when they meet."""

    def __init__(self) -> None:
        places = spaces.Box(0, LENGTH - 1, (2,), np.int64)
        super().__init__(dict.fromkeys(AGENTS, places), dict.fromkeys(AGENTS, spaces.Discrete(3)))

    def allocate(self, num_envs: int) -> None:
        self.places = np.zeros((num_envs, 2), np.int64)
        self.time = np.zeros(num_envs, np.int64)

    def reset(self, rows: np.ndarray, seeds: np.ndarray, options: dict[str, Any] | None) -> None:
        # All of a row's chance comes from its own seed, so it plays as it would alone.
        self.places[rows, 0] = seeds[rows] % 3
        self.places[rows, 1] = LENGTH - 1 - seeds[rows] // 3 % 3
        self.time[rows] = 0

    def step(self, actions: dict[str, np.ndarray], rows: np.ndarray) -> None:
        for number, agent in enumerate(AGENTS):
            self.places[rows, number] += actions[agent][rows] - 1
        self.time[rows] += 1

    def report(self) -> mw.BatchedStep:
        met = self.places[:, 0] == self.places[:, 1]
        masks = {
            agent: np.stack([place > 0, np.full(len(place), True), place < LENGTH - 1], axis=1)
            for agent, place in zip(AGENTS, self.places.T, strict=True)
        }
        return mw.BatchedStep(
            observations={"walker_0": self.places, "walker_1": self.places[:, ::-1]},
            rewards=met,
            terminations=met,
            truncations=self.time == TIME_LIMIT,
            legal_actions=masks,
        )


def towards_the_other(seen: mw.OLT) -> np.ndarray:
    own, other = seen.observation.T
    # Of two neighbours only the left one walks, or they would pass each other.
    return np.where(own - other == 1, 1, np.sign(other - own) + 1)


if __name__ == "__main__":
    for name, policy in (("random", None), ("towards each other", towards_the_other)):
        with mw.RolloutWorker(Rendezvous, policy, None, 50_000, num_envs=1000, seed=0) as worker:
            rows = worker.sample()["default"]
        print(
            f"{name}: {rows['reward'][rows['terminal']].mean():.0%} of the games end in a meeting"
        )

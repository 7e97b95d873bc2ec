"""An adapter for a game engine that follows no known API."""

import copy
import random
from typing import Any

import numpy as np
from gymnasium import spaces

import marl_wrappers as mw


class Nim:
    """The engine: players take one to three stones in turn, and the last stone wins."""

    def __init__(self, stones: int) -> None:
        self.stones, self.player = stones, 0

    def take(self, count: int) -> None:
        self.stones -= count
        self.player = 1 - self.player


class NimAdapter(mw.SequentialAdapter):
    """Says what the engine did. Action checks, closing turns and resets are the library's job."""

    def __init__(self) -> None:
        self.agents = ["player_0", "player_1"]
        super().__init__(
            observation_spaces=dict.fromkeys(self.agents, spaces.Discrete(13)),
            action_spaces=dict.fromkeys(self.agents, spaces.Discrete(3, start=1)),
        )

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> mw.Turn:
        self.game = Nim(stones=random.Random(seed).randint(9, 12))
        return mw.Turn(self.agents[0])

    def step(self, action: int) -> mw.Turn:
        mover = self.agents[self.game.player]
        self.game.take(action)
        other = self.agents[self.game.player]
        if self.game.stones == 0:
            return mw.Turn(None, rewards={mover: 1, other: -1})
        return mw.Turn(other)

    def observe(self, agent: str) -> tuple[int, np.ndarray]:
        return self.game.stones, np.arange(1, 4) <= self.game.stones

    def snapshot(self) -> Nim:
        """This and `restore` are optional. They let a search try moves and take them back."""
        return copy.copy(self.game)

    def restore(self, snapshot: Nim, seed: int | None) -> None:
        self.game = copy.copy(snapshot)  # Nim has no chance after the start, so no use for a seed


if __name__ == "__main__":
    env = mw.wrap(NimAdapter())
    mw.make_loop(env, mw.RandomExecutor(env), logger=mw.TerminalLogger()).run(num_episodes=3)

"""Monte Carlo tree search on any turn-based game with discrete actions, through snapshots.

python examples/search.py [ID ...] [--games N] [--simulations N]
"""

import argparse
import math
import random
from collections import defaultdict

import marl_wrappers as mw

CONNECT_FOUR = ["openspiel:connect_four", "pettingzoo:classic/connect_four-v3", "pgx:connect_four"]


class Node:
    """A position, reached by a sequence of moves."""

    def __init__(self) -> None:
        self.visits = 0
        self.returns: defaultdict[str, float] = defaultdict(float)
        self.children: dict[int, Node] = {}

    def choose(self, agent: str, legal: list[int], rng: random.Random) -> int:
        """An untried move, or else the one with the best upper confidence bound."""
        if untried := [move for move in legal if move not in self.children]:
            move = rng.choice(untried)
            self.children[move] = Node()
            return move

        def bound(move: int) -> float:
            child = self.children[move]
            bonus = math.sqrt(2 * math.log(self.visits) / child.visits)
            return child.returns[agent] / child.visits + bonus

        return max(legal, key=bound)


class TreeSearch(mw.Executor):
    """Searches in the very environment that is being played, and then puts it back."""

    def __init__(self, env: mw.Environment, simulations: int, seed: int) -> None:
        self.env = env
        self.simulations = simulations
        self.rng = random.Random(seed)

    def select_action(self, agent: str, observation: mw.OLT) -> int:
        now = self.env.snapshot()
        root = Node()
        for _ in range(self.simulations):
            # A new seed each time, so that the search cannot foresee the dice.
            self.simulate(root, self.env.restore(now, seed=self.rng.getrandbits(31)))
        self.env.restore(now)
        return max(root.children, key=lambda move: root.children[move].visits)

    def simulate(self, root: Node, timestep: mw.TimeStep) -> None:
        path = [root]
        returns: defaultdict[str, float] = defaultdict(float)
        while not timestep.last():
            legal = timestep.observation.legal_actions.nonzero()[0].tolist()
            if timestep.observation.terminal:
                move = None
            elif path[-1] is root or path[-1].visits:
                move = path[-1].choose(self.env.current_agent, legal, self.rng)
                path.append(path[-1].children[move])
            else:
                move = self.rng.choice(legal)
            timestep = self.env.step(move)
            returns[self.env.current_agent] += float(timestep.reward)
        for node in path:
            node.visits += 1
            for agent, earned in returns.items():
                node.returns[agent] += earned


def against_random(env_id: str, games: int, simulations: int) -> mw.Evaluation:
    with mw.make(env_id) as env:
        players = {"search": TreeSearch(env, simulations, seed=0), "random": None}
        return mw.evaluate(env, players, episodes=games, rotate_seats=True, seed=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", default=CONNECT_FOUR)
    parser.add_argument("--games", type=int, default=20)
    parser.add_argument("--simulations", type=int, default=50)
    args = parser.parse_args()
    for env_id in args.ids:
        print(env_id, against_random(env_id, args.games, args.simulations), sep="\n")

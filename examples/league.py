"""Self-play against a growing league, in tic-tac-toe. It needs only NumPy.

A table of action values learns against frozen copies of itself, from both seats. Then every copy
meets every other.

python examples/league.py
"""

import copy
import itertools

import numpy as np

import marl_wrappers as mw

GAME = "openspiel:tic_tac_toe"
BATCHES_BEFORE_EACH_COPY = (0, 4, 12, 60)
STEPS, GAMMA, LEARNING_RATE, EXPLORATION = 1000, 0.95, 0.5, 0.2


def board_number(observation: np.ndarray) -> np.ndarray:
    """The planes mark empty squares, noughts and crosses."""
    numbers: np.ndarray = observation.argmax(1).reshape(len(observation), 9) @ 3 ** np.arange(9)
    return numbers


class Player:
    def __init__(self) -> None:
        self.values = np.zeros((3**9, 9))
        self.exploration = EXPLORATION
        self.rng = np.random.default_rng(0)

    def __call__(self, seen: mw.OLT) -> np.ndarray:
        values = self.values[board_number(seen.observation)]
        values[self.rng.random(len(values)) < self.exploration] = 0
        values += 1e-6 * self.rng.random(values.shape)  # breaks ties
        best: np.ndarray = np.where(seen.legal_actions, values, -np.inf).argmax(1)
        return best

    def learn(self, rows: dict[str, np.ndarray]) -> None:
        ahead = self.values[board_number(rows["next_observation"])]
        best = np.where(rows["next_legal_actions"], ahead, -np.inf).max(1)
        target = rows["reward"] + GAMMA * np.where(rows["discount"] > 0, best, 0)
        moves = board_number(rows["observation"]), rows["action"]
        self.values[moves] += LEARNING_RATE * (target - self.values[moves])

    def frozen(self) -> "Player":
        twin = copy.deepcopy(self)
        twin.exploration = 0.05  # so that two copies do not play one game over and over
        twin.rng = self.rng.spawn(1)[0]
        return twin


def matchmaker(episode_id: int, rng: np.random.Generator, names: list[str]) -> dict[str, str]:
    opponent = rng.choice([name for name in names if name != "learner"])
    return dict(zip(["player_0", "player_1"], rng.permutation(["learner", opponent]), strict=True))


def train() -> dict[str, Player]:
    """Returns the copies by name, oldest first."""
    learner = Player()
    league = {}
    with mw.RolloutWorker(
        GAME,
        {"learner": learner},
        rollout_fragment_length=STEPS,
        count_steps_by="agent_steps",
        num_envs=64,
        seed=0,
        matchmaker=matchmaker,
        record=["learner"],
    ) as worker:
        for number, batches in enumerate(BATCHES_BEFORE_EACH_COPY):
            for _ in range(batches):
                learner.learn(worker.sample()["learner"])
            league[f"copy_{number}"] = learner.frozen()
            worker.set_policies(league)
    return league


def round_robin(league: dict[str, Player]) -> dict[str, dict[str, float]]:
    """Returns each copy's mean return against each other, over both seats."""
    table: dict[str, dict[str, float]] = {name: {} for name in league}
    with mw.make_vector(GAME, num_envs=64) as games:
        for pair in itertools.combinations(league, 2):
            players = {name: league[name] for name in pair}
            result = mw.evaluate(games, players, episodes=1000, rotate_seats=True, seed=0)
            for name, other in itertools.permutations(pair):
                table[name][other] = result[name].mean_return
    return table


if __name__ == "__main__":
    table = round_robin(train())
    print("The mean return of each row against each column")
    print(" " * 8, *(f"{name:>8}" for name in table))
    for name, row in table.items():
        print(f"{name:8}", *(f"{row[other]:+8.2f}" if other in row else " " * 8 for other in table))

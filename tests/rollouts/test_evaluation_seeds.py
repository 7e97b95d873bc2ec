"""A seeded evaluation gives an environment back with the seeds that it would have had."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.rollouts.games import FIVE, SPREAD, always
from tests.support.playing import assert_same, differ, random_action

LEDUC = "openspiel:leduc_poker"


class Noisy(mw.ObservationWrapper):
    def transform(self, observation, block):
        return observation + self.rng.random(observation.shape)


class Dice(mw.BatchedParallelAdapter):
    """Shows each episode's seed, for two steps."""

    def __init__(self):
        super().__init__({"a": spaces.Box(0, 2**31, (1,), np.float64)}, {"a": FIVE})

    def allocate(self, num_envs):
        self.seeds, self.times = np.zeros((num_envs, 1)), np.zeros((num_envs, 1))

    def reset(self, rows, seeds, options):
        self.seeds[rows, 0], self.times[rows] = seeds[rows], 0

    def step(self, actions, rows):
        self.times[rows] += 1

    def report(self):
        return mw.BatchedStep({"a": self.seeds}, terminations=self.times == 2)


def random_stack(env):
    return Noisy(mw.StickyActions(mw.StandardizeObservation(env), 0.5))


def spread():
    return random_stack(mw.make(SPREAD, max_cycles=4))


GAMES = {
    "single": spread,
    "single OpenSpiel": partial(mw.make, LEDUC),
    "OpenSpiel's hidden chance": partial(mw.make, "openspiel:negotiation"),
    "vector": lambda: random_stack(mw.make_vector(SPREAD, 2, max_cycles=4)),
    "wrappers inside": partial(mw.make_vector, spread, 2),
    "workers": partial(mw.make_vector, spread, 2, num_workers=1, restart=True),
    "OpenSpiel in workers": partial(mw.make_vector, LEDUC, 2, num_workers=1),
    "batched": lambda: random_stack(mw.make_vector(Dice, 2)),
}


def training(env):
    rng = np.random.default_rng(0)
    timesteps = [env.reset()]
    for _ in range(30):
        timesteps.append(env.step(random_action(env, timesteps[-1], rng)))
    return timesteps


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.sweep_except(lambda game: game != "workers")
def test_training_goes_on_as_without_the_evaluation(game):
    with GAMES[game]() as env, GAMES[game]() as untouched:
        env.seed(7)
        untouched.seed(7)
        for _ in range(3):
            mw.evaluate(env, episodes=3, seed=0)
            assert_same(training(env), training(untouched))


def test_a_failed_evaluation_gives_the_seeds_back():
    env, untouched = spread(), spread()
    env.seed(7)
    untouched.seed(7)
    with pytest.raises(mw.IllegalActionError):
        mw.evaluate(env, always(9), seed=0)
    assert_same(training(env), training(untouched))


@pytest.mark.parametrize("game", [SPREAD, "gymnasium:CartPole-v1", LEDUC, Dice])
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.sweep_except(lambda game: game != SPREAD)
def test_a_worker_does_not_replay_its_episodes(game, seed):
    def first_legal(seen):
        return seen.legal_actions.argmax(-1)

    rounds, results = [], []
    with mw.RolloutWorker(game, first_legal, None, 100, num_envs=4, seed=seed) as worker:
        for _ in range(3):
            results.append(mw.evaluate(worker.env, first_legal, 4, seed=0))
            rounds.append(worker.sample()["default"]["observation"])
    assert results[0] == results[1] == results[2]
    assert differ(rounds[1][-40:], rounds[2][-40:])

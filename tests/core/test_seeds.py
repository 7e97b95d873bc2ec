"""`reseed=False`, and backends that draw from the global generators."""

# ruff: noqa: NPY002

import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.batched import BatchedParallel
from tests.support.playing import assert_same, differ, history

DRAWS = {
    "python": random.random,
    "uniform": np.random.random,
    "normal": np.random.standard_normal,  # NumPy keeps every second one for later
    "both": lambda: random.gauss() + np.random.standard_normal(),
}
each_generator = pytest.mark.parametrize("draw", DRAWS)


class Drift(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (), np.float64)
    action_space = spaces.Discrete(1)

    def __init__(self, draw="python", seeds_itself=False):
        self.draw, self.seeds_itself, self.seeds = draw, seeds_itself, []

    def reset(self, seed=None, options=None):
        self.seeds.append(seed)
        if self.seeds_itself and seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        self.clock = 0
        return DRAWS[self.draw](), {}

    def step(self, action):
        self.clock += 1
        return DRAWS[self.draw](), DRAWS[self.draw](), self.clock == 3, False, {}


def seen(timesteps):
    return np.array([next(iter(each.observation.values())).observation for each in timesteps])


@each_generator
@pytest.mark.parametrize("form", ["parallel", "sequential"])
def test_a_seed_repeats_and_the_callers_streams_do_not_move(draw, form):
    def callers_draws(between):
        random.seed(5)
        np.random.seed(5)
        return [(DRAWS["both"](), between())[0] for _ in range(12)]

    env = mw.make(Drift, draw=draw, seeds_itself=False, env_type=form)
    first = history(env, 12)
    action = {"agent_0": 0} if form == "parallel" else 0
    assert callers_draws(lambda: env.step(action)) == callers_draws(int)
    assert_same(history(env, 12), first)
    assert_same(history(mw.make(Drift, draw=draw, env_type=form), 12), first)
    assert differ(history(env, 12, seed=1), first)


@each_generator
def test_a_backend_that_seeds_them_itself_plays_as_its_raw_self(draw):
    raw = Drift(draw, seeds_itself=True)
    expected = [raw.reset(seed=7)[0], *(raw.step(0)[0] for _ in range(3))]
    assert_same(
        seen(history(mw.make(Drift, draw=draw, seeds_itself=True), 3, 7)), np.array(expected)
    )


@each_generator
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.sweep_except(lambda draw, workers: not workers or draw == "both")
def test_each_row_is_what_it_would_be_alone(draw, workers):
    with mw.make_vector(Drift, 2, num_workers=workers, draw=draw) as venv:
        rows = seen(history(venv, 10, seed=[3, 4]))
    for row, seed in enumerate([3, 4]):
        assert_same(rows[:, row, 0], seen(history(mw.make(Drift, draw=draw), 10, seed)))


@each_generator
@pytest.mark.parametrize("steps", [1, 5])
def test_a_snapshot_gives_the_same_future(draw, steps):
    def future(env):
        return seen([env.step({"agent_0": 0}) for _ in range(6)])

    env, other = (mw.make(Drift, draw=draw) for _ in range(2))
    history(env, steps)
    snapshot = env.snapshot()
    expected = future(env)
    for each in (env, other):
        each.restore(snapshot)
        assert_same(future(each), expected)
    env.restore(snapshot, seed=1)
    assert future(env)[0] != expected[0]


def test_a_backend_that_holds_the_global_generators_keeps_them_through_a_restore():
    class Holding(Drift):
        def __init__(self):
            super().__init__()
            self.sources = np.random.random, random.random

        def step(self, action):
            return sum(source() for source in self.sources), *super().step(action)[1:]

    env = mw.make(Holding)
    expected = history(env, 2)
    env.restore(env.snapshot())
    assert_same(history(env, 2), expected)


def test_a_method_that_is_called_from_outside_has_the_backends_generators_too():
    class OldStyle(Drift):
        def seed(self, seed):
            random.seed(seed)

    callers = random.getstate()
    venv = mw.make_vector(OldStyle, 2)
    venv.call("seed", 5)
    assert seen([venv.reset()]).ravel().tolist() == [random.Random(5).random()] * 2
    assert random.getstate() == callers


def test_without_a_seed_rows_differ_and_a_policy_draws_other_numbers():
    np.random.seed(0)
    rows = seen([mw.make_vector(Drift, 8, draw="uniform").reset()])
    assert len(np.unique(rows)) == 8
    own = seen([mw.make(Drift, draw="uniform").reset(seed=0)])
    assert own != np.random.RandomState(0).random()


def test_a_backend_that_never_draws_has_no_generators_after_its_first_episode():
    class Watching(Drift):
        def step(self, action):
            self.generator = np.random.get_bit_generator()
            return super().step(action)

    env = mw.make(Watching, draw="python")
    history(env, 3)
    assert env.environment.generator is not np.random.get_bit_generator()
    history(env, 1)
    assert env.environment.generator is np.random.get_bit_generator()


def test_a_batched_simulator_has_its_own_too():
    class Noisy(BatchedParallel):
        def tables(self):
            return super().tables() | {"rewards": np.random.random(len(self.plays))}

    def rewards():
        venv = mw.make_vector(Noisy, 2, keep_all_agents=True)
        return [timestep.reward for timestep in history(venv, 20)]

    np.random.seed(0)
    first = rewards()
    assert np.random.random() == np.random.RandomState(0).random()
    assert_same(rewards(), first)


def test_without_reseed_the_backend_gets_only_the_users_seeds():
    env = mw.make(Drift, reseed=False)
    history(env, 8, seed=2**40)
    assert env.environment.seeds == [2**40, None, None]
    with mw.make_vector(Drift, 3, num_workers=1, reseed=False) as venv:
        history(venv, 4, seed=5)
        assert list(venv.call("seeds")) == [[5, None], [6, None], [7, None]]


def test_without_reseed_episodes_are_those_of_gymnasium():
    raw = gymnasium.make("CartPole-v1")
    env = mw.make("gymnasium:CartPole-v1", reseed=False)
    for seed in (3, None, None):
        assert_same(env.reset(seed).observation["agent_0"].observation, raw.reset(seed=seed)[0])


def test_without_reseed_workers_give_their_rows_consecutive_seeds():
    for index, expected in enumerate([[[5], [6]], [[7], [8]]]):
        options = {"num_envs": 2, "seed": 5, "worker_index": index, "rollout_fragment_length": 2}
        with mw.RolloutWorker(Drift, reseed=False, **options) as worker:
            worker.sample()
            assert list(worker.env.call("seeds")) == expected


def test_without_reseed_an_evaluation_cannot_rewind_training():
    env = mw.make(Drift, reseed=False)
    results = [mw.evaluate(env, None, 3, seed=0) for _ in range(2)]
    assert results[0] == results[1]
    history(env, 4)
    with pytest.raises(ValueError, match=r"reseed=False.*Leave the seed out"):
        mw.evaluate(env, None, 3, seed=0)
    assert mw.evaluate(env, None, 3) != results[0]
    assert set(env.environment.seeds) == {0, None}


def test_where_reseed_does_not_apply():
    with pytest.raises(ValueError, match="Leave reseed out"):
        mw.make_vector(BatchedParallel, 2, reseed=False)
    with pytest.raises(ValueError, match="wrapped already"):
        mw.wrap(mw.make(Drift), reseed=False)

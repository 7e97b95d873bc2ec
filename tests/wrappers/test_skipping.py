"""`FrameSkip`, beside a plain loop over the environment beneath and beside SuperSuit."""

import itertools
from functools import partial

import numpy as np
import pytest
import supersuit
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.batched import AloneParallel, BatchedParallel
from tests.support.interrupts import interrupted_at
from tests.support.playing import assert_same, history, play, random_action
from tests.support.rows import assert_rows_match, row_of
from tests.support.scripted import Fixed, ScriptedAEC, ScriptedParallel

SPREAD = "pettingzoo:mpe/simple_spread-v4"
ZEROS = {"agent_0": 0, "agent_1": 0}


class Clock(Fixed):
    def __init__(self, length=20, **options):
        super().__init__(spaces.Box(-99, 99, (2,)), length=length, **options)

    def observe(self, agent):
        return [self.time, -self.time]


def skipped(env, timestep, action, n, max_pool):
    """The outer step by hand: `(whether it is the last, {agent: (OLT, reward, discount)})`."""
    results = {}
    for _ in range(n):
        before, timestep = timestep, env.step(action)
        entered = illegal = False
        for agent, seen in timestep.observation.items():
            was = before.observation[agent]
            if (
                agent in results
                and was.terminal
                and env.environment.lives[agent][0] != env.environment.time
            ):
                continue
            entered |= bool(was.terminal and not seen.terminal)
            illegal |= not seen.terminal and not seen.legal_actions[action[agent]]
            frame = seen.observation
            if max_pool and not was.terminal:
                frame = np.maximum(frame, was.observation)
            reward = timestep.reward[agent] + (results[agent][1] if agent in results else 0)
            results[agent] = (seen._replace(observation=frame), reward, timestep.discount[agent])
        if timestep.last() or entered or illegal:
            break
    return timestep, results


@pytest.mark.parametrize("masks", [None, "info"])
@pytest.mark.parametrize(("n", "max_pool"), [(1, False), (1, True), (3, False), (4, True)])
@pytest.mark.sweep_except(lambda max_pool, masks: max_pool == bool(masks))
def test_it_is_a_loop_over_the_inner_steps(n, max_pool, masks):
    plain = mw.wrap(ScriptedParallel(masks, unequal=True))
    env = mw.FrameSkip(mw.wrap(ScriptedParallel(masks, unequal=True)), n, max_pool)
    inner = plain.reset(seed=0)
    for timestep, action in itertools.islice(play(env, 150), 1, None):
        if inner.last():
            inner = plain.step(None)
            assert_same(timestep, inner)
            continue
        inner, expected = skipped(plain, inner, action, n, max_pool)
        assert timestep.step_type == inner.step_type
        assert env.agents == plain.agents
        for agent, result in expected.items():
            _, reward, discount, seen = timestep
            assert_same((seen[agent], reward[agent], discount[agent]), result)


def test_it_gives_supersuits_values():
    env = mw.FrameSkip(mw.make(SPREAD, max_cycles=10), 4)
    peer = supersuit.frame_skip_v0(mw.make(SPREAD, max_cycles=10).environment, 4)
    pooled = mw.FrameSkip(mw.make(SPREAD), 1, max_pool=True)
    pooling_peer = supersuit.max_observation_v0(mw.make(SPREAD).environment, 2)
    for ours, theirs in ((env, peer), (pooled, pooling_peer)):
        theirs.reset(seed=0)
        for timestep, action in itertools.islice(play(ours, 3), 1, None):
            seen, rewards, _, truncated, _ = theirs.step({a: int(x) for a, x in action.items()})
            assert_same({a: each.observation for a, each in timestep.observation.items()}, seen)
            assert_same(timestep.reward, dict(rewards), 1e-6)
            assert timestep.last() == all(truncated.values())
    assert env.env_done()


def limited(env):
    env = mw.FrameSkip(mw.FrameStack(mw.TimeLimit(env, 7), 2), 3, max_pool=True)
    return mw.FrameStack(mw.TimeLimit(mw.ClipReward(env), 3), 2)


def twice(env):
    return mw.TimeLimit(mw.FrameSkip(mw.TimeLimit(mw.FrameSkip(env, 2), 4), 2), 3)


@pytest.mark.parametrize("stack", [limited, twice])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "restart": True}])
@pytest.mark.sweep_except(
    lambda stack, inside, workers: (
        (stack, inside) == ((limited, False) if workers else (twice, True))
    )
)
def test_rows_that_end_at_different_times_are_as_if_alone(stack, inside, workers):
    def make():
        return mw.wrap(ScriptedParallel(nested=True, unequal=True), with_state=True)

    with mw.make_vector((lambda: stack(make())) if inside else make, 5, **workers) as vector:
        assert_rows_match(
            vector if inside else stack(vector), [stack(make()) for _ in range(5)], 60
        )


def test_a_batched_simulator_holds_rows_still_or_is_refused():
    vector = limited(mw.make_vector(BatchedParallel, 5, with_state=True))
    singles = [limited(mw.wrap(AloneParallel(row), with_state=True)) for row in range(5)]
    assert_rows_match(vector, singles, 60)

    class Restless(BatchedParallel):
        holds_rows_still = False

    for workers in (0, 1):
        vector = mw.make_vector(Restless, 2, workers)
        with vector, pytest.raises(ValueError, match="only step all its rows"):
            mw.FrameSkip(mw.ClipReward(vector), 2)
    assert len(history(mw.FrameSkip(mw.make(Restless), 2), 9)) == 10


def test_views_of_shared_memory_lose_no_final_observation():
    make = partial(ScriptedParallel, None)
    expected = history(mw.FrameSkip(mw.make_vector(make, 2), 3), 40)
    with mw.make_vector(make, 2, 1, copy=False) as vector:
        assert_same(history(mw.FrameSkip(vector, 3), 40), expected)


@pytest.mark.parametrize("inside", [False, True])
def test_finished_episodes_have_outer_lengths_and_raw_returns(inside):
    def stack(env):
        return mw.TimeLimit(mw.FrameSkip(mw.RewardLambda(env, lambda reward: 9), 3), 4)

    if inside:
        vector = mw.make_vector(lambda: stack(mw.wrap(ScriptedParallel())), 4)
    else:
        vector = stack(mw.make_vector(ScriptedParallel, 4))
    lengths, found = np.zeros(4), []
    for timestep, _ in play(vector, 60):
        lengths = np.where(timestep.first(), 0, lengths + 1)
        ended = np.flatnonzero(timestep.last())
        expected = [(row, lengths[row], vector.environment[row].returns) for row in ended]
        assert vector.finished_episodes == expected
        assert [not agents for agents in vector.agents] == timestep.last().tolist()
        found += lengths[ended].tolist()
    assert max(found) == 4


def test_a_loop_and_a_rollout_count_outer_steps():
    def make():
        return mw.FrameSkip(mw.RewardLambda(mw.wrap(Clock(10)), lambda reward: 2), 4)

    env = make()
    result = mw.make_loop(env, mw.RandomExecutor(env)).run_episode()
    assert (result["episode_length"], result["mean_raw_return"]) == (3, 10)
    assert result["mean_episode_return"] == 20
    with mw.RolloutWorker(
        make, lambda seen: np.zeros(len(seen.terminal), int), rollout_fragment_length=3
    ) as worker:
        batch = worker.sample()["default"]
    assert sorted(zip(batch["t"], batch["reward"], strict=True))[::2] == [(0, 8), (1, 8), (2, 4)]


@pytest.mark.parametrize("limit", [1, 3])
def test_a_time_limit_counts_the_steps_of_what_it_wraps(limit):
    outer = mw.TimeLimit(mw.FrameSkip(mw.wrap(Clock()), 4), limit)
    inner = mw.FrameSkip(mw.TimeLimit(mw.wrap(Clock()), 4 * limit - 1), 4)
    for env, time in ((outer, 4 * limit), (inner, 4 * limit - 1)):
        timesteps = history(env, 2 * limit + 1)
        assert [n for n, each in enumerate(timesteps) if each.last()] == [limit, 2 * limit + 1]
        assert timesteps[-1].observation["agent_0"].observation[0] == time
        assert timesteps[-1].discount["agent_0"] == 1


class Alternating(Clock):
    """No action is legal twice running."""

    def _report(self):
        self.mask = np.arange(5) % 2 == self.time % 2
        return super()._report()


def test_a_last_step_that_stops_early_is_still_the_last():
    env = mw.TimeLimit(mw.FrameSkip(mw.wrap(Alternating()), 4), 1)
    for _ in range(2):
        env.reset(options={"level": 1})
        timestep = env.step(ZEROS)
        assert (timestep.last(), timestep.discount["agent_0"], env.agents) == (True, 1, [])
        assert timestep.observation["agent_0"].terminal
        env.send(None)  # which the next reset must drop without a move of the backend
    assert env.recv().first()
    assert env.environment.received == [ZEROS, ZEROS]


def test_an_action_that_a_wrapper_beneath_refuses_stops_only_its_row():
    def stack(env):
        env = mw.ActionLambda(env, lambda action: int(action[0]), spaces.Box(0, 4, (1,)))
        return mw.FrameSkip(env, 3)

    vector = stack(mw.make_vector([Clock, Alternating, Clock, Clock, Alternating]))
    vector.reset()
    assert vector.step({"agent": np.zeros((5, 2, 1))}).reward["agent"][:, 0].tolist() == [
        3,
        1,
        3,
        3,
        1,
    ]
    single = stack(mw.wrap(Alternating()))
    single.reset()
    assert single.step(dict.fromkeys(ZEROS, (0,))).reward["agent_0"] == 1


def test_an_agent_that_left_gets_no_stale_action_in_a_batched_simulator():
    class Recording(BatchedParallel):
        def step(self, actions, rows):
            self.latest = actions["a"].tolist()
            for row in self.plays:
                row.masks = None
            super().step(actions, rows)

        def report(self):
            return super().report()._replace(legal_actions={})

    lives = {"a": (0, 1, False), "b": (0, 9, False)}
    vector = mw.FrameSkip(mw.make_vector(partial(Recording, lives=lives), 2), 2)
    vector.reset()
    vector.step({"a": [[3], [3]], "b": [[1], [1]]})
    assert vector.environment[0].latest == [0, 0]


def test_a_worker_that_is_lost_on_the_way_ends_its_rows_with_what_they_earned():
    class Failing(Clock):
        def step(self, actions):
            assert self.time < 2
            return super().step(actions)

    with mw.make_vector([Clock, Failing], num_workers=2, restart=True, copy=False) as vector:
        env = mw.FrameSkip(vector, 4)
        env.reset()
        with pytest.warns(UserWarning, match="Restarting"):
            timestep = env.step({"agent": np.zeros((2, 2))})
        assert timestep.observation["agent"].observation[:, 0, 0].tolist() == [4, 2]
        assert env.finished_episodes == [(1, 1, dict.fromkeys(ZEROS, 2))]
        assert env.step({"agent": np.zeros((2, 2))}).step_type.tolist() == [1, 0]


def test_an_interrupt_at_any_line_leaves_no_wrong_row():
    vector = limited(mw.make_vector(partial(ScriptedParallel, None), 2))
    expected = history(vector, 2)
    rng = np.random.default_rng(0)
    actions = [random_action(vector, timestep, rng) for timestep in expected]
    for line in itertools.count(0, 7):
        assert_same(vector.reset(seed=0), expected[0])
        if not interrupted_at(line, partial(vector.step, actions[0])):
            break
        try:
            timestep = vector.step(actions[0])
        except RuntimeError as error:
            assert "Call reset()" in str(error)
        else:
            assert_same(row_of(vector, timestep.reward, 0), row_of(vector, expected[1].reward, 0))
    assert line > 300


def test_what_cannot_be_skipped_is_refused():
    class Returning(mw.ParallelAdapter):
        def __init__(self):
            super().__init__(*[dict.fromkeys(ZEROS, spaces.Discrete(2))] * 2)

        def reset(self, seed, options):
            return mw.JointStep(ZEROS)

        def step(self, actions):
            return mw.JointStep(ZEROS, terminations={"agent_1": "agent_1" in actions})

    env = mw.FrameSkip(mw.wrap(Returning()), 2)
    env.reset()
    with pytest.raises(mw.BackendError, match=r"'agent_1' left and came back.*keep_all_agents"):
        env.step(ZEROS)
    with pytest.raises(ValueError, match="needs a Box"):
        mw.FrameSkip(mw.wrap(Returning()), 2, max_pool=True)
    with pytest.raises(ValueError, match="takes turns"):
        mw.FrameSkip(mw.wrap(ScriptedAEC()), 2)
    with pytest.raises(ValueError, match="at least 1"):
        mw.FrameSkip(mw.wrap(Clock()), 0)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("num_envs", [None, 3])
def test_a_continuous_action_repeats_unchanged_when_another_agent_leaves(size, num_envs):
    class Duel(mw.ParallelAdapter):
        def __init__(self):
            box = dict.fromkeys(ZEROS, spaces.Box(0, 9, (size,)))
            super().__init__(box, box)

        def reset(self, seed, options):
            self.time, self.death, self.total = 0, 1 + seed % 3, np.zeros(size)
            return mw.JointStep(dict.fromkeys(ZEROS, self.total))

        def step(self, actions):
            self.time += 1
            self.total = self.total + actions["agent_0"]
            flags = {"agent_1": self.time == self.death}
            return mw.JointStep(dict.fromkeys(actions, self.total), {}, flags)

    action = np.array([5, 6, 7], np.float32)[:size]
    if num_envs:
        env = mw.FrameSkip(mw.make_vector(Duel, num_envs), 3)
        env.reset(seed=[0, 1, 2])
        seen = env.step({"agent": np.tile(action, (3, 2, 1))}).observation["agent"].observation
        assert_same(seen[:, 0], np.tile(3 * action, (3, 1)))
    else:
        env = mw.FrameSkip(mw.make(Duel), 3)
        env.reset(seed=0)
        seen = env.step(dict.fromkeys(ZEROS, action)).observation["agent_0"].observation
        assert_same(seen, 3 * action)


def test_continuous_actions_repeat_in_a_vector_whose_rows_end_at_different_times():
    make = partial(Clock, action_space=spaces.Box(-1, 1, (3,)))
    makers = [partial(make, length) for length in (2, 4, 9)]
    env = mw.FrameSkip(mw.make_vector(makers), 3)
    env.reset()
    actions = np.linspace(-1, 1, 18, dtype=np.float32).reshape(3, 2, 3)
    for _ in range(4):
        env.step({"agent": actions})
    for backend, own in zip(env.environment, actions, strict=True):
        assert len(backend.received) >= 4
        for received in backend.received:
            assert_same(received, dict(zip(ZEROS, own, strict=True)))


class Leaving(ScriptedParallel):
    """As in PettingZoo's own games, only the agents of a step have an `info`."""

    def __init__(self, *ends):
        super().__init__(None, lives={f"red_{n}": (0, end, False) for n, end in enumerate(ends)})

    def step(self, actions):
        *results, infos = super().step(actions)
        return *results, {agent: infos[agent] for agent in actions}


def info_times(infos):
    return {agent: info["time"] for agent, info in infos.items()}


def test_an_agent_that_leaves_keeps_its_final_info():
    env = mw.FrameSkip(mw.wrap(Leaving(1, 2, 9)), 3)
    env.reset(seed=0)
    env.step(dict.fromkeys(env.agents, 0))
    env.infos["red_0"].clear()
    assert info_times(env.infos) == {"red_0": 1, "red_1": 2, "red_2": 3}
    snapshot = env.snapshot()
    env.step({"red_2": 0})
    assert info_times(env.infos) == {"red_2": 6}
    env.restore(snapshot)
    assert info_times(env.infos) == {"red_0": 1, "red_1": 2, "red_2": 3}
    env.reset()
    assert set(info_times(env.infos).values()) == {0}


@pytest.mark.parametrize("workers", [0, 2])
def test_final_infos_stay_with_their_rows(workers):
    makers = [partial(Leaving, *ends) for ends in ((1, 1), (9, 2), (1, 2), (4, 9))]
    with mw.FrameSkip(mw.make_vector(makers, num_workers=workers), 3) as env:
        env.reset(seed=0)
        for expected in ([[1, 1], [3, 2], [1, 2], [3, 3]], [[0, 0], [6], [0, 0], [4, 6]]):
            env.step({"red": np.zeros((4, 2), int)})
            times = map(info_times, env.infos)
            assert [[row[agent] for agent in sorted(row)] for row in times] == expected

"""A `Policy` gets the right context and memory, wherever it plays."""

import copy
import threading

import numpy as np
import pytest

import marl_wrappers as mw
from tests.rollouts.counting import Counting, assert_counts_each_life
from tests.rollouts.games import (
    SPREAD,
    TIC_TAC_TOE,
    Clock,
    Phoenix,
    Simulator,
    clock_faces,
    first_legal,
    play_clock,
)
from tests.support.scripted import FORMS

GAMES = [
    *((game, {}) for game in (*FORMS.values(), Phoenix, "openspiel:dots_and_boxes")),
    (FORMS["parallel"], {"keep_all_agents": True}),
    (SPREAD, {"max_cycles": 3, "with_state": True}),
    (SPREAD, {"max_cycles": 3, "with_state": True, "env_type": "sequential"}),
]


def joined(worker, count):
    return mw.SampleBatch.concatenate(worker.sample() for _ in range(count))


@pytest.mark.parametrize(("game", "options"), GAMES)
def test_memory_lasts_one_life_across_fragments(game, options):
    policies = {"even": Counting(), "odd": Counting()}
    with mw.RolloutWorker(
        game, policies, lambda a: "odd" if a[-1] == "1" else "even", 7, num_envs=3, **options
    ) as worker:
        batch = joined(worker, 12)
    assert_counts_each_life(batch)
    for rows in batch.values():
        for name in ("agent_index", "episode_id", "t", *(["state"] if "state" in rows else [])):
            np.testing.assert_array_equal(rows["context"][name], rows[name])
        starts = rows["episode_id"] < 3
        assert (rows["context"]["env_index"][starts] == rows["episode_id"][starts]).all()


class Noting(Counting):
    def __init__(self):
        self.notes = []

    def act(self, seen, context):
        fields = [*context[:5], context.memory["count"]]
        self.notes += np.column_stack(
            fields + [context.state] * (context.state is not None)
        ).tolist()
        return super().act(seen, context)


@pytest.mark.parametrize(("game", "options"), GAMES)
@pytest.mark.parametrize("driver", ["loop", "by hand", "evaluate", "copy elsewhere"])
@pytest.mark.sweep_except(lambda game, driver: driver == "loop" or game == GAMES[0][0])
def test_an_executor_gives_the_context_that_a_worker_gives(game, options, driver):
    with mw.RolloutWorker(game, expected := Noting(), None, 60, **options) as worker:
        worker.env.seed([4])
        while len({note[2] for note in expected.notes}) < 4:
            worker.sample()
    env = mw.make(game, **options)
    env.seed(4)
    executor = mw.PolicyExecutor(env, policy := Noting())
    if driver == "copy elsewhere":
        executor, policy = copy.deepcopy(
            (mw.PolicyExecutor(mw.make(game, **options), policy), policy)
        )
    if driver == "evaluate":
        mw.evaluate(env, policy, episodes=3)
    elif driver == "by hand":
        for _ in range(3):
            play_by_hand(env, executor)
    else:
        mw.make_loop(env, executor).run(num_episodes=3)
    assert sorted(policy.notes) == sorted(note for note in expected.notes if note[2] < 3)


def play_by_hand(env, executor):
    timestep = env.reset()
    while not timestep.last():
        seen = timestep.observation
        if env.env_type == "parallel":
            action = {agent: executor.select_action(agent, seen[agent]) for agent in env.agents}
        else:
            action = None if seen.terminal else executor.select_action(env.current_agent, seen)
        timestep = env.step(action)


def test_an_executor_without_an_episode_says_so():
    executor = mw.PolicyExecutor(mw.make(TIC_TAC_TOE), Counting())
    with pytest.raises(RuntimeError, match="in a loop"):
        executor.select_action("player_0", mw.make(TIC_TAC_TOE).reset().observation)


def test_a_simulator_has_memory_for_each_open_episode():
    def script(env):
        threads = [threading.Thread(target=one, args=(env, n), daemon=True) for n in (2, 3, 5)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def one(env, length):
        with pytest.raises(RuntimeError, match="closed"):
            play_clock(env, length)

    with mw.RolloutWorker(lambda: Simulator(script), Counting(), None, 7) as worker:
        batch = joined(worker, 20)
    assert_counts_each_life(batch)
    assert set(batch["default"]["context"]["env_index"]) <= {0, 1, 2}


def test_a_logged_action_leaves_memory_as_it_is():
    def script(env):
        for _ in range(2):
            episode = env.start_episode()
            for time in range(4):
                if time % 2:
                    env.get_action(episode, clock_faces(env, time))
                else:
                    env.log_action(episode, clock_faces(env, time), {"a": 1})
            env.end_episode(episode, {})

    with mw.RolloutWorker(lambda: Simulator(script, "a"), Counting(), None, 8) as worker:
        assert worker.sample()["default"]["memory"]["count"].tolist() == [0, 5, 0, 6] * 2


def test_memory_starts_anew_after_a_reset_and_survives_a_replacement():
    with mw.RolloutWorker(Clock, Counting(), None, 2, agents=1) as worker:
        batches = [worker.sample()]
        worker.set_policies(Counting())
        batches.append(worker.sample())
        worker.env.reset()
        batches.append(worker.sample())
    counts = mw.SampleBatch.concatenate(batches)["default"]["memory"]["count"]
    assert counts.tolist() == [5, 6, 7, 8, 5, 6]


def test_a_policy_with_memory_takes_over_in_the_middle_of_a_life():
    with mw.RolloutWorker(Clock, None, None, 2, agents=1) as worker:
        worker.sample()
        worker.set_policies(Counting())
        assert worker.sample()["default"]["memory"]["count"].tolist() == [5, 6]
        with pytest.raises(ValueError, match=r"keeps its memory of .*int64.* has 'float32\[3\]'"):
            worker.set_policies(Answering(None))
        assert worker.sample()["default"]["memory"]["count"].tolist() == [7, 8]


@pytest.mark.filterwarnings("ignore:.*[Ww]orker")
def test_memory_starts_anew_when_a_process_is_replaced(tmp_path):
    def fail_once():
        if next(calls) == 3 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise OSError("lost")

    calls = iter(range(10**6))  # Python 3.14 cannot pickle an itertools.count
    options = {"num_workers": 1, "restart": True, "agents": 1, "length": 5, "on_step": fail_once}
    with mw.RolloutWorker(Clock, Counting(), None, 9, **options) as worker:
        batch = worker.sample()
    assert batch["default"]["memory"]["count"].tolist() == [5, 6, 7, 8, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("game", [Clock, lambda: Simulator(play_clock, ["agent_0", "agent_1"])])
def test_no_memory_moves_on_when_a_later_policy_fails(game):
    calls = iter(range(10**6))  # Python 3.14 cannot pickle an itertools.count

    def fragile(seen):
        return first_legal(seen) + 9 * (next(calls) == 2)

    policies = {"first": Counting(), "second": fragile}
    with mw.RolloutWorker(game, policies, lambda a: "second" if "1" in a else "first", 5) as worker:
        with pytest.raises(mw.IllegalActionError, match=r"Policy 'second'.*'agent_1' in row 0"):
            worker.sample()
        rows = worker.sample()["first"]
    assert (rows["memory"]["count"] == rows["t"] + 5).all()


class Answering(mw.Policy):
    def __init__(self, answer, memory=(0, 0, 0), dtype=np.float32):
        self.answer, self.memory = answer, memory and np.array(memory, dtype)

    def initial_memory(self):
        return self.memory

    def act(self, seen, context):
        return self.answer


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Answering([0]), "gave none"),
        (Answering(mw.Decision([0], np.zeros(3))), r"the shape \(3,\) for the shape \(1, 3\)"),
        (Answering(mw.Decision([0], [[0.5]]), [0], int), "int64 cannot hold 0.5"),
        (Answering(mw.Decision([0], [[1]]), None), "initial_memory"),
        (lambda seen: mw.Decision([0], [[1]]), "initial_memory"),
        (Answering(mw.Decision([0], [[1, 2, 3]], {"memory": [1]})), "another name"),
    ],
)
def test_a_bad_memory_is_clear(policy, message):
    with mw.RolloutWorker(Clock, policy, agents=1) as w, pytest.raises(ValueError, match=message):
        w.sample()


def test_without_memory_its_name_is_free():
    for policy in (
        Answering(([0], {"memory": [7]}), None),
        lambda _: mw.Decision([0], None, {"memory": [7]}),
    ):
        with mw.RolloutWorker(Clock, policy, None, 2, agents=1) as worker:
            assert worker.sample()["default"]["memory"].tolist() == [7, 7]
    with pytest.raises(TypeError, match="an instance of Policy"):
        mw.RolloutWorker(Clock, Counting)


class Searching(Counting):
    """Tries a move in the environment that is played, and takes it back."""

    def __init__(self, env):
        self.env, self.calls = env, []

    def act(self, seen, context):
        self.calls.append((context.episode_id.tolist(), context.memory["count"].tolist()))
        snapshot = self.env.snapshot()
        self.env.step(dict.fromkeys(self.env.agents, 0))
        self.env.restore(snapshot)
        return super().act(seen, context)


@pytest.mark.parametrize("in_loop", [True, False])
@pytest.mark.parametrize("one_by_one", [True, False])
@pytest.mark.parametrize("length", [1, 3])
def test_memory_goes_on_when_a_policy_restores_a_snapshot(in_loop, one_by_one, length):
    env = mw.make(SPREAD, N=2, max_cycles=length)
    policies = {agent: Searching(env) for agent in env.possible_agents}
    executor = mw.PolicyExecutor(env, policies)
    if one_by_one:
        inner, executor = executor, mw.Executor()
        executor.select_action = inner.select_action
    for _ in range(2):
        if in_loop:
            mw.make_loop(env, executor).run_episode()
            continue
        timestep = env.reset()
        while not timestep.last():
            timestep = env.step(executor.select_actions(timestep.observation))
    expected = [([episode], [5 + t]) for episode in range(2) for t in range(length)]
    assert [policy.calls for policy in policies.values()] == [expected, expected]


class Keeping(mw.Policy):
    """Plays the first legal action, and never changes its memory."""

    def __init__(self, memory):
        self.memory = memory

    def initial_memory(self):
        return self.memory

    def act(self, seen, context):
        return mw.Decision(first_legal(seen), context.memory)


@pytest.mark.parametrize("game", [Clock, "openspiel:go", lambda: Simulator(play_clock)])
@pytest.mark.parametrize("memory", [np.full(2, 7.0), np.full(3, 7), np.float32(7)])
def test_after_a_policy_without_memory_the_next_starts_from_its_own(game, memory):
    with mw.RolloutWorker(game, Keeping(np.ones(2)), None, 2) as worker:
        worker.sample()
        worker.set_policies(None)
        worker.sample()
        worker.set_policies(Keeping(memory))
        worker.sample()  # which may hold rows of random play
        rows = worker.sample()["default"]
    assert (rows["episode_id"] == 0).all()
    np.testing.assert_array_equal(rows["memory"], [memory] * len(rows["t"]))


def test_only_the_agents_of_the_replaced_policy_forget():
    policies = {"agent_0": Counting(), "agent_1": Counting()}
    with mw.RolloutWorker(Clock, policies, None, 2, num_envs=2, agents=2) as worker:
        worker.sample()
        worker.set_policies({"agent_1": None})
        worker.set_policies({"agent_1": Counting()})
        batch = worker.sample()
    assert [batch[name]["memory"]["count"].tolist() for name in policies] == [[6, 6], [5, 5]]

import gc
import itertools
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyspiel
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.rollouts.games import (
    BOX,
    FIVE,
    Clock,
    Simulator,
    always,
    clock_faces,
    first_legal,
    play_clock,
)

SEEN = {"a": [0, 0]}


def worker_for(script, policies=None, length=40, **options):
    return mw.RolloutWorker(Simulator, policies, None, length, script=script, **options)


def valued(seen):
    return seen.observation.sum(1) % 5, {"value": seen.observation[:, 0]}


@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
@pytest.mark.parametrize("unit", ["env_steps", "agent_steps"])
def test_a_simulator_gives_the_batches_of_the_same_stepped_game(mode, unit):
    options = {"batch_mode": mode, "count_steps_by": unit}
    with (
        worker_for(play_clock, valued, 7, **options) as outside,
        mw.RolloutWorker(Clock, valued, None, 7, **options) as stepped,
    ):
        for _ in range(8):
            assert outside.sample() == stepped.sample()


def test_known_counts():
    with worker_for(play_clock) as worker:
        assert worker.sample().agent_steps == 160
    with worker_for(lambda env: play_clock(env, 1), count_steps_by="agent_steps") as worker:
        assert np.bincount(worker.sample()["default"]["agent_index"]).tolist() == [10] * 4
    policies = {"a": always(0), "b": always(1)}
    with worker_for(play_clock, policies, 50, agents="ab") as worker:
        batch = worker.sample()
    assert (batch.env_steps, batch["b"]["action"].tolist()) == (50, [1] * 50)


def test_turns_and_masks_of_a_real_game():
    class TicTacToe(mw.ExternalMultiAgentEnv):
        def __init__(self):
            parts = {"observation": spaces.Box(0, 1, (27,)), "action_mask": spaces.MultiBinary(9)}
            super().__init__(spaces.Dict(parts), spaces.Discrete(9), [0, 1])

        def run(self):
            while True:
                state = pyspiel.load_game("tic_tac_toe").new_initial_state()
                episode = self.start_episode()
                while not state.is_terminal():
                    player = state.current_player()
                    state.apply_action(self.get_action(episode, self.seen(state, [player]))[player])
                self.log_returns(episode, dict(enumerate(state.returns())))
                self.end_episode(episode, self.seen(state, [0, 1]))

        def seen(self, state, players):
            return {
                p: {
                    "observation": state.observation_tensor(p),
                    "action_mask": state.legal_actions_mask(p) or None,
                }
                for p in players
            }

    with mw.RolloutWorker(TicTacToe, first_legal, rollout_fragment_length=2) as worker:
        batches = [worker.sample() for _ in range(7)]
    assert {(batch.env_steps, batch.agent_steps) for batch in batches} == {(2, 2)}
    lives = mw.SampleBatch.concatenate(batches).trajectories()
    assert [life["action"].tolist() for life in lives] == [[0, 2, 4, 6], [1, 3, 5]] * 2
    assert [life["reward"].tolist() for life in lives] == [[0, 0, 0, 1], [0, 0, -1]] * 2


def test_rewards_accumulate_and_calls_may_name_only_some_agents():
    def script(env):
        episode, reused = env.start_episode(), np.zeros(2)
        env.log_returns(episode, {"a": 100, "c": 5})
        env.get_action(episode, {"a": reused, "b": reused})
        reused += 1
        env.log_returns(episode, {"a": 1, "b": 2})
        env.log_returns(episode, {"a": np.float32(10)})
        env.get_action(episode, {"a": reused})
        assert env.get_action(episode, {}) == {}
        env.log_returns(episode, {"b": 20})
        env.end_episode(episode, {"a": [7, 7], "c": [8, 8]}, truncated=True)

    with worker_for(script, length=1) as worker:
        batches = [worker.sample(), worker.sample()]
    batch = mw.SampleBatch.concatenate(batches)
    a, b = batch.trajectories()
    assert batch.env_steps == 2
    assert (a["reward"].tolist(), b["reward"].tolist()) == ([111, 0], [22])
    assert (a["observation"][:, 0].tolist(), a["next_observation"][:, 0].tolist()) == (
        [0, 1],
        [1, 7],
    )
    assert (b["terminal"][0], b["discount"][0], b["next_observation"][0, 0]) == (True, 1, 0)


@pytest.mark.parametrize(
    ("final", "truncated", "next_seen", "discounts"),
    [
        ({"a": [7, 7], "b": [8, 8]}, True, [7, 8], [1, 1]),
        ({"a": [7, 7]}, {"a": True, "b": False}, [7, 2], [1, 0]),
        ({"a": [7, 7]}, {"a": True}, [7, 2], [1, 0]),
        ({}, {"a": False, "b": False}, [1, 2], [0, 0]),
    ],
)
def test_a_truncated_agent_that_just_acted_needs_its_final_observation(
    final, truncated, next_seen, discounts
):
    def script(env):
        episode = env.start_episode()
        env.get_action(episode, {"a": [1, 1], "b": [2, 2]})
        env.log_returns(episode, {"a": 3, "b": 4})
        with pytest.raises(mw.BackendError, match=r"\['b'\].*their observations.*dict by agent"):
            env.end_episode(episode, {"a": [7, 7]}, truncated=True)
        with pytest.raises(ValueError, match="truncated names the agent 'z'"):
            env.end_episode(episode, final, {"z": True})
        env.end_episode(episode, final, truncated)
        untrained = env.start_episode(training_enabled=False)  # nothing bootstraps from this one
        env.get_action(untrained, SEEN)
        env.end_episode(untrained, {}, truncated=True)

    with worker_for(script) as worker:
        rows = worker.sample()["default"]
    assert (rows["reward"].tolist(), rows["discount"].tolist()) == ([3, 4], discounts)
    assert rows["next_observation"][:, 0].tolist() == next_seen
    assert rows["next_legal_actions"].any(1).tolist() == discounts


def test_logged_actions_call_no_policy_and_have_unknown_columns():
    def script(env):
        episode = env.start_episode()
        env.log_action(episode, {"a": [1, 0]}, {"a": 4})
        env.get_action(episode, {"a": [2, 0]})
        env.log_action(episode, {"a": [3, 0]}, {"a": 0})
        env.end_episode(episode, {})

    calls = []
    with worker_for(script, lambda seen: calls.append(1) or valued(seen), 3) as worker:
        rows = worker.sample()["default"]
    assert (len(calls), rows["action"].tolist()) == (1, [4, 2, 0])
    np.testing.assert_equal(rows["value"], [np.nan, 2, np.nan])


@pytest.mark.parametrize("threads", [False, True])
def test_open_episodes_stay_apart_and_untrained_ones_stay_out(threads):
    def play(env, number):
        episode = env.start_episode(f"game {number}", training_enabled=number != 2)
        for time in range(20):
            action = env.get_action(episode, {"a": [time, number]})["a"]
            assert action == (time + number) % 5
            env.log_returns(episode, {"a": number})
            yield
        env.end_episode(episode, {"a": [20, number]})

    def script(env):
        games = [play(env, number) for number in range(4)]
        if threads:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(list, games))
        else:
            list(itertools.zip_longest(*games))

    with worker_for(script, valued, 6) as worker:
        batch = mw.SampleBatch.concatenate(worker.sample() for _ in range(10))
    lives = sorted(batch.trajectories(), key=lambda life: life["reward"][0])
    for number, life in zip((0, 1, 3), lives, strict=True):
        assert life["next_observation"].tolist() == [[time + 1, number] for time in range(20)]
        assert life["action"].tolist() == [(time + number) % 5 for time in range(20)]
        assert life["reward"].tolist() == [number] * 20


@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
def test_a_run_that_returns_gives_up_all_its_rows(mode):
    def script(env):
        episode = env.start_episode()
        env.get_action(episode, clock_faces(env, 0))
        env.log_returns(episode, {"d": 3})

    with worker_for(script, batch_mode=mode) as worker:
        rows = worker.sample()["default"]
        assert (rows["reward"].tolist(), rows["discount"].tolist()) == ([0, 0, 0, 3], [1] * 4)
        for _ in range(2):
            with pytest.raises(mw.WorkerError, match="has returned"):
                worker.sample()


def ended(env):
    env.end_episode(env.start_episode("x"), {})
    return "x"


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        (lambda e: 1 / 0, ZeroDivisionError, r"Raised in Simulator\.run"),
        (lambda e: e.get_action("x", SEEN), ValueError, "'x' is unknown"),
        (lambda e: e.log_returns(ended(e), {}), ValueError, "'x' has ended"),
        (lambda e: e.start_episode(ended(e)), ValueError, "'x' has ended"),
        (lambda e: e.start_episode(e.start_episode(0)), ValueError, "0 is open already"),
        (lambda e: [e.start_episode() for _ in range(101)], RuntimeError, "max_open_episodes"),
        (lambda e: e.get_action(e.start_episode(), {"z": 1}), ValueError, "agent 'z'"),
        (lambda e: e.get_action(e.start_episode(), [0, 0]), TypeError, "dict by agent"),
        (lambda e: e.get_action(e.start_episode(), {"a": [0]}), mw.BackendError, "agent 'a'"),
        (lambda e: e.log_returns(e.start_episode(), {"a": None}), mw.BackendError, "reward"),
        (lambda e: e.log_action(e.start_episode(), SEEN, {}), ValueError, "each observation"),
        (lambda e: e.log_action(e.start_episode(), SEEN, {"a": 5}), mw.IllegalActionError, "range"),
    ],
)
def test_what_run_raises_reaches_every_sample(script, error, message):
    with worker_for(script) as worker:
        for _ in range(2):
            with pytest.raises(error, match=message):
                worker.sample()


def test_a_silent_simulator_is_an_error_that_can_be_waited_out():
    go = threading.Event()
    with worker_for(lambda env: go.wait() and play_clock(env), length=1, timeout=0.5) as worker:
        with pytest.raises(mw.WorkerError, match=r"silent for 0\.5 seconds"):
            worker.sample()
        go.set()
        assert worker.sample()["default"]["t"].tolist() == [0] * 4


def test_a_failing_policy_leaves_the_simulator_waiting():
    with worker_for(play_clock, always(9), 2) as worker:
        with pytest.raises(mw.IllegalActionError, match="agent 'a'"):
            worker.sample()
        worker.set_policies(always(1))
        assert worker.sample()["default"]["t"].tolist() == [0] * 4 + [1] * 4


def test_closing_releases_a_blocked_thread():
    threads = []
    with worker_for(
        lambda e: threads.append(threading.current_thread()) or play_clock(e), length=3
    ) as worker:
        worker.sample()
        assert threads[0].is_alive()
    threads[0].join(60)
    assert not threads[0].is_alive()
    with pytest.raises(RuntimeError, match="closed"):
        worker.env.start_episode()


def test_a_simulator_that_only_logs_cannot_run_ahead():
    logged = itertools.count()

    def script(env):
        while next(logged) >= 0:
            episode = env.start_episode()
            env.log_action(episode, SEEN, {"a": 0})
            env.end_episode(episode, SEEN)

    with worker_for(script, length=50) as worker:
        tracemalloc.start()
        try:
            sizes = []
            for count in (21, 10):  # the first outlasts the ids that are remembered
                for _ in range(count):
                    worker.sample()
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert next(logged) <= 31 * 50 + 2
    assert sizes[1] - sizes[0] < 20_000


def test_misuse_is_clear():
    with pytest.raises(RuntimeError, match="Give its factory to a RolloutWorker"):
        Simulator(play_clock).start_episode()
    with pytest.raises(ValueError, match="each once"):
        Simulator(play_clock, "aa")
    with pytest.raises(ValueError, match="one for each"):
        Simulator(play_clock, "ab", {"a": BOX})
    for options in ({"num_envs": 2}, {"env_preprocess_wrappers": [(mw.ClipReward, None)]}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}.*cannot apply"):
            worker_for(play_clock, **options)


def test_agents_may_have_their_own_spaces():
    def script(env):
        env.get_action(env.start_episode(), {"a": [1, 2], "b": 3})

    with worker_for(script, agents="ab", observation_space={"a": BOX, "b": FIVE}) as worker:
        seen = {name: rows["observation"].tolist() for name, rows in worker.sample().items()}
    assert seen == {"a": [[1, 2]], "b": [3]}


def test_an_end_from_another_thread_waits_for_the_action_under_way():
    def script(env):
        episode = env.start_episode()
        asking = threading.Thread(target=env.get_action, args=(episode, SEEN))
        asking.start()
        while not env._mailbox._open[episode].steps:
            pass
        env.end_episode(episode, {"a": [1, 0]})
        asking.join()

    with worker_for(script, always(3), length=1) as worker:
        rows = worker.sample()["default"]
    assert (rows["action"].tolist(), rows["next_observation"].tolist()) == ([3], [[1, 0]])

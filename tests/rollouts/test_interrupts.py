"""Ctrl-C at each line of `sample` in turn. The first loses nothing, and none gives a wrong row."""

import bisect
import itertools
import os
import signal
import threading
import time

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.interrupts import first_ctrl_c, interrupted_at

AGENTS = ["a", "b"]
SEEN = dict.fromkeys(AGENTS, spaces.Box(0, 1e6, (2,)))
ACTS = dict.fromkeys(AGENTS, spaces.Discrete(7))


def choice(observation):
    return np.sum(observation, -1).astype(int) % 7


def policy(seen):
    return choice(seen.observation), {"seen": seen.observation}


class Counting:
    """Agents see the episode's number and the time, and earn their action."""

    def __init__(self, numbers):
        super().__init__(SEEN, ACTS)
        self.numbers = numbers

    def begin(self):
        self.number, self.time = next(self.numbers), 0

    def observe(self, agent):
        return [self.number, self.time], None


class Together(Counting, mw.ParallelAdapter):
    def reset(self, seed, options):
        self.begin()
        return mw.JointStep(dict.fromkeys(AGENTS, self.observe("a")[0]))

    def step(self, actions):
        self.time += 1
        seen = dict.fromkeys(AGENTS, self.observe("a")[0])
        return mw.JointStep(seen, actions, dict.fromkeys(AGENTS, self.time == 2))


class InTurns(Counting, mw.SequentialAdapter):
    def reset(self, seed, options):
        self.begin()
        return mw.Turn("a")

    def step(self, action):
        mover = AGENTS[self.time % 2]
        self.time += 1
        return mw.Turn(None if self.time == 3 else AGENTS[self.time % 2], {mover: action})


def check_rows(batches):
    """Each row holds together, and none comes twice."""
    found, numbers = [], {}
    for agent, rows in mw.SampleBatch.concatenate(batches).items():
        seen = rows["observation"]
        assert (rows["action"] == choice(seen)).all()
        assert (rows["reward"] == rows["action"]).all()
        assert not len(seen) or (rows["seen"] == seen).all()
        assert (seen[:, 1] == rows["t"]).all()
        assert (rows["next_observation"] == np.stack([seen[:, 0], rows["next_t"]], 1)).all()
        for episode, (number, t) in zip(rows["episode_id"], seen.tolist(), strict=True):
            assert numbers.setdefault(episode, number) == number
            found.append((number, t, agent))
    assert len(set(found)) == len(found)


class Remembering(mw.Policy):
    """Its memory is what it saw last, or -1."""

    def initial_memory(self):
        return np.full(2, -1, np.float32)

    def act(self, seen, context):
        return mw.Decision(choice(seen.observation), seen.observation, {"seen": seen.observation})


class Simulator(mw.ExternalMultiAgentEnv):
    def __init__(self, numbers):
        super().__init__(SEEN, ACTS, AGENTS)
        self.numbers = numbers

    def run(self):
        for number in self.numbers:
            episode = self.start_episode()
            for t in range(2):
                actions = self.get_action(episode, dict.fromkeys(AGENTS, (number, t)))
                self.log_returns(episode, actions)
            self.end_episode(episode, dict.fromkeys(AGENTS, (number, 2)))


def league(game, mode):
    """Agent b's rows are recorded in every other episode."""
    numbers = itertools.count()
    return mw.RolloutWorker(
        lambda: game(numbers),
        {name: Remembering() for name in ("a", "b", "unrecorded")},
        rollout_fragment_length=4,
        batch_mode=mode,
        num_envs=1 if game is Simulator else 2,
        timeout=20,
        matchmaker=lambda episode, *_: {"a": "a", "b": ["b", "unrecorded"][episode % 2]},
        record=AGENTS,
    )


def check_league(batches):
    check_rows(batches)
    whole = mw.SampleBatch.concatenate(batches)
    assert not (whole["b"]["episode_id"] % 2).any()
    paid = {}
    for agent in AGENTS:
        for life in whole.trajectories(agent):
            assert life["memory"].tolist() == [[-1, -1], *life["observation"][:-1].tolist()]
            paid[life["episode_id"][0], agent] = life["reward"].sum()
    finished = {each.episode_id: each for each in whole.finished_episodes}
    assert len(finished) == len(whole.finished_episodes) > 0
    for (episode, agent), total in paid.items():
        if episode in finished:
            assert finished[episode].returns[agent] == total
            assert finished[episode].policies[agent] == agent


modes = pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])


@modes
@pytest.mark.parametrize("game", [Together, InTurns, Simulator])
@pytest.mark.sweep_except(
    lambda game, mode: (
        (game, mode) in {(InTurns, "complete_episodes"), (Simulator, "truncate_episodes")}
    )
)
def test_the_first_ctrl_c_changes_no_batch(game, mode):
    batches = []
    with league(game, mode) as worker:
        for line in itertools.chain(range(30), itertools.count(30, 17)):
            if not interrupted_at(line, lambda: batches.append(worker.sample()), first_ctrl_c):
                break
            batches.append(worker.sample())
    assert line > 500
    with league(game, mode) as undisturbed:
        for batch in batches:
            expected = undisturbed.sample()
            assert (batch, batch.finished_episodes) == (expected, expected.finished_episodes)
    check_league(batches)


def test_ctrl_c_on_the_last_lines_keeps_the_batch():
    def interrupted(line):
        with league(Together, "truncate_episodes") as worker:
            return interrupted_at(line, worker.sample, first_ctrl_c) and worker.sample()

    lines = bisect.bisect(range(10_000), False, key=lambda line: not interrupted(line))
    with league(Together, "truncate_episodes") as undisturbed:
        expected = undisturbed.sample()
    assert lines > 500
    assert all(interrupted(line) == expected for line in range(lines - 20, lines))


@modes
@pytest.mark.parametrize("game", [Together, InTurns])
@pytest.mark.sweep_except(lambda game, mode: (game, mode) == (InTurns, "truncate_episodes"))
def test_a_second_ctrl_c_leaves_no_wrong_row(game, mode):
    batches = []
    with league(game, mode) as worker:
        for line in itertools.count(0, 7):
            interrupted = interrupted_at(line, lambda: batches.append(worker.sample()))
            # Again, early on, where the worker recovers from the first.
            interrupted_at(line % 97, lambda: batches.append(worker.sample()))
            batches.append(worker.sample())
            assert mode == "complete_episodes" or batches[-1].env_steps == 4
            if not interrupted:
                break
    assert line > 500
    check_league(batches)


def test_after_a_second_ctrl_c_a_simulator_goes_on_unchanged_or_is_refused():
    with league(Simulator, "truncate_episodes") as undisturbed:
        expected = undisturbed.sample()
    outcomes = []
    for line in itertools.count(0, 29):
        with league(Simulator, "truncate_episodes") as worker:
            if not interrupted_at(line, worker.sample):
                break
            try:
                outcomes.append(worker.sample() == expected)
            except RuntimeError as error:
                outcomes.append("Make a new worker" in str(error) and "refused")
    assert set(outcomes) == {True, "refused"}


def test_an_exception_from_a_signal_handler_loses_no_call_of_a_simulator():
    """Unlike the interrupts between two lines, it can strike as the wait for a call ends."""

    class Signalling(Simulator):
        def get_action(self, episode_id, observations):
            if observations["a"] == (0, 1):
                signal.raise_signal(signal.SIGUSR1)  # its handler runs when the worker wakes
            return super().get_action(episode_id, observations)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with mw.RolloutWorker(lambda: Signalling(range(2)), policy, None, 4, timeout=5) as worker:
            with pytest.raises(KeyboardInterrupt):
                worker.sample()
            try:
                assert worker.sample().agent_steps == 8
            except RuntimeError as error:
                assert "Make a new worker" in str(error) and "silent" not in str(error)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.fixture
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_a_second_ctrl_c_gets_out_of_a_stuck_policy_and_loses_nothing(default_handler):
    calls = itertools.count()
    outlived = []

    def stuck_once(seen):
        if next(calls) == 1:
            first_ctrl_c()
            first_ctrl_c()  # an echo, as from a launcher
            outlived.append("first")
            time.sleep(0.35)
            first_ctrl_c()
            outlived.append("second")
        return policy(seen)

    def worker_of(player):
        return mw.RolloutWorker(lambda: Together(itertools.count()), player, None, 6)

    with worker_of(stuck_once) as worker, worker_of(policy) as undisturbed:
        with pytest.raises(KeyboardInterrupt):
            worker.sample()
        assert outlived == ["first"]
        assert worker.sample() == undisturbed.sample()


def test_ctrl_c_ends_the_wait_for_a_silent_simulator(default_handler):
    may_begin = threading.Event()

    class Late(Simulator):
        def run(self):
            os.kill(os.getpid(), signal.SIGINT)
            may_begin.wait()
            super().run()

    with mw.RolloutWorker(lambda: Late(range(2)), policy, None, 4, timeout=None) as worker:
        with pytest.raises(KeyboardInterrupt):
            worker.sample()
        may_begin.set()
        assert worker.sample().agent_steps == 8


def test_a_program_keeps_its_own_handler():
    handled = []

    def signalling(seen):
        first_ctrl_c()
        return policy(seen)

    before = signal.signal(signal.SIGINT, lambda *_: handled.append(True))
    try:
        with mw.RolloutWorker(lambda: Together(itertools.count()), signalling, None, 2) as worker:
            assert worker.sample().env_steps == len(handled) == 2
    finally:
        signal.signal(signal.SIGINT, before)

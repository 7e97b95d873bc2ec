"""Ctrl-C at each line of `sample` in turn. No row is wrong, doubled or lost once it is complete."""

import itertools
import warnings

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.interrupts import interrupted_at

AGENTS = ["a", "b"]
SEEN = dict.fromkeys(AGENTS, spaces.Box(0, 1e6, (2,)))
ACTS = dict.fromkeys(AGENTS, spaces.Discrete(7))


def choice(observation):
    return np.sum(observation, -1).astype(int) % 7


def policy(seen):
    return choice(seen.observation), {"seen": seen.observation}


class Counting:
    """Agents see the episode's number and the time, and earn their action. It notes each one."""

    numbers = itertools.count()

    def __init__(self, played):
        super().__init__(SEEN, ACTS)
        self.played = played

    def begin(self):
        self.number, self.time = next(self.numbers), 0

    def act(self, actions):
        self.played += [(self.number, self.time, agent) for agent in actions]
        self.time += 1

    def observe(self, agent):
        return [self.number, self.time], None


class Together(Counting, mw.ParallelAdapter):
    def reset(self, seed, options):
        self.begin()
        return mw.JointStep(dict.fromkeys(AGENTS, self.observe("a")[0]))

    def step(self, actions):
        self.act(actions)
        seen = dict.fromkeys(AGENTS, self.observe("a")[0])
        return mw.JointStep(seen, actions, dict.fromkeys(AGENTS, self.time == 2))


class InTurns(Counting, mw.SequentialAdapter):
    def reset(self, seed, options):
        self.begin()
        return mw.Turn("a")

    def step(self, action):
        mover = AGENTS[self.time % 2]
        self.act([mover])
        return mw.Turn(None if self.time == 3 else AGENTS[self.time % 2], {mover: action})


def checked_rows(batches):
    """Each row as the game notes it, once it is known to hold together."""
    found, numbers = [], {}
    for agent, rows in mw.SampleBatch.concatenate(batches).items():
        seen = rows["observation"]
        assert (rows["action"] == choice(seen)).all()
        assert (rows["reward"] == rows["action"]).all()
        assert not len(seen) or (rows["seen"] == seen).all()
        assert (seen[:, 1] == rows["t"]).all()
        assert (rows["next_observation"] == np.stack([seen[:, 0], rows["next_t"]], 1)).all()
        for episode, (number, time) in zip(rows["episode_id"], seen.tolist(), strict=True):
            assert numbers.setdefault(episode, number) == number
            found.append((number, time, agent))
    assert len(set(found)) == len(found)
    return set(found)


@pytest.mark.filterwarnings("ignore:The last sample")
@pytest.mark.parametrize("game", [Together, InTurns])
@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
def test_a_worker_keeps_its_complete_rows_and_starts_new_episodes(game, mode):
    played, batches, warned = [], [], 0
    worker = mw.RolloutWorker(
        lambda: game(played), dict.fromkeys(AGENTS, policy), None, 4, mode, num_envs=2
    )
    excused = set()
    # Batches differ in their lines, so each line is tried until several in a row have fewer.
    misses = 0
    for line in itertools.count(0, 3):
        done = len(played)
        interrupted = interrupted_at(line, lambda: batches.append(worker.sample()))
        misses = 0 if interrupted else misses + 1
        if misses == 5:
            break
        recent, resumed_at = played[max(done - 8, 0) :], len(played)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            batches.append(worker.sample())
            if len(played) == resumed_at:  # held rows filled it, and only a step brings the warning
                batches.append(worker.sample())
        assert mode == "complete_episodes" or batches[-1].env_steps == 4
        if caught:
            assert ["interrupted" in str(each.message) for each in caught] == [True]
            warned += 1
            # Only an agent's latest action in the two open episodes can lack its outcome.
            latest = {(number, agent): (number, time, agent) for number, time, agent in recent}
            open_episodes = sorted({number for number, _ in latest})[-2:]
            excused.update(row for row in latest.values() if row[0] in open_episodes)
            if game is InTurns:  # and the one before it, if its outcome was the dropped step
                excused.update(row for row in recent[-4:])
    due = set(played)
    batches += [worker.sample() for _ in range(5)]
    rows = checked_rows(batches)
    assert rows <= set(played)
    assert due - excused <= rows
    assert warned > 50


class Remembering(mw.Policy):
    """Its memory is what it saw last, or -1."""

    def initial_memory(self):
        return np.full(2, -1, np.float32)

    def act(self, seen, context):
        return mw.Decision(choice(seen.observation), seen.observation, {"seen": seen.observation})


def league(game, mode, **options):
    """Agent b's rows are recorded in every other episode."""
    return mw.RolloutWorker(
        game,
        {name: Remembering() for name in ("a", "b", "unrecorded")},
        rollout_fragment_length=4,
        batch_mode=mode,
        matchmaker=lambda episode, *_: {"a": "a", "b": ["b", "unrecorded"][episode % 2]},
        record=AGENTS,
        **options,
    )


def check_league(batches):
    checked_rows(batches)
    whole = mw.SampleBatch.concatenate(batches)
    assert not (whole["b"]["episode_id"] % 2).any()
    paid = {}
    for agent in AGENTS:
        for life in whole.trajectories(agent):
            assert life["memory"].tolist() == [[-1, -1], *life["observation"][:-1].tolist()]
            paid[life["episode_id"][0], agent] = life["reward"].sum()
    finished = {each.episode_id: each for each in whole.finished_episodes}
    assert len(finished) == len(whole.finished_episodes)
    assert set(sorted({episode for episode, _ in paid})[:-4]) <= finished.keys()
    for (episode, agent), total in paid.items():
        if episode in finished:
            assert finished[episode].returns[agent] == total
            assert finished[episode].policies[agent] == agent


@pytest.mark.filterwarnings("ignore:The last sample")
@pytest.mark.parametrize("game", [Together, InTurns, None])
@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
def test_memory_line_ups_and_summaries_stay_right(game, mode):
    batches = []
    with league(lambda: game([]), mode, num_envs=2) if game else league(Simulator, mode) as worker:
        for line in itertools.count(0, 23 if game else 47):
            interrupted = interrupted_at(line, lambda: batches.append(worker.sample()))
            # Again, early on, where the worker recovers from the first.
            interrupted_at(line % 397, lambda: batches.append(worker.sample()))
            batches.append(worker.sample())
            if not interrupted:
                break
    assert line > 1000
    check_league(batches)


class Simulator(mw.ExternalMultiAgentEnv):
    def __init__(self):
        super().__init__(SEEN, ACTS, AGENTS)

    def run(self):
        for number in itertools.count():
            episode = self.start_episode()
            for time in range(2):
                actions = self.get_action(episode, dict.fromkeys(AGENTS, (number, time)))
                self.log_returns(episode, actions)
            self.end_episode(episode, dict.fromkeys(AGENTS, (number, 2)))


@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
def test_a_simulator_loses_nothing(mode):
    batches = []
    with mw.RolloutWorker(
        Simulator, dict.fromkeys(AGENTS, policy), None, 2, mode, timeout=20
    ) as worker:
        for line in itertools.count(0, 5):
            interrupted = interrupted_at(line, lambda: batches.append(worker.sample()))
            batches.append(worker.sample())
            if not interrupted:
                break
    assert line > 300
    assert checked_rows(batches) == set(itertools.product(range(len(batches)), range(2), AGENTS))

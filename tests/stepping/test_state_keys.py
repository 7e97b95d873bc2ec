"""`state_keys`, on a small environment in Melting Pot's form."""

import tracemalloc
import zipfile
from functools import partial

import dm_env
import numpy as np
import pytest
from dm_env import specs
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.testing import check_environment

KEYS = ["WORLD.RGB", "WORLD.LOG"]
SIDE = 128
WORLD_BYTES = SIDE * SIDE * 3


def world(time):
    return np.random.default_rng(time).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)


class Substrate(dm_env.Environment):
    """Lists by player. Each player observes its own view, and its own copy of the whole world."""

    def __init__(self, players=3):
        self.players = players

    def observation_spec(self):
        entries = {
            "RGB": specs.Array((2, 2, 3), np.uint8),
            "WORLD.RGB": specs.Array((SIDE, SIDE, 3), np.uint8),
            "WORLD.LOG": specs.StringArray(()),
            "WORLD.WIND": specs.Array((), np.float64),
        }
        return [entries] * self.players

    def action_spec(self):
        return [specs.DiscreteArray(2)] * self.players

    def reward_spec(self):
        return [specs.Array((), np.float64)] * self.players

    def reset(self):
        self.time = 0
        return dm_env.restart(self.views())

    def step(self, actions):
        self.time += 1
        make = dm_env.termination if self.time == 8 else dm_env.transition
        return make([np.float64(action) for action in actions], self.views())

    def views(self):
        whole = world(self.time)
        return [
            {
                "RGB": whole[player : player + 2, :2],
                "WORLD.RGB": whole.copy(),
                "WORLD.LOG": f"time {self.time}\0",
                "WORLD.WIND": np.float64("nan"),
            }
            for player in range(self.players)
        ]


def test_the_entries_move_from_the_observations_to_the_state():
    env = mw.make(Substrate, state_keys=["WORLD.WIND", *KEYS])
    assert list(env.observation_spaces["agent_0"]) == ["RGB"]
    assert env.extra_spec()["state"]["WORLD.RGB"].shape == (SIDE, SIDE, 3)
    timestep = env.reset()
    for time in range(9):
        state = env.extras["state"]
        assert np.array_equal(state["WORLD.RGB"], world(time))
        assert state["WORLD.LOG"] == f"time {time}\0" and np.isnan(state["WORLD.WIND"])
        for player, seen in enumerate(timestep.observation.values()):
            assert list(seen.observation) == ["RGB"]
            assert np.array_equal(seen.observation["RGB"], world(time)[player : player + 2, :2])
        timestep = env.step(dict.fromkeys(env.possible_agents, 0))


@pytest.mark.parametrize(("form", "workers"), [("parallel", 1), ("sequential", 0)])
def test_a_batch_has_the_state_of_each_row(form, workers):
    options = {"num_envs": 2, "num_workers": workers, "state_keys": KEYS, "env_type": form}
    with mw.RolloutWorker(Substrate, rollout_fragment_length=60, **options) as worker:
        rows = worker.sample()["default"]
    assert list(rows["observation"]) == ["RGB", "WORLD.WIND"]
    moves_in_a_step = 3 if form == "sequential" else 1
    for state, t in (("state", "t"), ("next_state", "next_t")):
        times = rows[t] // moves_in_a_step
        assert rows[state]["WORLD.LOG"].tolist() == [f"time {time}\0" for time in times]
        assert np.array_equal(rows[state]["WORLD.RGB"], [world(time) for time in times])


def test_a_policy_in_a_single_environment_gets_the_state():
    logs = []

    class Reader(mw.Policy):
        def act(self, seen, context):
            logs.append(context.state["WORLD.LOG"].tolist())
            return np.zeros(len(seen.terminal), int)

    mw.evaluate(mw.make(Substrate, state_keys=KEYS), Reader(), episodes=1)
    assert logs == [[f"time {time}\0"] * 3 for time in range(8)]


def unpacked_size(path):
    with zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist())


def test_a_text_entry_is_saved_once_too(tmp_path):
    stories = np.array([letter * 10_000 for letter in "ab\0" for _ in range(50)], object)
    batch = mw.SampleBatch({"default": {"state": {"story": stories}}}, env_steps=3)
    batch.save(tmp_path / "batch.npz")
    assert unpacked_size(tmp_path / "batch.npz") < 100_000
    assert mw.SampleBatch.load(tmp_path / "batch.npz") == batch


def test_an_entry_is_held_and_saved_once_for_each_step(tmp_path):
    players = 16
    held = []

    def policy(seen):
        held.append(tracemalloc.get_traced_memory()[0])
        return np.zeros(len(seen.terminal), int)

    options = {"players": players, "state_keys": KEYS, "rollout_fragment_length": 8}
    with mw.RolloutWorker(Substrate, policy, **options) as worker:
        tracemalloc.start()
        batch = worker.sample()
        tracemalloc.stop()
    assert (held[-1] - held[0]) / (len(held) - 1) < 1.5 * WORLD_BYTES
    batch.save(tmp_path / "batch.npz")
    assert unpacked_size(tmp_path / "batch.npz") < 12 * WORLD_BYTES  # 9 worlds and 2 bounds
    loaded = mw.SampleBatch.load(tmp_path / "batch.npz")
    assert len(loaded["default"]["t"]) == 8 * players
    assert np.array_equal(loaded["default"]["state"]["WORLD.RGB"][-1], world(7))
    assert loaded.episodes()["state"]["WORLD.RGB"].shape == (1, 8, SIDE, SIDE, 3)


def test_a_waiting_agent_of_an_export_does_not_see_the_entries():
    env = mw.to_pettingzoo(Substrate, state_keys=KEYS, env_type="sequential")
    env.reset()
    assert list(env.observe("agent_2")) == ["RGB", "WORLD.WIND"]
    assert np.array_equal(env.state()["WORLD.RGB"], world(0))


class Leaving(mw.ParallelAdapter):
    """The first agent leaves after one step, and the last step observes nobody."""

    def __init__(self, widths=(1, 1)):
        seen = [spaces.Dict(own=spaces.Discrete(2), time=spaces.Box(0, 9, (n,))) for n in widths]
        super().__init__(dict(zip("ab", seen, strict=True)), dict.fromkeys("ab", seen[0]["own"]))

    def reset(self, seed, options):
        self.time = 1
        return mw.JointStep({agent: {"own": 0, "time": [1]} for agent in "ab"})

    def step(self, actions):
        self.time += 1
        seen = {"b": {"own": 0, "time": [self.time]}} if self.time < 4 else {}
        return mw.JointStep(seen, terminations={"a": self.time == 2, "b": self.time == 4})


@pytest.mark.parametrize("keep_all_agents", [False, True])
def test_the_state_comes_from_whoever_is_observed(keep_all_agents):
    env = mw.make(Leaving, state_keys=["time"], keep_all_agents=keep_all_agents)
    times = []
    for _ in range(4):
        env.step({"a": 0, "b": 0})
        times.append(env.extras["state"]["time"].item())
    assert times == [1, 2, 3, 0]


class Batched(mw.BatchedParallelAdapter):
    allocate = reset = step = report = None

    def __init__(self):
        super().__init__(Leaving().observation_spaces, Leaving().action_spaces)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (Substrate, {"state_keys": "WORLD.RGB"}, "must be a list of keys"),
        (Substrate, {"state_keys": ["WORLD.RBG"]}, "Did you mean 'WORLD.RGB'"),
        (Substrate, {"state_keys": ["RGB"]}, "'agent_0' and 'agent_1' observe different values"),
        (Substrate, {"state_keys": KEYS, "with_state": "observations"}, "Leave one of them out"),
        (Leaving, {"state_keys": ["own", "time"]}, "nothing to observe"),
        (partial(Leaving, (1, 2)), {"state_keys": ["time"]}, "entries that all agents share"),
        ("gymnasium:CartPole-v1", {"state_keys": KEYS}, "out of a dict"),
        (Batched, {"state_keys": ["time"]}, "batched simulator"),
        (lambda: mw.make(Substrate), {"state_keys": KEYS}, r"already. Give \['state_keys'\]"),
    ],
)
def test_refusals(target, options, message):
    with pytest.raises(ValueError, match=message):
        mw.make(target, **options).reset()


@pytest.mark.filterwarnings("ignore:This environment takes a seed neither")
def test_the_conformance_checks():
    report = check_environment(Substrate, max_steps=10, state_keys=["WORLD.WIND", *KEYS])
    assert [result.check for result in report.failures] == ["observation_finite"]  # the wind

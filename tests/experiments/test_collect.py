"""`collect` fills datasets, with random play or from a run."""

import signal

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.arrays.nests import take
from marl_wrappers.experiments import collect, collecting, load_run
from tests.experiments.reading import GUESS, PERFECT, contents
from tests.rollouts.games import TIC_TAC_TOE

GAMES = "tests.experiments.games"
SCALED = [("StandardizeObservation", None)]


def whole(data):
    return mw.SampleBatch.concatenate(data.batches())


def test_a_folder_gets_the_rows_of_a_file_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "_PART_BYTES", 20_000)
    options = {"steps": 301, "num_envs": 3, "seed": 0}
    progress, stored = [], []
    data = collect(
        TIC_TAC_TOE, tmp_path / "a", on_progress=progress.append, on_stored=stored.append, **options
    )
    batch = collect(TIC_TAC_TOE, tmp_path / "a.NPZ", **options)
    assert list(data.batches()) == stored
    assert len(stored) > 1
    assert whole(data) == batch == mw.SampleBatch.load(tmp_path / "a.NPZ")
    assert sorted(whole(data).finished_episodes) == batch.finished_episodes
    assert progress[0] < progress[-1] == 301
    collect(TIC_TAC_TOE, tmp_path / "a", **options | {"seed": 1})
    ids = [each.episode_id for each in whole(data).finished_episodes]
    assert len(set(ids)) == len(ids) > len(batch.finished_episodes)


def test_ctrl_c_keeps_what_was_played(tmp_path):
    def interrupt(steps):
        if steps >= 15:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        collect(GUESS, tmp_path, steps=10**12, on_progress=interrupt)
    assert whole(mw.Dataset(tmp_path)).env_steps == 15


def test_another_game_is_refused_at_once(tmp_path):
    collect("openspiel:matrix_pd", tmp_path, steps=2)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="another game"):
        collect("openspiel:matrix_sh", tmp_path, steps=10**12, on_progress=pytest.fail)
    assert contents(tmp_path) == before


def test_the_name_decides_between_a_file_and_a_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "folder.npz").mkdir()
    for name, message in {"file": "Add .npz", "folder.npz": "is a folder"}.items():
        with pytest.raises(ValueError, match=message):
            collect(GUESS, tmp_path / name, steps=1)


def test_an_executor_plays_greedily_under_its_frozen_wrappers(run, tmp_path):
    wrappers = [("FrameStack", {"n": 1}), ("StandardizeReward", None)]
    folder = run(executor="q-learning", episodes=60, wrappers=wrappers, env_args={"prize": 5})
    before = contents(folder)
    batch = whole(collect(GUESS, tmp_path / "data", steps=30, from_run=folder, seed=0))
    rows = batch["default"]
    assert rows["observation"].shape == (60, 1, 1)
    assert rows["action"].tolist() == rows["observation"].ravel().tolist()
    assert set(rows["action"]) == {0, 1}
    assert len(set(rows["reward"])) == 1  # live statistics would move
    env, _ = load_run(folder, trust=True)
    env.freeze()
    seen = env.reset().observation
    paid = env.step({agent: int(own.observation.item()) for agent, own in seen.items()}).reward
    assert rows["reward"][0] == paid["walker_0"] != 5
    assert [each.returns["walker_1"] for each in batch.finished_episodes] == [15] * 10
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("env", "env_args"),
    [
        ("openspiel:kuhn_poker", {}),
        ("pettingzoo:mpe/simple_tag-v4", {"max_cycles": 3, "with_state": True}),
        ("pettingzoo:mpe/simple_speaker_listener-v4", {"max_cycles": 2, "env_type": "sequential"}),
        ("tests.rollouts.games:Nested", {}),
        ("tests.rollouts.games:Phoenix", {}),
    ],
)
def test_an_executors_rows_are_what_a_loop_shows_it(env, env_args, run, tmp_path):
    wrappers = [("PadObservations", None), ("PadActions", None)] * ("speaker" in env)
    folder = run(env=env, env_args=env_args, wrappers=wrappers, episodes=1)
    batch = collect(env, tmp_path / "a.npz", steps=12, from_run=folder, seed=3)
    made, _ = load_run(folder, trust=True)
    scripts = {agent: [] for agent in made.possible_agents}
    for rows in batch.values():
        for row in np.lexsort([rows["t"], rows["episode_id"]]):
            own = take(rows, row)
            scripts[made.possible_agents[own["agent_index"]]].append(own)
    compared = []

    class Replay(mw.Executor):
        def select_action(self, agent, observation):
            np.testing.assert_equal(observation.observation, scripts[agent][0]["observation"])
            return scripts[agent][0]["action"]

        def observe(self, actions, timestep, extras):
            for agent in actions:
                row = scripts[agent].pop(0)
                seen = timestep.observation[agent].observation
                outcome = seen, timestep.reward[agent], timestep.discount[agent]
                expected = row["next_observation"], row["reward"], row["discount"]
                np.testing.assert_equal(outcome, expected)
                compared.append(row)

    made.seed(3)
    mw.make_loop(made, Replay()).run(num_episodes=len(batch.finished_episodes))
    assert len(compared) > batch.agent_steps / 2


class Searching(mw.Executor):
    """Tries each action in the environment itself."""

    def __init__(self, env):
        self.env = env

    def select_action(self, agent, observation):
        saved, rewards = self.env.snapshot(), []
        for action in (0, 1):
            rewards.append(self.env.step(dict.fromkeys(self.env.agents, action)).reward[agent])
            self.env.restore(saved)
        return int(np.argmax(rewards))


@pytest.mark.parametrize("executor", [PERFECT, f"{__name__}:Searching"])
def test_a_users_executor_needs_trust_and_may_use_its_environment(executor, run, tmp_path):
    folder = run(executor=executor, episodes=1)
    with pytest.raises(ValueError, match=f"executor '{executor}'.*--trust"):
        collect(GUESS, tmp_path / "data", steps=9, from_run=folder)
    assert not (tmp_path / "data").exists()
    rows = whole(collect(GUESS, tmp_path / "data", steps=9, from_run=folder, trust=True))["default"]
    assert rows["reward"].tolist() == [1] * 18
    assert rows["t"].tolist() == [0, 0, 1, 1, 2, 2] * 3


def test_a_policy_in_an_executor_keeps_its_memory_for_an_episode(run, tmp_path):
    folder = run(executor=f"{GAMES}:remembering_policies", episodes=1)
    rows = collect(GUESS, tmp_path / "a.npz", steps=9, from_run=folder, trust=True)["default"]
    assert rows["action"][rows["agent_index"] == 0].tolist() == [0, 1, 1] * 3


def test_a_seed_repeats_and_no_seed_does_not(run, tmp_path):
    folder = run(env=TIC_TAC_TOE, episodes=1)
    first, second, third, fourth, fifth = (
        collect(TIC_TAC_TOE, tmp_path / "a.npz", steps=40, from_run=folder, seed=seed)
        for seed in (0, 0, 1, None, None)
    )
    assert first == second != third != fourth != fifth


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "openspiel:kuhn_poker"}, "played 'openspiel:tic_tac_toe'"),
        ({"num_envs": 2}, "Leave out --num-envs"),
        ({"wrappers": SCALED}, "Leave out --env-args and --wrapper"),
        ({"from_run": "nowhere"}, "Give --from-run a checkpoint"),
    ],
)
def test_mistakes_with_a_run_write_nothing(options, message, run, tmp_path):
    given = {"env": TIC_TAC_TOE, "from_run": run(env=TIC_TAC_TOE, episodes=1)} | options
    with pytest.raises(ValueError, match=message):
        collect(output=tmp_path / "data", steps=5, **given)
    assert not (tmp_path / "data").exists()


class Learner(mw.Policy):
    phase = "train"

    def set_phase(self, phase):
        self.phase = phase

    def act(self, seen, context):
        columns = {"value": context.t, "evaluates": np.full(len(context.t), self.phase == "eval")}
        return mw.Decision((seen.observation[:, 0] > 0).astype(int), columns=columns)

    def learn(self, batch):
        pass

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Team(Learner):
    def __init__(self):
        self.policies = {"learning": Learner(), "random": None}
        self.set_phase = self.policies["learning"].set_phase
        self.worker_options = {
            "batch_mode": "complete_episodes",
            "policy_mapping_fn": {"walker_0": "learning", "walker_1": "random"}.get,
            "record": ["learning"],
            "with_state": "observations",
        }


@pytest.mark.parametrize(("kind", "policy"), [("Learner", "default"), ("Team", "learning")])
def test_a_learner_plays_in_a_vector_with_its_statistics(kind, policy, run, tmp_path):
    learner = f"tests.experiments.test_collect:{kind}"
    folder = run(learner=learner, env_args={"prize": 2}, wrappers=SCALED, steps=60, num_envs=2)
    env, _ = load_run(folder, trust=True)
    with env:
        mean, count, m2 = (
            env.state_dict()[f"v1/observation.0/group:walker/{name}"]
            for name in ("mean", "count", "m2")
        )
    options = {"steps": 50, "num_envs": 4, "seed": 0, "from_run": folder}
    with pytest.raises(ValueError, match=f"the learner.*{kind}"):
        collect(GUESS, tmp_path / "data", **options)
    batch = whole(collect(GUESS, tmp_path / "data", trust=True, **options))
    rows = batch[policy]
    assert (list(batch), batch.env_steps, "state" in rows) == ([policy], 50, kind == "Team")
    assert set(rows["reward"]) == {2}
    assert rows["evaluates"].all()
    assert rows["value"].tolist() == rows["t"].tolist()
    expected = (np.arange(2) - mean) / np.sqrt(m2 / count)
    np.testing.assert_allclose(np.unique(rows["observation"]), expected, rtol=1e-3)


def test_the_info_keys_of_a_run_are_collected(run, tmp_path):
    lake = "gymnasium:FrozenLake-v1"
    folder = run(env=lake, episodes=2, info=["prob"])
    rows = collect(lake, tmp_path / "a.npz", steps=20, from_run=folder)["default"]
    np.testing.assert_allclose(rows["info/prob"], np.full(20, 1 / 3), rtol=1e-6)

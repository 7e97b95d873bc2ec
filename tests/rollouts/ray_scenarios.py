"""Tests on a real Ray cluster. test_ray.py runs them, cut off from the network."""

import inspect
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import marl_wrappers as mw
from benchmarks.isolated_ray import ROOT, local_cluster, namespace_command
from marl_wrappers.experiments import load_run, run_experiment
from tests.experiments.reading import GUESS, column
from tests.rollouts import exploring
from tests.rollouts.counting import Counting
from tests.rollouts.games import SPREAD, Clock, Simulator, always, play_clock
from tests.support.interrupts import first_ctrl_c, interrupted_at
from tests.test_docs import BLOCK

STANDARDIZED = [(mw.StandardizeObservation, None)]
STUDENT = "tests.experiments.games:Student"
KEY = "v1/observation.0/group:agent/"


def test_only_loopback_exists_where_the_system_has_namespaces():
    routes = Path("/proc/self/net/route")
    assert not namespace_command() or routes.read_text().splitlines()[1:] == []


def test_the_pool_never_starts_ray():
    with pytest.raises(RuntimeError, match=r"never starts Ray\. Call ray\.init"):
        mw.RayRolloutPool(Clock)


@pytest.mark.parametrize("address", ["", "local"])
def test_a_run_never_starts_ray(address, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(ValueError, match=r"never starts one\. Set RAY_ADDRESS"):
        run_experiment(GUESS, output_dir=tmp_path, learner=STUDENT, ray_actors=2)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(num_cpus=2) as started:
        yield started


def assert_unique(batches):
    rows = mw.SampleBatch.concatenate(batches)["default"]
    keys = np.stack([rows[name] for name in ("episode_id", "agent_index", "t")], axis=1)
    assert len(np.unique(keys, axis=0)) == len(keys)


def test_actors_give_what_local_workers_give(cluster):
    options = {"rollout_fragment_length": 30, "num_envs": 2, "seed": 3, "max_cycles": 7}
    with (
        mw.RayRolloutPool(SPREAD, **options) as pool,
        mw.RolloutWorker(SPREAD, worker_index=0, **options) as first,
        mw.RolloutWorker(SPREAD, worker_index=1, **options) as second,
    ):
        for _ in range(2):
            assert pool.sample() == mw.SampleBatch.concatenate([first.sample(), second.sample()])
        pool.set_policies(always(2))
        assert set(pool.sample()["default"]["action"]) == {2}
    with pytest.raises(RuntimeError, match="closed"):
        pool.sample()


def test_a_league_with_memory_is_what_a_local_worker_gives(cluster):
    options = {
        "rollout_fragment_length": 15,
        "seed": 3,
        "length": 4,
        "record": ["learner"],
        "matchmaker": lambda _, rng, names: {"agent": rng.choice(names), "agent_0": "learner"},
    }
    with (
        mw.RayRolloutPool(Clock, {"learner": Counting()}, num_actors=1, **options) as pool,
        mw.RolloutWorker(Clock, {"learner": Counting()}, **options) as worker,
    ):
        for name in ("learner", "old", "older"):
            pool.set_policies({name: Counting()})
            worker.set_policies({name: Counting()})
            remote, local = pool.sample(), worker.sample()
            assert remote == local
            assert remote.finished_episodes == local.finished_episodes
            assert remote.observation_spaces == local.observation_spaces
    assert {each.policies["agent_1"] for each in remote.finished_episodes} - {"learner"}


def test_an_actor_forgets_even_if_it_never_plays_the_policy_without_memory(cluster):
    options = {"num_actors": 1, "rollout_fragment_length": 2, "agents": 1}
    with mw.RayRolloutPool(Clock, Counting(), **options) as pool:
        batches = [pool.sample()]
        pool.set_policies(None)
        for _ in range(2):
            pool.set_policies(Counting())
            batches.append(pool.sample())
    counts = mw.SampleBatch.concatenate(batches)["default"]["memory"]["count"]
    assert counts.tolist() == [5, 6, 5, 6, 7, 8]


def test_policies_statistics_and_streams(cluster, tmp_path):
    class Counted:
        """Leaves a mark whenever it is pickled or unpickled."""

        def __call__(self, seen):
            return np.full(len(seen.terminal), 3)

        def __getstate__(self):
            (tmp_path / f"sent {time.time_ns()}").touch()
            return {"state": None}

        def __setstate__(self, state):
            (tmp_path / f"fetched {time.time_ns()}").touch()

    options = {"rollout_fragment_length": 10, "vector_wrappers": STANDARDIZED}
    with mw.RayRolloutPool(Clock, always(1), **options) as pool:
        batches = [pool.sample()]
        pool.set_policies(Counted())
        batches += [pool.sample(), *pool.as_ready(5)]
        assert [set(batch["default"]["action"]) for batch in batches] == [{1}] + [{3}] * 6
        assert sorted(p.name.split()[0] for p in tmp_path.iterdir()) == ["fetched"] * 2 + ["sent"]
        batches[-1]["default"]["reward"][0] = 0  # it is the caller's own
        assert_unique(batches)

        # Nine episodes, in each of which four agents saw the times 0 to 10.
        state, seen = pool.state_dict(), np.array([(t, n) for t in range(11) for n in range(4)])
        assert state[KEY + "count"] == 9 * 44
        np.testing.assert_allclose(state[KEY + "mean"], seen.mean(0))
        np.testing.assert_allclose(state[KEY + "m2"], 9 * 44 * seen.var(0))

        # Every actor scales by what is sent back.
        far = {KEY + "count": 1e12, KEY + "mean": np.full(2, -100), KEY + "m2": np.full(2, 1e12)}
        pool.load_state_dict(far)
        rows = pool.sample()["default"]
        np.testing.assert_allclose(rows["observation"][:, 0], rows["t"] + 100, rtol=1e-4)
        assert pool.state_dict()[KEY + "count"] == 1e12 + 2 * 44

        # What an abandoned stream has under way is neither lost nor doubled.
        batches = [next(pool.as_ready()), pool.sample()]
        assert_unique(batches)
        assert pool.state_dict()[KEY + "count"] == 1e12 + 5 * 44

        with pytest.raises(ValueError, match="No agent plays a policy 'other'"):
            pool.set_policies({"other": always(1)})
        pool.set_policies(always(9))
        with pytest.raises(mw.IllegalActionError, match="Policy 'default'"):
            pool.sample()
        pool.set_policies(always(4))
        assert pool.sample()["default"]["action"].tolist() == [4] * 80


def test_a_slow_actor_holds_up_no_stream(cluster, tmp_path):
    def factory():
        try:
            (tmp_path / "slow one").touch(exist_ok=False)
        except FileExistsError:
            return Simulator(play_clock)

        def late(env):
            while not (tmp_path / "go").exists():
                time.sleep(0.02)
            play_clock(env)

        return Simulator(late)

    with mw.RayRolloutPool(factory, rollout_fragment_length=10, timeout=None) as pool:
        stream = pool.as_ready()
        early = [next(stream) for _ in range(3)]
        assert len({batch["default"]["episode_id"][0] >> 40 for batch in early}) == 1
        (tmp_path / "go").touch()
        assert_unique([*early, pool.sample()])


def test_a_node_is_lost_in_mid_run(cluster, tmp_path):
    import ray

    def factory():
        node = ray.get_runtime_context().get_node_id()

        def hang():
            if (tmp_path / node).exists():
                (tmp_path / "hanging").touch()
                time.sleep(600)

        return Clock(on_step=hang)

    def policy(action):
        def choose(seen):
            node = ray.get_runtime_context().get_node_id()
            return always(action)(seen), {"node": [node] * len(seen.terminal)}

        return choose

    # The head has room for two actors. With one place taken, the other must go to the new node.
    placeholder = ray.util.placement_group([{"CPU": 1}])
    assert placeholder.wait(120)
    doomed = cluster.add_node(num_cpus=1)
    options = {"rollout_fragment_length": 10, "vector_wrappers": STANDARDIZED, "seed": 0}
    with mw.RayRolloutPool(factory, policy(1), **options) as pool:
        before = pool.sample()
        assert set(before["default"]["node"]) == {cluster.head_node.node_id, doomed.node_id}
        pool.set_policies(policy(2))
        (tmp_path / doomed.node_id).touch()
        during = next(pool.as_ready())
        while not (tmp_path / "hanging").exists():
            time.sleep(0.02)
        cluster.remove_node(doomed)
        ray.util.remove_placement_group(placeholder)
        with pytest.warns(UserWarning, match="Replacing a lost actor"):
            after = pool.sample()
        assert after.env_steps == 20
        assert set(after["default"]["node"]) == {cluster.head_node.node_id}
        assert set(after["default"]["action"]) == {2}
        assert 2 in after["default"]["episode_id"] >> 40
        assert_unique([before, during, after])
        assert pool.state_dict()[KEY + "count"] == 5 * 44


def test_failures_are_clear(cluster):
    with pytest.raises(ValueError, match="batch_mode must be"):
        mw.RayRolloutPool(Clock, num_actors=1, batch_mode="whole")
    with pytest.raises(mw.WorkerError, match="the cluster lacks"):
        mw.RayRolloutPool(Clock, num_actors=1, actor_options={"num_cpus": 64}, wait_timeout=0.2)
    with (
        mw.RayRolloutPool(Clock, lambda seen: os._exit(1), num_actors=1) as pool,
        pytest.warns(UserWarning, match="Replacing"),
        pytest.raises(mw.WorkerError, match="3 actors in a row died"),
    ):
        pool.sample()


@pytest.mark.parametrize("call", ["sample", "as_ready"])
def test_ctrl_c_at_any_line_loses_and_doubles_nothing(cluster, call, monkeypatch):
    # What the pool calls changes no state, so only its own lines are counted.
    monkeypatch.setattr("tests.support.interrupts.SOURCE", inspect.getfile(mw.RayRolloutPool))
    batches = []

    def collect():
        if call == "sample":
            batches.append(pool.sample())
        else:
            for batch in pool.as_ready(2):
                batches.append(batch)

    options = {"rollout_fragment_length": 1, "vector_wrappers": STANDARDIZED}
    with mw.RayRolloutPool(lambda: Clock(agents=1, length=1), **options) as pool:
        for line in itertools.count():
            interrupted = interrupted_at(line, collect, first_ctrl_c)
            batches.append(pool.sample())
            if not interrupted:
                break
        batches.append(pool.sample())
        assert line > 60
        episodes = mw.SampleBatch.concatenate(batches)["default"]["episode_id"]
        for actor in range(2):
            own = episodes[episodes >> 40 == actor] - (actor << 40)
            assert own.tolist() == list(range(len(own)))
        assert pool.state_dict()[KEY + "count"] == 2 * len(episodes)


def test_the_rows_of_a_failed_request_count_once_in_the_statistics(cluster):
    calls = itertools.count()

    def fails_once(seen):
        if next(calls) == 4:
            raise LookupError("once")
        return always(0)(seen)

    options = {"rollout_fragment_length": 8, "vector_wrappers": STANDARDIZED, "num_actors": 1}
    with mw.RayRolloutPool(lambda: Clock(agents=1), fails_once, **options) as pool:
        with pytest.raises(LookupError, match="once"):
            pool.sample()
        assert pool.sample().agent_steps == 8
        assert pool.state_dict()[KEY + "count"] == 9


def test_info_values_come_from_the_actors(cluster):
    with mw.RayRolloutPool("gymnasium:FrozenLake-v1", info_keys=["prob"], seed=0) as pool:
        batch = pool.sample()
    np.testing.assert_allclose(batch["default"]["info/prob"], np.full(400, 1 / 3), rtol=1e-6)
    assert batch.finished_episodes[-1].infos == {"prob": pytest.approx(1 / 3)}


def test_an_exception_that_cannot_be_unpickled_is_raised_once(cluster):
    class OddError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def policy(seen):
        raise OddError("this", "that")

    with mw.RayRolloutPool(Clock, policy, rollout_fragment_length=1) as pool:
        with pytest.raises(Exception, match="this and that"):
            pool.sample()
        pool.set_policies(always(1))
        assert pool.sample().env_steps == 2


def test_no_timeout_and_no_array_is_read_only(cluster):
    steps = np.zeros(100_000)
    with mw.RayRolloutPool(
        lambda: Clock(on_step=lambda: steps.fill(1)),
        num_actors=1,
        wait_timeout=float("inf"),
        vector_wrappers=STANDARDIZED,
    ) as pool:
        for arrays in (pool.state_dict(), pool.sample()["default"], pool.state_dict()):
            assert all(array.flags.writeable for array in arrays.values())


def test_a_fetch_has_the_deadline_and_the_next_call_gets_the_batch(cluster, monkeypatch):
    import ray

    get = ray.get
    with mw.RayRolloutPool(Clock, num_actors=1, rollout_fragment_length=10) as pool:
        never = ray.remote(num_cpus=64)(lambda: None).remote()
        with monkeypatch.context() as patch:
            patch.setattr(ray, "get", lambda _, timeout: get(never, timeout=timeout / 3000))
            with pytest.raises(mw.WorkerError, match="has not answered in 300 seconds"):
                pool.sample()
        ray.cancel(never)
        assert set(pool.sample()["default"]["episode_id"]) == {0}


@pytest.mark.parametrize("names", [["module", "global", "argument"], ["method", "attribute"]])
def test_each_actor_and_version_draws_other_numbers(cluster, names):
    script = {"__name__": "__main__", "rng": np.random.default_rng(0)}  # which is sent by value
    exec("def explore(seen): return rng.integers(5, size=len(seen.terminal))", script)
    known = exploring.policies() | {"script": script["explore"]}
    policies = {f"agent_{n}": known[name] for n, name in enumerate([*names, "closure", "script"])}

    def draws():
        options = {"agents": len(policies), "rollout_fragment_length": 20, "seed": 0}
        with mw.RayRolloutPool(Clock, policies, **options) as pool:
            batches = [pool.sample()]
            pool.set_policies(policies)
            batches.append(pool.sample())
        return [tuple(a) for b in batches for own in b.values() for a in np.split(own["action"], 2)]

    first = draws()
    assert len(set(first)) == len(first) == 4 * len(policies)
    assert draws() == first


def test_a_learners_run_joins_the_cluster_and_resumes(cluster, tmp_path):
    line = (
        f"run {GUESS} --learner {STUDENT} --ray-actors 2 --num-envs 2 --steps 72 --seed 0 "
        f"--wrapper StandardizeObservation --eval-every 24 --run-id a --output-dir {tmp_path}"
    )
    command = [sys.executable, "-m", "marl_wrappers", *line.split()]
    subprocess.run(command, env=os.environ | {"RAY_ADDRESS": cluster.address}, check=True)
    settings = {"output_dir": tmp_path, "run_id": "a", "learner": STUDENT}
    run_experiment(GUESS, resume=True, steps=96, **settings)  # in the cluster of this process
    folder = tmp_path / "a"
    assert column(folder, "steps") == [24] * 8 + [48] * 8 + [72] * (8 + 5) + [96] * 8
    returns = column(folder, "mean_raw_return")
    assert np.mean(returns[:16]) < min(returns[16:]) == 3  # so the actors got each new version
    env, learner = load_run(folder, trust=True)
    # In each of 32 episodes, two agents make 4 observations.
    assert (learner.batches, env.state_dict()[KEY.replace("agent", "walker") + "count"]) == (4, 256)
    holder = "tests.experiments.learners:Watched"
    with pytest.raises(ValueError, match=r"cannot be sent.*`policies`"):
        run_experiment(GUESS, output_dir=tmp_path, learner=holder, ray_actors=1)


def test_the_manual(cluster):
    ((_, _, code),) = BLOCK.findall((ROOT / "docs/ray.md").read_text(encoding="utf-8"))
    namespace = {"__name__": "__main__"}
    exec(code, namespace)
    # Six batches of four episodes, in each of which three agents make 26 observations.
    assert namespace["collect"]()[KEY + "count"] == 6 * 4 * 3 * 26

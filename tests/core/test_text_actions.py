"""A text action arrives unchanged wherever an action goes, or is refused with its reason."""

import enum
import tracemalloc
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.test import parallel_api_test

import marl_wrappers as mw
from marl_wrappers.testing import check_environment
from tests.support.talking import AGENTS, AWKWARD, MEGABYTE, TEXT, Echo, texts

FORMS = ["parallel", "sequential"]
MIXED = spaces.Dict(say=TEXT, move=spaces.Discrete(3))
WRAPPERS = [
    (mw.ActionLambda, {"function": lambda text: text}),
    (mw.PadActions, None),
    (mw.StickyActions, {"probability": 0}),
    (mw.DelayObservation, {"n": 0}),
    (mw.TimeLimit, {"max_steps": 3}),
    (mw.ValidateSpecs, None),
]


def say(env, first, second):
    """One joint step in either form."""
    if env.env_type == "parallel":
        return env.step({"a_0": first, "a_1": second})
    env.step(first)
    return env.step(second)


class Awkward(mw.Policy):
    """Its text follows from where it is, so a test can tell what each row must hold."""

    def __init__(self, fixed_shape=False):
        self.fixed_shape = fixed_shape

    def act(self, seen, context):
        assert seen.legal_actions.shape == seen.terminal.shape and seen.legal_actions.all()
        said = expected(context.episode_id, context.t, context.agent_index)
        return mw.Decision(said, columns={"thought": [text + "\0" for text in said]})


def expected(episode_id, t, agent_index):
    return [AWKWARD[n % len(AWKWARD)] for n in 3 * episode_id + t + agent_index]


def assert_whole(rows):
    said = expected(rows["episode_id"], rows["t"], rows["agent_index"])
    assert set(said) == set(AWKWARD)
    assert rows["action"].tolist() == rows["next_observation"].tolist() == said
    assert rows["thought"].tolist() == [text + "\0" for text in said]
    assert rows["reward"].tolist() == list(map(len, said))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrappers", [[], WRAPPERS], ids=["plain", "wrapped"])
def test_a_single_environment(form, wrappers):
    env = mw.make(Echo, env_type=form, env_preprocess_wrappers=wrappers)
    for text in AWKWARD:
        seen = env.reset().observation
        mask = (seen["a_0"] if form == "parallel" else seen).legal_actions
        assert mask.shape == () and mask
        env.action_spec()["a_0"].validate(text)
        seen = say(env, text, "other").observation
        assert env.environment.heard[-1] == {"a_0": text, "a_1": "other"}
        assert (seen["a_0"] if form == "parallel" else seen).observation == text


@pytest.mark.parametrize(
    ("form", "workers", "wrappers"),
    [
        ("parallel", 0, []),
        ("parallel", 0, WRAPPERS),
        ("sequential", 0, []),
        ("sequential", 0, WRAPPERS),
        ("parallel", 2, []),
        ("sequential", 1, WRAPPERS),
    ],
)
@pytest.mark.sweep_except(lambda workers: workers < 2)
def test_a_vector(form, workers, wrappers):
    with mw.make_vector(Echo, 5, workers, env_type=form, env_preprocess_wrappers=wrappers) as env:
        env.reset()
        saved = env.snapshot()
        for start in (0, 3, 6):
            said = np.array(texts(5, 2, start=start), object)
            if form == "parallel":
                heard = env.step({"a": said.tolist()}).observation["a"].observation
                assert heard.tolist() == said.tolist()
            else:
                heard = say(env, tuple(said[:, 0]), said[:, 1]).observation.observation
                assert heard.tolist() == said[:, 0].tolist()
            env.restore(saved)


def test_text_beside_numbers_and_numbers_from_text():
    with mw.make_vector(partial(Echo, MIXED), 4, 1) as env:
        env.reset()
        timestep = env.step({"a": {"say": texts(4, 2), "move": np.ones((4, 2), int)}})
        assert timestep.observation["a"].observation.tolist() == texts(4, 2)
    game = mw.make("openspiel:tic_tac_toe", with_history=True)
    env = mw.ActionLambda(game, lambda text: int(text[-1]), spaces.Text(20))
    env.reset()
    env.step("I take 4")
    with pytest.raises(mw.IllegalActionError, match="masked"):
        env.step("4 as well: 4")
    assert env.infos["player_0"]["history"] == [4]


def test_a_repeated_action_is_the_same_text():
    env = mw.StickyActions(mw.make(Echo), probability=1)
    env.reset()
    say(env, "first\0", "")
    say(env, "second", "second")
    assert env.environment.heard == [{"a_0": "first\0", "a_1": ""}] * 2
    vector = mw.FrameSkip(mw.make_vector(Echo, 4), 2)
    vector.reset()
    rewards = vector.step({"a": texts(4, 2)}).reward["a"]
    assert rewards.ravel().tolist() == [2 * len(text) for text in AWKWARD]


def test_a_subclass_of_str_arrives_as_its_characters():
    move = enum.Enum("Move", {"UP": "up"}, type=str).UP
    env = mw.make(Echo)
    env.reset()
    say(env, np.str_("nul\0"), move)
    assert env.environment.heard == [{"a_0": "nul\0", "a_1": "up"}]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (3, "not a str"),
        (b"up", "not a str"),
        (["up"], "not a str"),
        (None, "missing"),
        ("sixsix", "6 characters. Allowed: a str of up to 5 characters"),
    ],
)
def test_a_bad_action_is_refused_and_play_goes_on(form, action, cause):
    env = mw.make(partial(Echo, spaces.Text(5)), env_type=form)
    env.reset()
    with pytest.raises(mw.IllegalActionError, match=f"'a_0' is illegal: .*{cause}"):
        say(env, action, "ok")
    say(env, "a b", "")
    assert env.environment.heard == [{"a_0": "a b", "a_1": ""}]


def test_the_limit_holds_whatever_the_space_declares():
    env = mw.make(partial(Echo, spaces.Text(10**9)))
    env.reset()
    with pytest.raises(mw.IllegalActionError, match="up to 16,777,216 characters") as refusal:
        say(env, "x" * (2**24 + 1), "")
    assert len(str(refusal.value)) < 300
    assert say(env, "x" * 2**24, "").reward["a_0"] == 2**24


def test_one_text_is_not_split_among_the_rows():
    env = mw.make_vector(Echo, 3, env_type="sequential")
    env.reset()
    with pytest.raises(mw.IllegalActionError, match=r"leading shape \(3,\)"):
        env.step("abc")
    with pytest.raises(mw.IllegalActionError, match="in row 1 is illegal: it is not a str"):
        env.step(["a", 2, "c"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("fixed_shape", [False, True])
def test_rollouts_and_their_file(form, fixed_shape, tmp_path):
    options = {"num_envs": 4, "env_type": form, "rollout_fragment_length": 30}
    with mw.RolloutWorker(Echo, Awkward(fixed_shape), **options) as worker:
        batch = worker.sample()
    batch.save(tmp_path / "batch.npz")
    loaded = mw.SampleBatch.load(tmp_path / "batch.npz")
    for each in (batch, loaded, mw.SampleBatch.concatenate([loaded])):
        assert_whole(each["default"])
    padded = loaded.sequences(5)
    assert set(padded["action"][~padded["filled"]]) == {""}


def test_memory_follows_the_real_lengths(tmp_path):
    pending = [MEGABYTE]

    def one_long_text(seen):
        said = [pending.pop() if pending else "hi" for _ in seen.observation]
        return said, {"thought": said}

    with mw.RolloutWorker(Echo, one_long_text, num_envs=64, rollout_fragment_length=256) as worker:
        tracemalloc.start()
        worker.sample().save(tmp_path / "batch.npz")
        rows = mw.SampleBatch.load(tmp_path / "batch.npz")["default"]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert len(rows["action"]) == 512 and rows["action"][0] == MEGABYTE
    assert peak < 20 * len(MEGABYTE)
    assert (tmp_path / "batch.npz").stat().st_size < 5 * len(MEGABYTE)


@pytest.mark.parametrize("make", [mw.make, partial(mw.make_vector, num_envs=3)])
@pytest.mark.parametrize("form", FORMS)
def test_evaluate(make, form):
    players = {
        "long": lambda seen: [MEGABYTE + "\0"] * len(seen.terminal),
        "silent": lambda seen: np.full(len(seen.terminal), ""),
    }
    results = mw.evaluate(make(Echo, env_type=form), players, 4, rotate_seats=True)
    assert results["long"].returns.tolist() == [3 * (len(MEGABYTE) + 1)] * 4
    assert results["silent"].returns.tolist() == [0] * 4


def test_random_play_stays_in_the_space_and_repeats():
    space = spaces.Dict(say=spaces.Text(6, min_length=2, charset="xyz"), move=spaces.Discrete(3))

    def played(seed):
        env = mw.make(partial(Echo, space))
        mw.make_loop(env, mw.RandomExecutor(env, seed)).run_episode()
        return [action for joint in env.environment.heard for action in joint.values()]

    assert played(0) == played(0) != played(1)
    assert all(map(space.contains, played(0)))
    drawn = mw.random_actions(space["say"], np.ones((20, 5), bool), np.random.default_rng(0))
    assert drawn.shape == (20, 5) and set(map(len, drawn.flat)) == {2, 3, 4, 5, 6}


def test_an_outside_simulator(tmp_path):
    given = []

    class Simulator(mw.ExternalMultiAgentEnv):
        def __init__(self):
            super().__init__(TEXT, TEXT, ["a"])

        def run(self):
            episode = self.start_episode()
            for text in AWKWARD:
                given.append(self.get_action(episode, {"a": text})["a"])
                self.log_action(episode, {"a": "logged"}, {"a": text})
            self.end_episode(episode, {"a": "over"})

    def repeat(seen):
        return list(seen.observation), {"thought": ["hm"] * len(seen.terminal)}

    with mw.RolloutWorker(Simulator, repeat, rollout_fragment_length=16) as worker:
        worker.sample().save(tmp_path / "batch.npz")
    rows = mw.SampleBatch.load(tmp_path / "batch.npz")["default"]
    assert given == rows["action"][::2].tolist() == rows["action"][1::2].tolist() == AWKWARD
    assert rows["thought"].tolist() == ["hm", ""] * len(AWKWARD)


def test_the_exports_that_carry_text():
    for text in AWKWARD:
        gym = mw.to_gymnasium(Echo, agent="a_0")
        gym.reset(seed=0)
        assert gym.step(text)[:2] == (text, len(text))
        zoo = mw.to_pettingzoo(Echo)
        zoo.reset()
        assert zoo.step(dict.fromkeys(AGENTS, text))[0] == dict.fromkeys(AGENTS, text)
        strict = mw.to_dm_env(Echo, agent="a_1", env_type="sequential")
        strict.reset()
        assert strict.step(text).observation.observation == text


def test_pettingzoos_own_check():
    parallel_api_test(mw.to_pettingzoo(partial(Echo, spaces.Text(5))), 10)


@pytest.mark.parametrize(
    "needs_numbers", [mw.AppendPreviousAction, mw.to_gymnasium_vector, mw.to_behaviors]
)
def test_what_needs_numbers_says_so_and_the_way_out_works(needs_numbers):
    env = mw.ObservationLambda(mw.make_vector(Echo, 2), len, spaces.Discrete(9))
    with pytest.raises(ValueError, match=r"these actions hold text.*ActionLambda"):
        needs_numbers(env)
    needs_numbers(mw.ActionLambda(env, ["yes", "no"].__getitem__, spaces.Discrete(2))).reset()


@pytest.mark.parametrize("wrapper", [mw.ClipAction, mw.RescaleAction])
def test_wrappers_of_continuous_actions_refuse_text(wrapper):
    with pytest.raises(ValueError, match=r"needs continuous actions.*Text"):
        wrapper(mw.make(Echo))


def test_a_batched_simulator_refuses_text():
    class Batched(mw.BatchedParallelAdapter):
        allocate = reset = step = report = None

    with pytest.raises(ValueError, match="batched simulator takes actions as numbers"):
        mw.wrap(Batched({"a": spaces.Discrete(2)}, {"a": TEXT}))


@pytest.mark.parametrize("space", [TEXT, MIXED])
def test_the_conformance_checks(space):
    report = check_environment(partial(Echo, space), max_steps=12)
    assert report.passed, str(report)
    assert {r.check: r.status for r in report.results}["actions_reach_backend"] == "passed"

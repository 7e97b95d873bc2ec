"""Info values in batches, summaries and evaluations, against games whose infos are known."""

import functools
import math
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.rollouts.games import Clock, Simulator, always, play_clock


class Scored(Clock):
    """Agent n has the score 10 * time + n while it lives, and `won` only on its last step."""

    def __init__(self, extra=None, length=5):
        super().__init__(agents=3, length=length, lives={2: (0, 2)})
        self.extra = extra or {}

    def infos(self):
        return {
            agent: {"score": 10 * self.time + n, "lock": threading.Lock(), **self.extra}
            | ({"won": n == 0} if self.time == death else {})
            for n, (agent, (_, death)) in enumerate(zip(self.names, self.lives, strict=True))
            if self.time <= death
        }


KEYS = ["score", "won"]
FORMS = {
    "vector": {"num_envs": 3},
    "workers": {"num_envs": 3, "num_workers": 2},
    "restart": {"num_envs": 2, "num_workers": 1, "restart": True},
    "wrapped rows": {"num_envs": 2, "env_preprocess_wrappers": [(mw.FrameStack, {"n": 2})]},
    "in turns": {"num_envs": 2, "env_type": "sequential"},
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_and_summaries_have_the_named_values(form):
    """The lock in the infos could not be sent, so only the named values leave a worker."""
    with mw.RolloutWorker(Scored, None, None, 60, info_keys=KEYS, **FORMS[form]) as worker:
        batch = worker.sample()
    rows = batch["default"]
    time, agent = rows["next_observation"].reshape(len(rows["t"]), -1)[:, -2:].T
    assert rows["info/score"].dtype == np.float32
    np.testing.assert_array_equal(rows["info/score"], 10 * time + agent)
    np.testing.assert_array_equal(rows["info/won"], np.where(rows["terminal"], agent == 0, np.nan))
    assert len(batch.finished_episodes) >= 4
    assert all(each.infos == {"score": 50.5, "won": 0.5} for each in batch.finished_episodes)


def test_an_agent_that_leaves_between_skipped_frames_keeps_its_last_values():
    wrappers = [(mw.FrameSkip, {"n": 4})]
    for where in ("vector_wrappers", "env_preprocess_wrappers"):
        with mw.RolloutWorker(Scored, None, None, 1, info_keys=KEYS, **{where: wrappers}) as worker:
            assert worker.sample()["default"]["info/score"].tolist() == [40, 41, 22]


@pytest.mark.parametrize("num_envs", [None, 3])
def test_a_player_gets_the_values_of_its_own_agents(num_envs):
    env = mw.make(Scored) if num_envs is None else mw.make_vector(Scored, num_envs)
    players = {"first": always(0), "second": None, "third": always(1)}
    with env:
        result = mw.evaluate(env, players, 6, rotate_seats=True, info_keys=KEYS)
        team = mw.evaluate(env, None, 2, info_keys=KEYS)["default"]
    assert result["first"].infos["score"].tolist() == [50, 51, 22] * 2
    assert result["second"].infos["won"].tolist() == [0, 0, 1] * 2
    assert result["first"].returns.tolist() == [15, 15, 3] * 2
    assert team.infos["won"].tolist() == [0.5, 0.5]
    header, first, *_ = map(str.split, repr(result).splitlines())
    assert header[-6:] == ["score", "95%", "interval", "won", "95%", "interval"]
    margin = 2.570582 * np.std([1, 0, 0] * 2, ddof=1) / math.sqrt(6)
    assert first[-4:] == ["0.3333", f"{1 / 3 - margin:.4g}", "to", f"{1 / 3 + margin:.4g}"]


def test_a_gymnasium_game_gives_what_it_gives_alone():
    with mw.RolloutWorker("gymnasium:FrozenLake-v1", info_keys=["prob"], seed=0) as worker:
        rows = worker.sample()["default"]
    moves = gymnasium.make("FrozenLake-v1").unwrapped.P
    names = ("observation", "action", "next_observation", "info/prob")
    for state, action, reached, chance in zip(*(rows[n].tolist() for n in names), strict=True):
        assert (pytest.approx(chance), reached) in [move[:2] for move in moves[state][action]]


def test_what_rllibs_convention_has_for_all_agents_reaches_each():
    class Common:
        possible_agents = agents = ("a", "b")
        observation_spaces = action_spaces = dict.fromkeys(agents, spaces.Discrete(2))

        def reset(self, *, seed=None, options=None):
            return {"a": 0, "b": 0}, {}

        def step(self, actions):
            infos = {"__common__": {"won": 1, "own": 0}, "b": {"own": 5}}
            return {"a": 0, "b": 0}, {}, {"__all__": True}, {}, infos

    with mw.RolloutWorker(Common, None, None, 1, info_keys=["won", "own"]) as worker:
        rows = worker.sample()["default"]
    assert (rows["info/won"].tolist(), rows["info/own"].tolist()) == ([1, 1], [0, 5])


@pytest.mark.parametrize("value", ["3", None, [1, 2], np.zeros(2), {"a": 1}, 1e39])
def test_a_value_that_is_no_number_names_its_key_and_agent(value):
    game = functools.partial(Scored, {"odd": value})
    with (
        mw.RolloutWorker(game, info_keys=["odd"]) as worker,
        pytest.raises(mw.BackendError, match="info 'odd' of agent 'agent_0' must be one number"),
    ):
        worker.sample()


def test_the_same_error_comes_from_a_worker_process():
    game = functools.partial(Scored, {"odd": "text"})
    with mw.make_vector(game, 2, 1) as vector:
        with pytest.raises(mw.BackendError, match="info 'odd' of agent 'agent_0'"):
            mw.evaluate(vector, info_keys=["odd"])
        assert mw.evaluate(vector, None, 2, info_keys=["won"])["default"].episodes == 2


@pytest.mark.parametrize("value", [True, np.bool_(True), np.int8(1), np.array([1.0]), np.array(1)])
def test_any_form_of_one_number_counts(value):
    with mw.RolloutWorker(
        lambda: Scored({"one": value}), None, None, 2, info_keys=["one"]
    ) as worker:
        assert worker.sample()["default"]["info/one"].tolist() == [1] * 6


@pytest.mark.parametrize("episodes", [1, 10**6])
def test_a_misspelt_key_is_an_error_that_lists_the_keys(episodes):
    message = r"key 'wonn' .* Did you mean 'won'\? Choose among \['lock', 'score', 'won'\]"
    for env in (mw.make(Scored), mw.make_vector(Scored, 2)):
        with env, pytest.raises(ValueError, match=message):
            mw.evaluate(env, None, episodes, info_keys=["score", "wonn"])
    with mw.RolloutWorker(Scored, None, None, 3, num_workers=1, info_keys=["wonn"]) as worker:
        assert np.isnan(worker.sample()["default"]["info/wonn"]).all()  # no episode has ended yet
        with pytest.raises(ValueError, match=message):
            worker.sample()


def test_misuse_is_clear():
    with pytest.raises(ValueError, match=r"info_keys must be a list of names.*not 'won'"):
        mw.RolloutWorker(Scored, info_keys="won")
    with pytest.raises(ValueError, match=r"\['info_keys'\] cannot apply"):
        mw.RolloutWorker(Simulator, script=play_clock, info_keys=["won"])

    def clashing(seen):
        return always(0)(seen), {"info/won": seen.terminal}

    with (
        mw.RolloutWorker(Scored, clashing, info_keys=["won"]) as worker,
        pytest.raises(ValueError, match=r"cannot attach columns named \['info/won'\]"),
    ):
        worker.sample()


def test_a_saved_batch_keeps_them(tmp_path):
    with mw.RolloutWorker(Scored, None, None, 10, info_keys=KEYS) as worker:
        batch = worker.sample()
    with mw.RolloutWorker(Scored, None, None, 5) as worker:
        other = worker.sample()
    other["default"].update(dict.fromkeys(("info/score", "info/won"), other["default"]["reward"]))
    for saved in (batch, mw.SampleBatch.concatenate([batch, other])):
        saved.save(tmp_path / "batch.npz")
        loaded = mw.SampleBatch.load(tmp_path / "batch.npz")
        assert (loaded, loaded.finished_episodes) == (saved, saved.finished_episodes)


def test_version_3_opens():
    """Never write this file again."""
    batch = mw.SampleBatch.load(Path(__file__).parents[1] / "batches" / "batch_v3.npz")
    assert batch["default"]["info/score"][:4].tolist() == [10, 11, 12, 20]
    np.testing.assert_array_equal(batch["default"]["info/won"][4:6], [np.nan, 0])
    (episode,) = batch.finished_episodes
    assert (episode.length, episode.infos) == (5, {"score": 50.5, "won": 0.5})

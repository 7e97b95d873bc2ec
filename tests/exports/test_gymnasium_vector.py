"""`to_gymnasium_vector`, and what it shares with `to_sb3`."""

import sys
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers.vector import DictInfoToList, NormalizeObservation, RecordEpisodeStatistics

import marl_wrappers as mw
from marl_wrappers.arrays.nests import take
from tests.exports.scripted import Informs
from tests.support.batched import BatchedParallel, stacked
from tests.support.playing import assert_same
from tests.support.rows import row_of
from tests.support.scripted import Fixed, ScriptedAEC, ScriptedParallel

SPREAD = "pettingzoo:mpe/simple_spread-v4"


def test_it_steps_as_gymnasiums_own_vector_does():
    class SeededOnce(gymnasium.Wrapper):  # since we seed later episodes too, and they do not
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=None if hasattr(self.unwrapped, "s") else seed)

    def make():
        return SeededOnce(gymnasium.make("Taxi", max_episode_steps=4))

    ours = mw.to_gymnasium_vector(make, num_envs=3, check_actions=False)
    theirs = gymnasium.vector.SyncVectorEnv([make] * 3)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    assert ours.metadata.get("autoreset_mode") is theirs.metadata.get("autoreset_mode")
    assert_same(ours.reset(seed=[5, 6, 7]), theirs.reset(seed=5))
    for actions in np.random.default_rng(0).integers(6, size=(20, 3)):
        assert_same(ours.step(actions), theirs.step(actions))


@pytest.mark.parametrize(
    ("game", "options"),
    [
        (ScriptedParallel, {}),
        (ScriptedParallel, {"num_workers": 2, "copy": False}),
        (BatchedParallel, {}),
    ],
)
def test_each_agent_of_each_row_is_one_environment_with_its_true_returns(game, options):
    make = partial(game, nested=True)
    plain = mw.make_vector(make, 3, keep_all_agents=True)
    venv = mw.to_gymnasium_vector(make, num_envs=3, keep_all_agents=True, **options)
    venv = RecordEpisodeStatistics(venv)
    agents = plain.possible_agents

    def flat(by_group):
        rows = [row_of(plain, by_group, row) for row in range(3)]
        return stacked([row[agent] for row in rows for agent in agents])

    _, info = venv.reset(seed=1)
    timestep, kept, episodes = plain.reset(seed=1), [], 0
    for _ in range(40):
        *result, info = venv.step(info["action_mask"].argmax(1))
        timestep = plain.step(
            {k: v.legal_actions.argmax(-1) for k, v in timestep.observation.items()}
        )
        (seen, legal, terminal), discount = flat(timestep.observation), flat(timestep.discount)
        ends = [terminal & (discount == 0), terminal & (discount == 1)]
        kept.append((result, [seen, flat(timestep.reward), *ends]))
        assert venv.observation_space.contains(result[0])
        assert_same([info["action_mask"], venv.unwrapped.action_masks()], [legal, legal])
        for row, length, returns in plain.finished_episodes:
            places = slice(row * 5, row * 5 + 5)
            assert info["episode"]["r"][places].tolist() == [returns[agent] for agent in agents]
            assert info["episode"]["l"][places].tolist() == [length] * 5
            episodes += 1
    venv.close()
    assert episodes > 6
    for found, expected in kept:
        assert_same(found, expected)


def test_gymnasiums_wrappers_and_pictures():
    game = partial(ScriptedParallel, None, lives=dict.fromkeys("ab", (0, 2, True)))
    venv = mw.to_gymnasium_vector(game, num_envs=2, info_keys=["time"])
    wrapped = DictInfoToList(NormalizeObservation(venv))
    wrapped.reset(seed=0)
    infos = wrapped.step(wrapped.action_space.sample())[4]
    assert [(info["time"], info["action_mask"].tolist()) for info in infos] == [(1, [1] * 4)] * 4
    assert (venv.render_mode, np.shape(venv.render())) == ("rgb_array", (4, 4, 4, 3))
    venv.close()
    assert [raw.closes for raw in venv.environment.environment] == [1, 1]


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(4, start=1), [0, 1, 0, 1]),
        (spaces.MultiDiscrete([[2], [3]]), ([0, 1], [1, 0, 1])),
        (spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Box(0, 1, (1,))), {"a": [1, 0]}),
    ],
)
def test_only_masked_actions_are_replaced(space, mask):
    def run():
        game = partial(Fixed, action_space=space, mask=mask, length=99)
        venv = DictInfoToList(
            mw.to_gymnasium_vector([game, partial(game, mask=None)], replace_masked=True)
        )
        _, infos = venv.reset(seed=0)
        venv.action_space.seed(0)
        given = [venv.action_space.sample() for _ in range(20)]
        list(map(venv.step, given))
        masked, free = (raw.received for raw in venv.unwrapped.environment.environment)
        assert_same([each["agent_1"] for each in free], [take(each, 3) for each in given])
        return masked, infos[0]["action_mask"]

    played, shown = run()
    assert_same(played, run()[0])
    strict = mw.wrap(Fixed(action_space=space, mask=mask, length=99))
    strict.reset()
    list(map(strict.step, played))
    if not isinstance(space, spaces.Dict):
        strict.step(dict.fromkeys(strict.agents, space.sample(shown)))


def test_a_refused_action_moves_nothing():
    game = partial(Fixed, mask=[1, 0, 1, 1, 1])
    for replace, actions, message in [
        (False, [0, 0, 0, 1], "'agent_1' in row 1 is illegal: it is masked"),
        (True, [1, 0, 7, 0], "'agent_0' in row 1 is illegal: it is out of range"),
        (True, [0, 0], "batch of 4 actions"),
        (True, None, "batch of 4 actions"),
    ]:
        venv = mw.to_gymnasium_vector(game, num_envs=2, replace_masked=replace)
        with pytest.raises(RuntimeError, match="reset"):
            venv.step([0] * 4)
        venv.reset()
        with pytest.raises(mw.IllegalActionError, match=message):
            venv.step(actions)
        venv.step([0] * 4)
        assert venv.environment.call("time") == [1, 1]


@pytest.mark.parametrize("life", [(0, 1, False), (1, 5, False)])
def test_an_early_death_or_a_late_birth_names_the_option(life):
    game = partial(ScriptedParallel, None, lives={"a": (0, 5, True), "b": life})
    venv = mw.to_gymnasium_vector(game, num_envs=2)
    with pytest.raises(ValueError, match=r"'b' in row 0.*keep_all_agents=True"):
        venv.reset()
        venv.step([0] * 4)
    with pytest.raises(RuntimeError, match="reset"):
        venv.step([0] * 4)
    kept = mw.to_gymnasium_vector(game, num_envs=2, keep_all_agents=True)
    kept.reset()
    assert [kept.step([0] * 4)[3].any() for _ in range(5)] == [False] * 4 + [True]


def test_infos_of_unlike_types_and_shapes_keep_their_values():
    first = {"gain": 0, "path": np.arange(1), "name": "a", "deep": {"won": False}, "own": 7}
    second = {"gain": 0.5, "path": np.arange(2), "name": None, "deep": {"won": 2}}
    info = mw.to_gymnasium_vector(partial(Informs, first, second), num_envs=2).reset()[1]
    assert info["gain"].tolist() == [0, 0.5] * 2
    assert [path.tolist() for path in info["path"]] == [[0], [0, 1]] * 2
    assert info["name"].tolist() == ["a", None] * 2
    assert info["deep"]["won"].tolist() == [0, 2] * 2
    assert (info["own"].tolist(), info["_own"].tolist()) == ([7, 0] * 2, [True, False] * 2)


def test_an_info_that_cannot_leave_its_worker_names_the_option():
    def game():
        return Informs({"lock": threading.Lock()}, {})

    with mw.make_vector(game, 2, num_workers=1) as venv:
        with pytest.raises(mw.WorkerError, match=r"info_keys=\[\]"):
            mw.to_gymnasium_vector(venv).reset()
        info = mw.to_gymnasium_vector(venv, info_keys=[]).reset()[1]
    assert set(info) == {"action_mask", "_action_mask"}


def test_what_it_cannot_show_is_refused(monkeypatch):
    for env, message in [
        (mw.make(SPREAD), "make_vector"),
        (mw.make_vector(ScriptedAEC, 2), "take turns"),
        (mw.make_vector(ScriptedParallel, 2, unequal=True), "PadObservations and PadActions"),
        (mw.make_vector(partial(Fixed, spaces.Text(3)), 2), "observe text"),
    ]:
        with pytest.raises(ValueError, match=message):
            mw.to_gymnasium_vector(env)
    padded = mw.PadActions(mw.PadObservations(mw.make_vector("pettingzoo:mpe/simple_tag-v4", 2)))
    venv = mw.to_gymnasium_vector(padded)
    assert venv.reset()[0].shape == (8, 16)
    with pytest.raises(ValueError, match="reset_mask"):
        venv.reset(options={"reset_mask": np.ones(8, bool)})
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    with pytest.raises(ImportError, match=r"pip install .\.\[sb3\]"):
        mw.to_sb3(padded)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_the_frame_rate_is_the_backends(num_workers):
    venv = mw.to_gymnasium_vector("gymnasium:CartPole-v1", num_envs=2, num_workers=num_workers)
    theirs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    assert venv.metadata["render_fps"] == theirs.metadata["render_fps"] == 50
    venv.close()


def test_a_list_of_seeds_may_have_an_entry_for_each_environment():
    venv = mw.to_gymnasium_vector(SPREAD, num_envs=2)

    def rows(seed):
        return venv.reset(seed=seed)[0].reshape(2, -1).tolist()

    expected = rows([4, 7])
    assert rows([4, 5, 6, 7, 8, 9]) == rows(np.repeat([4, 7], 3)) == expected
    assert rows([None, 4, None, None, None, 7]) == expected
    unseeded = rows([None] * 6), rows([4, *[None] * 5])
    assert unseeded[1][0] == expected[0]
    assert expected[1] not in (unseeded[0][1], unseeded[1][1])
    rows([4, 7])
    assert (rows([None] * 6), rows([4, *[None] * 5])) == unseeded
    with pytest.raises(ValueError, match=r"each of the 6 environments.*each of the 2 rows"):
        rows([1, 2, 3])
    with pytest.raises(ValueError, match="seed"):
        rows([4, -5, 6, 7, 8, 9])

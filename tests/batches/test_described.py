"""A batch describes itself, and so does its file."""

import enum
import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.experiments.test_stored_files import ODD_NAMES
from tests.rollouts.games import SPREAD, Clock, Nested
from tests.support.scripted import Fixed, ScriptedParallel

HERE = Path(__file__).parent
ABOUT = ("env_type", "possible_agents", "observation_spaces", "action_spaces", "state_space")
METADATA = {"name": "é\ud800", 3: [1.5, None, (True, b"\0")], "deep": {(1, 2): 2**70, "value": {}}}


def sample(game, length=12, **options):
    with mw.RolloutWorker(game, rollout_fragment_length=length, seed=0, **options) as worker:
        return worker.sample()


def about(batch):
    return [getattr(batch, name) for name in (*ABOUT, "finished_episodes", "metadata")]


def reloaded(batch, folder):
    batch.save(folder / "batch.npz")
    return mw.SampleBatch.load(folder / "batch.npz")


def rare_spaces():
    seen = [("z", spaces.Box(0, 1, (2,), bool)), ("a", spaces.MultiBinary([2, 3]))]
    seen.append(("bits", spaces.MultiBinary(2)))
    choices = spaces.MultiDiscrete([[2, 3]], np.int32, start=[[-1, 4]])
    return Fixed(spaces.Dict(seen), [choices, spaces.Discrete(3, start=-1)])


@pytest.mark.parametrize(
    ("game", "options"),
    [
        (Nested, {}),
        (rare_spaces, {}),
        ("openspiel:kuhn_poker", {"observation_type": "string"}),
        ("pettingzoo:mpe/simple_tag-v4", {"with_state": True, "max_cycles": 3}),
    ],
)
def test_the_description_is_the_environments_and_comes_back(game, options, tmp_path):
    batch, env = sample(game, **options), mw.make(game, **options)
    for name in ABOUT[:4]:
        assert getattr(batch, name) == getattr(env, name)
    assert (batch.state_space is None) == (not env.extra_spec())
    batch.metadata.update(METADATA)
    assert batch.finished_episodes
    for other in (reloaded(batch, tmp_path), pickle.loads(pickle.dumps(batch))):
        assert other == batch
        assert about(other) == about(batch)
        assert repr(about(other)[:4]) == repr(about(batch)[:4])  # dtypes and order too


def test_any_plain_agent_comes_back(tmp_path):
    agents = [*ODD_NAMES, 0, ("red", 1), b"red", None, 2.5]
    batch = sample(ScriptedParallel, 3, lives=dict.fromkeys(agents, (0, 2, False)))
    assert about(reloaded(batch, tmp_path)) == about(batch)
    assert list(batch.finished_episodes[0].returns) == agents


def test_another_agent_is_saved_as_its_text_only_on_request(tmp_path):
    side = enum.Enum("Side", ["LEFT"]).LEFT
    batch = sample(ScriptedParallel, 3, lives=dict.fromkeys([side, "Side.LEFT"], (0, 2, False)))
    with pytest.raises(ValueError, match="agents_as_text=True"):
        batch.save(tmp_path / "batch.npz")
    batch.save(tmp_path / "batch.npz", agents_as_text=True)
    loaded = mw.SampleBatch.load(tmp_path / "batch.npz")
    assert loaded == batch
    assert list(loaded.finished_episodes[0].returns) == ["Side.LEFT (2)", "Side.LEFT"]


def test_metadata_takes_arrays_and_refuses_objects(tmp_path):
    batch = sample(Clock)
    batch.metadata["weights"] = np.eye(2, dtype=np.float32)
    weights = reloaded(batch, tmp_path).metadata["weights"]
    np.testing.assert_array_equal(weights, batch.metadata["weights"], strict=True)
    batch.metadata["deep"] = [{"f": print}]
    with pytest.raises(ValueError, match=r"metadata\['deep'\]\[0\]\['f'\] without pickle"):
        batch.save(tmp_path / "batch.npz")


def test_each_state_is_stored_once_even_after_a_change(tmp_path):
    batch = sample(SPREAD, 10, with_state=True, policy_mapping_fn=str)
    batch["agent_1"]["state"][3] = np.nan
    loaded = reloaded(batch, tmp_path)
    assert loaded == batch
    with np.load(tmp_path / "batch.npz") as arrays:
        assert [len(each) for each in arrays.values() if each.shape[1:] == (54,)] == [11 + 1]
    loaded["agent_0"]["state"][...] = 0  # each column is the caller's own
    assert loaded["agent_2"]["state"].any()


def test_joining_keeps_what_holds_for_all(tmp_path):
    first, second, other = sample(Clock), sample(Clock, worker_index=1), sample(Clock, agents=2)
    first.metadata.update(a=1, b=1)
    second.metadata.update(a=1, b=2)
    with pytest.raises(ValueError, match=r"different values under \['b'\].*Delete"):
        mw.SampleBatch.concatenate([first, second])
    second.metadata["c"] = second.metadata.pop("b")
    whole = mw.SampleBatch.concatenate([first, second])
    assert about(whole)[:5] == about(first)[:5]
    assert [each.episode_id for each in whole.finished_episodes] == [0, 2**40]
    assert (whole.metadata, first.metadata) == ({"a": 1, "b": 1, "c": 2}, {"a": 1, "b": 1})
    mixed = mw.SampleBatch.concatenate([first, other])
    assert mixed.possible_agents is None
    assert about(reloaded(mixed, tmp_path)) == about(mixed)


def test_equal_metadata_may_be_joined():
    batches = [sample(Clock), sample(Clock)]
    for batch in batches:
        batch.metadata["about"] = {"weights": np.array([1, np.nan]), "notes": ["text", None]}
    assert mw.SampleBatch.concatenate(batches).metadata["about"]["notes"] == ["text", None]
    batches[1].metadata["about"]["weights"][0] = 2
    with pytest.raises(ValueError, match="different values"):
        mw.SampleBatch.concatenate(batches)


def test_version_1_describes_nothing():
    batch = mw.SampleBatch.load(HERE / "batch_v1.npz")
    assert about(batch) == [*[None] * 5, [], {}]
    assert batch.episodes("b")["t"].tolist() == [[[0], [1], [2]]]


def test_version_2_opens():
    """Never write this file again."""
    batch = mw.SampleBatch.load(HERE / "batch_v2.npz")
    assert (batch.env_type, batch.possible_agents) == ("parallel", ["red", ("blue", 1)])
    assert batch.metadata == METADATA
    assert batch.action_spaces["red"] == spaces.Discrete(4)
    assert batch.observation_spaces["red"]["vector"] == spaces.Box(1, 9, (4,))
    assert batch.state_space == spaces.Box(0, 1000, (2,))
    (episode,) = batch.finished_episodes
    assert (episode.length, episode.policies) == (3, {"red": "p", ("blue", 1): "q"})
    assert episode.returns == {"red": 0, ("blue", 1): batch["q"]["reward"][:2].sum()}
    assert batch["p"]["reward"][:3].tolist() == [0, -0.5, 0.5]
    assert batch["p"]["memory"]["count"].tolist() == [5, 6, 7, 5]
    assert batch["p"]["next_state"][:, 0].tolist() == [1, 2, 3, 1]
    assert batch.episodes("q")["state"][..., 0].tolist() == [[0, 1], [0, 0]]


def test_damage_to_the_description_is_refused_or_changes_nothing(tmp_path):
    whole, path = (HERE / "batch_v2.npz").read_bytes(), tmp_path / "batch.npz"
    batch = mw.SampleBatch.load(HERE / "batch_v2.npz")
    refused = 0
    for place in range(0, len(whole), 151):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            loaded = mw.SampleBatch.load(path)
        except ValueError as error:
            refused += str(path) in str(error)
        else:
            assert (loaded, about(loaded)) == (batch, about(batch))
    assert refused > len(whole) / 151 / 2

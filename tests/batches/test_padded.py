"""`sequences` and `episodes`, against plain loops over the rows."""

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.arrays.nests import leaves, take
from tests.rollouts.counting import Counting
from tests.rollouts.games import TIC_TAC_TOE, Clock, Nested, Phoenix
from tests.support.scripted import FORMS


def later_batch(game, policies=None, mapping=None, mode="truncate_episodes", **options):
    """It begins in the middle of episodes, and misses a fragment."""
    with mw.RolloutWorker(game, policies, mapping, 20, mode, num_envs=3, seed=0, **options) as w:
        batches = [w.sample() for _ in range(5)]
    return mw.SampleBatch.concatenate([batches[4], batches[1], batches[2]])


def assert_holds(table, columns, places, shape, states=()):
    """`places` gives the row at each index. All else must be zeros."""
    assert table.keys() == {*columns, "filled"}
    assert table["filled"].shape == shape
    for index in np.ndindex(shape):
        assert table["filled"][index] == (index in places)
        for name in columns.keys() - set(states):
            for padded, flat in zip(leaves(table[name]), leaves(columns[name]), strict=True):
                assert padded.dtype == flat.dtype
                blank = "" if flat.dtype == object else 0
                assert np.all(padded[index] == (flat[places[index]] if index in places else blank))


@pytest.mark.parametrize("game", [*FORMS.values(), Phoenix, Nested, TIC_TAC_TOE])
@pytest.mark.parametrize("length", [1, 3, 16])
@pytest.mark.sweep_except(lambda game, length: length == 3 or game is Phoenix)
def test_sequences(game, length):
    batch = later_batch(game, None if game is Nested else Counting())
    rows = batch["default"]
    pieces = []
    keys = list(zip(rows["episode_id"], rows["agent_index"], rows["t"], strict=True))
    for row in sorted(range(len(keys)), key=keys.__getitem__):
        last = pieces[-1][-1] if pieces else None
        goes_on = last is not None and (*keys[last][:2], rows["next_t"][last]) == keys[row]
        if not goes_on or rows["terminal"][last] or len(pieces[-1]) == length:
            pieces.append([])
        pieces[-1].append(row)
    places = {(n, t): row for n, piece in enumerate(pieces) for t, row in enumerate(piece)}
    assert_holds(batch.sequences(length), rows, places, (len(pieces), length))


@pytest.mark.parametrize("mode", ["truncate_episodes", "complete_episodes"])
@pytest.mark.parametrize(
    ("mapping", "policy", "agents"),
    [(None, "default", [0, 1, 2, 3, 4]), (lambda agent: agent[:-2], "blue", [1, 3])],
)
def test_episodes(mode, mapping, policy, agents):
    batch = later_batch(FORMS["parallel"], None, mapping, mode, with_state=True)
    rows = batch[policy]
    ids = sorted(set(rows["episode_id"]))
    starts = {
        each: min(t for own in batch.values() for t in own["t"][own["episode_id"] == each])
        for each in ids
    }
    assert mode == "truncate_episodes" or set(starts.values()) == {0}
    places = {
        (ids.index(episode), t - starts[episode], agents.index(agent)): row
        for row, (episode, t, agent) in enumerate(
            zip(rows["episode_id"], rows["t"], rows["agent_index"], strict=True)
        )
    }
    shape = len(ids), max(t for _, t, _ in places) + 1, len(agents)
    table = batch.episodes(policy)
    assert_holds(table, rows, places, shape, ["state", "next_state"])
    for name in ("state", "next_state"):
        expected = np.zeros((*shape[:2], 2))
        for index, row in places.items():
            expected[index[:2]] = take(rows[name], row)
        np.testing.assert_array_equal(table[name], expected)


def test_an_agent_without_rows_keeps_its_place():
    with mw.RolloutWorker(Clock, None, None, 2, agents=3, lives={1: (5, 9)}) as worker:
        assert worker.sample().episodes()["filled"].tolist() == [[[True, False, True]] * 2]


def test_misuse_is_clear():
    batch = later_batch(TIC_TAC_TOE)
    for each in (batch, mw.SampleBatch(batch, 1)):
        with pytest.raises(ValueError, match="take turns"):
            each.episodes()
    with pytest.raises(ValueError, match="length"):
        batch.sequences(0)
    batch["default"]["filled"] = batch["default"]["t"]
    with pytest.raises(ValueError, match="Rename"):
        batch.sequences(2)
    with pytest.raises(ValueError, match="worker_index"):
        mw.SampleBatch.concatenate([later_batch(Clock)] * 2).episodes()


@pytest.mark.parametrize("extra", [0, 3])
def test_episodes_of_one_length(extra):
    batch = later_batch(FORMS["parallel"], None, None, "complete_episodes", with_state=True)
    tight = batch.episodes()
    longest = tight["filled"].shape[1]
    padded = batch.episodes(length=longest + extra)
    assert padded.keys() == tight.keys()
    for own, expected in zip(leaves(padded), leaves(tight), strict=True):
        widths = [(0, extra * (axis == 1)) for axis in range(own.ndim)]
        np.testing.assert_array_equal(own, np.pad(expected, widths), strict=True)
    refused = {longest - 1: f"has {longest} steps", 0: "length must", 10**30: "4 GiB"}
    for length, message in refused.items():
        with pytest.raises(ValueError, match=message):
            batch.episodes(length=length)

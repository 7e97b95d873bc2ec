"""Columns and metadata that are not plain arrays are kept as they are, or refused."""

import numpy as np
import pytest

import marl_wrappers as mw
from tests.rollouts.games import Clock, first_legal

MASKED = np.ma.array([1.0, 2, 3, 4], mask=[False, True, False, False])
DATES = np.array(["2020-01-01", "NaT", "2021-01-01", "2022-01-01"], "datetime64[ns]")


def batch_with(**columns):
    with mw.RolloutWorker(Clock, first_legal, None, 4, agents=1) as worker:
        batch = worker.sample()
    batch["default"].update(columns)
    return batch


@pytest.mark.parametrize(
    "value",
    [DATES[0], np.datetime64("2020-01-01"), np.timedelta64(5, "ns"), np.ones(1, "i4,f4")[0]],
)
def test_a_scalar_with_a_unit_or_fields_is_saved_as_an_array(value, tmp_path):
    batch = batch_with()
    batch.metadata["when"] = [value]
    with pytest.raises(ValueError, match=r"metadata\['when'\]\[0\].*np\.asarray"):
        batch.save(tmp_path / "batch.npz")
    batch.metadata["when"] = np.asarray(value)
    batch.save(tmp_path / "batch.npz")
    loaded = mw.SampleBatch.load(tmp_path / "batch.npz").metadata["when"]
    assert (loaded.dtype, loaded[()]) == (value.dtype, value)


@pytest.mark.parametrize("value", [MASKED, np.ones(2, "i4,f4").view(np.recarray)])
def test_metadata_of_an_array_subclass_is_refused(value, tmp_path):
    batch = batch_with()
    batch.metadata["odd"] = value
    with pytest.raises(ValueError, match=type(value).__name__):
        batch.save(tmp_path / "batch.npz")
    batch.metadata.update(odd=np.asarray(value), mask=MASKED.mask)
    batch.save(tmp_path / "batch.npz")
    loaded = mw.SampleBatch.load(tmp_path / "batch.npz").metadata
    assert (loaded["odd"].tolist(), loaded["mask"][1]) == (np.asarray(value).tolist(), True)


def test_metadata_that_differs_only_in_its_mask_is_not_joined():
    first, second = batch_with(), batch_with()
    first.metadata["scores"], second.metadata["scores"] = MASKED, MASKED.data
    with pytest.raises(ValueError, match="scores"):
        mw.SampleBatch.concatenate([first, second])


@pytest.mark.parametrize(
    "use",
    [
        lambda batch: batch.save("batch.npz"),
        lambda batch: batch.sequences(2),
        lambda batch: batch.episodes(),
        lambda batch: mw.SampleBatch.concatenate([batch]),
        lambda batch: mw.SampleBatch(batch, 4),
    ],
)
def test_a_masked_column_never_loses_its_mask(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batch = batch_with(own={"score": MASKED})
    assert batch == batch_with(own={"score": MASKED}) != batch_with(own={"score": MASKED.data})
    assert batch.trajectories()[0]["own"]["score"].tolist() == [1, None, 3, 4]
    with pytest.raises(ValueError, match=r"masked array.*filled"):
        use(batch)
    use(batch_with(score=MASKED.filled(), mask=np.ma.getmaskarray(MASKED)))


def test_a_policy_cannot_attach_a_masked_column():
    with (
        mw.RolloutWorker(Clock, lambda seen: (first_legal(seen), {"own": MASKED})) as worker,
        pytest.raises(ValueError, match="masked array"),
    ):
        worker.sample()


@pytest.mark.parametrize(
    "column", [[1, 2, 3, 4], list("abcd"), [[0.5, np.nan], [1, 1], [2, 2], [3, 3]], list(DATES)]
)
@pytest.mark.parametrize("nest", [lambda leaf: leaf, lambda leaf: {"deep": (leaf,)}])
def test_a_list_is_as_good_as_an_array(column, nest, tmp_path):
    listed, arrays = batch_with(own=nest(column)), batch_with(own=nest(np.array(column)))
    assert listed == arrays
    assert listed != batch_with(own=nest(column[::-1]))
    listed.save(tmp_path / "batch.npz")
    assert mw.SampleBatch.load(tmp_path / "batch.npz") == listed
    assert mw.SampleBatch.concatenate([listed]) == arrays
    for use in (
        lambda batch: batch.trajectories()[0],
        lambda batch: next(batch.minibatches(3, seed=0)),
        lambda batch: batch.sequences(3),
        lambda batch: batch.episodes(),
    ):
        assert mw.SampleBatch({"": use(listed)}, 0) == mw.SampleBatch({"": use(arrays)}, 0)

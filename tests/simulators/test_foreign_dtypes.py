import ml_dtypes
import numpy as np
import pytest

import marl_wrappers as mw


def test_a_dtype_of_jax_is_refused_and_not_stored_as_raw_bytes(tmp_path):
    batch = mw.SampleBatch({"p": {"value": np.ones(2, ml_dtypes.bfloat16)}}, 2)
    with pytest.raises(ValueError, match=r"bfloat16.*astype\(np.float32\)"):
        batch.save(tmp_path / "batch.npz")
    batch["p"]["value"] = batch["p"]["value"].astype(np.float32)
    batch.save(tmp_path / "batch.npz")
    assert mw.SampleBatch.load(tmp_path / "batch.npz") == batch

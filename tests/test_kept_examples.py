"""Each kept batch and checkpoint loads with all that plain NumPy finds in its file.

The tests beside these files check what the values mean. Never write one of the files again.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.batches import storage
from marl_wrappers.experiments import checkpoints

TESTS = Path(__file__).parent
BATCHES = sorted(TESTS.glob("batches/batch_v*.npz"))
CHECKPOINTS = sorted(TESTS.glob("experiments/stored/**/*.npz"))


def name_of(path):
    return path.relative_to(TESTS).as_posix()


def read(path):
    with np.load(path) as stored:
        arrays = dict(stored)
    return json.loads(arrays.pop("header").tobytes()), arrays


def columns_of(node, arrays):
    """Follows the manual's description of the stored format."""
    match node:
        case {"dict": entries}:
            return {key: columns_of(part, arrays) for key, part in entries}
        case {"tuple": parts}:
            return tuple(columns_of(part, arrays) for part in parts)
        case {"text": name}:
            return np.array(json.loads(arrays[name].tobytes()), object)
        case {"shared": name, "rows": rows}:
            return arrays[name][arrays[rows]]
    return arrays[node["array"]]


def exactly(value):
    """A nest of arrays as plain values, which are equal only with equal dtypes and bytes."""
    if isinstance(value, dict):
        return {key: exactly(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(exactly, value))
    return value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()


@pytest.mark.parametrize(
    ("paths", "newest"), [(BATCHES, storage.VERSION), (CHECKPOINTS, checkpoints.VERSION)]
)
def test_each_version_has_an_example(paths, newest):
    assert {read(path)[0]["version"] for path in paths} == set(range(1, newest + 1))


@pytest.mark.parametrize("path", BATCHES, ids=name_of)
def test_a_batch_has_every_stored_column(path):
    header, arrays = read(path)
    batch = mw.SampleBatch.load(path)
    assert batch.env_steps == header["env_steps"]
    assert exactly(dict(batch)) == exactly(columns_of(header["columns"], arrays))


@pytest.mark.parametrize("path", CHECKPOINTS, ids=name_of)
def test_a_checkpoint_has_every_stored_entry_and_counter(path):
    header, arrays = read(path)
    checkpoint = checkpoints.load(path)
    renamed = header.get("renamed", {})
    loaded = {
        renamed.get(f"{part}/{key}", f"{part}/{key}"): array
        for part in ("executor", "statistics", "opponent", "opponent_statistics")
        for key, array in getattr(checkpoint, part).items()
    }
    assert exactly(loaded) == exactly(arrays)
    assert header["progress"].items() <= checkpoint.progress.model_dump().items()

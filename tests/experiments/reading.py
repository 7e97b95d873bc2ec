"""Reads and edits a run's files, without the code under test."""

import csv
import json
import struct

import numpy as np

GUESS = "tests.experiments.games:Guess"
PERFECT = "tests.experiments.games:Perfect"


def rows(folder):
    """The rows of a run, timings aside."""
    with (folder / "episodes.csv").open(encoding="utf-8", newline="") as file:
        found = list(csv.DictReader(file))
    for row in found:
        assert float(row.pop("wall_time")) > 0
        assert float(row.pop("steps_per_second")) > 0
    return found


def column(folder, name, kind=float):
    return [kind(row[name]) for row in rows(folder)]


def checkpoints(folder):
    return sorted((folder / "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rewrite(path, header=(), **entries):
    with np.load(path) as stored:
        arrays = dict(stored)
    changed = json.loads(arrays.pop("header").item()) | dict(header)
    np.savez(path, header=np.bytes_(json.dumps(changed)), **arrays | entries)


def scalars(folder, tag):
    """The (step, value) pairs of one curve in the event files."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    found = []
    for path in sorted(folder.rglob("events.out.tfevents.*")):
        with path.open("rb") as file:
            while head := file.read(12):
                data = file.read(struct.unpack("<QI", head)[0])
                assert struct.unpack("<I", file.read(4))[0] == masked_crc32c(data)
                event = Event.FromString(data)
                found += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return found

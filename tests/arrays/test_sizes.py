"""The one rule on sizes."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.arrays import sizes
from marl_wrappers.arrays.nests import leaves
from marl_wrappers.core.environment import stack_of
from marl_wrappers.core.layout import check_rows, step_bytes
from tests.rollouts.games import SPREAD, TIC_TAC_TOE, Clock
from tests.support.scripted import Fixed

ATARI = spaces.Box(0, 255, (210, 160, 3), np.uint8)


@pytest.mark.skipif(sys.platform != "linux", reason="It caps memory as Linux does.")
def test_every_size_is_refused_or_harmless_at_a_billion(tmp_path):
    paths = [Path(mw.__file__).parents[1], Path(__file__).parents[2]]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.oversized"],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout.splitlines()[-1])
    for text, raised in outcomes["refused"]:
        assert raised.startswith("ValueError"), (text, raised)
        assert text in raised
        assert "the limit is 4 GiB" in raised or "at most" in text or "less than" in text
    assert not any(outcomes["accepted"]), outcomes["accepted"]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_1024_rows_of_stacked_atari_frames_pass(dtype):
    row = mw.CastObservation(mw.FrameStack(mw.wrap(Fixed(ATARI)), 4), dtype)
    layout = dataclasses.replace(stack_of(row).layout, num_envs=1024)
    frames = 1024 * 2 * 4 * 210 * 160 * 3 * np.dtype(dtype).itemsize
    assert frames < step_bytes(layout) < 1.01 * frames
    check_rows(layout)


class Consoles(mw.BatchedParallelAdapter):
    """Two players on Atari. It is never played."""

    def __init__(self):
        players = ["agent_0", "agent_1"]
        super().__init__(dict.fromkeys(players, ATARI), dict.fromkeys(players, spaces.Discrete(18)))

    reset = step = report = None


def test_a_wrapper_cannot_take_a_step_past_the_limit():
    with mw.make_vector(Consoles, 1024) as vector:
        stacked = mw.FrameStack(vector, 4)  # its zeros take no memory before the first step
        assert stacked.observation_spec()["agent"].observation.shape == (1024, 2, 4, 210, 160, 3)
        with pytest.raises(ValueError, match=r"under CastObservation would take 6\.1\d GiB"):
            mw.CastObservation(stacked, np.float64)
        with pytest.raises(ValueError, match=r"n=32 .* shrink the observations first"):
            mw.FrameStack(vector, 32)
        small = mw.FrameStack(mw.ResizeObservation(vector, 10, 10), 32)
        assert small.observation_spaces["agent_0"].shape == (32, 10, 10, 3)


@pytest.mark.parametrize(
    ("game", "options"),
    [
        (SPREAD, {"with_state": True}),
        (SPREAD, {"count_steps_by": "agent_steps"}),
        (SPREAD, {"policy_mapping_fn": str, "record": ["agent_0"]}),
        (TIC_TAC_TOE, {}),
    ],
)
def test_a_batch_is_judged_by_about_its_real_size(monkeypatch, game, options):
    with mw.RolloutWorker(game, rollout_fragment_length=30, **options) as worker:
        batch = worker.sample()
    real = sum(leaf.nbytes for leaf in leaves(dict(batch)))
    monkeypatch.setattr(sizes, "MAX_BYTES", int(1.25 * real))
    mw.RolloutWorker(game, rollout_fragment_length=30, **options).close()
    monkeypatch.setattr(sizes, "MAX_BYTES", real - 1)
    with pytest.raises(ValueError, match="rollout_fragment_length=30"):
        mw.RolloutWorker(game, rollout_fragment_length=30, **options)
    with mw.RolloutWorker(game, rollout_fragment_length=15, **options) as worker:
        shorter = [worker.sample(), worker.sample()]
    assert mw.SampleBatch.concatenate(shorter).agent_steps == batch.agent_steps


def test_the_ways_out_that_need_no_padding_or_one_hot_form():
    with mw.RolloutWorker(TIC_TAC_TOE, rollout_fragment_length=9) as worker:
        batch = worker.sample()
    with pytest.raises(ValueError, match=r"trajectories\(\)"):
        batch.sequences(10**12)
    assert sum(len(each["t"]) for each in batch.trajectories()) == 9
    env = mw.wrap(Fixed(spaces.Discrete(10**12)))
    with pytest.raises(ValueError, match="CastObservation"):
        mw.FlattenObservation(env)
    flat = mw.FlattenObservation(mw.CastObservation(env, np.float64))
    assert flat.reset().observation["agent_0"].observation.shape == (1,)


def test_the_table_of_agent_ids_is_counted_before_it_is_made(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_BYTES", 100 * 100 * 4 - 1)
    with pytest.raises(ValueError, match="ids of 100 agents"):
        mw.AppendAgentId(mw.make(Clock, agents=100))

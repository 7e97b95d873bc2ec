"""What a learner's run adds to a bare loop of `sample()` and `learn()`."""

import tempfile
from collections.abc import Iterator

import numpy as np

import marl_wrappers as mw
from benchmarks.rollouts import SPREAD, stand_still
from benchmarks.timing import Row, race
from marl_wrappers.experiments import run_experiment

NUM_ENVS, BATCH, BATCHES = 64, 1600, 8


class Idle(mw.Policy):
    """It learns nothing, so no time of its own hides that of the run."""

    worker_options = {"rollout_fragment_length": BATCH}  # noqa: RUF012

    def act(self, seen: mw.OLT, context: mw.PolicyContext) -> np.ndarray:
        return stand_still(seen)

    def learn(self, batch: mw.SampleBatch) -> dict[str, float]:
        return {"reward": batch["default"]["reward"].mean()}

    def state_dict(self) -> dict[str, np.ndarray]:
        return {}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        pass


def _bare() -> int:
    learner = Idle()
    with mw.RolloutWorker(SPREAD, learner, None, BATCH, num_envs=NUM_ENVS, seed=0) as worker:
        for _ in range(BATCHES):
            learner.learn(worker.sample())
    return BATCH * BATCHES


def _run() -> int:
    settings = {"num_envs": NUM_ENVS, "steps": BATCH * BATCHES, "seed": 0}
    with tempfile.TemporaryDirectory() as folder:
        (summary,) = run_experiment(
            SPREAD, output_dir=folder, learner=f"{__name__}:Idle", **settings
        )
    return summary.steps


def rows() -> Iterator[Row]:
    """Each side also makes its environments, and the run writes its folder and a checkpoint."""
    result = race({"bare": _bare, "run": _run}, rounds=5)
    work = "A learner's run over a bare loop of sample() and learn(): 64 of simple_spread"
    yield Row(work, result.ratio("run", "bare"), 1.1, None, result.microseconds(), cost=True)

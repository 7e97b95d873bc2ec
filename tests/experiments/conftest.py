import pytest

from marl_wrappers.experiments import run_experiment
from tests.experiments.reading import GUESS


@pytest.fixture
def run(tmp_path):
    """Runs an experiment under seed 1 and gives its folder."""

    def start(run_id="a", env=GUESS, **settings):
        run_experiment(env, output_dir=tmp_path / "runs", run_id=run_id, **{"seed": 1} | settings)
        return tmp_path / "runs" / run_id

    return start

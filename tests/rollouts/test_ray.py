import pytest

import marl_wrappers as mw
from benchmarks.isolated_ray import run_isolated
from tests.rollouts.games import Clock


@pytest.mark.timeout(560)
def test_scenarios_on_a_real_cluster():
    arguments = ["-q", "-p", "no:cacheprovider", "--durations=5", "tests/rollouts/ray_scenarios.py"]
    output = run_isolated("-m", "pytest", *arguments)
    print(output)
    assert " passed" in output
    assert "skipped" not in output


@pytest.mark.parametrize(
    "options",
    [
        {"num_actors": 0},
        {"wait_timeout": 0},
        {"worker_index": 1},
        {"actor_options": {"max_restarts": 1}},
    ],
)
def test_bad_arguments_are_refused_before_ray_is_needed(options):
    with pytest.raises(ValueError, match=next(iter(options.get("actor_options", options)))):
        mw.RayRolloutPool(Clock, **options)

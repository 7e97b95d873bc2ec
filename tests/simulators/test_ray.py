from benchmarks.isolated_ray import run_isolated
from tests.simulators.ray_pool import IDS


def test_an_actor_gives_what_a_local_worker_gives():
    output = run_isolated("-m", "tests.simulators.ray_pool", timeout=220)
    assert output.count("is equal") == len(IDS)

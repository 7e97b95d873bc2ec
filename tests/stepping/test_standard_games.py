"""The learning targets of lbforaging and rware with no options, against their raw selves."""

import gymnasium
import pytest

from tests.support.targets import PATHS, in_a_loop, in_a_rollout_worker, replay_on_gym_lists

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
FORAGING = "lbforaging:Foraging-5x5-2p-1f-v3"
WAREHOUSE = "rware:rware-tiny-2ag-v2"


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.sweep_except(lambda path: path is in_a_rollout_worker)
def test_foraging_is_truncated_unless_all_food_is_eaten(path):
    limit = 6
    kinds = set()
    for played in path(f"gymnasium:{FORAGING}", range(120), max_episode_steps=limit):
        raw = gymnasium.make(FORAGING, disable_env_checker=True).unwrapped
        raw._max_episode_steps = limit
        replay_on_gym_lists(raw, played)
        eaten = not raw.field.any()
        assert set(played.discounts.values()) == {0 if eaten else 1}
        kinds.add((eaten, len(played.actions) == limit))
    assert kinds == {(False, True), (True, False), (True, True)}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.sweep_except(lambda path: path is in_a_loop)
def test_a_warehouse_is_truncated_at_its_limit(path):
    for played in path(f"gymnasium:{WAREHOUSE}", range(2)):
        flags = replay_on_gym_lists(gymnasium.make(WAREHOUSE, disable_env_checker=True), played)
        assert (flags, len(played.actions)) == ((True, False), 500)
        assert set(played.discounts.values()) == {1}

from functools import partial

import pytest

import marl_wrappers as mw
from examples.search import against_random
from tests.support.futures import future
from tests.support.playing import assert_same, differ, history


@pytest.mark.parametrize(
    ("env_id", "make"),
    [
        ("pgx:leduc_holdem", partial(mw.make_vector, num_envs=5)),
        ("pgx:kuhn_poker", mw.make),
        ("jaxmarl:switch_riddle", partial(mw.make_vector, num_envs=4, num_workers=1)),
    ],
)
def test_the_future_repeats_and_a_seed_changes_it(env_id, make):
    with make(env_id) as env:
        for position in range(6):
            timestep = history(env, position)[-1]
            snapshot = env.snapshot()
            expected = future(env, timestep, 20)
            reseeded = future(env, env.restore(snapshot, seed=1), 20)
            assert_same(future(env, env.restore(snapshot), 20), expected)
            assert_same(future(env, env.restore(snapshot, seed=1), 20), reseeded)
            assert differ(reseeded, expected)


def test_a_seed_reaches_the_chance_within_an_episode():
    env = mw.make("pgx:2048")
    timestep = env.reset(seed=0)
    snapshot = env.snapshot()
    assert differ(future(env, timestep, 5), future(env, env.restore(snapshot, seed=1), 5))


def test_vmas_is_refused():
    env = mw.make_vector("vmas:balance", 2)
    env.reset()
    with pytest.raises(TypeError, match=r"VmasAdapter has no snapshot"):
        env.snapshot()


def test_the_search_example_beats_random_play():
    assert against_random("pgx:connect_four", 6, 25)["search"].wins >= 5

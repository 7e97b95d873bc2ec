"""A masked action is an error in every export, and the option that the error names replaces it."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.exports.scripted import Echo

pytestmark = pytest.mark.filterwarnings("error")


def to_all(export, action):
    export.step(dict.fromkeys(["echo_0", "echo_1"], action))


def in_turns(export, action):
    export.step(action)
    export.step(action)


def as_one(export, action):
    export.step(action)


def as_batch(export, action):
    export.step([action] * export.num_envs)


def as_decisions(export, action):
    for _ in range(2 if export.environment.env_type == "sequential" else 1):
        count = len(export.get_steps("echo")[0])
        export.set_actions("echo", mw.ActionTuple(discrete=np.full((count, 1), action)))
        export.step()


TURNS = {"env_type": "sequential"}
EXPORTS = {
    "parallel": (mw.to_pettingzoo, to_all),
    "AEC": (partial(mw.to_pettingzoo, **TURNS), in_turns),
    "gymnasium": (partial(mw.to_gymnasium, agent="echo_0"), as_one),
    "gymnasium in turns": (partial(mw.to_gymnasium, agent="echo_1", **TURNS), as_one),
    "dm_env": (mw.to_dm_env, to_all),
    "dm_env in turns": (partial(mw.to_dm_env, **TURNS), in_turns),
    "dm_env of one": (partial(mw.to_dm_env, agent="echo_1"), as_one),
    "gymnasium_vector": (partial(mw.to_gymnasium_vector, num_envs=2), as_batch),
    "behaviors": (mw.to_behaviors, as_decisions),
    "behaviors in turns": (partial(mw.to_behaviors, **TURNS), as_decisions),
    "behaviors of a vector": (partial(mw.to_behaviors, num_envs=2), as_decisions),
    "behaviors of a vector in turns": (partial(mw.to_behaviors, num_envs=2, **TURNS), as_decisions),
}


def started(name, mask, **options):
    """The export, a function that plays one round, and what the first backend has received."""
    make, play = EXPORTS[name]
    export = make(partial(Echo, spaces.Discrete(len(mask)), mask=mask), **options)
    export.reset(seed=0)
    backend = np.ravel(export.environment.environment)[0]
    return partial(play, export), backend.received


@pytest.mark.parametrize("name", EXPORTS)
def test_a_masked_action_is_refused_and_nothing_moves(name):
    play, received = started(name, [0, 1, 0])
    with pytest.raises(mw.IllegalActionError, match=r"masked.*give to_\w+ replace_masked=True"):
        play(2)
    play(1)
    assert received == [{"echo_0": 1, "echo_1": 1}]


@pytest.mark.parametrize("name", EXPORTS)
def test_the_option_replaces_it_without_a_warning(name):
    play, received = started(name, [0, 1, 0], replace_masked=True)
    play(0)
    play(2)
    assert received == [{"echo_0": 1, "echo_1": 1}] * 2


@pytest.mark.parametrize("name", EXPORTS)
def test_the_replacement_follows_the_seed(name):
    runs = [started(name, [0] + [1] * 999, replace_masked=True) for _ in range(2)]
    for play, _ in runs:
        play(0)
    assert runs[0][1] == runs[1][1] != []


@pytest.mark.parametrize("replace_masked", [False, True])
@pytest.mark.parametrize("name", EXPORTS)
def test_the_option_is_no_way_out_for_an_action_out_of_range(name, replace_masked):
    play, received = started(name, [0, 1, 0], replace_masked=replace_masked)
    with pytest.raises(mw.IllegalActionError, match="out of range") as caught:
        play(3)
    assert "replace_masked" not in str(caught.value)
    assert received == []


def test_the_same_move_twice_in_chess_is_an_error():
    env = mw.to_gymnasium("openspiel:chess", "player_1")
    move = env.reset(seed=0)[1]["action_mask"].argmax()
    env.step(move)
    with pytest.raises(mw.IllegalActionError, match="replace_masked=True"):
        env.step(move)


def test_no_advice_to_move_a_mask_that_an_observation_cannot_hold():
    space = spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(1)])
    export = mw.to_pettingzoo(partial(Echo, space, mask=([1, 0], [1])))
    export.reset()
    with pytest.raises(mw.IllegalActionError, match="replace_masked=True") as caught:
        to_all(export, (1, [0]))
    assert "mask_in" not in str(caught.value)

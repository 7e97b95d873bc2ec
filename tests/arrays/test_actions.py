import copy

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.arrays.nests import take
from tests.support.playing import assert_fits_specs, assert_same, play
from tests.support.scripted import Fixed

DISCRETE, BOX = spaces.Discrete(3), spaces.Box(-1, 1, (2,))
BRANCHES = spaces.MultiDiscrete([2, 3])
NESTED = spaces.Dict({"move": DISCRETE, "aim": spaces.Tuple([BOX, spaces.MultiBinary(2)])})
GOOD_NEST = {"move": 0, "aim": ([0, 0], [0, 1])}
SPACES = [
    DISCRETE,
    spaces.Discrete(3, start=-1),
    BOX,
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Box(np.array([0, -np.inf]), np.array([np.inf, 0]), dtype=np.float64),
    spaces.Box(-3, 3, (2, 2), np.int8),
    BRANCHES,
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 1], [0, -1]]),
    spaces.MultiBinary(3),
    NESTED,
]
BAD = [
    *[(DISCRETE, None, 0, bad) for bad in (3, -1, 0.5, np.nan, np.inf, [0], "0", None, 2**70, 1j)],
    (DISCRETE, None, 0, np.uint64(2**63 + 1)),
    (DISCRETE, [1, 0, 1], 0, 1),
    (DISCRETE, [1, 0, 1], 0, np.array(1.0)),
    (spaces.Discrete(3, start=-1), [0, 1, 1], 0, -1),
    *[(BOX, None, [0, 0], bad) for bad in ([0, np.nan], [0], 0, [[0, 0]], ["a", "b"], [0, [1]])],
    *[(BRANCHES, None, [0, 0], bad) for bad in ([2, 0], [0, -1], [0, 0.5], [0])],
    (BRANCHES, ([1, 1], [1, 0, 1]), [0, 0], [1, 1]),
    (BRANCHES, np.array([1, 1, 1, 0, 1]), [0, 0], [1, 1]),
    (spaces.MultiDiscrete([[2], [3]]), (([1, 1],), ([1, 0, 1],)), [[0], [0]], [[0], [1]]),
    (spaces.MultiBinary(2), None, [0, 0], [0, 2]),
    *[(NESTED, None, GOOD_NEST, bad) for bad in (0, {"move": 0}, {**GOOD_NEST, "aim": ([0, 0],)})],
    (NESTED, {"move": [1, 0, 1]}, GOOD_NEST, {**GOOD_NEST, "move": 1}),
]


@pytest.mark.parametrize(("space", "mask", "good", "bad"), BAD)
def test_a_bad_action_is_refused_before_the_backend_moves(space, mask, good, bad):
    raw = Fixed(action_space=space, mask=mask)
    env = mw.wrap(raw)
    env.reset()
    with pytest.raises(mw.IllegalActionError, match=r"agent 'agent_1'.*Allowed: "):
        env.step({"agent_0": good, "agent_1": bad})
    assert raw.received == []
    assert env.step({"agent_0": good, "agent_1": good}).mid()


@pytest.mark.parametrize("bad", [0, 9, -1, 0.5, np.nan, [1], np.array([1]), None, "1", {"a": 1}])
@pytest.mark.parametrize("game", ["openspiel:tic_tac_toe", "pettingzoo:classic/tictactoe-v3"])
def test_a_bad_move_lists_the_legal_ones(game, bad):
    env = mw.make(game)
    env.reset()
    env.step(0)
    allowed = rf"{env.current_agent}.*Allowed: \[1, 2, 3, 4, 5, 6, 7, 8\]"
    with pytest.raises(mw.IllegalActionError, match=allowed):
        env.step(bad)
    assert env.step(1).observation.legal_actions.sum() == 7


@pytest.mark.parametrize("actions", [{"agent_0": 0}, [0, 0], None, 0])
def test_missing_actions(actions):
    env = mw.wrap(Fixed())
    env.reset()
    with pytest.raises(mw.IllegalActionError, match="agent_1"):
        env.step(actions)


@pytest.mark.parametrize("two", [2, 2.0, np.uint8(2), np.float32(2), np.array(2), np.array(2.0)])
def test_any_fitting_number_reaches_the_backend_as_an_int(two):
    raw = Fixed()
    env = mw.wrap(raw)
    env.reset()
    env.step({"agent_0": two, "agent_1": two, "bystander": "ignored"})
    assert raw.received == [{"agent_0": 2, "agent_1": 2}]
    assert type(raw.received[0]["agent_0"]) is int


def test_continuous_actions_pass_their_bounds_as_copies():
    raw = Fixed(action_space=BOX)
    env = mw.wrap(raw)
    env.reset()
    mine = np.array([5, -5], np.float32)
    env.step({"agent_0": mine, "agent_1": [1, 2]})
    assert raw.received[0]["agent_0"].tolist() == [5, -5]
    assert raw.received[0]["agent_1"].dtype == np.float32
    assert not np.shares_memory(raw.received[0]["agent_0"], mine)


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize("vector", [False, True])
def test_every_space_reaches_the_backend_intact(space, vector):
    def make():
        return Fixed(copy.deepcopy(space), space)

    env = mw.make_vector(make, 3) if vector else mw.make(make)
    raw = env.environment[1] if vector else env.environment
    for timestep, action in play(env, 4):
        assert_fits_specs(env, timestep)
        if action is not None:
            sent = take(action["agent"], (1, 0)) if vector else action["agent_0"]
            assert_same(raw.received[-1]["agent_0"], sent)
            assert space.contains(raw.received[-1]["agent_0"])


def test_masks_are_nested_like_the_action_space():
    space = spaces.Dict({"a": BRANCHES, "b": BOX})
    legal = mw.wrap(Fixed(action_space=space)).reset().observation["agent_0"].legal_actions
    assert_same(legal, {"a": (np.ones(2), np.ones(3)), "b": np.ones(2)})


def test_unchecked_masked_moves_are_left_to_pettingzoo_but_never_to_openspiel():
    env = mw.make("pettingzoo:classic/tictactoe-v3", check_actions=False)
    env.reset()
    env.step(0)
    closings = [env.step(0), env.step(None)]
    assert sorted((t.reward, t.discount) for t in closings) == [(-1, 0), (0, 0)]
    env = mw.make("openspiel:mnk", check_actions=False)
    env.reset()
    mask = env.step(0).observation.legal_actions
    with pytest.raises(mw.IllegalActionError, match="masked"):
        env.step(0)
    mask[0] = True
    with pytest.raises(mw.IllegalActionError, match="changed in place"):
        env.step(0)

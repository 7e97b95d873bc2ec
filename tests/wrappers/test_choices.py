"""`ActionLambda`, and the choice of entries to standardise."""

from functools import partial

import numpy as np
import pytest
import supersuit
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import assert_same, history, play, random_action
from tests.support.scripted import FORMS, Fixed

SPREAD = "pettingzoo:mpe/simple_spread-v4"


def test_action_lambda_gives_supersuits_values():
    make = partial(mw.make, SPREAD, continuous_actions=True)
    corners = np.eye(5, dtype=np.float32)
    env = mw.ActionLambda(make(), corners.__getitem__, spaces.Discrete(5))
    peer = supersuit.action_lambda_v1(
        make().environment, lambda action, _: corners[action], lambda _: spaces.Discrete(5)
    )
    peer.reset(seed=0)
    for timestep, action in list(play(env, 6))[1:]:
        seen = {agent: each.observation for agent, each in timestep.observation.items()}
        assert_same(seen, peer.step(action)[0])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("make", [mw.make, partial(mw.make_vector, num_envs=3)])
def test_masks_follow_the_function(form, make):
    table = np.array([3, 3, 0, 2, 1, 0])
    plain = make(FORMS[form])
    env = mw.ActionLambda(make(FORMS[form]), lambda a: table[a - 1], spaces.Discrete(6, start=1))
    rng = np.random.default_rng(0)
    ours, theirs = env.reset(seed=0), plain.reset(seed=0)
    for _ in range(50):
        action = random_action(env, ours, rng)
        if form == "sequential":
            pairs = [(ours.observation, theirs.observation)]
            inner = table[action - 1]
        else:
            pairs = zip(ours.observation.values(), theirs.observation.values(), strict=True)
            inner = {key: table[each - 1] for key, each in action.items()}
        for found, expected in pairs:
            assert_same(found, expected._replace(legal_actions=expected.legal_actions[..., table]))
        ours, theirs = env.step(action), plain.step(inner)


def test_the_function_sees_each_real_action_once_as_a_backend_would():
    given = []

    def record(action):
        given.append(action)
        return action

    env = mw.ActionLambda(mw.make_vector(partial(FORMS["parallel"], None), 2), record)
    timesteps = history(env, 20)[:-1]
    assert len(given) == sum((~s.terminal).sum() for t in timesteps for s in t.observation.values())
    assert set(map(type, given)) == {int}


def test_one_choice_can_stand_for_a_nested_action():
    old = spaces.Dict(move=spaces.MultiDiscrete([2, 2]), say=spaces.Box(0, 1, (1,)))
    make = partial(Fixed, action_space=old, mask={"move": ([1, 1], [0, 1])})

    def split(choice):
        return {"move": divmod(choice, 2), "say": [0.5]}

    env = mw.ActionLambda(mw.make_vector(make, 2), split, lambda _: spaces.Discrete(5))
    # The last choice is outside the old space. It is not hidden, so that the mistake shows.
    assert env.reset().observation["agent"].legal_actions[0, 0].tolist() == [0, 1, 0, 1, 1]
    with pytest.raises(mw.IllegalActionError, match=r"(?s)row 1.*out of range.*ActionLambda"):
        env.step({"agent": [[1, 3], [3, 4]]})
    env.step({"agent": [[1, 3], [3, 1]]})
    moves = [each["move"].tolist() for raw in env.environment for each in raw.received[0].values()]
    assert moves == [[0, 1], [1, 1], [1, 1], [0, 1]]
    with pytest.raises(TypeError, match="needs a function"):
        mw.ActionLambda(env, 3)


def test_only_the_chosen_entries_are_standardised():
    space = spaces.Dict(size=spaces.Box(0, 50, (3,)), kind=spaces.Discrete(4), name=spaces.Text(5))
    env = mw.StandardizeObservation(mw.wrap(Fixed(space)), keys=["size"])
    sizes = []
    for ours, plain in zip(history(env, 4), history(mw.wrap(Fixed(space)), 4), strict=True):
        sizes += [each.observation["size"] for each in plain.observation.values()]
        expected = plain.observation["agent_1"].observation
        expected["size"] = (sizes[-1] - np.mean(sizes, 0)) / np.std(sizes, 0)
        assert_same(ours.observation["agent_1"].observation, expected, 1e-4)
    assert env.observation_spaces["agent_0"]["kind"] == spaces.Discrete(4)
    assert {key.split("/")[-2] for key in env.state_dict()} == {"size"}
    for keys, game in ((["sise"], Fixed(space)), (["size"], Fixed())):
        with pytest.raises(ValueError, match=r"'agent_0'.*no such entry"):
            mw.StandardizeObservation(mw.wrap(game), keys=keys)
    for keys in ("size", []):
        with pytest.raises(ValueError, match="must list"):
            mw.StandardizeObservation(mw.wrap(Fixed(space)), keys=keys)

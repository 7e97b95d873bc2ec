import pytest
from gymnasium import spaces

import marl_wrappers as mw
from tests.support.playing import assert_same, history
from tests.support.scripted import AGENTS, Fixed, ScriptedParallel


def groups_of(*agents):
    return mw.wrap(ScriptedParallel(lives=dict.fromkeys(agents, (0, 2, True)))).groups


def test_default_groups():
    assert groups_of(*AGENTS) == {"red": ["red_0", "red_1", "red_2"], "blue": ["blue_0", "blue_1"]}
    assert groups_of("cat", "big_dog_10", "big_dog_2") == {
        "cat": ["cat"],
        "big_dog": ["big_dog_10", "big_dog_2"],
    }
    assert groups_of(0, 1) == {"agent": [0, 1]}
    assert groups_of(("ant", 0), ("bee", 0), ("ant", 1)) == {
        "ant": [("ant", 0), ("ant", 1)],
        "bee": [("bee", 0)],
    }


@pytest.mark.parametrize("other", [spaces.Box(0, 1, (3,)), spaces.Box(0, 1.000001, (2,))])
def test_unequal_namesakes_are_named_after_their_first_agent(other):
    env = mw.wrap(Fixed([spaces.Box(0, 1, (2,)), other]))
    assert env.groups == {"agent_0": ["agent_0"], "agent_1": ["agent_1"]}


def test_groups_change_no_data():
    regrouped = mw.wrap(ScriptedParallel(), groups={"x": AGENTS[:0:-1], "y": AGENTS[:1]})
    assert list(regrouped.reset().reward) == AGENTS
    assert_same(history(regrouped, 30), history(mw.wrap(ScriptedParallel()), 30))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"all": AGENTS}, "equal spaces.*PadObservations"),
        ({"some": AGENTS[:1]}, "missing: .*blue_0"),
        ({"a": AGENTS, "b": ["red_0", "green"]}, r"unknown: \['green'\]; repeated: \['red_0'\]"),
        ({"a": "red_0"}, "non-empty list"),
        (AGENTS, "must map"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(ValueError, match=message):
        mw.wrap(ScriptedParallel(unequal=True), groups=groups)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Dict({"graph": spaces.Graph(spaces.Discrete(2), None)}),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
)
def test_an_unsupported_space_names_the_agent_and_the_space(space):
    with pytest.raises(ValueError, match=r"'agent_1'.*(Sequence|Graph|OneOf)\("):
        mw.wrap(Fixed([spaces.Discrete(2), space]))


def test_environment_spec():
    spec = mw.make_environment_spec(mw.make("pettingzoo:mpe/simple_tag-v4", with_state=True))
    assert spec.agents["agent_0"].observations.observation.shape == (14,)
    assert spec.groups["adversary"].observations.observation.shape == (16,)
    assert spec.groups["adversary"].actions.num_values == 5
    assert spec.extras["state"].shape == (62,)

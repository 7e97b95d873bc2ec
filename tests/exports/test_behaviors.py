import collections
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from mlagents_envs import base_env as real

import marl_wrappers as mw
from tests.adapters.unity_scene import respawning
from tests.exports.scripted import Echo, Generations, hybrid

TIC_TAC_TOE = "openspiel:tic_tac_toe"
FACTORIES = {
    "turns": "openspiel:leduc_poker",
    "groups": lambda: mw.make("pettingzoo:mpe/simple_tag-v4", max_cycles=3),
    "groups in turns": lambda: mw.make(TIC_TAC_TOE, groups={"x": ["player_0"], "o": ["player_1"]}),
    "wrapped": lambda: mw.FrameStack(mw.make("openspiel:goofspiel", num_cards=4), 2),
    "uneven episodes": "gymnasium:CartPole-v1",
    "births and deaths": Generations,
    "new lives": lambda: mw.make(respawning, max_steps=5),
}


def last_legal(mask):
    return np.flatnonzero(mask)[-1]


def direct_story(env, seed, steps):
    """By agent number: (observation, reward, and the mask or whether it was truncated)."""
    story, playing = collections.defaultdict(list), set()
    timestep = env.reset(seed=seed)
    for _ in range(steps):
        sequential, actions = env.env_type == "sequential", {}
        fields = [{env.current_agent: field} if sequential else field for field in timestep[1:]]
        for agent, seen in fields[2].items():
            entry = seen.observation.tolist(), fields[0][agent]
            if not seen.terminal:
                playing.add(agent)
                actions[agent] = last_legal(seen.legal_actions)
                story[env.possible_agents.index(agent)].append(
                    (*entry, seen.legal_actions.tolist())
                )
            elif sequential or agent in playing:
                playing.discard(agent)
                story[env.possible_agents.index(agent)].append((*entry, fields[1][agent] == 1))
        timestep = env.step(actions.get(env.current_agent) if sequential else actions)
    return story


def exported_story(env, seed, steps):
    story = collections.defaultdict(list)
    env.reset(seed=seed)
    for _ in range(steps):
        asked = 0
        for name in env.behavior_specs:
            decisions, terminals = env.get_steps(name)
            for agent_id, step in terminals.items():
                story[agent_id].append((step.obs[0].tolist(), step.reward, step.interrupted))
            for agent_id, step in decisions.items():
                legal = ~step.action_mask[0]
                story[agent_id].append((step.obs[0].tolist(), step.reward, legal.tolist()))
            choices = [last_legal(~step.action_mask[0]) for step in decisions.values()]
            env.set_actions(name, real.ActionTuple(discrete=np.reshape(choices, (-1, 1))))
            asked += len(decisions)
        assert asked
        env.step()
    return story


@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("name", FACTORIES)
def test_each_id_lives_its_agents_story(name, num_envs):
    factory, seeds = FACTORIES[name], [4, 5, 6][: num_envs or 1]
    env = mw.make_vector(factory, num_envs) if num_envs else mw.make(factory)
    found = exported_story(mw.to_behaviors(env), seeds if num_envs else seeds[0], 30)
    count = len(env.possible_agents)
    assert sorted(found) == list(range(count * len(seeds)))
    for row, seed in enumerate(seeds):
        for number, expected in direct_story(mw.make(factory), seed, 100).items():
            story = found[row * count + number]
            assert len(story) > 5
            assert story == expected[: len(story)]


def test_workers_and_shared_memory_change_nothing():
    factory = FACTORIES["groups"]
    with mw.to_behaviors(mw.make_vector(factory, 2, 1, copy=False)) as env:
        found = exported_story(env, 0, 10)
    assert found == exported_story(mw.to_behaviors(mw.make_vector(factory, 2)), 0, 10)


def test_the_last_move_gives_both_results_and_the_next_first_decision():
    env = mw.to_behaviors(mw.make(TIC_TAC_TOE))
    assert env.behavior_specs["player"].action_spec == (0, (9,))
    env.step()  # as in ML-Agents, a first step resets
    for move in (0, 3, 1, 4, 2):
        env.set_actions("player", mw.ActionTuple(discrete=[[move]]))
        env.step()
    decisions, terminals = env.get_steps("player")
    assert {i: (step.reward, step.interrupted) for i, step in terminals.items()} == {
        0: (1, False),
        1: (-1, False),
    }
    assert (list(decisions), decisions.agent_id.dtype) == ([0], np.int32)
    assert not decisions.action_mask[0].any()


def test_nested_spaces_become_columns_and_back():
    game = hybrid()
    env = mw.to_behaviors(mw.wrap(game))
    assert env.behavior_specs["echo"] == ([((1,), "level"), ((1,), "room")], (2, (3, 2)))
    env.reset()
    decisions, _ = env.get_steps("echo")
    assert [(obs.shape, obs.dtype) for obs in decisions.obs] == [((2, 1), np.float32)] * 2
    assert [mask.tolist() for mask in decisions[1].action_mask] == [[1, 0, 0], [0, 1]]
    env.set_actions("echo", mw.ActionTuple([[0.5, 1], [0, 0]], [[2, 0], [0, 0]]))
    env.set_action_for_agent("echo", 1, mw.ActionTuple([[-1, 0]], [[1, 0]]))
    env.step()
    expected = {
        "echo_0": {"move": [0.5, 1], "press": [2, 0]},
        "echo_1": {"move": [-1, 0], "press": [1, 0]},
    }
    np.testing.assert_equal(game.received, [expected])


def test_choices_count_from_zero_and_bits_are_branches():
    game = Echo(spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]))
    env = mw.to_behaviors(mw.wrap(game))
    env.reset()
    assert env.behavior_specs["echo"].action_spec == (0, (3, 2, 2))
    assert [mask.shape for mask in env.get_steps("echo")[0].action_mask] == [(2, 3), (2, 2), (2, 2)]
    env.set_action_for_agent("echo", 1, mw.ActionTuple(discrete=[[2, 0, 1]]))
    env.step()
    np.testing.assert_equal(game.received, [{"echo_0": (-1, [0, 0]), "echo_1": (1, [0, 1])}])


def test_continuous_actions_have_no_mask():
    game = Echo(spaces.Box(-1, 1, (2, 2)))
    env = mw.to_behaviors(mw.wrap(game))
    env.reset()
    assert env.get_steps("echo")[0].action_mask is None
    action = env.behavior_specs["echo"].action_spec.random_action(2)
    env.set_actions("echo", action)
    env.step()
    np.testing.assert_array_equal(game.received[0]["echo_1"].ravel(), action.continuous[1])


def test_mistakes_are_named_and_the_episode_goes_on():
    env = mw.to_behaviors(mw.make(TIC_TAC_TOE))
    with pytest.raises(RuntimeError, match="reset"):
        env.get_steps("player")
    env.reset()
    env.step()
    with pytest.raises(KeyError, match="Did you mean 'player'"):
        env.get_steps("players")
    for action in (mw.ActionTuple(discrete=[[1], [2]]), np.array([[1]])):
        with pytest.raises(mw.IllegalActionError, match=r"discrete shape \(1, 1\)"):
            env.set_actions("player", action)
    with pytest.raises(IndexError, match="needs no decision"):
        env.set_action_for_agent("player", 0, mw.ActionTuple(discrete=[[1]]))
    with pytest.raises(mw.IllegalActionError, match=r"player_1.*masked"):
        env.step()
    env.set_actions("player", mw.ActionTuple(discrete=[[8]]))
    env.step()
    assert np.flatnonzero(env.get_steps("player")[0].action_mask[0]).tolist() == [0, 8]


def observing(value, dtype):
    return Echo(spaces.Discrete(2), spaces.Box(value, value, (1,), dtype))


@pytest.mark.parametrize(
    ("value", "dtype"), [(2**24 + 1, np.int64), (2**31 - 1, np.int32), (1e39, np.float64)]
)
def test_an_observation_that_float32_would_change_is_refused(value, dtype):
    env = mw.make(lambda: observing(value, dtype))
    export = mw.to_behaviors(env)
    with pytest.raises(mw.BackendError, match=r"'echo', float32 cannot hold .*ObservationLambda"):
        export.reset()
    with pytest.raises(RuntimeError, match="reset"):
        export.get_steps("echo")
    smaller = mw.ObservationLambda(env, lambda seen: seen / value, spaces.Box(0, 1, (1,)))
    export = mw.to_behaviors(smaller)
    export.reset()
    assert export.get_steps("echo")[0].obs[0].tolist() == [[1], [1]]


def test_a_large_number_that_float32_holds_is_exact():
    export = mw.to_behaviors(lambda: observing(2**24 + 2, np.int64))
    export.reset()
    assert export.get_steps("echo")[0].obs[0].tolist() == [[2**24 + 2]] * 2


def test_what_a_behaviour_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="observes text"):
        mw.to_behaviors(mw.make(TIC_TAC_TOE, observation_type="string"))
    with pytest.raises(ValueError, match="MultiDiscrete"):
        mw.to_behaviors(mw.wrap(Echo(spaces.Box(0, 9, (2,), np.int64))))


@pytest.mark.parametrize("export", ["to_pettingzoo", "to_gymnasium", "to_dm_env"])
def test_only_behaviours_take_a_vector(export):
    with pytest.raises(ValueError, match="to_behaviors"):
        getattr(mw, export)(mw.make_vector(Generations, 2))


@pytest.mark.parametrize("export", ["to_pettingzoo", "to_gymnasium", "to_dm_env", "to_behaviors"])
def test_a_backend_must_be_wrapped_first(export):
    with pytest.raises(TypeError, match=rf"{export} takes an environment from make\(\) or wrap"):
        getattr(mw, export)(Generations())


def test_an_export_imports_no_other_library():
    code = """
import sys, marl_wrappers as mw
mw.to_behaviors, mw.to_dm_env, mw.to_gymnasium, mw.DecisionSteps
assert not {"pettingzoo", "mlagents_envs", "pyspiel"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)

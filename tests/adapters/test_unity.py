import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.testing import check_environment
from tests.adapters.unity_scene import Brain, Report, Scene, respawning


def scene(*frames, brain=Brain()):  # noqa: B008
    return Scene({"a": brain}, [{"a": reports} for reports in frames])


def turns(env, action=0):
    """Each timestep of an episode as (agent, first number seen, reward, discount, terminal)."""
    timestep, found = env.reset(), []
    while True:
        seen = timestep.observation
        values = seen.observation[0], timestep.reward, timestep.discount, seen.terminal
        found.append((env.current_agent, *(value.item() for value in values)))
        if timestep.last():
            return found
        timestep = env.step(action)


@pytest.mark.parametrize(
    ("brain", "space", "action", "sent"),
    [
        (Brain(0, (3,)), spaces.Discrete(3), 2, ([], [2])),
        (Brain(0, (3, 2)), spaces.MultiDiscrete([3, 2]), [2, 1], ([], [2, 1])),
        (Brain(2, ()), spaces.Box(-1, 1, (2,)), [0.5, -1], ([0.5, -1], [])),
        (
            Brain(1, (4,)),
            spaces.Dict(continuous=spaces.Box(-1, 1, (1,)), discrete=spaces.Discrete(4)),
            {"continuous": [0.25], "discrete": 3},
            ([0.25], [3]),
        ),
        (
            Brain(2, (3, 2)),
            spaces.Dict(continuous=spaces.Box(-1, 1, (2,)), discrete=spaces.MultiDiscrete([3, 2])),
            {"continuous": [0.25, 1], "discrete": [1, 0]},
            ([0.25, 1], [1, 0]),
        ),
    ],
)
def test_every_kind_of_action_reaches_unity(brain, space, action, sent):
    unity = scene([Report(1)], [Report(1)], brain=brain)
    env = mw.wrap(unity)
    assert (env.env_type, env.action_spaces) == ("sequential", {"a_0": space})
    env.reset()
    env.step(action)
    assert unity.script.received == [{"a": [sent]}]


def test_actions_go_in_the_order_of_the_batch_once_everyone_has_chosen():
    first = {"a": [Report(5), Report(3)], "b?team=1": [Report(8)]}
    second = {"a": [Report(3), Report(5)]}
    unity = Scene({"a": Brain(), "b?team=1": Brain(0, (5,))}, [first, second, second])
    env = mw.wrap(unity)
    assert env.groups == {"a": ["a_0", "a_1"], "b?team=1": ["b?team=1_0"]}
    env.reset()
    for _ in range(5):
        env.step({"a_0": 1, "a_1": 2, "b?team=1_0": 4}[env.current_agent])
    assert unity.script.received == [
        {"a": [([], [1]), ([], [2])], "b?team=1": [([], [4])]},
        {"a": [([], [2]), ([], [1])]},
    ]


def test_sensors_become_a_box_or_a_tuple():
    env = mw.wrap(scene([Report(1, 0.5)], brain=Brain(sensors=((4, 5, 3), (2,)))))
    image, vector = env.reset().observation.observation
    np.testing.assert_array_equal(image, np.full((4, 5, 3), 0.5, np.float32), strict=True)
    np.testing.assert_array_equal(vector, np.full(2, 0.5, np.float32), strict=True)


def test_what_unity_forbids_is_illegal():
    unity = scene([Report(1, forbidden=(1, 0, 0, 0, 1))], [Report(1)], brain=Brain(1, (3, 2)))
    env = mw.wrap(unity)
    legal = env.reset().observation.legal_actions
    assert [mask.tolist() for mask in legal["discrete"]] == [[False, True, True], [True, False]]
    assert legal["continuous"].tolist() == [True]
    with pytest.raises(mw.IllegalActionError, match="a_0"):
        env.step({"continuous": [0], "discrete": [0, 0]})
    assert unity.script.received == []


def test_interrupted_is_truncation_and_group_rewards_count():
    ends = [
        Report(1, 10, 1, done=True, interrupted=True, group_id=4, group_reward=0.5),
        Report(2, 20, 2, done=True, group_reward=0.25),
        Report(3, 30, 3, group_reward=4),
    ]
    env = mw.wrap(scene([Report(1), Report(2), Report(3)], ends), max_steps=1)
    assert turns(env)[3:] == [
        ("a_0", 10, 1.5, 1, True),
        ("a_1", 20, 2.25, 0, True),
        ("a_2", 30, 7, 1, True),
    ]
    assert env.infos["a_0"] == {"agent_id": 1, "group_id": 4, "group_reward": 0.5}


def test_an_id_in_both_batches_ends_one_life_and_starts_the_next_in_its_slot():
    both = [Report(6, 1), Report(2, 2, 0.5), Report(2, 3, 5, done=True), Report(1, 4, done=True)]
    env = mw.wrap(scene([Report(1), Report(2)], both, [Report(2, 5, 1), Report(6, 6)]), max_steps=2)
    assert turns(env)[2:] == [
        ("a_1", 3, 5, 0, True),
        ("a_0", 4, 0, 0, True),
        ("a_0", 1, 0, 1, False),
        ("a_1", 2, 0.5, 1, False),
        ("a_0", 6, 0, 1, True),
        ("a_1", 5, 1, 1, True),
    ]


def test_skipped_decisions_and_empty_steps_end_nobody():
    frames = [], [Report(1, 1), Report(2, 2)], [], [Report(2, 3, 1)], [], [Report(1, 4, 2)], []
    assert turns(mw.wrap(scene(*frames), max_steps=5)) == [
        ("a_0", 1, 0, 1, False),
        ("a_1", 2, 0, 1, False),
        ("a_1", 3, 1, 1, False),
        ("a_0", 4, 2, 1, False),
        ("a_0", 4, 0, 1, True),
        ("a_1", 3, 0, 1, True),
    ]


def test_the_episode_goes_on_while_nobody_is_alive():
    frames = [Report(1)], [Report(1, 1, 1, done=True)], [], [Report(2, 2)], [Report(2, 3, 1)]
    assert turns(mw.wrap(scene(*frames), max_steps=4))[1:] == [
        ("a_0", 1, 1, 0, True),
        ("a_0", 2, 0, 1, False),
        ("a_0", 3, 1, 1, True),
    ]


def test_a_life_without_a_decision_keeps_its_reward_but_not_one_from_before_the_reset():
    stale = Report(9, reward=100, done=True)
    ends = [Report(5, 2, 4, done=True), Report(1, 1, 1, done=True)]
    assert turns(mw.wrap(scene([stale, Report(1)], ends), max_steps=1))[1:] == [
        ("a_0", 1, 1, 0, True),
        ("a_0", 2, 4, 0, True),
    ]


def test_a_scene_that_falls_silent_ends_its_episode():
    assert turns(mw.wrap(scene([Report(1, 1)]), max_steps=None))[1:] == [("a_0", 1, 0, 1, True)]


def test_spare_slots_wait_for_agents_and_too_few_are_an_error():
    frames = [Report(1)], [Report(1), Report(2)], [Report(1), Report(2), Report(3)]
    env = mw.wrap(scene(*frames), max_agents=2)
    env.reset()
    assert (env.possible_agents, env.agents) == (["a_0", "a_1"], ["a_0"])
    env.step(0)
    assert env.agents == ["a_0", "a_1"]
    env.step(0)
    with pytest.raises(mw.BackendError, match=r"'a' has 3 agents at once.*2 slots.*max_agents"):
        env.step(0)
    assert env.reset().first()


def test_a_late_behaviour_must_be_named():
    def late():
        frames = [{"a": [Report(1), Report(3)]}, {"a": [Report(1)], "boss": [Report(2)]}]
        return Scene({"a": Brain(), "boss": Brain()}, frames)

    with pytest.raises(mw.BackendError, match=r"'boss' appeared.*max_agents"):
        turns(mw.wrap(late()))
    env = mw.wrap(late(), max_agents={"boss": 2})
    assert env.possible_agents == ["a_0", "a_1", "boss_0", "boss_1"]
    assert [turn[0] for turn in turns(env)[:4]] == ["a_0", "a_1", "a_0", "boss_0"]
    with pytest.raises(ValueError, match="Did you mean 'boss'"):
        mw.wrap(late(), max_agents={"bos": 1})
    with pytest.raises(mw.BackendError, match="no behaviour"):
        mw.wrap(scene())


@pytest.mark.parametrize(
    "options", [{"max_agents": 0}, {"max_agents": {"ball": 1.5}}, {"max_steps": "9"}]
)
def test_bad_limits_are_refused(options):
    with pytest.raises(ValueError, match=rf"{next(iter(options))}.* must be an integer"):
        mw.wrap(respawning(), **options)


def test_close_reaches_unity():
    with mw.wrap(respawning()) as env:
        assert not env.environment.script.closed
    assert env.environment.script.closed


def test_a_time_limit_pays_those_who_had_not_had_their_turn():
    frames = [Report(1), Report(2)], [Report(1, 1, 1), Report(2, 2, 2)]
    assert turns(mw.TimeLimit(mw.wrap(scene(*frames)), 3))[3:] == [
        ("a_0", 1, 0, 1, True),
        ("a_1", 2, 2, 1, True),
    ]


# Of `respawning` over 6 steps: (seen, reward, discount, seen next).
LIVES = {
    "ball_0": [
        (0, 1, 1, 1),
        (1, 1, 0, 2),
        (-2, 1, 1, 3),
        (3, 1, 0, 4),
        (-4, 1, 1, 5),
        (5, 1, 0, 6),
    ],
    "ball_1": [(0, 3, 1, 3), (3, 3, 1, 6)],
}


def test_a_loop_pairs_actions_within_each_life():
    class Recorder(mw.Executor):
        def __init__(self):
            self.seen, self.lives = {}, {"ball_0": [], "ball_1": []}

        def select_action(self, agent, observation):
            return 0

        def observe_first(self, timestep, extras):
            self.seen.update({a: o.observation[0] for a, o in timestep.observation.items()})

        def observe(self, actions, timestep, extras):
            for agent in actions:
                seen = timestep.observation[agent]
                outcome = timestep.reward[agent], timestep.discount[agent], seen.observation[0]
                self.lives[agent].append((self.seen.pop(agent), *outcome))
                if not seen.terminal:
                    self.seen[agent] = seen.observation[0]

    recorder = Recorder()
    result = mw.make_loop(mw.make(respawning, max_steps=6), recorder).run_episode()
    assert recorder.lives == LIVES
    assert (result["return/ball_0"], result["return/ball_1"], result["episode_length"]) == (6, 6, 8)


@pytest.mark.parametrize("num_envs", [1, 2])
def test_rollouts_pair_actions_within_each_life(num_envs):
    worker = mw.RolloutWorker(
        lambda: mw.make(respawning, max_steps=6),
        policies=lambda seen: np.zeros(len(seen.terminal), int),
        rollout_fragment_length=8 * num_envs,
        batch_mode="complete_episodes",
        num_envs=num_envs,
    )
    rows = worker.sample()["default"]
    columns = rows["observation"], rows["reward"], rows["discount"], rows["next_observation"]
    table = np.column_stack(columns)
    assert len(set(rows["episode_id"])) == num_envs
    for episode in set(rows["episode_id"]):
        for index, expected in enumerate(LIVES.values()):
            chosen = (rows["episode_id"] == episode) & (rows["agent_index"] == index)
            np.testing.assert_array_equal(table[chosen], expected)


def test_frame_stack_forgets_the_previous_life():
    env = mw.FrameStack(mw.make(respawning, max_steps=6), 2)
    timestep, stacks = env.reset(), []
    while not timestep.last():
        stacks.append(timestep.observation.observation.ravel().tolist())
        timestep = env.step(0)
    assert [1, 2] in stacks
    assert [2, -2] not in stacks


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_vector_row_is_the_single_environment(num_workers):
    expected = turns(mw.make(respawning, max_agents=3, max_steps=6))
    with mw.make_vector(respawning, 2, num_workers, max_agents=3, max_steps=6) as venv:
        for agent, seen, reward, discount, _ in expected:
            timestep = venv.step([0, 0])
            assert venv.possible_agents[venv.current_agent[1]] == agent
            assert timestep.observation.observation[1, 0] == seen
            assert (timestep.reward[1], timestep.discount[1]) == (reward, discount)
        assert venv.env_done().all()


def test_other_factories_keep_their_own_max_steps():
    def named(max_steps):
        return mw.make("gymnasium:CartPole-v1", max_episode_steps=max_steps)

    for factory in (named, lambda **options: named(**options)):  # noqa: PLW0108
        assert mw.make(factory, max_steps=3).environment.spec.max_episode_steps == 3


def test_it_passes_the_conformance_checks():
    report = check_environment(lambda: mw.make(respawning, max_steps=6), max_steps=60)
    assert report.passed, report.failures


def test_the_adapter_needs_no_ml_agents():
    code = """
import sys, marl_wrappers as mw
env = mw.wrap(mw.to_behaviors(mw.make("gymnasium:CartPole-v1")))
assert env.reset().first() and "mlagents_envs" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)

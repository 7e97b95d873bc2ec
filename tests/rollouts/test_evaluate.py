import math

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.rollouts.scores import score
from tests.rollouts.games import TIC_TAC_TOE, Clock, always, first_legal

TAG = "pettingzoo:mpe/simple_tag-v4"


class ShortWins(mw.ParallelAdapter):
    """Half of the episodes pay 1 after a step, and the others 0 after thirty."""

    def __init__(self):
        super().__init__({"a": spaces.Discrete(1)}, {"a": spaces.Discrete(1)})

    def reset(self, seed, options):
        self.short = np.random.default_rng(seed).random() < 0.5
        self.left = 1 if self.short else 30
        return mw.JointStep({"a": 0})

    def step(self, actions):
        self.left -= 1
        return mw.JointStep({"a": 0}, {"a": self.short}, {"a": not self.left})


def either(game, num_envs, **options):
    return mw.make_vector(game, num_envs, **options) if num_envs else mw.make(game, **options)


both_forms = pytest.mark.parametrize("num_envs", [None, 4])


@pytest.mark.parametrize("episodes", [100, 128, 300])
@pytest.mark.sweep_except(lambda episodes: episodes == 100)
def test_short_episodes_are_not_favoured(episodes):
    with mw.make_vector(ShortWins, 128) as vector:
        result = mw.evaluate(vector, None, episodes, seed=0)["default"]
    assert result.episodes == episodes
    assert abs(result.mean_return - 0.5) < 3 * 0.5 / math.sqrt(episodes)


@pytest.mark.parametrize(
    ("degrees", "t"), [(1, 12.706205), (2, 4.302653), (9, 2.262157), (1000, 1.962339)]
)
def test_students_quantiles(degrees, t):
    returns = np.arange(degrees + 1.0)
    low, high = score(["a"], returns[:, None], {})["a"].interval
    standard_error = returns.std(ddof=1) / math.sqrt(len(returns))
    assert (high - low) / 2 / standard_error == pytest.approx(t, abs=1e-5)


@both_forms
def test_seats_rotate_and_the_interval_is_students(num_envs):
    """The first mover wins when both take the first free square."""
    players = {"mine": first_legal, "yours": first_legal}
    result = mw.evaluate(either(TIC_TAC_TOE, num_envs), players, 3, rotate_seats=True)
    mine, yours = result.values()
    assert (mine.wins, mine.draws, mine.losses, yours.wins, yours.episodes) == (2, 0, 1, 1, 3)
    margin = 4.302653 * np.std([1, -1, 1], ddof=1) / math.sqrt(3)
    assert (mine.mean_return, *mine.interval) == pytest.approx(
        1 / 3 + np.array([0, -1, 1]) * margin
    )
    assert " ".join(str(result).split()).endswith("yours -0.3333 -3.202 to 2.535 1 0 2 3")


@both_forms
def test_players_move_up_one_seat(num_envs):
    seats = {}

    class Seated(mw.Policy):
        def act(self, seen, context):
            seats.update(zip(context.episode_id.tolist(), context.agent_index, strict=True))
            return first_legal(seen)

    env = either(Clock, num_envs, agents=3, length=1)
    mw.evaluate(env, {"a": None, "b": Seated(), "c": None}, 5, rotate_seats=True)
    assert [seats[episode] for episode in range(5)] == [1, 2, 0, 1, 2]


@both_forms
def test_a_player_has_the_mean_raw_return_of_its_agents(num_envs):
    env = mw.RewardLambda(either(Clock, num_envs, length=2), lambda reward: 0 * reward)
    players = {"agent": always(4), "agent_2": always(4), "agent_3": always(1)}
    result = mw.evaluate(env, players, episodes=1)
    assert [each.mean_return for each in result.values()] == pytest.approx([3.8, 3.8, 3.2])
    assert [(each.wins, each.draws) for each in result.values()] == [(0, 1), (0, 1), (0, 0)]
    assert result["agent"].interval == (-math.inf, math.inf)


@both_forms
def test_random_tic_tac_toe_has_its_known_value_and_repeats(num_envs):
    def play(seed, episodes):
        names = {"player_0": "x", "player_1": "o"}
        return mw.evaluate(
            env, dict.fromkeys("xo"), episodes, policy_mapping_fn=names.get, seed=seed
        )

    env = either(TIC_TAC_TOE, num_envs and 32)
    low, high = play(0, 1000)["x"].interval
    assert low < (737 - 363) / 1260 < high < low + 0.12
    assert play(1, 40) == play(1, 40) != play(2, 40)


@both_forms
def test_unequal_groups(num_envs):
    env = either(TAG, num_envs, max_cycles=2)
    assert list(mw.evaluate(env, episodes=2)) == ["adversary", "agent"]
    assert mw.evaluate(env, {"agent": first_legal, "adversary": None}, 2)["agent"].episodes == 2
    with pytest.raises(ValueError, match="unequal spaces"):
        mw.evaluate(env, first_legal)


@both_forms
def test_statistics_are_frozen_only_for_the_time(num_envs):
    env = mw.StandardizeObservation(either(Clock, num_envs))
    env.reset()
    before = env.state_dict()
    mw.evaluate(env, episodes=2)
    with pytest.raises(mw.IllegalActionError):
        mw.evaluate(env, always(9))
    np.testing.assert_equal(env.state_dict(), before)
    env.reset()
    key = "v1/observation.0/group:agent/count"
    assert env.state_dict()[key] == 2 * before[key] > 0


def test_an_executor_is_treated_as_in_a_runs_evaluation():
    calls = []

    class Spy:
        def select_action(self, agent, observation):
            calls.append(agent)
            return 0

        def set_phase(self, phase):
            calls.append(phase)

        def observe_first(self, timestep, extras):
            calls.append(list(timestep.observation))

        def observe(self, *given):
            calls.append("observe")

        update = observe

    env = mw.make(Clock, agents=2, length=1)
    mw.evaluate(env, {"spy": Spy(), "other": None}, 2, rotate_seats=True)
    assert calls == ["eval", ["agent_0"], "agent_0", ["agent_1"], "agent_1", "train"]
    learner = mw.QLearningExecutor(env)
    for phase, epsilon in (("train", 0.2), ("eval", 0)):
        learner.set_phase(phase)
        mw.evaluate(env, learner, 2)
        assert learner.get_metrics() == {"epsilon": epsilon, "table_rows": 0}
    with pytest.raises(TypeError, match="executors, which play one"):
        mw.evaluate(mw.make_vector(Clock, 2), learner)


@both_forms
@pytest.mark.parametrize(
    ("players", "options", "message"),
    [
        (dict.fromkeys("ab"), {}, "Give a policy_mapping_fn.*rotate_seats=True"),
        (dict.fromkeys(["player", "spare"]), {}, r"No agent plays \['spare'\]"),
        (dict.fromkeys("abc"), {"rotate_seats": True}, "one player for each of the 2"),
        (dict.fromkeys("ab"), {"rotate_seats": True, "policy_mapping_fn": str}, "leave out"),
        ({"a": 3}, {}, "policies must be"),
        (None, {"episodes": 0}, "episodes"),
    ],
)
def test_bad_arguments_are_clear(num_envs, players, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mw.evaluate(either(TIC_TAC_TOE, num_envs), players, **options)


@both_forms
def test_a_lone_player_has_no_wins(num_envs):
    result = mw.evaluate(either(Clock, num_envs, length=2), always(0), episodes=2)
    team = result["default"]
    assert (team.mean_return, team.wins, team.draws, team.losses) == (3, None, None, None)
    assert " ".join(str(result).split()) == (
        "player mean return 95% interval episodes default 3 3 to 3 2"
    )

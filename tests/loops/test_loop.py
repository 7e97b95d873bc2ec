import collections
import io
import sys

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.loops import loop as loop_module
from tests.support.scripted import FORMS, Fixed, ScriptedParallel

both_forms = pytest.mark.parametrize("form", FORMS)


class Recorder:
    """Not a subclass: having the methods is enough."""

    def __init__(self, env, moves=None):
        self.random, self.moves, self.calls = mw.RandomExecutor(env, 0), moves, []

    def select_action(self, agent, observation):
        assert not observation.terminal
        action = self.moves.pop(0) if self.moves else self.random.select_action(agent, observation)
        self.calls.append(("select", agent, action))
        return action

    def observe_first(self, timestep, extras):
        assert timestep.first()
        self.calls += [("first", agent, extras) for agent in timestep.observation]

    def observe(self, actions, next_timestep, next_extras):
        _, reward, discount, seen = next_timestep
        assert actions.keys() == reward.keys() == discount.keys() == seen.keys()
        assert next_timestep.last() == all(each.terminal for each in seen.values())
        self.calls += [("observe", a, actions[a], reward[a], discount[a], seen[a]) for a in actions]

    def update(self):
        self.calls.append(("update", None))

    def of(self, agent):
        return [call for call in self.calls if call[1] == agent]


@both_forms
def test_each_action_is_observed_once_and_rewards_add_up(form):
    for seed in range(40):
        raw = FORMS[form]()
        env = mw.wrap(raw)
        env.seed(seed)
        executor = Recorder(env)
        result = mw.make_loop(env, executor).run_episode()
        assert result["episode_length"] == result["steps"] == raw.time == len(executor.of(None))
        assert executor.calls[-1] == ("update", None)
        assert result["mean_episode_return"] == pytest.approx(np.mean(list(raw.returns.values())))
        for agent, total in raw.returns.items():
            assert result[f"return/{agent}"] == total
            calls = executor.of(agent)
            if calls:
                selects, observes = calls[1::2], calls[2::2]
                assert [c[0] for c in calls] == ["first", *["select", "observe"] * len(selects)]
                assert [call[2] for call in selects] == [call[2] for call in observes]
                assert sum(call[3] for call in observes) == total
                assert [call[5].terminal for call in observes] == [False] * (len(selects) - 1) + [
                    True
                ]


@pytest.mark.parametrize("game", ["openspiel:tic_tac_toe", "pettingzoo:classic/tictactoe-v3"])
def test_the_loser_observes_its_loss(game):
    env = mw.make(game)
    executor = Recorder(env, [0, 3, 1, 4, 2])
    result = mw.SequentialEnvironmentLoop(env, executor).run_episode()
    winner, loser = env.possible_agents
    assert (result[f"return/{winner}"], result[f"return/{loser}"]) == (1, -1)
    assert executor.of(winner)[-1][2:5] == (2, 1, 0)
    assert executor.of(loser)[-1][2:5] == (4, -1, 0)
    for agent in (winner, loser):
        board = executor.of(agent)[-1][5].observation
        assert (board[1:] if game.startswith("openspiel") else board).sum() == 5


def test_an_agent_born_at_step_two_enters_then():
    env = mw.wrap(ScriptedParallel(lives={"a": (0, 4, True), "b": (2, 4, True)}), with_state=True)
    executor = Recorder(env)
    mw.ParallelEnvironmentLoop(env, executor).run_episode()
    assert executor.of("b")[0][2]["state"][0] == 2


@both_forms
def test_batched_selection_and_no_update(form):
    class Batched(mw.RandomExecutor):
        batches = 0

        def select_actions(self, observations):
            self.batches += 1
            return super().select_actions(observations)

        def update(self):
            raise AssertionError

    env = mw.make(FORMS[form])
    executor = Batched(env)
    result = mw.make_loop(env, executor, should_update=False).run_episode()
    assert executor.batches == result["episode_length"]


def test_loops_alternate_share_a_counter_and_write_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, counter, log = (
        mw.RewardLambda(mw.wrap(Fixed()), lambda r: 2),
        mw.Counter(),
        mw.InMemoryLogger(),
    )
    train, evaluate = (mw.make_loop(env, mw.RandomExecutor(env), counter, log) for _ in range(2))
    train.run(num_steps=11)
    evaluate.run(num_episodes=2)
    train.run(num_steps=5)
    assert [row["steps"] for row in log.data] == [5, 10, 15, 20, 25, 30]
    assert counter.get_counts() == {"episodes": 6, "steps": 30}
    assert (log.data[0]["mean_episode_return"], log.data[0]["mean_raw_return"]) == (10, 5)
    assert not list(tmp_path.iterdir())


def test_observers_see_every_timestep_and_add_metrics():
    class Kinds:
        def observe_first(self, env, timestep):
            self.kinds = collections.Counter([timestep.step_type.name])

        def observe(self, env, timestep, action):
            self.kinds[timestep.step_type.name] += 1

        def get_metrics(self):
            return self.kinds

    env = mw.make("openspiel:tic_tac_toe")
    result = mw.make_loop(env, Recorder(env, [0, 3, 1, 4, 2]), observers=[Kinds()]).run_episode()
    assert (result["FIRST"], result["MID"], result["LAST"]) == (1, 5, 1)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_run_shows_progress_on_a_terminal_only(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(loop_module, "_PROGRESS_AFTER_SECONDS", 0)
    env = mw.wrap(Fixed())
    mw.make_loop(env, mw.RandomExecutor(env), label="warm-up").run(num_episodes=2)
    assert ("warm-up: 100%" in screen.getvalue()) == terminal


def test_misuse():
    env = mw.wrap(Fixed())
    executor = mw.RandomExecutor(env)
    with pytest.raises(ValueError, match="make_loop"):
        mw.SequentialEnvironmentLoop(env, executor)
    with pytest.raises(TypeError, match="select_action"):
        mw.make_loop(env, mw.RandomExecutor)
    with pytest.raises(ValueError, match="RolloutWorker"):
        mw.make_loop(mw.make_vector(Fixed, 2), executor)
    with pytest.raises(ValueError, match="either"):
        mw.make_loop(env, executor).run()
    executor.select_actions = lambda observations: {"agent_0": 0}
    with pytest.raises(mw.IllegalActionError, match=r"none for \['agent_1'\]"):
        mw.make_loop(env, executor).run_episode()


@both_forms
def test_statistics_are_frozen_only_while_a_loop_that_does_not_update_plays(form):
    env = mw.StandardizeReward(mw.StandardizeObservation(mw.make(FORMS[form])))
    train = mw.make_loop(env, mw.RandomExecutor(env))
    evaluate = mw.make_loop(env, mw.RandomExecutor(env), should_update=False)

    def counts_after(loop):
        loop.run(num_episodes=2)
        return [float(value) for key, value in env.state_dict().items() if key.endswith("count")]

    first = counts_after(train)
    before = env.state_dict()
    assert counts_after(evaluate) == first
    np.testing.assert_equal(env.state_dict(), before)
    with pytest.raises(NotImplementedError):
        mw.make_loop(env, mw.Executor(), should_update=False).run_episode()
    later = counts_after(train)
    assert sum(later) > sum(first)
    env.freeze()
    assert counts_after(evaluate) == counts_after(train) == later

"""Agents whose names read alike."""

import marl_wrappers as mw
from tests.experiments.games import Named

NAMES = [1, "1", "1 (2)"]


def test_each_agent_has_a_return_of_its_own():
    env = mw.wrap(Named(NAMES))
    result = mw.make_loop(env, mw.RandomExecutor(env, seed=0)).run_episode()
    columns = [name for name in result if name.startswith("return/")]
    assert columns == ["return/1", "return/1 (3)", "return/1 (2)"]


def test_each_agent_gets_its_own_table_back():
    env = mw.wrap(Named(NAMES))
    env.reset(seed=0)
    learner = mw.QLearningExecutor(env, seed=0)
    mw.make_loop(env, learner).run(num_episodes=5)
    loaded = mw.QLearningExecutor(env)
    loaded.load_state_dict(learner.state_dict())
    assert learner._tables[1] != learner._tables["1"]
    assert loaded._tables == learner._tables

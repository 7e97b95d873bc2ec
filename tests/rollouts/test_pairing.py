"""The streaming and the batched pairing of actions with outcomes, against each other."""

import numpy as np
import pytest

import marl_wrappers as mw
from tests.rollouts.games import Phoenix, first_legal
from tests.support.scripted import FORMS


class Recorder(mw.PolicyExecutor):
    def __init__(self, env):
        super().__init__(env, first_legal)
        self.agents, self.rows = env.possible_agents, []

    def observe(self, actions, next_timestep, next_extras):
        _, rewards, discounts, seen = next_timestep
        self.rows += [
            (self.agents.index(a), action, rewards[a], discounts[a], *seen[a].observation)
            for a, action in actions.items()
        ]


@pytest.mark.parametrize("game", [*FORMS.values(), Phoenix])
@pytest.mark.parametrize("seed", range(5))
def test_a_loop_and_a_worker_give_the_same_rows(game, seed):
    with mw.RolloutWorker(game, first_legal, None, 60, "complete_episodes") as worker:
        worker.env.seed([seed])
        rows = worker.sample()["default"]
    env = mw.make(game)
    env.seed(seed)
    recorder = Recorder(env)
    mw.make_loop(env, recorder).run(num_episodes=len(set(rows["episode_id"])))
    names = ("agent_index", "action", "reward", "discount", "next_observation")
    batched = np.column_stack([rows[name] for name in names])
    streamed = np.array(recorder.rows)
    by_agent = [table[table[:, 0].argsort(kind="stable")] for table in (batched, streamed)]
    np.testing.assert_array_equal(*by_agent)

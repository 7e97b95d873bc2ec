"""Memory, a matchmaker and `evaluate` on simulators that step all rows at once."""

import pytest

import marl_wrappers as mw
from tests.rollouts.counting import Counting, assert_counts_each_life


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("pgx:kuhn_poker", {}),
        ("jaxmarl:switch_riddle", {}),
        ("vmas:balance", {"max_steps": 3, "continuous_actions": False}),
    ],
)
def test_a_league_with_memory(env_id, options):
    def matchmaker(episode_id, rng, names):
        return {agent: rng.choice(names) for agent in worker.env.possible_agents}

    policies = {"p": Counting(), "q": Counting()}
    with mw.RolloutWorker(
        env_id, policies, None, 10, num_envs=4, seed=0, matchmaker=matchmaker, **options
    ) as worker:
        batch = mw.SampleBatch.concatenate(worker.sample() for _ in range(8))
        assert mw.evaluate(worker.env, Counting(), 9)["default"].episodes == 9
    assert_counts_each_life(batch)
    assert len(batch.finished_episodes) > 3
    for episode in batch.finished_episodes:
        paid = sum(r["reward"][r["episode_id"] == episode.episode_id].sum() for r in batch.values())
        assert sum(episode.returns.values()) == pytest.approx(paid, abs=1e-4)

"""The sequential form of a parallel backend, against its parallel form."""

import numpy as np
import pytest

import marl_wrappers as mw
from marl_wrappers.testing import check_environment
from tests.support.batched import BatchedParallel
from tests.support.playing import assert_fits_specs, assert_same, episode, returns
from tests.support.scripted import Fixed, ScriptedParallel

pytestmark = pytest.mark.filterwarnings("error")


def assert_same_game(parallel, sequential, seed):
    turn = sequential.reset(seed=seed)
    earlier, owed = {}, dict.fromkeys(parallel.possible_agents, 0.0)
    steps = list(episode(parallel, seed))
    for (timestep, _), (_, answer) in zip(steps, [*steps[1:], (None, None)], strict=True):
        seen = timestep.observation
        movers = [agent for agent in seen if not seen[agent].terminal]
        for agent in [each for each in earlier if each not in movers] + movers:
            assert sequential.current_agent == agent
            assert_fits_specs(sequential, turn)
            assert_same(turn.observation, seen[agent])
            owed[agent] += timestep.reward[agent]
            assert (turn.reward, turn.discount) == (owed[agent], timestep.discount[agent])
            owed[agent] = 0.0
            if not turn.last():
                turn = sequential.step(answer[agent] if agent in movers else None)
        earlier = movers
    assert turn.last()


@pytest.mark.parametrize("seed", range(25))
def test_births_deaths_masks_and_rewards_are_those_of_the_parallel_form(seed):
    parallel, sequential = (
        mw.wrap(ScriptedParallel(unequal=True), env_type=form) for form in (None, "sequential")
    )
    assert_same_game(parallel, sequential, seed)


@pytest.mark.parametrize(
    "name",
    ["openspiel:goofspiel(num_cards=4)", "gymnasium:lbforaging:Foraging-5x5-2p-1f-v3"],
)
def test_real_backends(name):
    assert_same_game(mw.make(name), mw.make(name, env_type="sequential"), 1)


def test_the_backend_steps_once_all_have_chosen_and_a_time_limit_may_come_sooner():
    env = mw.TimeLimit(mw.wrap(raw := Fixed(), env_type="sequential"), 3)
    env.reset()
    env.step(3)
    assert raw.received == []
    env.step(4)
    closing = [env.step(1), env.step(None)]
    assert raw.received == [{"agent_0": 3, "agent_1": 4}]
    assert [(each.reward, each.discount) for each in closing] == [(0, 1), (1, 1)]
    assert closing[-1].last()
    assert returns(env) == {"agent_0": 1, "agent_1": 1}


def test_vectors_and_checks():
    with mw.RolloutWorker(Fixed, num_envs=2, num_workers=1, env_type="sequential") as worker:
        assert worker.env.env_type == "sequential"
        assert np.all(worker.sample()["default"]["reward"] == 1)
    assert check_environment(Fixed, env_type="sequential", max_steps=50).passed


def test_faults_are_named_as_in_the_parallel_form():
    raw = Fixed()
    raw.observe = lambda agent: None
    with pytest.raises(mw.BackendError, match=r"'agent_0' is in play, but .* no observation\.$"):
        mw.wrap(raw, env_type="sequential").reset()
    with pytest.raises(mw.BackendError, match="not among its possible agents"):
        mw.wrap(Fixed(), env_type="sequential", possible_agents=["agent_0"]).reset()


def test_where_it_does_not_apply():
    with pytest.raises(ValueError, match=r"no sequential form.*batched"):
        mw.make_vector(BatchedParallel, 2, env_type="sequential")

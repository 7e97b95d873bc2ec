"""SMAX's learning targets with no options, against the raw backend."""

import functools

import jax
import jaxmarl
import numpy as np
import pytest
from jaxmarl.environments.smax import map_name_to_scenario

import marl_wrappers as mw
from tests.simulators.raw_jax import key_of
from tests.support.targets import PATHS

# About the length of a random battle, so that both kinds of end occur.
LIMITS = {"3m": 17, "2s3z": 52}


def battle(name):
    scenario = map_name_to_scenario(name)
    return jaxmarl.make("HeuristicEnemySMAX", scenario=scenario, max_steps=LIMITS[name])


@functools.cache
def raw_battle(name):
    raw = battle(name)
    return raw, jax.jit(raw.reset), jax.jit(raw.step_env)


# Each case compiles for 20 seconds or more.
@pytest.mark.parametrize(("name", "path"), list(zip(["3m", "2s3z", "3m"], PATHS, strict=True)))
def test_returns_and_discounts_are_those_of_the_raw_backend(name, path):
    raw, reset, step = raw_battle(name)
    discounts, paid_while_dead = set(), 0
    for played in path(functools.partial(battle, name), range(24)):
        _, state = reset(key_of(played.seed, 0))
        returns, dones = dict.fromkeys(raw.agents, 0.0), {}
        for move, joint in enumerate(played.actions, 1):
            assert not dones.get("__all__")
            dead = [agent for agent in raw.agents if dones.get(agent)]
            actions = jax.tree.map(np.int32, joint)
            _, state, rewards, dones, _ = step(key_of(played.seed, move), state, actions)
            returns = {agent: total + float(rewards[agent]) for agent, total in returns.items()}
            paid_while_dead += sum(float(rewards[agent]) for agent in dead)
        assert dones["__all__"]
        assert played.returns == pytest.approx(returns, abs=1e-5)
        allies, enemies = np.split(np.asarray(state.state.unit_alive), [len(raw.agents)])
        undecided = allies.any() and enemies.any()
        assert max(played.discounts.values()) == undecided
        discounts.add(undecided)
    assert discounts == {False, True}
    assert paid_while_dead > 0


def test_battle_won_is_the_bonus_that_smax_pays_to_the_winning_team():
    def attack(seen):  # the last legal action shoots if an enemy is in range. Else it closes in
        last = seen.legal_actions.shape[1] - 1 - seen.legal_actions[:, ::-1].argmax(1)
        return np.where(last > 4, last, seen.legal_actions[:, 1])

    scenario = map_name_to_scenario("3m")
    with mw.RolloutWorker(
        "jaxmarl:SMAX",
        {"ally": attack, "enemy": None},
        rollout_fragment_length=1500,
        batch_mode="complete_episodes",
        num_envs=32,
        seed=0,
        info_keys=["battle_won"],
        scenario=scenario,
        won_battle_bonus=100.0,
    ) as worker:
        batch = worker.sample()
    for rows in batch.values():
        np.testing.assert_array_equal(rows["info/battle_won"], rows["reward"] > 50)
    assert batch["ally"]["info/battle_won"].any()

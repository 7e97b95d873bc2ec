import pettingzoo
import pytest
import supersuit
from open_spiel.python import rl_environment

import marl_wrappers as mw
from marl_wrappers import compat
from tests.support.playing import by_agent, episode, play

SPREAD = "mpe/simple_spread-v4"


def adapted(kind):
    import mpe2  # noqa: F401

    if kind == "openspiel":
        return compat.OpenSpielSequentialWrapper(rl_environment.Environment("tic_tac_toe"))
    if kind == "aec":
        return compat.PettingZooAECEnvWrapper(pettingzoo.make("aec", SPREAD, max_cycles=3))
    entries = [(supersuit.dtype_v0, {"dtype": "float32"})]
    return compat.PettingZooParallelEnvWrapper(pettingzoo.make(kind, SPREAD, max_cycles=3), entries)


@pytest.mark.parametrize("kind", ["parallel", "aec", "openspiel"])
def test_standardised_steps(kind):
    suffix = "Parallel" if kind == "parallel" else "Sequential"
    env = getattr(compat, f"StandardizeObservation{suffix}")(adapted(kind))
    env = getattr(compat, f"StandardizeReward{suffix}")(env, lower_bound=0.2, upper_bound=0.7)
    for timestep, _ in episode(env):
        for seen, reward, _ in by_agent(env, timestep).values():
            assert (seen.observation.mean(), seen.observation.std()) == pytest.approx(
                (0, 1), abs=1e-5
            )
            assert reward == 0 if timestep.first() else 0.2 <= float(reward) <= 0.7


def test_the_bounds_hold_around_a_vector():
    env = compat.StandardizeRewardSequential(mw.make_vector("openspiel:kuhn_poker", 4), 0.25, 1)
    for timestep, _ in play(env, 12):
        assert ((timestep.reward >= 0.25) != timestep.first()).all()


def test_each_adapter_insists_on_its_form():
    with pytest.raises(ValueError, match="no parallel form"):
        compat.PettingZooParallelEnvWrapper(pettingzoo.make("aec", "classic/rps-v2"))


def test_environment_spec():
    spec = compat.MAEnvironmentSpec(mw.make("pettingzoo:mpe/simple_adversary-v3", with_state=True))
    assert (
        spec.get_agent_ids()
        == list(spec.get_agent_specs())
        == ["adversary_0", "agent_0", "agent_1"]
    )
    assert spec.get_agent_types() == list(spec.get_agent_type_specs()) == ["adversary", "agent"]
    assert spec.get_agents_by_type()["agent"] == ["agent_0", "agent_1"]
    assert spec.get_agent_type_specs()["agent"].observations.observation.shape == (10,)
    assert spec.get_extra_specs()["state"].shape == (28,)

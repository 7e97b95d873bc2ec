import pytest
import supersuit
from open_spiel.python import rl_environment

import marl_wrappers as mw
from marl_wrappers import compat
from tests.support.playing import by_agent, episode, play

SPREAD = "pettingzoo:mpe/simple_spread-v4"


def raw(form, name, **options):
    return mw.make(name, env_type=form, **options).environment


def adapted(kind):
    if kind == "openspiel":
        return compat.OpenSpielSequentialWrapper(rl_environment.Environment("tic_tac_toe"))
    if kind == "aec":
        return compat.PettingZooAECEnvWrapper(raw("sequential", SPREAD, max_cycles=3))
    entries = [(supersuit.dtype_v0, {"dtype": "float32"})]
    return compat.PettingZooParallelEnvWrapper(raw(kind, SPREAD, max_cycles=3), entries)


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
        compat.PettingZooParallelEnvWrapper(raw("sequential", "pettingzoo:classic/rps-v2"))


def test_return_state_info_gives_the_state():
    backend = raw("parallel", SPREAD)
    env = compat.PettingZooParallelEnvWrapper(backend, return_state_info=True)
    env.reset()
    assert env.extras["state"].tolist() == backend.state().tolist()
    assert not compat.PettingZooParallelEnvWrapper(backend, return_state_info=False).extra_spec()
    with pytest.raises(TypeError, match="Write return_state_info=True"):
        compat.PettingZooParallelEnvWrapper(backend, True)


@pytest.mark.parametrize(
    "wrapper", [compat.StandardizeObservationSequential, compat.StandardizeRewardSequential]
)
def test_alpha_and_load_params_name_their_replacement(wrapper):
    with pytest.raises(TypeError, match=r"alpha cannot be used, so leave it out.*use "):
        wrapper(adapted("openspiel"), load_params=None, alpha=0.9)
    assert wrapper(adapted("openspiel"), load_params=None).reset().first()
    with pytest.raises(TypeError, match="load_state_dict"):
        wrapper(adapted("openspiel"), load_params={"player_0": {"return": 0}})


@pytest.mark.parametrize(
    "wrapper",
    [lambda env: env, compat.StandardizeObservationSequential, compat.StandardizeRewardSequential],
)
def test_an_openspiel_action_may_come_in_a_list(wrapper):
    env = wrapper(adapted("openspiel"))
    env.reset()
    env.step([4])
    assert env.step(0).observation.legal_actions.nonzero()[0].tolist() == [1, 2, 3, 5, 6, 7, 8]
    for illegal in ([4], [1, 2]):
        with pytest.raises(mw.IllegalActionError):
            env.step(illegal)


def test_an_environment_spec_takes_specs_of_ones_own():
    specs = {"red_0": "small", "red_1": "small", "blue_0": "large"}
    spec = compat.MAEnvironmentSpec(None, specs=specs, extra_specs={"s_t": "state"})
    assert spec.get_agent_specs() == specs
    assert spec.get_agent_type_specs() == {"red": "small", "blue": "large"}
    assert spec.get_agents_by_type() == {"red": ["red_0", "red_1"], "blue": ["blue_0"]}
    assert spec.get_extra_specs() == {"s_t": "state"}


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

import random

import numpy as np
import pytest
import torch
import vmas

import marl_wrappers as mw
from marl_wrappers.adapters.registry import known_ids
from marl_wrappers.adapters.vmas import VmasGenerators
from tests.simulators.playing import (
    assert_close,
    assert_refuses_reset_options,
    assert_same_future,
    play,
)
from tests.simulators.raw_vmas import compare_with_vmas


def pair(name, num_envs, **options):
    raw = vmas.make_env(name, num_envs, terminated_truncated=True, **options)
    return mw.make_vector(f"vmas:{name}", num_envs, **options), raw


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"continuous_actions": False},
        {"continuous_actions": False, "multidiscrete_actions": True},
    ],
)
def test_a_time_limit_is_a_truncation_with_the_final_observation(options):
    *_, last = compare_with_vmas(*pair("balance", 3, max_steps=4, n_agents=4, **options), 8)
    assert last.last().all()
    assert last.discount["agent"].tolist() == [[1] * 4] * 3


def test_rows_that_end_early_are_reset_alone():
    timesteps = compare_with_vmas(*pair("dropout", 256), 40)
    assert any(0 < timestep.first().sum() < 256 for timestep in timesteps)


def test_the_action_of_a_row_that_starts_anew_is_ignored():
    venv = mw.make_vector("vmas:dropout", 256)
    timesteps, actions = play(venv, 0, 40)
    venv.reset(seed=0)
    assert any(timestep.last().any() for timestep in timesteps[:-1])
    for before, joint, after in zip(timesteps, actions, timesteps[1:], strict=False):
        joint["agent"][before.last()] = 99
        assert_close(venv.step(joint), after, 0)


def test_another_instance_does_not_disturb_a_seeded_one():
    venv = mw.make_vector("vmas:dropout", 256)
    other = vmas.make_env("balance", 1)
    timesteps, actions = play(venv, 0, 40)
    assert any(timestep.first().any() for timestep in timesteps[1:])
    venv.reset(seed=0)
    for joint, expected in zip(actions, timesteps[1:], strict=True):
        other.reset()
        assert_close(venv.step(joint), expected, 0)


def test_a_reset_seeds_no_gpu(monkeypatch):
    seeds = []
    for name in ("manual_seed", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, seeds.append)
    timesteps, _ = play(mw.make_vector("vmas:balance", 2, max_steps=1), 0, 3)
    assert timesteps[2].first().all()
    assert not seeds
    vmas.make_env("balance", 1).reset(seed=5)
    assert seeds == [5]


def test_a_simulator_on_a_gpu_has_its_own_state_of_that_generator(monkeypatch):
    """A generator on the CPU stands for the GPU's."""
    on_cpu = torch.Generator
    gpu = on_cpu().manual_seed(1)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: gpu.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: gpu.set_state(state))
    monkeypatch.setattr(torch, "Generator", lambda device=None: on_cpu())
    generators = VmasGenerators([], torch.device("cuda"))
    generators.seed(2)
    draws = {1: [], 2: []}
    for _ in range(3):
        with generators.in_use():
            draws[2].append(torch.rand(1, generator=gpu))
        draws[1].append(torch.rand(1, generator=gpu))
    for seed, drawn in draws.items():
        assert torch.cat(drawn).equal(torch.rand(3, generator=on_cpu().manual_seed(seed)))


def test_an_error_of_vmas_leaves_the_users_generators_alone():
    def states():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return numpy_state[1].tolist(), numpy_state[2], random.getstate(), torch_state()

    def torch_state():
        return torch.get_rng_state().tolist()

    venv = mw.make_vector("vmas:balance", 2, max_steps=2)
    play(venv, 0, 3)  # after an episode, only VMAS itself swaps the global generators
    before = states()
    with pytest.raises(AssertionError, match="out of its range"):
        venv.step({"agent": np.full((2, 3, 2), 99, np.float32)})
    assert states() == before
    with pytest.raises(AssertionError):
        mw.make("vmas:balance", n_agents=1)
    assert states() == before


@pytest.mark.parametrize("dict_spaces", [False, True])
def test_wrap_keeps_the_rows_of_an_existing_simulator(dict_spaces):
    wrapped = mw.wrap(vmas.make_env("balance", 3, max_steps=2, dict_spaces=dict_spaces))
    assert wrapped.num_envs == 3
    made = mw.make_vector("vmas:balance", 3, max_steps=2)
    assert_close(play(wrapped, 0, 5), play(made, 0, 5), 0)
    assert wrapped.infos[2]["agent_0"].keys() == {"pos_rew", "ground_rew"}
    with pytest.raises(ValueError, match="exists already with 3 rows"):
        mw.make_vector(lambda: vmas.make_env("balance", 3), 4)


def test_make_gives_a_single_environment():
    env = mw.make("vmas:balance", max_steps=1)
    assert env.reset(seed=0).observation["agent_0"].observation.shape == (16,)
    assert env.step(dict.fromkeys(env.possible_agents, np.zeros(2, np.float32))).last()


def test_make_env_is_a_factory_too():
    assert mw.make(vmas.make_env, scenario="balance", num_envs=2).num_envs == 2


def test_an_illegal_action_is_refused_before_any_row_moves():
    venv = mw.make_vector("vmas:balance", 3)

    def refused_step(good):
        bad = good["agent"].copy()
        bad[-1, -1] = np.nan
        with pytest.raises(mw.IllegalActionError):
            venv.step({"agent": bad})

    assert_same_future(venv, 0, refused_step)


def test_each_worker_has_a_simulator_with_its_share_of_the_rows():
    with mw.make_vector("vmas:balance", 4, num_workers=2) as split:
        seen = split.reset(seed=[1, 2, 3, 4]).observation["agent"].observation
    share = mw.make_vector("vmas:balance", 2).reset(seed=[3, 4])
    assert_close(seen[2:], share.observation["agent"].observation, 0)


def test_a_rollout_worker_samples():
    with mw.RolloutWorker("vmas:balance", None, None, 40, num_envs=4, max_steps=5) as worker:
        assert len(worker.sample()["default"]["reward"]) == 40 * 3


def test_reset_options_are_refused():
    assert_refuses_reset_options(mw.make("vmas:balance"))


def test_a_seed_is_refused_when_it_is_made_and_works_at_a_reset():
    with pytest.raises(TypeError, match=r"reset\(seed=3\)"):
        mw.make("vmas:balance", seed=3)
    seen = mw.make("vmas:balance").reset(seed=3).observation["agent_0"].observation
    assert_close(seen, vmas.make_env("balance", 1).reset(seed=3)[0][0].numpy(), 0)


def test_set_attr_has_effect():
    venv = mw.make_vector("vmas:balance", 2)
    venv.set_attr("max_steps", 3)
    assert [timestep.last().all() for timestep in play(venv, 0, 3)[0]] == [0, 0, 0, 1]


def test_ids_and_their_errors():
    assert "vmas:balance" in known_ids()
    with pytest.raises(ValueError, match="Did you mean 'balance'"):
        mw.make("vmas:ballance")
    with pytest.raises(ValueError, match="Leave `wrapper` out"):
        mw.make("vmas:balance", wrapper="gym")

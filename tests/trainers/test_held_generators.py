"""What a Ray actor does to the copy of a PyTorch policy. Ray itself is never started."""

import gc
import pickle

import numpy as np
import torch

import marl_wrappers as mw
from marl_wrappers.experiments import collect, run_experiment
from marl_wrappers.rollouts.held_generators import reseed_held_generators
from tests.support.futures import assert_a_restore_reseeds


class Explorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)
        self.own = torch.Generator().manual_seed(0)
        self.nested = {"noise": (torch.Generator().manual_seed(0),)}

    def forward(self):
        generators = [self.own, *self.nested["noise"], None]
        return [torch.rand((), generator=each).item() for each in generators]


def test_each_copy_draws_its_own_numbers_and_keeps_its_weights():
    original = Explorer()

    def draws(actor):
        policy = pickle.loads(pickle.dumps(original))
        gc.collect()  # which stops tracking the tuple and the dict
        torch.manual_seed(0)
        reseed_held_generators(policy, np.random.SeedSequence(0, spawn_key=[actor]))
        assert torch.equal(policy.linear.weight, original.linear.weight)
        return policy()

    assert len({*draws(0), *draws(1)}) == 6
    assert draws(0) == draws(0)


class Dice(mw.Executor):
    def select_action(self, agent, observation):
        return torch.randint(3, ()).item()


def test_collecting_from_a_run_leaves_the_callers_generator_where_it_was(tmp_path):
    game = "openspiel:matrix_rps"
    (run,) = run_experiment(game, executor=f"{__name__}:Dice", episodes=1, output_dir=tmp_path)
    played = []
    for own_seed in (1, 2):
        before = torch.manual_seed(own_seed).get_state()
        batch = collect(game, tmp_path / "a.npz", steps=20, from_run=run.folder, seed=0, trust=True)
        assert torch.equal(torch.get_rng_state(), before)
        played.append(batch["default"]["action"].tolist())
    assert played[0] == played[1]


def test_the_seed_of_a_restore_reaches_a_generator_of_pytorch():
    assert_a_restore_reseeds(torch.Generator(), lambda own: torch.rand(1, generator=own).item())

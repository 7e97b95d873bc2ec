"""The states of PyTorch and JAX learners are stored without pickle, so they need no trust."""

import jax
import jax.numpy as jnp
import optax
import pytest
import torch

from marl_wrappers.experiments import run_experiment
from tests.experiments.reading import GUESS, rows


class TorchLearner:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))
        self.adam = torch.optim.Adam(self.net.parameters(), 0.1)
        self.generator = torch.Generator().manual_seed(seed)

    def select_action(self, agent, observation):
        self.adam.zero_grad()
        self.loss = (self.net(torch.rand(4, 1, generator=self.generator)) - 1).square().sum()
        self.loss.backward()
        self.adam.step()
        return 0

    def get_metrics(self):
        return {"loss": self.loss}

    def state_dict(self):
        return self.net.state_dict(), self.adam.state_dict(), self.generator.get_state()

    def load_state_dict(self, state):
        self.net.load_state_dict(state[0])
        self.adam.load_state_dict(state[1])
        self.generator.set_state(state[2])


class JaxLearner:
    """It has no `state_dict`, so its attributes are stored."""

    def __init__(self, seed):
        self.key = jax.random.key(seed, impl="rbg")
        self.weights = jnp.zeros(2)
        self.weak = jnp.full(2, 0.5)
        self.moments = optax.adam(0.1).init(self.weights)

    def select_action(self, agent, observation):
        self.key, key = jax.random.split(self.key)
        change, self.moments = optax.adam(0.1).update(jax.random.normal(key, (2,)), self.moments)
        self.weights += change
        return 0

    def get_metrics(self):
        return {"weight": self.weights[0], "dtype": str((self.weak * jnp.float16(1)).dtype)}


@pytest.mark.parametrize("learner", ["TorchLearner", "JaxLearner"])
def test_a_learner_resumes_to_the_same_rows(tmp_path, learner):
    def play(run_id, **settings):
        executor = f"{__name__}:{learner}"
        (summary,) = run_experiment(
            GUESS, output_dir=tmp_path, run_id=run_id, executor=executor, seed=0, **settings
        )
        return rows(summary.folder)

    play("halves", episodes=2)
    assert play("halves", episodes=4, resume=True) == play("whole", episodes=4)

"""Independent PPO with one network for each group of agents. It needs PyTorch.

python examples/ippo.py [--env ID] [--envs N] [--iterations N] [--workers N] [--log FILE.csv]
"""

import argparse
import time

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import marl_wrappers as mw

HORIZON, EPOCHS, MINIBATCHES = 25, 6, 4
GAMMA, LAMBDA, CLIP, ENTROPY, LEARNING_RATE = 0.95, 0.9, 0.2, 0.01, 1e-3


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Learner(nn.Module):
    def __init__(self, spec: mw.AgentSpec) -> None:
        super().__init__()
        (size,) = spec.observations.observation.shape
        self.actor, self.critic = mlp(size, spec.actions.num_values), mlp(size, 1)
        self.optimizer = torch.optim.Adam(self.parameters(), LEARNING_RATE)
        self.steps: list[tuple[np.ndarray, ...]] = []

    def policy(self, observation: Tensor, legal_actions: Tensor) -> Categorical:
        # Not -inf: an agent that has gone has no legal action, and its row must stay finite.
        logits = self.actor(observation).masked_fill(~legal_actions, -1e9)
        return Categorical(logits=logits, validate_args=False)

    def learn(self) -> None:
        """One PPO update on the stored steps, whose arrays are `[time, envs, agents, ...]`."""
        columns = (torch.from_numpy(np.stack(column)) for column in zip(*self.steps, strict=True))
        seen, legal, terminal, action, reward, discount, next_seen, next_terminal = columns
        self.steps = []
        with torch.no_grad():
            old_log_prob = self.policy(seen, legal).log_prob(action)
            value = self.critic(seen)[..., 0]
            # A truncated agent has discount 1 and its true final observation, so it bootstraps.
            advantage = reward + GAMMA * discount * self.critic(next_seen)[..., 0] - value
            for t in reversed(range(len(advantage) - 1)):
                advantage[t] += GAMMA * LAMBDA * ~next_terminal[t] * advantage[t + 1]
        # An agent acts exactly when it is not terminal. That also drops the steps that reset.
        data = [x[~terminal] for x in (seen, legal, action, old_log_prob, advantage, value)]
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(data[0])).chunk(MINIBATCHES):
                self.descend(*(column[rows] for column in data))

    def descend(
        self,
        seen: Tensor,
        legal: Tensor,
        action: Tensor,
        old_log_prob: Tensor,
        advantage: Tensor,
        old_value: Tensor,
    ) -> None:
        policy = self.policy(seen, legal)
        ratio = (policy.log_prob(action) - old_log_prob).exp()
        scaled = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = torch.min(ratio * scaled, ratio.clamp(1 - CLIP, 1 + CLIP) * scaled)
        error = self.critic(seen)[..., 0] - (old_value + advantage)
        self.optimizer.zero_grad()
        (0.5 * error**2 - gain - ENTROPY * policy.entropy()).mean().backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        self.optimizer.step()


def train(env_id: str, num_envs: int, iterations: int, workers: int, log: str | None) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loggers: list[mw.TerminalLogger | mw.CSVLogger] = [mw.TerminalLogger(time_delta=5)]
    if log:
        loggers.append(mw.CSVLogger(log))
    venv = mw.make_vector(env_id, num_envs, workers)
    venv = mw.CastObservation(mw.FlattenObservation(venv), "float32")
    with mw.StandardizeReward(mw.StandardizeObservation(venv)) as venv:
        learners = {name: Learner(s) for name, s in mw.make_environment_spec(venv).groups.items()}
        timestep, started = venv.reset(seed=0), time.monotonic()
        for iteration in range(1, iterations + 1):
            returns = []
            for _ in range(HORIZON + 1):
                before, actions = timestep.observation, {}
                for name, learner in learners.items():
                    with torch.no_grad():
                        policy = learner.policy(*map(torch.tensor, before[name][:2]))
                    actions[name] = policy.sample().numpy()
                _, reward, discount, after = timestep = venv.step(actions)
                for name, learner in learners.items():
                    outcome = (
                        reward[name],
                        discount[name],
                        after[name].observation,
                        after[name].terminal,
                    )
                    learner.steps.append((*before[name], actions[name], *outcome))
                returns += [np.mean(list(each.returns.values())) for each in venv.finished_episodes]
            for learner in learners.values():
                learner.learn()
            for logger in loggers if returns else ():
                steps, seconds = iteration * num_envs * (HORIZON + 1), time.monotonic() - started
                logger.write(
                    {"steps": steps, "seconds": seconds, "mean_raw_return": np.mean(returns)}
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="pettingzoo:mpe/simple_spread-v4")
    parser.add_argument("--envs", type=int, default=64, help="the number of rows")
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--log", help="a CSV file for the learning curve")
    args = parser.parse_args()
    train(args.env, args.envs, args.iterations, args.workers, args.log)

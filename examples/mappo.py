"""Recurrent MAPPO: one GRU policy for all agents, and a critic that sees the global state.

It needs PyTorch.

python examples/mappo.py [--env ID] [--iterations N] [--workers N] [--no-memory]
python examples/mappo.py --env recall --iterations 15 --workers 0
"""

import argparse
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Categorical

import marl_wrappers as mw

ENVS, STEPS, SEQUENCE, HIDDEN, EPOCHS, MINIBATCHES = 32, 800, 5, 64, 5, 4
GAMMA, LAMBDA, CLIP, ENTROPY, LEARNING_RATE = 0.9, 0.8, 0.2, 0.01, 2e-3


class Recall(mw.ParallelAdapter):
    """Each agent sees one of three signs, then nothing, and earns 1 if its fourth action names it.

    Without memory, no policy earns more than 1/3.
    """

    def __init__(self) -> None:
        agents = ["agent_0", "agent_1"]
        seen = dict.fromkeys(agents, spaces.Box(0, 1, (3,)))
        super().__init__(seen, dict.fromkeys(agents, spaces.Discrete(3)))

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> mw.JointStep:
        first, second = np.random.default_rng(seed).integers(3, size=2)
        self.signs = {"agent_0": first, "agent_1": second}
        self.time = 0
        return mw.JointStep({agent: np.eye(3)[sign] for agent, sign in self.signs.items()})

    def step(self, actions: dict[str, int]) -> mw.JointStep:
        self.time += 1
        over = self.time == 4
        rewards = {agent: over and actions[agent] == self.signs[agent] for agent in actions}
        nothing = dict.fromkeys(actions, np.zeros(3))
        return mw.JointStep(nothing, rewards, dict.fromkeys(actions, over))

    def state_space(self) -> spaces.Box:
        return spaces.Box(0, 4, (3,))

    def state(self) -> list[int]:
        return [*self.signs.values(), self.time]


class Learner(nn.Module, mw.Policy):
    def __init__(self, env: mw.Environment, remembers: bool) -> None:
        super().__init__()
        agent = env.possible_agents[0]
        (size,) = env.observation_spaces[agent].shape
        inputs = size + env.extra_spec()["state"].shape[-1]
        self.remembers = remembers
        self.encoder = nn.Sequential(nn.Linear(size, HIDDEN), nn.ReLU())
        self.gru = nn.GRUCell(HIDDEN, HIDDEN)
        self.head = nn.Linear(HIDDEN, env.action_spaces[agent].n)
        self.critic = nn.Sequential(
            nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
        )
        self.optimizer = torch.optim.Adam(self.parameters(), LEARNING_RATE)

    def unroll(
        self, observation: Tensor, legal_actions: Tensor, memory: Tensor
    ) -> tuple[Categorical, Tensor]:
        """The policy along `[rows, time, ...]`, and the memory at the end."""
        outputs = []
        for features in self.encoder(observation).unbind(1):
            memory = self.gru(features, memory * self.remembers)
            outputs.append(memory)
        # Not -inf: padding has no legal action, and must stay finite.
        logits = self.head(torch.stack(outputs, 1)).masked_fill(~legal_actions, -1e9)
        return Categorical(logits=logits, validate_args=False), memory

    def value(self, observation: Tensor, state: Tensor) -> Tensor:
        return self.critic(torch.cat([torch.as_tensor(observation), torch.as_tensor(state)], -1))

    def initial_memory(self) -> np.ndarray:
        return np.zeros(HIDDEN, np.float32)

    @torch.no_grad()
    def act(self, seen: mw.OLT, context: mw.PolicyContext) -> mw.Decision:
        observation, legal_actions = (torch.as_tensor(array)[:, None] for array in seen[:2])
        policy, memory = self.unroll(observation, legal_actions, torch.as_tensor(context.memory))
        action = policy.sample()
        columns = {"log_prob": policy.log_prob(action)[:, 0]}
        return mw.Decision(action[:, 0].numpy(), memory, columns)

    def learn(self, batch: mw.SampleBatch) -> None:
        rows = batch["default"]
        with torch.no_grad():
            values = self.value(rows["observation"], rows["state"])
            next_values = self.value(rows["next_observation"], rows["next_state"])
        advantage, rows["target"] = batch.gae(values, next_values, GAMMA, LAMBDA)
        rows["advantage"] = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        pieces = {name: torch.as_tensor(x) for name, x in batch.sequences(SEQUENCE).items()}
        for _ in range(EPOCHS):
            for chosen in torch.randperm(len(pieces["filled"])).chunk(MINIBATCHES):
                self.descend(**{name: column[chosen] for name, column in pieces.items()})

    def descend(
        self,
        observation: Tensor,
        legal_actions: Tensor,
        state: Tensor,
        memory: Tensor,
        action: Tensor,
        advantage: Tensor,
        **more: Tensor,
    ) -> None:
        policy, _ = self.unroll(observation, legal_actions, memory[:, 0])
        ratio = (policy.log_prob(action) - more["log_prob"]).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        error = self.value(observation, state)[..., 0] - more["target"]
        self.optimizer.zero_grad()
        (0.5 * error**2 - gain - ENTROPY * policy.entropy())[more["filled"]].mean().backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        self.optimizer.step()


def train(
    game: str | type[Recall], iterations: int, workers: int = 0, remembers: bool = True
) -> list[mw.Evaluation]:
    """Returns the evaluation of the learner, and that of random play."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    logger = mw.TerminalLogger(time_delta=10)
    with mw.RolloutWorker(
        game,
        rollout_fragment_length=STEPS,
        num_envs=ENVS,
        num_workers=workers,
        seed=0,
        vector_wrappers=[
            (mw.StandardizeObservation, {"include_state": True}),
            (mw.StandardizeReward, None),
        ],
        with_state=True,
    ) as worker:
        learner = Learner(worker.env, remembers)
        worker.set_policies(learner)
        for iteration in range(1, iterations + 1):
            batch = worker.sample()
            learner.learn(batch)
            if returns := [list(each.returns.values()) for each in batch.finished_episodes]:
                logger.write({"steps": iteration * STEPS, "mean_raw_return": np.mean(returns)})
        players = {"mappo": learner}, {"random": None}
        return [mw.evaluate(worker.env, each, episodes=8 * ENVS, seed=1) for each in players]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="pettingzoo:mpe/simple_spread-v4", help="or recall")
    parser.add_argument("--iterations", type=int, default=120)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--no-memory", action="store_true", help="forget after every step")
    args = parser.parse_args()
    game = Recall if args.env == "recall" else args.env
    print(*train(game, args.iterations, args.workers, not args.no_memory), sep="\n")

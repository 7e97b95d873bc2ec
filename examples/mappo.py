"""Recurrent MAPPO: one GRU policy for all agents, and a critic that sees the global state.

It needs PyTorch. These commands also need the extras `jaxmarl` and `plot`. They train on SMAX's map
3m, where three marines fight three, from the root of the repository:

marl-wrappers run jaxmarl:HeuristicEnemySMAX --learner examples.mappo:Learner --num-envs 64 \
    --steps 1.5e5 --num-runs 5 --seed 0 --info battle_won --run-id mappo \
    --env-args num_allies=3 num_enemies=3
marl-wrappers plot runs/mappo --metric info/battle_won --aggregate iqm --smooth 200
"""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import marl_wrappers as mw

SEQUENCE, HIDDEN, EPOCHS, MINIBATCHES = 8, 64, 4, 4
GAMMA, LAMBDA, CLIP, ENTROPY = 0.99, 0.9, 0.2, 0.01


class Learner(mw.Policy):
    worker_options: ClassVar[dict[str, Any]] = {
        "rollout_fragment_length": 2048,
        "with_state": True,
        "vector_wrappers": [
            (mw.StandardizeObservation, {"include_state": True, "clip": 10}),
            (mw.StandardizeReward, None),
        ],
    }

    def __init__(self, env: mw.Environment, seed: int, learning_rate: float = 2e-3) -> None:
        torch.manual_seed(seed)
        agent = env.possible_agents[0]
        (size,) = env.observation_spaces[agent].shape
        inputs = size + env.extra_spec()["state"].shape[-1]
        self.encoder = nn.Sequential(nn.Linear(size, HIDDEN), nn.ReLU())
        self.gru = nn.GRUCell(HIDDEN, HIDDEN)
        self.head = nn.Linear(HIDDEN, env.action_spaces[agent].n)
        self.critic = nn.Sequential(
            nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
        )
        self.networks = nn.ModuleList([self.encoder, self.gru, self.head, self.critic])
        self.optimizer = torch.optim.Adam(self.networks.parameters(), learning_rate)

    def unroll(
        self, observation: Tensor, legal_actions: Tensor, memory: Tensor
    ) -> tuple[Categorical, Tensor]:
        """The policy along `[rows, time, ...]`, and the memory at the end."""
        outputs = []
        for features in self.encoder(observation).unbind(1):
            memory = self.gru(features, memory)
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

    def learn(self, batch: mw.SampleBatch) -> dict[str, Tensor]:
        rows = batch["default"]
        with torch.no_grad():
            values = self.value(rows["observation"], rows["state"])
            next_values = self.value(rows["next_observation"], rows["next_state"])
        advantage, rows["target"] = batch.gae(values, next_values, GAMMA, LAMBDA)
        rows["advantage"] = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        pieces = {name: torch.as_tensor(x) for name, x in batch.sequences(SEQUENCE).items()}
        for _ in range(EPOCHS):
            for chosen in torch.randperm(len(pieces["filled"])).chunk(MINIBATCHES):
                loss = self.loss({name: column[chosen] for name, column in pieces.items()})
                self.optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.networks.parameters(), 0.5)
                self.optimizer.step()
        return {"loss": loss}

    def loss(self, rows: dict[str, Tensor]) -> Tensor:
        policy, _ = self.unroll(rows["observation"], rows["legal_actions"], rows["memory"][:, 0])
        ratio = (policy.log_prob(rows["action"]) - rows["log_prob"]).exp()
        advantage = rows["advantage"]
        gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        error = self.value(rows["observation"], rows["state"])[..., 0] - rows["target"]
        return (0.5 * error**2 - gain - ENTROPY * policy.entropy())[rows["filled"]].mean()

    def state_dict(self) -> dict[str, Any]:
        return {"networks": self.networks.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        self.optimizer.load_state_dict(state["optimizer"])

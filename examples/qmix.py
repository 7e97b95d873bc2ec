"""QMIX: one Q-network for all agents, a mixing network, and a replay buffer of whole episodes.

It is for teams whose agents all stay to the end, and it needs PyTorch. These commands also need
`lbforaging` and the extra `plot`. They train two agents to collect a piece of food, from the root
of the repository:

marl-wrappers run gymnasium:lbforaging:Foraging-6x6-2p-1f-v3 --learner examples.qmix:Learner \
    --num-envs 16 --steps 1e5 --eval-every 500 --eval-episodes 100 --seed 0 --run-id qmix
marl-wrappers plot runs/qmix --smooth 100
"""

import copy
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

import marl_wrappers as mw

HIDDEN, MIXING, CAPACITY, EPISODES_PER_UPDATE, UPDATES = 64, 16, 2000, 8, 32
GAMMA, TARGET_RATE, LEARNING_RATE, LEAST_EPSILON = 0.9, 0.01, 1e-3, 0.05


class Networks(nn.Module):
    def __init__(self, seen: int, actions: int, agents: int, state: int) -> None:
        super().__init__()
        layers = nn.Linear(seen, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
        self.values = nn.Sequential(*layers, nn.Linear(HIDDEN, actions))
        self.sizes = [agents * MIXING, MIXING, MIXING, 1]
        self.mixer = nn.Sequential(nn.Linear(state, 64), nn.ReLU(), nn.Linear(64, sum(self.sizes)))

    def greedy(self, observation: Tensor, legal_actions: Tensor) -> Tensor:
        return self.values(observation).masked_fill(~legal_actions, -torch.inf).argmax(-1)

    def team_value(self, observation: Tensor, action: Tensor, state: Tensor) -> Tensor:
        """No weight is negative, so the team's best action is made of each agent's best."""
        own = self.values(observation).gather(-1, action[..., None])
        first, first_bias, second, second_bias = self.mixer(state).split(self.sizes, -1)
        hidden = (own * first.abs().unflatten(-1, (-1, MIXING))).sum(-2) + first_bias
        return (nn.functional.elu(hidden) * second.abs()).sum(-1) + second_bias[..., 0]


class Learner(mw.Policy):
    worker_options: ClassVar[dict[str, Any]] = {
        "batch_mode": "complete_episodes",
        "with_state": "observations",
        "vector_wrappers": [
            (mw.StandardizeObservation, {"include_state": True}),
            (mw.StandardizeReward, None),
        ],
    }

    def __init__(
        self, env: mw.Environment, seed: int, length: int = 50, exploring_steps: int = 30_000
    ) -> None:
        torch.manual_seed(seed)
        agents = env.possible_agents
        (seen,), actions = env.observation_spaces[agents[0]].shape, env.action_spaces[agents[0]].n
        self.online = Networks(seen, actions, len(agents), env.extra_spec()["state"].shape[-1])
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), LEARNING_RATE, fused=True)
        self.length, self.exploring_steps = length, exploring_steps
        self.replay: dict[str, np.ndarray] = {}
        self.episodes = self.steps = 0
        self.epsilon = 0.0

    def set_phase(self, phase: str) -> None:
        epsilon = max(1 - self.steps / self.exploring_steps, LEAST_EPSILON)
        self.epsilon = 0 if phase == "eval" else epsilon

    @torch.no_grad()
    def act(self, seen: mw.OLT, context: mw.PolicyContext) -> Any:
        observation, legal_actions = map(torch.as_tensor, seen[:2])
        explores = torch.rand(len(observation)) < self.epsilon
        random = torch.multinomial(legal_actions.float(), 1)[:, 0]
        return torch.where(explores, random, self.online.greedy(observation, legal_actions)).numpy()

    def learn(self, batch: mw.SampleBatch) -> dict[str, Any]:
        new = batch.episodes(length=self.length)
        places = (self.episodes + np.arange(len(new["filled"]))) % CAPACITY
        for name, column in new.items():
            if name not in self.replay:
                self.replay[name] = np.zeros((CAPACITY, *column.shape[1:]), column.dtype)
            self.replay[name][places] = column
        self.episodes += len(places)
        self.steps += batch.env_steps
        for _ in range(UPDATES):
            drawn = torch.randint(min(self.episodes, CAPACITY), (EPISODES_PER_UPDATE,)).numpy()
            played = self.replay["filled"][drawn].all(-1)
            loss = self.loss({k: torch.as_tensor(x[drawn][played]) for k, x in self.replay.items()})
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.online.parameters(), 10)
            self.optimizer.step()
            for old, now in zip(self.target.parameters(), self.online.parameters(), strict=True):
                old.data.lerp_(now.data, TARGET_RATE)
        return {"loss": loss, "epsilon": self.epsilon}

    def loss(self, rows: dict[str, Tensor]) -> Tensor:
        """Double Q-learning on `[steps, agents, ...]`. At a time limit the discount is still 1."""
        with torch.no_grad():
            best = self.online.greedy(rows["next_observation"], rows["next_legal_actions"])
            ahead = self.target.team_value(rows["next_observation"], best, rows["next_state"])
        target = rows["reward"].sum(-1) + GAMMA * rows["discount"].amax(-1) * ahead
        value = self.online.team_value(rows["observation"], rows["action"], rows["state"])
        return ((value - target) ** 2).mean()

    def state_dict(self) -> dict[str, Any]:
        parts = [part.state_dict() for part in (self.online, self.target, self.optimizer)]
        return {"parts": parts, "replay": self.replay, "counts": (self.episodes, self.steps)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts = self.online, self.target, self.optimizer
        for part, saved in zip(parts, state["parts"], strict=True):
            part.load_state_dict(saved)
        self.replay, (self.episodes, self.steps) = state["replay"], state["counts"]

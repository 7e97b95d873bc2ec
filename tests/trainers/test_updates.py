"""TorchRL, Tianshou and skrl each train on an export that was given no options.

What they have stored is compared with the raw game.
"""

import numpy as np
import pettingzoo
import pyspiel
import pytest
import torch
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, Model
from skrl.multi_agents.torch.mappo import MAPPO
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from tensordict.nn import TensorDictModule, TensorDictSequential
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.multiagent.marl import MultiAgentOffPolicyAlgorithm
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, PettingZooEnv
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step
from torchrl.envs import PettingZooWrapper
from torchrl.modules import EGreedyModule, QValueModule
from torchrl.objectives import DQNLoss

import marl_wrappers as mw

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")
torch.set_num_threads(1)


def weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def assert_trained(module, before):
    after = weights(module)
    assert after.isfinite().all()
    assert not torch.equal(after, before)


def test_torchrl_trains_on_leduc_poker():
    torch.manual_seed(0)
    env = PettingZooWrapper(mw.to_pettingzoo("openspiel:leduc_poker"), use_mask=True, seed=0)
    players = {}
    for name in env.group_map:
        own = {"action_key": (name, "action"), "action_mask_key": (name, "action_mask")}
        values = [(name, key) for key in ("action", "action_value", "chosen_action_value")]
        greedy = TensorDictSequential(
            TensorDictModule(torch.nn.Linear(30, 3), [(name, "observation")], [values[1]]),
            QValueModule("categorical", values[1], own["action_mask_key"], out_keys=values),
        )
        loss = DQNLoss(greedy, action_space="categorical", delay_value=False, reduction="mean")
        outcome = {key: (name, key) for key in ("reward", "done", "terminated")}
        loss.set_keys(action=values[0], action_value=values[1], value=values[2], **outcome)
        spec = env.full_action_spec[name, "action"].clone()
        explore = EGreedyModule(spec, eps_init=0.5, **own)
        players[name] = greedy, explore, loss
    policy = TensorDictSequential(*(part for each in players.values() for part in each[:2]))
    before = {name: weights(greedy) for name, (greedy, _, _) in players.items()}
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    for _ in range(3):
        with torch.no_grad():
            steps = env.rollout(40, policy, break_when_any_done=False)
        for name, (_, _, loss) in players.items():
            loss(steps[steps[name, "mask"].ravel()])["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    for name, (greedy, _, _) in players.items():
        assert_trained(greedy, before[name])
        assert "info" not in steps[name]
    rewards = torch.cat([steps["next", name, "reward"] for name in players], 1).squeeze(-1)
    assert rewards.any() and not rewards.sum(1).any()
    assert not rewards[~steps["next", "done"].ravel()].any()


def tianshou_trained(game, **options):
    """Trains a DQN for each player, and gives what was collected."""
    torch.manual_seed(0)
    env = PettingZooEnv(mw.to_pettingzoo(game, **options))
    size = env.reset()[0]["obs"].size
    networks = [Net(state_shape=size, action_shape=int(env.action_space.n)) for _ in env.agents]
    learners = [
        DQN(
            policy=DiscreteQLearningPolicy(
                model=network, action_space=env.action_space, eps_training=1
            ),
            optim=AdamOptimizerFactory(lr=0.01),
        )
        for network in networks
    ]
    algorithm = MultiAgentOffPolicyAlgorithm(algorithms=learners, env=env)
    buffer = VectorReplayBuffer(1000, 1)
    collector = Collector(algorithm, DummyVectorEnv([lambda: env]), buffer, exploration_noise=True)
    collector.reset(gym_reset_kwargs={"seed": 0})
    before = list(map(weights, networks))
    with policy_within_training_step(algorithm.policy):
        for _ in range(3):
            collector.collect(n_episode=20)
            algorithm.update(buffer, 32)
    for network, old in zip(networks, before, strict=True):
        assert_trained(network, old)
    return buffer[:]


def test_tianshou_trains_on_kuhn_poker():
    steps = tianshou_trained("openspiel:kuhn_poker")
    ends = np.flatnonzero(steps.done) + 1
    assert len(ends) == 60
    for start, end in zip([0, *ends], ends, strict=False):
        state = pyspiel.load_game("kuhn_poker").new_initial_state()
        cards = [seen[2:5].argmax() for seen in steps.obs.obs[start : start + 2]]
        for action in (*cards, *steps.act[start:end]):
            state.apply_action(int(action))
        assert state.is_terminal()
        assert steps.rew[start:end].sum(0).tolist() == state.returns()


def test_tianshou_is_told_where_to_put_the_masks_of_leduc_poker():
    with pytest.raises(mw.IllegalActionError, match="mask_in='observation'"):
        tianshou_trained("openspiel:leduc_poker")
    steps = tianshou_trained("openspiel:leduc_poker", mask_in="observation")
    assert not steps.obs.mask.all()


class Actor(CategoricalMixin, Model):
    def __init__(self, **spaces):
        Model.__init__(self, **spaces)
        CategoricalMixin.__init__(self)
        self.layer = torch.nn.Linear(self.num_observations, self.num_actions)

    def compute(self, inputs, role):
        return self.layer(inputs["observations"]), {}


class Critic(DeterministicMixin, Model):
    def __init__(self, **spaces):
        Model.__init__(self, **spaces)
        DeterministicMixin.__init__(self)
        self.layer = torch.nn.Linear(self.num_states, 1)

    def compute(self, inputs, role):
        return self.layer(inputs["states"]), {}


def test_skrl_trains_a_central_critic_on_simple_spread(tmp_path):
    set_seed(0)
    env = wrap_env(mw.to_pettingzoo("pettingzoo:mpe/simple_spread-v4"), verbose=False)
    agents = env.possible_agents
    spaces = {
        "observation_space": env.observation_space(agents[0]),
        "state_space": env.state_space(agents[0]),
        "action_space": env.action_space(agents[0]),
    }
    models = {agent: {"policy": Actor(**spaces), "value": Critic(**spaces)} for agent in agents}
    memories = {agent: RandomMemory(memory_size=25, num_envs=1) for agent in agents}
    no_files = {"directory": str(tmp_path), "write_interval": 0, "checkpoint_interval": 0}
    # skrl takes its own empty defaults for dicts by agent, and then misses the agents.
    parts = [
        "learning_rate_scheduler",
        "observation_preprocessor",
        "state_preprocessor",
        "value_preprocessor",
    ]
    unused = {f"{part}_kwargs": {agent: {} for agent in agents} for part in parts}
    learner = MAPPO(
        possible_agents=agents,
        models=models,
        memories=memories,
        observation_spaces=env.observation_spaces,
        state_spaces=env.state_spaces,
        action_spaces=env.action_spaces,
        cfg={"rollouts": 25, "learning_epochs": 1, "experiment": no_files, **unused},
    )
    networks = [network for each in models.values() for network in each.values()]
    before = list(map(weights, networks))
    quiet = {"headless": True, "disable_progressbar": True, "close_environment_at_exit": False}
    SequentialTrainer(env=env, agents=learner, cfg={"timesteps": 75, **quiet}).train()

    for network, old in zip(networks, before, strict=True):
        assert_trained(network, old)
    raw = pettingzoo.make("parallel", "mpe/simple_spread-v4")
    assert spaces["state_space"] == raw.state_space
    # This game's state is all observations, end to end.
    seen = [memories[agent].get_tensor_by_name("observations") for agent in agents]
    assert torch.equal(memories[agents[0]].get_tensor_by_name("states"), torch.cat(seen, -1))

"""`to_sb3`, with Stable-Baselines3's own trainers and wrappers."""

import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor

import marl_wrappers as mw
from tests.support.batched import BatchedParallel
from tests.support.interrupts import interrupted_at
from tests.support.playing import assert_same
from tests.support.scripted import Fixed, ScriptedParallel

SPREAD = "pettingzoo:mpe/simple_spread-v4"
torch.set_num_threads(1)


class Restless(BatchedParallel):
    holds_rows_still = False


KINDS = {
    "in process": partial(mw.make_vector, ScriptedParallel),
    "workers": partial(mw.make_vector, ScriptedParallel, num_workers=2, copy=False, restart=True),
    "batched": partial(mw.make_vector, BatchedParallel),
    "batched, never still": partial(mw.make_vector, Restless),
}


def first_legal(venv):
    return np.stack(venv.env_method("action_masks")).argmax(1)


def test_it_steps_as_their_own_vector_does():
    class SeededOnce(gymnasium.Wrapper):  # since we seed later episodes too, and they do not
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed if self.unwrapped.state is None else None)

    def make():
        return SeededOnce(gymnasium.make("CartPole-v1", max_episode_steps=14))

    ours = mw.to_sb3(make, num_envs=3)
    ours.environment.seed([5, 6, 7])
    theirs = DummyVecEnv([make] * 3)
    theirs.seed(5)
    assert_same(ours.reset(), theirs.reset())
    ends = set()
    for actions in np.random.default_rng(0).integers(2, size=(100, 3)):
        expected = theirs.step(actions)
        assert_same(ours.step(actions), expected)
        ends |= {info["TimeLimit.truncated"] for info in np.array(expected[3])[expected[2]]}
    assert ends == {False, True}


@pytest.mark.parametrize("kind", KINDS)
def test_each_agent_sees_its_rows_episodes_and_true_returns(kind):
    plain = KINDS[kind.replace("workers", "in process")](num_envs=3, keep_all_agents=True)
    venv = VecMonitor(mw.to_sb3(KINDS[kind](num_envs=3, keep_all_agents=True)))
    agents = plain.possible_agents
    seats = {a: (name, slot) for name, each in plain.groups.items() for slot, a in enumerate(each)}

    expected = {place: [] for place in range(15)}
    timestep = plain.reset(seed=4)
    for _ in range(60):
        for row, number in np.ndindex(3, 5):
            name, slot = seats[agents[number]]
            seen = timestep.observation[name].observation[row, slot]
            expected[row * 5 + number].append(seen)
        for row, length, returns in plain.finished_episodes:
            for number, agent in enumerate(agents):
                name, slot = seats[agent]
                truncated = timestep.discount[name][row, slot] == 1
                expected[row * 5 + number].append((length, returns[agent], truncated))
        timestep = plain.step(
            {k: v.legal_actions.argmax(-1) for k, v in timestep.observation.items()}
        )

    venv.seed(4)
    found = {place: [seen] for place, seen in enumerate(venv.reset())}
    for _ in range(30):
        observations, _, dones, infos = venv.step(first_legal(venv))
        for place, info in enumerate(infos):
            if dones[place]:
                ending = (info["episode"]["l"], info["episode"]["r"], info["TimeLimit.truncated"])
                found[place] += [info["terminal_observation"], ending]
            found[place].append(observations[place])
    venv.close()
    for place, entries in found.items():
        assert len(entries) > 35
        assert_same(entries, expected[place][: len(entries)])


def test_ppo_learns_simple_spread():
    def vector():
        return mw.StandardizeObservation(mw.make_vector(SPREAD, 16, N=2))

    def mean_return():
        evaluation = vector()
        evaluation.load_state_dict(venv.environment.state_dict())
        evaluation.freeze()
        evaluation.seed(1)
        return evaluate_policy(model, VecMonitor(mw.to_sb3(evaluation)), 128, deterministic=False)[
            0
        ]

    venv = mw.to_sb3(vector())
    options = {"n_steps": 50, "batch_size": 400, "gamma": 0.9, "learning_rate": 3e-3, "n_epochs": 5}
    model = PPO("MlpPolicy", venv, seed=0, **options)
    before = mean_return()
    model.learn(48_000)
    assert mean_return() > before + 3


def test_a_seed_repeats_the_training_whatever_the_workers():
    def trained(workers):
        venv = mw.to_sb3(SPREAD, num_envs=2, num_workers=workers, max_cycles=5)
        model = PPO("MlpPolicy", venv, n_steps=8, batch_size=48, n_epochs=1, seed=0).learn(96)
        venv.close()
        return model.policy.parameters_to_vector()

    assert_same(trained(0), trained(2))


@pytest.mark.parametrize("kind", KINDS)
def test_maskable_ppo_never_sends_a_masked_action(kind):
    venv = mw.to_sb3(KINDS[kind](num_envs=2, keep_all_agents=True))
    model = MaskablePPO("MlpPolicy", venv, n_steps=20, batch_size=100, n_epochs=1, seed=0)
    buffer = model.learn(400).rollout_buffer
    assert 0.2 < buffer.action_masks.mean() < 0.8
    assert np.take_along_axis(buffer.action_masks, buffer.actions.astype(int), -1).all()
    with pytest.raises(mw.IllegalActionError, match="to_sb3 replace_masked=True"):
        PPO("MlpPolicy", venv, n_steps=20, batch_size=100, seed=0).learn(200)
    replacing = mw.to_sb3(venv.environment, replace_masked=True)
    model = PPO("MlpPolicy", replacing, n_steps=20, batch_size=100, n_epochs=1, seed=0)
    assert model.learn(200).num_timesteps == 200
    venv.close()


@pytest.mark.parametrize(
    ("space", "mask"),
    [(spaces.MultiDiscrete([2, 3]), ([0, 1], [1, 0, 1])), (spaces.MultiBinary(3), [1, 0, 1])],
)
def test_maskable_ppo_with_branches_and_dict_observations(space, mask):
    seen = spaces.Dict(vector=spaces.Box(0, 1, (2,)), number=spaces.Discrete(3))
    venv = mw.to_sb3(partial(Fixed, seen, space, mask), num_envs=2)
    MaskablePPO("MultiInputPolicy", venv, n_steps=64, batch_size=64, n_epochs=1, seed=0).learn(64)
    played = {tuple(each["agent_1"]) for each in venv.get_attr("received", 0)[0]}
    assert played == (
        {(1, 0), (1, 2)} if len(mask) == 2 else set(itertools.product((0, 1), [0], (0, 1)))
    )


@pytest.mark.parametrize("truncated", [False, True])
def test_only_a_truncated_episode_is_bootstrapped(truncated):
    class Ends(BaseCallback):
        def _on_step(self):
            self.paid, self.infos = self.locals["rewards"].copy(), self.locals["infos"]
            return True

        def _on_rollout_end(self):
            finals = np.stack([info["terminal_observation"] for info in self.infos])
            with torch.no_grad():
                values = self.model.policy.predict_values(torch.as_tensor(finals)).numpy().ravel()
            self.values, self.added = values, self.model.rollout_buffer.rewards[-1] - self.paid

    game = partial(ScriptedParallel, None, lives=dict.fromkeys("ab", (0, 4, truncated)))
    ends = Ends()
    PPO("MlpPolicy", mw.to_sb3(game, num_envs=2), n_steps=4, batch_size=16, seed=0).learn(16, ends)
    assert abs(ends.values).min() > 1e-3
    assert_same(ends.added, 0.99 * ends.values * truncated, 1e-5)


class Race(mw.ParallelAdapter):
    """`fast` reaches the goal at step 1 and leaves. `slow` has not reached it at step 3."""

    def __init__(self):
        super().__init__(*[dict.fromkeys(["fast", "slow"], spaces.Discrete(2))] * 2)

    def reset(self, seed, options):
        self.time = 0
        self.results = {}
        return mw.JointStep({"fast": 0, "slow": 0})

    def step(self, actions):
        self.time += 1
        finished = {1: ["fast"], 3: ["slow"]}.get(self.time, [])
        self.results = {agent: {"is_success": agent == "fast"} for agent in finished}
        return mw.JointStep(dict.fromkeys(actions, 0), terminations=dict.fromkeys(finished, True))

    def infos(self):
        return self.results


@pytest.mark.parametrize(
    ("options", "successes"),
    [({}, [True, False] * 4), ({"num_workers": 1}, [True, False] * 4), ({"info_keys": []}, [])],
)
def test_the_success_rate_counts_every_agent(options, successes):
    venv = mw.to_sb3(Race, num_envs=2, keep_all_agents=True, **options)
    model = MaskablePPO("MlpPolicy", venv, n_steps=6, batch_size=24, n_epochs=1).learn(24)
    venv.close()
    assert list(model.ep_success_buffer) == successes


def test_attributes_options_infos_and_pictures_reach_the_backends():
    game = partial(ScriptedParallel, None, lives=dict.fromkeys("ab", (0, 2, True)))
    venv = VecFrameStack(mw.to_sb3(game, num_envs=3, info_keys=["time"]), 2)
    venv.set_options({"level": 2})
    venv.reset()
    assert venv.get_attr("options", [0, 5]) == [{"level": 2}] * 2
    venv.set_attr("closes", 7, indices=[3, -1])
    assert venv.get_attr("closes") == [0, 0, 7, 7, 7, 7]
    venv.env_method("close", indices=[0, 1])
    assert venv.env_method("width", agent="a", indices=4) == [4]
    assert venv.get_attr("closes", 0) == [1]
    assert (venv.has_attr("lives"), venv.has_attr("level")) == (True, False)
    times = [venv.step(np.zeros(6, int))[3][0]["time"] for _ in range(3)]
    assert (times, venv.unwrapped.reset_infos[0]) == ([1, 2, 1], {"time": 0})
    assert venv.render().shape == (12, 8, 3)
    assert venv.environment.num_envs == 3
    with pytest.raises(ValueError, match="one dict"):
        venv.set_options([{}] * 6)


def test_a_restarted_workers_rows_are_truncated_and_reset_on_that_step():
    class Failing(Fixed):
        def step(self, actions):
            raise ZeroDivisionError

    venv = mw.to_sb3([Fixed, Failing], num_workers=2, restart=True)
    before = venv.reset()
    with pytest.warns(UserWarning, match="Restarting"):
        after, _, dones, infos = venv.step(np.zeros(4, int))
    venv.close()
    assert dones.tolist() == [info["TimeLimit.truncated"] for info in infos] == [0, 0, 1, 1]
    assert (infos[3]["terminal_observation"] == before[3]).all() and (after[3] != before[3]).all()


def test_an_interrupt_at_any_line_leaves_no_wrong_row():
    venv = mw.to_sb3([partial(Fixed, length=1), Fixed])

    def start():
        venv.seed(0)
        venv.reset()

    start()
    expected = venv.step(np.zeros(4, int))
    for line in itertools.count(0, 3):
        start()
        if not interrupted_at(line, partial(venv.step, np.zeros(4, int))):
            break
        try:
            assert_same(venv.step(np.zeros(4, int)), expected)
        except RuntimeError as error:
            assert "Call reset()" in str(error)
    assert line > 200


def test_the_frame_rate_that_the_video_recorder_reads_is_the_backends():
    assert mw.to_sb3("gymnasium:CartPole-v1", num_envs=2).metadata["render_fps"] == 50

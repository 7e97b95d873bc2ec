"""Plays the first episode of each seed on three paths, for comparing learning targets."""

import dataclasses

import gymnasium
import numpy as np

import marl_wrappers as mw
from tests.support.playing import random_action


@dataclasses.dataclass
class Played:
    """Each joint action, and by agent the return and the discount of its last timestep."""

    seed: int
    actions: list = dataclasses.field(default_factory=list)
    returns: dict = dataclasses.field(default_factory=dict)
    discounts: dict = dataclasses.field(default_factory=dict)

    def note(self, agent, reward, discount):
        self.returns[agent] = self.returns.get(agent, 0.0) + float(reward)
        self.discounts[agent] = float(discount)


class _Recorder(mw.RandomExecutor):
    def __init__(self, env, played):
        super().__init__(env, played.seed)
        self.played = played

    def select_actions(self, observations):
        self.played.actions.append(dict(super().select_actions(observations)))
        return self.played.actions[-1]

    def observe(self, actions, timestep, extras):
        for agent in actions:
            self.played.note(agent, timestep.reward[agent], timestep.discount[agent])


def in_a_loop(game, seeds, **options):
    episodes = [Played(seed) for seed in seeds]
    env = mw.make(game, **options)
    for played in episodes:
        env.seed(played.seed)
        mw.make_loop(env, _Recorder(env, played)).run_episode()
        if isinstance(env.environment, gymnasium.Env):  # a reused lbforaging may not repeat
            env = mw.make(game, **options)
    return episodes


def in_a_vector_with_workers(game, seeds, **options):
    episodes = [Played(seed) for seed in seeds]
    rng = np.random.default_rng(0)
    with mw.make_vector(game, len(seeds), num_workers=2, **options) as venv:
        seats = {a: (name, i) for name, group in venv.groups.items() for i, a in enumerate(group)}
        timestep = venv.reset(seed=list(seeds))
        running = np.ones(len(seeds), bool)
        while running.any():
            actions = random_action(venv, timestep, rng)
            timestep = venv.step(actions)
            for row in np.flatnonzero(running):
                episodes[row].actions.append({a: actions[g][row, i] for a, (g, i) in seats.items()})
                for agent, (group, i) in seats.items():
                    outcome = timestep.reward[group][row, i], timestep.discount[group][row, i]
                    episodes[row].note(agent, *outcome)
            running &= ~timestep.last()
    return episodes


def in_a_rollout_worker(game, seeds, **options):
    episodes = [Played(seed) for seed in seeds]
    batches = []
    with mw.RolloutWorker(game, num_envs=len(seeds), seed=0, **options) as worker:
        worker.env.seed(list(seeds))
        unfinished = set(range(len(seeds)))  # the ids of the first episodes are the rows
        while unfinished:
            batches.append(worker.sample())
            unfinished -= {each.episode_id for each in batches[-1].finished_episodes}
    batch = mw.SampleBatch.concatenate(batches)
    for life in batch.trajectories():
        if life["episode_id"][0] < len(seeds):
            played = episodes[life["episode_id"][0]]
            agent = batch.possible_agents[life["agent_index"][0]]
            played.note(agent, life["reward"].sum(dtype=float), life["discount"][-1])
            played.actions = played.actions or [{} for _ in life["action"]]
            for joint, action in zip(played.actions, life["action"], strict=True):
                joint[agent] = action
    return episodes


PATHS = [in_a_loop, in_a_vector_with_workers, in_a_rollout_worker]


def replay_on_gym_lists(raw, played):
    """Checks the returns and the length. Gives the raw flags of the last step."""
    raw.reset(seed=played.seed)
    totals = 0.0
    for number, joint in enumerate(played.actions, 1):
        _, rewards, terminated, truncated, _ = raw.step(tuple(map(int, joint.values())))
        totals = totals + np.array(rewards, float)
        assert np.all(np.logical_or(terminated, truncated)) == (number == len(played.actions))
    np.testing.assert_allclose(list(played.returns.values()), totals, atol=1e-4)
    return terminated, truncated

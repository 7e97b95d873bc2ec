"""Seeded play through public names. Any later release must give the same.

`python -m tests.release.scenarios FILE` stores the result of each scenario in a file.
"""

import csv
import functools
import itertools
import pickle
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.experiments import run_experiment
from marl_wrappers.testing import check_environment
from tests.adapters.unity_scene import respawning
from tests.rollouts.games import Clock, Phoenix
from tests.support.playing import play
from tests.support.scripted import AGENTS, FORMS

LATER_CHECKS = {
    "rows_are_independent",
    "final_observation_survives",
    "snapshots_are_independent",
    "truncation_is_time_limit",
}
BACKENDS = {
    "tic_tac_toe": ("openspiel:tic_tac_toe", {"with_state": True}),
    "backgammon": ("openspiel:backgammon", {}),
    "negotiation": ("openspiel:negotiation", {}),
    "kuhn strings": ("openspiel:kuhn_poker", {"observation_type": "string"}),
    "goofspiel": ("openspiel:goofspiel", {}),
    "cliff_walking": ("openspiel:cliff_walking", {}),
    "tictactoe": ("pettingzoo:classic/tictactoe-v3", {}),
    "leduc": ("pettingzoo:classic/leduc_holdem-v4", {}),
    "tag": ("pettingzoo:mpe/simple_tag-v4", {"max_cycles": 6, "with_state": True}),
    "spread in turns": (
        "pettingzoo:mpe/simple_spread-v4",
        {"env_type": "sequential", "max_cycles": 4, "continuous_actions": True},
    ),
    "battle": ("magent2.environments.battle_v4:parallel_env", {"map_size": 12, "max_cycles": 9}),
    "Pendulum": ("gymnasium:Pendulum-v1", {"max_episode_steps": 7}),
    "Taxi": ("gymnasium:Taxi-v4", {"max_episode_steps": 9}),
    "Blackjack": ("gymnasium:Blackjack-v1", {}),
    "rware": ("gymnasium:rware:rware-tiny-2ag-v2", {"max_steps": 8, "backend_time_limit": 8}),
    "gym": ("gym:CartPole-v1", {}),
    "unity": (lambda: mw.wrap(respawning(), max_steps=7), {}),
    "parallel adapter": (lambda: Clock(lives={0: (2, 5), 1: (0, 3)}, truncate=True), {}),
    "sequential adapter": (Phoenix, {}),
}


class StepsLived(mw.ObservationWrapper):
    def __init__(self, env):
        rows = (env.num_envs,) if env.num_envs else ()
        self.ages = {name: np.zeros((*rows, len(agents))) for name, agents in env.groups.items()}
        super().__init__(env)

    def transform_space(self, space, group):
        assert group in self.groups
        return spaces.Box(0, np.inf, ())

    def transform(self, observation, block):
        ages = self.ages[block.group]
        ages[block.index] += 1
        if block.first is not None:
            ages[block.index] *= ~block.first
        return ages[block.index]


class GroupBonus(mw.RewardWrapper):
    def transform(self, reward, block):
        return reward + len(block.group) + block.raw_reward * block.discount


class Mirror(mw.ActionWrapper):
    def transform(self, action, block):
        return block.legal_actions.shape[-1] - 1 - action

    def transform_legal_actions(self, legal_actions, block):
        return legal_actions[..., ::-1]


class Continuous:
    def action_space(self, agent):
        return spaces.Box(0, 4, (self.width(agent),))

    def advance(self, actions):
        return super().advance({agent: int(action[0]) for agent, action in actions.items()})


def first_part(observation):
    return observation["vector"] * 2


WRAPPERS = {
    "cast": lambda env: mw.CastObservation(env, np.float64),
    "normalize": lambda env: mw.NormalizeObservation(env, 0.1, 0.7),
    "standardize": lambda env: mw.StandardizeObservation(env, include_state=True),
    "standardize agents": lambda env: mw.StandardizeObservation(env, per_agent=True, clip=2),
    "standardize features": lambda env: mw.StandardizeObservation(env, "features"),
    "flatten": mw.FlattenObservation,
    "stack": lambda env: mw.FrameStack(env, 3),
    "agent id": lambda env: mw.AppendAgentId(mw.FlattenObservation(mw.AppendAgentId(env))),
    "previous action": mw.AppendPreviousAction,
    "observation lambda": lambda env: mw.ObservationLambda(env, first_part),
    "batched lambda": lambda env: mw.ObservationLambda(env, first_part, batched=True),
    "pad": lambda env: mw.PadActions(mw.PadObservations(env)),
    "regroup": lambda env: StepsLived(
        mw.PadActions(mw.PadObservations(env), {"x": AGENTS[:2], "y": AGENTS[:1:-1]})
    ),
    "continuous": lambda env: mw.AppendPreviousAction(mw.RescaleAction(mw.ClipAction(env), 0, 9)),
    "clip reward": lambda env: mw.ClipReward(env, 0.25, 0.75),
    "team": lambda env: env if env.env_type == "sequential" else mw.TeamReward(env, "mean", 0.5),
    "reward lambda": lambda env: mw.RewardLambda(env, lambda reward: max(reward, 0) + 1),
    "standardize reward": mw.StandardizeReward,
    "standardize agents' rewards": lambda env: mw.StandardizeReward(env, per_agent=True),
    "time limit": lambda env: mw.ValidateSpecs(mw.TimeLimit(env, 4)),
    "compat": lambda env: mw.compat.StandardizeRewardParallel(env, -0.25, 0.25),
    "a user's": lambda env: Mirror(GroupBonus(StepsLived(env))),
}


def scripted(form, wrapper="", unequal=False, **options):
    backend = FORMS[form]
    if wrapper == "continuous":
        backend = functools.partial(type("Scripted", (Continuous, backend), {}), masks=None)
    return mw.wrap(backend(nested=True, unequal=unequal), with_state=True, **options)


def timesteps(env, steps=40):
    with env:
        name = re.sub("<function .*?>", "", repr(env))  # without addresses
        found = [name, env.groups, repr(env.observation_spec()), repr(env.action_spec())]
        for timestep, _ in play(env, steps, seed=3):
            found.append([timestep, env.extras, env.agents, env.env_done()])
            if env.env_type == "sequential":
                found.append(env.current_agent)
            if env.num_envs:
                found.append(env.finished_episodes)
        return {"play": found, "statistics": env.state_dict()}


def environment_scenarios():
    for name, (factory, options) in BACKENDS.items():
        single = functools.partial(mw.make, factory, **options)
        yield f"{name}, single", timesteps(single())
        yield f"{name}, vector", timesteps(mw.make_vector(single, 3))
    for (name, wrapper), form in itertools.product(WRAPPERS.items(), FORMS):
        base = functools.partial(scripted, form, name)
        yield f"{name}, {form}, single", timesteps(wrapper(base(unequal=True)))
        yield f"{name}, {form}, around", timesteps(wrapper(mw.make_vector(base, 3)))
        inside = mw.make_vector(lambda wrapper=wrapper, base=base: wrapper(base()), 3)
        yield f"{name}, {form}, inside", timesteps(inside)
    for form in FORMS:
        bare = mw.make_vector(functools.partial(scripted, form), 5, 2)
        yield f"workers, {form}", timesteps(mw.TimeLimit(mw.FrameStack(bare, 2), 5))
        entries = [(WRAPPERS[name], None) for name in ("pad", "standardize", "previous action")]
        rows = functools.partial(scripted, form, unequal=True)
        wrapped = mw.make_vector(rows, 5, 2, env_preprocess_wrappers=entries)
        yield f"workers with wrappers, {form}", timesteps(wrapped)


def tagging_policy(seen):
    return seen.legal_actions.argmax(-1), {"choices": seen.legal_actions.sum(-1)}


class Auction(mw.ExternalMultiAgentEnv):
    def __init__(self):
        super().__init__(spaces.Box(0, 9, (1,)), spaces.Discrete(10), ["north", "south"])

    def run(self):
        for number in range(30):
            episode = self.start_episode()
            self.log_returns(episode, {"south": 0.1})
            bids = self.get_action(episode, {"north": [7]})
            self.log_action(episode, {"north": [1], "south": [2]}, {"north": 3, "south": 4})
            bids |= self.get_action(episode, {"south": [4]})
            self.log_returns(episode, {agent: bid / 3 for agent, bid in bids.items()})
            self.end_episode(episode, {"north": [0], "south": [4]}, truncated=bool(number % 2))


def batches(factory, policies, mapping, *settings, **options):
    with mw.RolloutWorker(factory, policies, mapping, 13, *settings, seed=1, **options) as worker:
        return [(dict(batch), batch.env_steps) for batch in (worker.sample() for _ in range(4))]


def rollout_scenarios():
    modes = itertools.product(
        ("truncate_episodes", "complete_episodes"), ("env_steps", "agent_steps")
    )
    policies = {"0": tagging_policy, "1": None, "2": tagging_policy}
    for settings in modes:
        yield f"simulator, {settings}", batches(Auction, None, None, *settings)
        for form in FORMS:
            rows = functools.partial(scripted, form)
            around = {"num_envs": 3, "vector_wrappers": [(mw.StandardizeReward, None)]}
            found = batches(rows, policies, lambda agent: agent[-1], *settings, **around)
            yield f"rollouts, {form}, {settings}", found
    for name, (factory, options) in BACKENDS.items():
        yield f"rollouts, {name}", batches(factory, None, None, num_envs=2, **options)


class Recorder(mw.RandomExecutor):
    def __init__(self, env):
        super().__init__(env, 0)
        self.calls = []

    def observe_first(self, timestep, extras):
        self.calls.append([timestep, extras])

    def observe(self, actions, next_timestep, next_extras):
        self.calls.append([actions, next_timestep, next_extras])

    def update(self):
        self.calls.append("update")


def loop(env):
    env.seed(2)
    recorder = Recorder(env)
    results = [mw.make_loop(env, recorder).run_episode() for _ in range(4)]
    return recorder.calls, [result | {"steps_per_second": 0} for result in results]


def one_agents_side(env, agent):
    opponents = Recorder(env)
    export, found = mw.to_gymnasium(env, agent, opponents), []
    for seed in range(8):
        found.append(export.reset(seed=seed))
        while len(found[-1]) == 2 or not any(found[-1][2:4]):
            found.append(export.step(int(export.action_masks().argmax())))
    return found, opponents.calls


def behaviors(env):
    export, found = mw.to_behaviors(env), []
    export.reset(seed=0)
    for _ in range(30):
        for name in export.behavior_specs:
            asking, ended = export.get_steps(name)
            found.append([asking.obs, asking.reward, asking.agent_id, asking.action_mask])
            found.append([ended.obs, ended.reward, ended.agent_id, ended.interrupted])
            if len(asking):
                choices = asking.action_mask[0].argmin(-1)[:, None]
                export.set_actions(name, mw.ActionTuple(discrete=choices))
        export.step()
    return found


def experiment():
    with tempfile.TemporaryDirectory() as folder:
        run_experiment(
            "openspiel:cliff_walking",
            output_dir=folder,
            run_id="run",
            seed=0,
            episodes=12,
            eval_every=4,
            executor="q-learning",
            wrappers=[("StandardizeReward", None)],
        )
        with Path(folder, "run", "episodes.csv").open(encoding="utf-8", newline="") as file:
            return [row | {"steps_per_second": 0, "wall_time": 0} for row in csv.DictReader(file)]


def consumer_scenarios():
    for form in FORMS:
        yield f"loop, {form}", loop(WRAPPERS["reward lambda"](scripted(form)))
        yield f"to_pettingzoo, {form}", timesteps(mw.wrap(mw.to_pettingzoo(scripted(form))))
        for agent in AGENTS[:3]:
            abandoned = scripted(form, keep_all_agents=False)
            yield f"to_gymnasium, {form}, {agent}", one_agents_side(abandoned, agent)
        yield f"to_behaviors, {form}", behaviors(scripted(form))
        rows = functools.partial(scripted, form)
        yield f"to_behaviors, {form}, vector", behaviors(mw.make_vector(rows, 3))
    yield "experiment", experiment()
    for game in ("openspiel:kuhn_poker", "pettingzoo:classic/rps-v2", "gymnasium:Taxi-v4"):
        report = check_environment(game, max_steps=60)
        released = [result for result in report.results if result.check not in LATER_CHECKS]
        yield f"checks, {game}", {result.check: result.status for result in released}


def plain(value):
    """Replaces the library's classes by their names, so that either version can read the file."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *map(plain, value)]
    return value


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    scenarios = itertools.chain(environment_scenarios(), rollout_scenarios(), consumer_scenarios())
    results = {name: plain(result) for name, result in scenarios}
    Path(sys.argv[1]).write_bytes(pickle.dumps((mw.__file__, results)))

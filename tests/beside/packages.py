"""Plays real packages beside their raw selves, for the table in docs/environments.md.

It is not part of `make test-all`, since the packages are large. Install those that you name, and
run `python -m tests.beside.packages mamujoco highway ...`. POGEMA and ma-gym need an environment of
their own, with the old versions that they pin. Flatland and RLlib have tests in this folder.
"""

import copy
import sys
from pathlib import Path

import gymnasium
import numpy as np

import marl_wrappers as mw
from tests.support.replays import replay_joint, replay_lists, replay_pettingzoo
from tests.support.targets import PATHS, replay_on_gym_lists


def replay_gym_lists(env, raw):
    return replay_lists(env, lambda seed: raw.reset(seed=seed)[0], lambda a: raw.step(tuple(a)))


def mamujoco():
    from gymnasium_robotics import mamujoco_v1

    for scenario, agent_conf in [("HalfCheetah", "2x3"), ("Ant", "4x2"), ("Hopper", "3x1")]:
        options = {"scenario": scenario, "agent_conf": agent_conf}
        env = mw.make("gymnasium_robotics:mamujoco_v1.parallel_env", **options)
        yield scenario, replay_pettingzoo(env, mamujoco_v1.parallel_env(**options))


def highway():
    name = "highway_env:intersection-multi-agent-v1"
    for path in PATHS:
        episodes = path(f"gymnasium:{name}", range(8))
        for played in episodes:
            raw = gymnasium.make(name, disable_env_checker=True)
            terminated, _ = replay_on_gym_lists(raw, played)
            assert max(played.discounts.values()) == (not np.all(terminated))
        yield f"{name} {path.__name__}", sum(len(played.actions) for played in episodes)


class Echo:
    """Repeats what a backend has just told us, since two emulators can differ under one seed."""

    def __init__(self, backend):
        real_reset, real_step = backend.reset, backend.step
        backend.reset = lambda **given: self.note(given["seed"], real_reset(**given))
        backend.step = lambda actions: self.note(dict(actions), real_step(actions))

    def note(self, given, result):
        self.given, self.result = given, copy.deepcopy(result)
        return result

    def step(self, given):
        assert given == self.given
        return self.result

    def reset(self, seed):
        return self.step(seed)


def atari():
    import ale_py
    import pettingzoo

    options = {"auto_rom_install_path": ale_py.__path__[0], "max_cycles": 50}
    for name in sorted(pettingzoo.parallel_registry):
        if name.startswith("atari/"):
            env = mw.make(f"pettingzoo:{name}", **options)
            yield name, replay_pettingzoo(env, Echo(env.environment))


def soccer():
    from dm_control import suite
    from dm_control.locomotion import soccer

    def step(raw, action):
        timestep = raw.step(action)
        over = timestep.last() and timestep.discount == 0
        return timestep.observation, timestep.reward, over, timestep.last() and not over

    options = {"team_size": 2, "time_limit": 1.0, "random_state": 0}
    env = mw.make("dm_control.locomotion.soccer:load", **options)
    raw = soccer.load(**options)
    yield "soccer", replay_lists(env, lambda _: raw.reset().observation, lambda a: step(raw, a))

    def lone_step(actions):
        observation, *rest = step(cartpole, actions[0])
        return [observation], *rest

    env, cartpole = (suite.load("cartpole", "swingup", {"random": 0}) for _ in range(2))
    steps = replay_lists(mw.wrap(env), lambda _: [cartpole.reset().observation], lone_step)
    yield "cartpole", steps


def lbforaging():
    name = "lbforaging:Foraging-8x8-2p-2f-v3"
    raw = gymnasium.make(name, disable_env_checker=True)
    yield name, replay_gym_lists(mw.make(f"gymnasium:{name}"), raw)


def rware():
    name = "rware:rware-tiny-2ag-v2"
    raw = gymnasium.make(name, disable_env_checker=True)
    yield name, replay_gym_lists(mw.make(f"gymnasium:{name}"), raw)


def multigrid():
    name = "multigrid.envs:MultiGrid-Empty-8x8-v0"
    env = mw.make(f"gymnasium:{name}", agents=2)
    raw = gymnasium.make(name, agents=2, disable_env_checker=True)
    yield name, replay_pettingzoo(env, raw)


def ma_gym():
    from ma_gym.envs.checkers import Checkers
    from ma_gym.envs.predator_prey import PredatorPrey
    from ma_gym.envs.switch import Switch

    for game in (Switch, Checkers, PredatorPrey):
        raw = game()

        def reset(seed, raw=raw):
            raw.seed(seed)
            return raw.reset()

        def step(actions, raw=raw):
            return *raw.step(actions)[:3], False

        yield game.__name__, replay_lists(mw.wrap(game()), reset, step)


def pogema():
    from pogema import GridConfig, pogema_v0

    def game(integration=None):
        return pogema_v0(GridConfig(num_agents=4, seed=1, integration=integration))

    yield "lists", replay_gym_lists(mw.wrap(game(), multi_agent=True), game())
    yield "PettingZoo", replay_pettingzoo(mw.wrap(game("PettingZoo")), game("PettingZoo"))
    env, raw = mw.wrap(game("PyMARL")), game("PyMARL")
    agents = env.possible_agents

    def observe():
        return dict(zip(agents, raw.get_obs(), strict=True))

    def step(actions, _):
        reward, done, _ = raw.step(list(actions.values()))
        return observe(), dict.fromkeys(agents, reward), {}, dict.fromkeys(agents, done)

    yield "PyMARL", replay_joint(env, lambda _: (raw.reset(), observe())[1], step)


def sumo():
    """It needs SUMO_HOME. The signals of cologne3 have unequal spaces."""
    import sumo_rl

    nets = Path(sumo_rl.__file__).with_name("nets")
    for name, begin in [("2x2grid/2x2", 0), ("RESCO/cologne3/cologne3", 25200)]:
        files = {"net_file": f"{nets}/{name}.net.xml", "route_file": f"{nets}/{name}.rou.xml"}
        options = {**files, "begin_time": begin, "num_seconds": 60}
        env = mw.make("sumo_rl:SumoEnvironment", multi_agent=True, backend_time_limit=12, **options)
        raw = sumo_rl.SumoEnvironment(**options)

        def step(actions, playing, raw=raw):
            seen, rewards, dones, _ = raw.step(actions)
            return seen, rewards, {}, dict.fromkeys(playing, dones["__all__"])

        with env, raw:
            assert env.action_spaces == {each: raw.action_spaces(each) for each in raw.ts_ids}
            yield name, replay_joint(env, raw.reset, step)


PACKAGES = [mamujoco, highway, atari, soccer, lbforaging, rware, multigrid, ma_gym, pogema, sumo]

if __name__ == "__main__":
    known = {package.__name__: package for package in PACKAGES}
    for wanted in sys.argv[1:] or known:
        for game, steps in known[wanted]():
            print(f"{wanted}: {game} matches over {steps} steps", flush=True)

"""What users get wrong. Strict mypy must refuse each marked line with that code. It never runs."""

from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.experiments import load_run, run_experiment
from marl_wrappers.testing import check_environment

GAME = "openspiel:tic_tac_toe"
env = mw.make(GAME)
venv = mw.make_vector(GAME, 4)
timestep = env.reset()

# Timesteps
print(timestep.rewards)  # error: attr-defined
print(env.step(0).done)  # error: attr-defined
print(venv.recv().observations)  # error: attr-defined
print(env.restore(env.snapshot()).info)  # error: attr-defined
print(mw.FrameStack(env, 4).reset().obs)  # error: attr-defined
print(mw.to_dm_env(env).reset().rewards)  # error: attr-defined
observation, info = env.reset()  # error: misc
observation, reward, terminated, truncated, info = env.step(0)  # error: misc
timestep.reward = 0  # error: misc
while not timestep.last:  # error: truthy-function
    timestep = env.step(0)

# Environments
env.reset(seed="0")  # error: arg-type
env.restore(timestep)  # error: arg-type
env.action_space("player_0")  # error: attr-defined
venv.possible_agents()  # error: operator
print(mw.make_environment_spec(env).agents["player_0"].observations.mask)  # error: attr-defined

# One of a few strings
mw.make(GAME, env_type="aec")  # error: arg-type
mw.make(GAME, with_state="observation")  # error: arg-type
mw.make(GAME, observation_type="info_state")  # error: arg-type
mw.wrap(env, env_type="turns")  # error: arg-type
mw.wrap(env, observation_type="tensor")  # error: arg-type
mw.make_vector(GAME, num_envs=4, env_type="paralel")  # error: arg-type
mw.RolloutWorker(GAME, batch_mode="complete_episode")  # error: arg-type
mw.RolloutWorker(GAME, count_steps_by="steps")  # error: arg-type
mw.RayRolloutPool(GAME, batch_mode="complete_episode")  # error: arg-type
mw.TeamReward(env, reduce="max")  # error: arg-type
mw.StandardizeObservation(env, over="feature")  # error: arg-type
mw.to_pettingzoo(env, mask_in="infos")  # error: arg-type
mw.RandomExecutor(env).set_phase("test")  # error: arg-type

# Other arguments
mw.make(GAME, env_preprocess_wrappers=[mw.FlattenObservation])  # error: list-item
mw.make_vector(env, 4)  # error: arg-type
mw.FrameStack(GAME, 4)  # error: arg-type
mw.FrameStack(env)  # error: call-arg
mw.make_loop(env, lambda agent, seen: 0)  # error: arg-type
mw.make_loop(env, mw.RandomExecutor(env), logger="log.csv")  # error: arg-type
mw.make_loop(env, mw.RandomExecutor(env), loggers=[])  # error: call-arg
mw.RolloutWorker(GAME, mw.RandomExecutor(env))  # error: arg-type
mw.evaluate(env, ["random", "random"])  # error: arg-type
mw.to_gymnasium(env, "player_0", opponents="random")  # error: arg-type
mw.JointStep({"a": 0}, terminations=True)  # error: arg-type
run_experiment(GAME, episode=10)  # error: call-arg

# Results
print(mw.RolloutWorker(GAME).sample().rewards)  # error: attr-defined
print(mw.RolloutWorker(GAME).env.statistics())  # error: union-attr
print(mw.evaluate(env)["default"].win_rate)  # error: attr-defined
print(load_run("runs/first")[0].agent)  # error: attr-defined
print(check_environment(GAME).ok)  # error: attr-defined
print(mw.to_behaviors(env).get_steps("player")[0].reward.average())  # error: attr-defined


class Learner(mw.Executor):
    def select_action(self, observation: mw.OLT) -> int:  # error: override
        return int(observation.action_mask.argmax())  # error: attr-defined

    def observe_first(self, timestep: mw.OLT, extras: dict[str, int]) -> None:  # error: override
        pass


class Forgetful(mw.Policy):
    def initial_memory(self) -> int:
        return 0


class LikeGymnasium(mw.ParallelAdapter):
    def reset(self, seed: int | None, options: object) -> dict[str, int]:  # error: override
        return {"a": 0}


Forgetful()  # error: abstract
LikeGymnasium({"a": spaces.Discrete(2)}, {"a": spaces.Discrete(2)})  # error: abstract

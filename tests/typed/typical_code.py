"""What users write. Strict mypy must accept it without a cast or an ignore, and it must run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, assert_type

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

import marl_wrappers as mw
from marl_wrappers.experiments import RunSummary, load_run, run_experiment
from marl_wrappers.testing import check_environment, parametrize_with_checks

TURNS = "openspiel:tic_tac_toe"
TOGETHER = "pettingzoo:mpe/simple_spread-v4"


def total_reward(timestep: mw.TimeStep) -> float:
    rewards: dict[str, np.float32] = timestep.reward
    return float(sum(rewards.values()))


def use_the_version(folder: Path) -> None:
    assert assert_type(mw.__version__, str).count(".") == 2


def use_a_parallel_environment(folder: Path) -> None:
    options: dict[str, Any] = {"local_ratio": 0.5}
    env = mw.make(TOGETHER, with_state=True, max_cycles=3, **options)
    agents: list[str] = sorted(env.possible_agents)
    timestep = assert_type(env.reset(seed=np.int64(0)), mw.TimeStep)
    assert isinstance(timestep, mw.TimeStep) and timestep.first()
    actions: dict[str, int] = {agent: env.action_spaces[agent].n - 1 for agent in agents}
    while not timestep.last():
        timestep = env.step(actions)
    step_type, reward, discount, observation = timestep
    assert step_type.last() and reward["agent_0"] < 0 and discount["agent_0"] == 1
    assert observation["agent_0"].terminal and total_reward(timestep) < 0
    assert timestep._replace(reward=None).reward is None
    assert env.extras["state"].shape == env.extra_spec()["state"].shape
    spec = mw.make_environment_spec(env).agents[agents[0].lower()]
    assert spec.observations.observation.shape == env.observation_spec()["agent_0"][0].shape


def use_a_sequential_environment(folder: Path) -> None:
    with mw.make(TURNS, env_type=mw.EnvType.SEQUENTIAL, observation_type="observation") as env:
        timestep = env.reset(seed=0)
        start = env.snapshot()
        returns: dict[str, float] = dict.fromkeys(env.possible_agents, 0.0)
        for agent in env.agent_iter():
            returns[agent] += timestep.reward
            seen: mw.OLT = timestep.observation
            if not timestep.last():
                timestep = env.step(None if seen.terminal else seen.legal_actions.argmax())
        assert returns == {"player_0": 1, "player_1": -1}
        assert assert_type(env.restore(start, seed=1), mw.TimeStep).first()
        assert env.env_type == "sequential" and env.current_agent.endswith("0")


class ForwardSpeed(mw.ObservationWrapper):
    def transform_space(self, space: spaces.Box, group: str) -> spaces.Box:
        return spaces.Box(0, np.inf, (1,), np.float32)

    def transform(self, observation: NDArray[np.float32], block: mw.Block) -> NDArray[np.float32]:
        return observation[..., :1].clip(0)


class Bonus(mw.RewardWrapper):
    def transform(self, reward: np.ndarray, block: mw.Block) -> np.ndarray:
        return np.asarray(reward + self.rng.random(reward.shape))


class StandStill(mw.ActionWrapper):
    def transform_space(self, space: spaces.Discrete[np.int64], group: str) -> spaces.Space[Any]:
        return spaces.Discrete(1)

    def transform(self, action: np.ndarray, block: mw.Block) -> np.ndarray:
        return np.zeros_like(action)


def use_wrappers(folder: Path) -> None:
    teams: dict[str, list[str]] = {"all": ["agent_0", "agent_1", "agent_2"]}
    env = mw.make(
        TOGETHER, groups=teams, env_preprocess_wrappers=[(mw.TimeLimit, {"max_steps": 2})]
    )
    env = StandStill(Bonus(ForwardSpeed(env)))
    env = mw.ObservationLambda(env, np.sqrt, lambda old: spaces.Box(old.low, old.high))
    env = mw.TeamReward(mw.StandardizeObservation(env, over="time"), reduce="mean")
    env = mw.CastObservation(mw.FrameStack(env, 4), np.float64)
    assert env.reset(seed=0).observation["agent_0"].observation.shape == (4, 1)
    np.savez(folder / "statistics.npz", **mw.merge_statistics([env.state_dict()]))
    np.savez(folder / "statistics.npz", **env.state_dict())
    env.load_state_dict(np.load(folder / "statistics.npz"))


class FirstLegal(mw.Executor):
    def __init__(self) -> None:
        self.earned = 0.0

    def select_action(self, agent: str, observation: mw.OLT) -> int:
        return int(observation.legal_actions.argmax())

    def select_actions(self, observations: dict[str, mw.OLT]) -> dict[str, int]:
        assert isinstance(observations, dict)
        return super().select_actions(observations)

    def observe(
        self, actions: dict[str, int], next_timestep: mw.TimeStep, next_extras: dict[str, Any]
    ) -> None:
        self.earned += total_reward(next_timestep)


class Careful(mw.QLearningExecutor):
    def select_actions(self, observations: Mapping[str, mw.OLT]) -> dict[str, int]:
        return super().select_actions(observations)


class NoSubclass:
    def select_action(self, name: str, seen: mw.OLT) -> int:
        return int(seen.legal_actions.argmax())


class Steps(mw.Observer):
    """It needs only two of the three methods."""

    count = 0

    def observe(self, env: mw.Environment, timestep: mw.TimeStep, action: int | None) -> None:
        self.count += action is not None

    def get_metrics(self) -> dict[str, int]:
        return {"moves": self.count}


class Lengths:
    def __init__(self) -> None:
        self.seen: list[float] = []

    def write(self, result: dict[str, float]) -> None:
        self.seen.append(result["episode_length"])


def use_loops(folder: Path) -> None:
    env = mw.make(TURNS)
    executor, lengths = FirstLegal(), Lengths()
    loop = mw.make_loop(
        env,
        {"player_0": executor, "player_1": NoSubclass()},
        logger=[lengths, mw.CSVLogger(folder / "log.csv"), print],
        observers=[Steps()],
    )
    assert assert_type(loop, mw.EnvironmentLoop).run_episode()["moves"] == 7
    assert lengths.seen == [7] and executor.earned == 1
    learner = Careful(env, seed=0)
    mw.SequentialEnvironmentLoop(env, learner, mw.Counter()).run(num_episodes=2)
    learner.set_phase("eval")
    np.savez(folder / "tables.npz", **learner.state_dict())


def use_vectors(folder: Path) -> None:
    rng = np.random.default_rng(0)
    with assert_type(mw.make_vector(TOGETHER, num_envs=2, max_cycles=1), mw.Environment) as venv:
        timestep = venv.reset(seed=np.arange(venv.num_envs))
        legal = timestep.observation["agent"].legal_actions
        venv.send({"agent": mw.random_actions(venv.action_spaces["agent_0"], legal, rng)})
        timestep = venv.recv()
        assert timestep.last().all() and timestep.reward["agent"].shape == (2, 3)
        assert venv.call("max_cycles", rows=np.flatnonzero(timestep.last())) == [1, 1]
        assert sorted(venv.finished_episodes[0].returns) == venv.possible_agents
    with mw.make_vector([TURNS, lambda: mw.make(TURNS)], env_type="sequential") as venv:
        timestep = venv.reset([0, 1])
        assert venv.step(timestep.observation.legal_actions.argmax(-1)).mid().all()
        assert venv.current_agent.tolist() == [1, 1]


class Counting(mw.Policy):
    def initial_memory(self) -> np.int64:
        return np.int64(0)

    def act(self, seen: mw.OLT, context: mw.PolicyContext) -> mw.Decision:
        return mw.Decision(seen.legal_actions.argmax(-1), context.memory + 1, {"time": context.t})


def first_legal(seen: mw.OLT) -> NDArray[np.intp]:
    actions: NDArray[np.intp] = seen.legal_actions.argmax(-1)
    return actions


def policy_of(agent: str) -> str:
    return "counting" if agent.endswith("0") else "plain"


def use_rollouts(folder: Path) -> None:
    with mw.RolloutWorker(
        TURNS, {"counting": Counting(), "plain": first_legal}, policy_of, 7, "complete_episodes"
    ) as worker:
        batch = assert_type(worker.sample(), mw.SampleBatch)
        scores = mw.evaluate(worker.env, {"player_0": first_legal, "player_1": None}, episodes=2)
    assert assert_type(scores["player_0"].episodes, int) == 2
    assert sorted(batch.possible_agents) == ["player_0", "player_1"]
    assert batch.action_spaces["player_0"].n == 9
    advantages, _ = batch.gae(np.zeros(4), policy="counting")
    batch["counting"]["advantage"] = advantages
    batch.save(folder / "batch.npz")
    assert assert_type(mw.SampleBatch.load(folder / "batch.npz"), mw.SampleBatch) == batch
    players = {"mine": FirstLegal(), "random": None}
    assert mw.evaluate(mw.make(TURNS), players, 2, rotate_seats=True)["mine"].episodes == 2


class Simulator(mw.ExternalMultiAgentEnv):
    def __init__(self) -> None:
        coins = {0: spaces.Discrete(2)}
        super().__init__(coins, coins, [0])

    def run(self) -> None:
        episode: str = self.start_episode()
        actions: dict[int, int] = self.get_action(episode, {0: 1})
        self.log_returns(episode, {0: np.float32(actions[0] + 1)})
        self.end_episode(episode, {0: 0})


def use_a_simulator(folder: Path) -> None:
    with mw.RolloutWorker(Simulator, first_legal, rollout_fragment_length=1) as worker:
        assert worker.sample()["default"]["reward"].tolist() == [1]


def use_exports(folder: Path) -> None:
    single: gymnasium.Env[Any, Any] = mw.to_gymnasium(TURNS, "player_0", NoSubclass())
    assert single.reset(seed=0)[1]["action_mask"].all()
    rows: gymnasium.vector.VectorEnv = mw.to_gymnasium_vector(TOGETHER, num_envs=2)
    assert rows.num_envs == 6
    assert assert_type(mw.to_dm_env(TURNS).reset(), mw.TimeStep).reward is None
    assert mw.to_pettingzoo(TURNS, mask_in="observation").possible_agents[0] == "player_0"
    with mw.to_behaviors(TOGETHER) as behaviors:
        behaviors.reset(seed=0)
        deciding, _ = behaviors.get_steps("agent")
        spec = behaviors.behavior_specs["agent"].action_spec
        behaviors.set_actions("agent", spec.empty_action(len(deciding)))
        assert [deciding[agent_id].reward for agent_id in deciding.agent_id] == [0, 0, 0]


class Pennies(mw.ParallelAdapter):
    """Its agents are numbers."""

    def __init__(self) -> None:
        coins: dict[int, spaces.Discrete[np.int64]] = dict.fromkeys([0, 1], spaces.Discrete(2))
        super().__init__(coins, coins)

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> mw.JointStep:
        return mw.JointStep(dict.fromkeys(self.observation_spaces, 0))

    def step(self, actions: dict[int, int]) -> mw.JointStep:
        prize = 1.0 if actions[0] == actions[1] else -1.0
        rewards: dict[int, float] = {0: prize, 1: -prize}
        return mw.JointStep(actions, rewards, dict.fromkeys(actions, True))


class Heads(mw.Executor):
    def select_action(self, agent: int, observation: mw.OLT) -> int:
        return agent % 2


def use_an_adapter(folder: Path) -> None:
    env = mw.wrap(Pennies(), env_type="sequential", legal_actions_fn=lambda game, agent: [1, 1])
    assert mw.make_loop(env, Heads()).run_episode()["return/1"] == 1
    report = check_environment(Pennies, max_steps=20)
    assert assert_type(report.passed, bool), report


@parametrize_with_checks([Pennies], max_steps=20)
def conforms(factory: type[Pennies], check: Callable[[type[Pennies]], None]) -> None:
    check(factory)


def use_experiments(folder: Path) -> None:
    seen: list[list[RunSummary]] = []
    (run,) = run_experiment(TURNS, output_dir=folder, episodes=2, on_progress=seen.append)
    env, executor = load_run(run.folder)
    assert_type(env, mw.Environment)
    assert run.status == "finished" and mw.evaluate(env, executor, 1)["default"].episodes == 1

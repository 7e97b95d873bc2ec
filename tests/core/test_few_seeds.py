"""A backend that takes only the seeds 0 to 9: its error names `reseed=False`, which works."""

import functools
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from marl_wrappers.experiments import run_experiment
from marl_wrappers.testing import check_environment
from tests.experiments.reading import column
from tests.support.playing import history

LEVELS = f"{__name__}:Levels"
ADVICE = r"(?s)There is no level.*derived seed.*reseed=False"


class Levels(gymnasium.Env):
    """The seed picks a level, which is also the reward. Without one, the next level follows."""

    observation_space = spaces.Discrete(10)
    action_space = spaces.Discrete(2)
    level = -1

    def reset(self, *, seed=None, options=None):
        if seed is not None and (type(seed) is not int or seed > 9):
            raise LookupError(f"There is no level {seed}.")
        self.level = (self.level + 1) % 10 if seed is None else seed
        return self.level, {}

    def step(self, action):
        return self.level, self.level, True, False, {}


def alone(**options):
    timesteps = history(mw.make(Levels, **options), 5, seed=3)
    return [int(each.reward["agent_0"]) for each in timesteps if each.last()]


def in_turns(**options):
    timesteps = history(mw.make(Levels, env_type="sequential", **options), 5, seed=3)
    return [int(each.reward) for each in timesteps if each.last()]


def in_a_vector(factory=Levels, **options):
    with mw.make_vector(factory, 3, **options) as venv:
        return history(venv, 1, seed=3)[-1].reward["agent"][:, 0].tolist()


def in_wrapped_rows(**options):
    return in_a_vector(lambda: mw.TimeLimit(mw.make(Levels, **options), 9))


def in_workers(**options):
    return in_a_vector(num_workers=1, **options)


def in_a_rollout_worker(**options):
    with mw.RolloutWorker(Levels, rollout_fragment_length=3, seed=3, **options) as worker:
        return worker.sample()["default"]["reward"].tolist()


@pytest.mark.parametrize(
    "levels",
    [alone, in_turns, in_a_vector, in_wrapped_rows, in_workers, in_a_rollout_worker],
)
def test_the_error_names_the_option_which_works(levels):
    with pytest.raises(mw.WorkerError if levels is in_workers else LookupError, match=ADVICE):
        levels()
    assert levels(reseed=False) == [3, 4, 5]


@pytest.mark.parametrize("make", [mw.make, functools.partial(mw.make_vector, num_envs=3)])
def test_an_evaluation(make):
    with pytest.raises(LookupError, match=ADVICE):
        mw.evaluate(make(Levels), None, 3, seed=3)
    (result,) = mw.evaluate(make(Levels, reseed=False), None, 3, seed=3).values()
    assert result.mean_return == (3 + 4 + 5) / 3


def test_only_a_seed_that_the_user_did_not_choose_is_blamed():
    for env, seed in ((mw.make(Levels), 10), (mw.make_vector(Levels, 2), [1, 10])):
        with pytest.raises(LookupError) as caught:
            env.reset(seed=seed)
        assert "reseed" not in str(getattr(caught.value, "__notes__", ""))
    with pytest.raises(LookupError, match=ADVICE):
        mw.make(Levels).reset(seed=2**40)


def test_a_run(tmp_path):
    settings = {"output_dir": tmp_path, "seed": 3, "episodes": 3}
    with pytest.raises(LookupError, match=ADVICE):
        run_experiment(LEVELS, run_id="a", **settings)
    with pytest.raises(mw.WorkerError, match="There is no level") as caught:
        run_experiment(LEVELS, run_id="b", num_runs=2, num_workers=2, **settings)
    assert "reseed=False" in str(caught.value)
    run_experiment(LEVELS, run_id="c", env_args={"reseed": False}, **settings)
    assert column(tmp_path / "c", "return/agent_0") == [3, 4, 5]


def test_the_command_prints_the_advice_and_takes_it(tmp_path):
    def run(*more):
        command = [sys.executable, "-m", "marl_wrappers", "run", LEVELS, "--seed", "3"]
        command += ["--episodes", "3", "--output-dir", tmp_path, "--run-id", *more]
        root = Path(__file__).parents[2]
        return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)

    assert "reseed=False" in run("a").stderr
    assert run("b", "--env-args", "reseed=False").returncode == 0
    assert column(tmp_path / "b", "return/agent_0") == [3, 4, 5]


def test_the_conformance_checks():
    settings = {"seed": 9, "max_steps": 20}
    assert "reseed=False" in str(check_environment(Levels, **settings))
    assert check_environment(Levels, reseed=False, **settings).passed
    assert check_environment(lambda: mw.make(Levels, reseed=False), **settings).passed

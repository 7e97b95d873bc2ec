"""The two learners among the examples, for a few updates each."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import marl_wrappers as mw
from benchmarks.isolated_ray import ROOT
from examples import mappo, qmix
from marl_wrappers.experiments import load_run, run_experiment
from tests.experiments.reading import column


class Recall(mw.ParallelAdapter):
    """Each agent sees one of three signs, then nothing, and earns 1 if its fourth action names it.

    Without memory, no policy earns more than 1/3.
    """

    def __init__(self):
        agents = ["agent_0", "agent_1"]
        seen = dict.fromkeys(agents, spaces.Box(0, 1, (3,)))
        super().__init__(seen, dict.fromkeys(agents, spaces.Discrete(3)))

    def reset(self, seed, options):
        first, second = np.random.default_rng(seed).integers(3, size=2)
        self.signs = {"agent_0": first, "agent_1": second}
        self.time = 0
        return mw.JointStep({agent: np.eye(3)[sign] for agent, sign in self.signs.items()})

    def step(self, actions):
        self.time += 1
        over = self.time == 4
        rewards = {agent: over and actions[agent] == self.signs[agent] for agent in actions}
        nothing = dict.fromkeys(actions, np.zeros(3))
        return mw.JointStep(nothing, rewards, dict.fromkeys(actions, over))

    def state_space(self):
        return spaces.Box(0, 4, (3,))

    def state(self):
        return [*self.signs.values(), self.time]


def test_mappo_solves_a_game_that_needs_memory(tmp_path):
    settings = {"learner": "examples.mappo:Learner", "num_envs": 32, "steps": 20_000, "seed": 0}
    (summary,) = run_experiment(f"{__name__}:Recall", output_dir=tmp_path, **settings)
    assert summary.mean_return > 0.8


@pytest.mark.parametrize(("example", "steps"), [(mappo, 4096), (qmix, 1600)])
def test_the_commands_of_an_example_run_and_stand_in_the_manual(example, steps, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    manual = " ".join(manual.replace("\\\n", "").split())
    commands = re.findall(r"^marl-wrappers (.*)$", example.__doc__, re.MULTILINE)
    assert len(commands) == 2
    for command in commands:
        assert " ".join(command.split()) in manual
        short = re.sub(r"--steps \S+", f"--steps {steps}", command.replace("--num-runs 5", ""))
        arguments = [sys.executable, "-m", "marl_wrappers", *shlex.split(short)]
        subprocess.run(arguments, cwd=tmp_path, check=True)
    (folder,) = (tmp_path / "runs").iterdir()
    assert np.isfinite(column(folder, "loss")).all()
    assert (tmp_path / "curves.png").exists()
    env, learner = load_run(folder, trust=True)
    env.close()
    assert learner.optimizer.state_dict()["state"][0]["step"] >= 16

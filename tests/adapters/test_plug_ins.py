"""Another package adds a backend through an entry point."""

import os
import subprocess
import sys

PACKAGE = """
import functools
import gymnasium
from gymnasium import spaces
import marl_wrappers as mw

class Die(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, sides, loaded=False):
        self.sides, self.loaded = sides, loaded

class Top:
    observation_space = action_space = spaces.Discrete(2)
    reset = step = None

    def __init__(self, sides, loaded=False):
        self.sides, self.loaded = sides, loaded

class DieAdapter(mw.ParallelAdapter):
    def __init__(self, die, prize=1):
        faces = {"gambler": spaces.Discrete(die.sides)}
        super().__init__(faces, faces, die)
        self.prize = prize

    def reset(self, seed, options):
        return mw.JointStep({"gambler": 0})

    def step(self, actions):
        return mw.JointStep(actions, {"gambler": self.prize}, {"gambler": True})

BACKEND = mw.Backend(
    scheme="dice",
    resolve=lambda name, env_type: functools.partial(Die, int(name.removeprefix("d"))),
    ids=lambda: ["d6", "d20"],
    recognises=lambda env: isinstance(env, (Die, Top)),
    adapt=DieAdapter,
    options=["prize"],
)
"""
USE = """
import dice_backend, marl_wrappers as mw
from marl_wrappers.adapters.registry import known_ids
from marl_wrappers.testing import check_environment

env = mw.make("dice:d20", loaded=True, prize=3)
assert env.environment.loaded and env.reset().observation["gambler"].legal_actions.shape == (20,)
assert env.step({"gambler": 19}).reward == {"gambler": 3}
assert mw.wrap(dice_backend.Top(4)).action_spaces["gambler"].n == 4
assert "dice:d6" in known_ids() and check_environment("dice:d6").passed
with mw.RolloutWorker("dice:d6", num_envs=2, num_workers=1, prize=2) as worker:
    assert (worker.sample()["default"]["reward"] == 2).all()
mw.make("die:d6")
"""


def test_its_ids_and_its_objects_work_everywhere(tmp_path):
    (tmp_path / "dice_backend.py").write_text(PACKAGE)
    record = tmp_path / "dice_backend-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: dice-backend\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        "[marl_wrappers.backends]\nbroken = absent:BACKEND\ndice = dice_backend:BACKEND"
    )
    result = subprocess.run(
        [sys.executable, "-c", USE],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.stderr.strip().endswith("Did you mean 'dice'?"), result.stderr
    assert "The plug-in 'broken' cannot be loaded" in result.stderr

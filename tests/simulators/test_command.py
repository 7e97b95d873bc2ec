import re
import subprocess
import sys
from pathlib import Path

import pytest

import marl_wrappers as mw


@pytest.mark.parametrize(
    ("env_id", "agents"), [("pgx:kuhn_poker", 1), ("jaxmarl:switch_riddle", 3), ("vmas:balance", 3)]
)
def test_collect_takes_each_kind_of_id(env_id, agents, tmp_path):
    arguments = ["collect", env_id, "-o", tmp_path / "a.npz", "--steps", "40", "--num-envs", "4"]
    subprocess.run([sys.executable, "-m", "marl_wrappers", *arguments], check=True)
    batch = mw.SampleBatch.load(tmp_path / "a.npz")
    assert (batch.env_steps, batch.agent_steps) == (40, 40 * agents)


def example(page, title):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(rf'title="{title}"\n(.*?)```', text, re.DOTALL)[1], namespace)
    return namespace


def test_the_examples_of_the_manual_run():
    robots = example("batched.md", "batched.py")["robots"]
    assert robots.possible_agents == [f"agent_{n}" for n in range(4)]
    rewards = example("jax.md", "compiled.py")["timesteps"].reward
    assert set(rewards.ravel().tolist()) == {-1, 0, 1}

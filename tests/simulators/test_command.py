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


def test_the_example_of_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs" / "batched.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r'title="batched.py"\n(.*?)```', page, re.DOTALL)[1], namespace)
    assert namespace["robots"].possible_agents == [f"agent_{n}" for n in range(4)]

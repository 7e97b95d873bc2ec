"""Runs every code block of the README and the docs, page by page, in an empty folder.

A page's `python` blocks share one namespace. A block with `title="name"` is a file that later
blocks can use. `bash` blocks run with this environment's commands on the path. A `text` block
directly after a `python` block must be exactly what that block prints.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import mean

import numpy as np
import pyspiel
import pytest

import marl_wrappers as mw

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
GUIDE = ROOT / "docs" / "guide.md"
START_MANY_PROCESSES = ("cli", "conformance", "datasets", "experiments", "learners", "vector")
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
BLOCK_AND_OUTPUT = re.compile(BLOCK.pattern + r"(?:\n+```text\n(.*?)^```$)?", BLOCK.flags)
RUNNER = """
import contextlib, io, json, subprocess, sys, pathlib
namespace = {"__name__": "__main__"}
sys.path.insert(0, "")
for number, (language, title, code, shown) in enumerate(json.loads(sys.argv[1]), 1):
    if title:
        pathlib.Path(title).write_text(code)
    elif language == "python":
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(code, f"<block {number}>", "exec"), namespace)
        if shown and shown != output.getvalue():
            sys.exit(f"The page shows\\n{shown}but block {number} printed\\n{output.getvalue()}")
    elif language == "bash":
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
"""
# Stands in for SMAX, which needs JAX. tests/simulators/test_examples.py trains on the real one.
SKIRMISH = """
import gymnasium

class Skirmish(gymnasium.Env):
    "One move. Action 1 wins three of four battles, and action 0 wins none."

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, num_allies, num_enemies):
        pass

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        won = bool(action == 1 and self.np_random.random() < 0.75)
        return int(won), float(won), True, False, {"battle_won": won}
"""


def without_setup(code):
    """Leaves out a new virtual environment, and turns installs and `make` into dry runs."""
    code = re.sub(r"^(python3 -m venv|source) .*$", "", code, flags=re.MULTILINE)
    code = re.sub(r"^make ", f"make --dry-run -C '{ROOT}' ", code, flags=re.MULTILINE)
    dry_install = f"cd '{ROOT}' && python -m pip install --dry-run --no-deps --no-build-isolation"
    return re.sub(r"^pip install (.*?)( +#.*)?$", rf"({dry_install} \1)", code, flags=re.MULTILINE)


def run_blocks(markdown, folder):
    blocks = BLOCK_AND_OUTPUT.findall(markdown)
    for language, title, code, _ in blocks:
        assert title or language in ("python", "bash", "text"), f"this would not run:\n{code}"
    blocks = [
        (kind, title, without_setup(code) if kind == "bash" else code, shown)
        for kind, title, code, shown in blocks
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [sys.executable, "-c", RUNNER, json.dumps(blocks)],
        cwd=folder,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in (TUTORIAL, GUIDE)], ids=lambda page: page.name
)
@pytest.mark.sweep_except(lambda page: page.stem not in START_MANY_PROCESSES)
def test_code_blocks_run(page, tmp_path):
    run_blocks(page.read_text(encoding="utf-8"), tmp_path)


@pytest.mark.sweep
def test_the_guide_runs_on_a_small_game_and_finds_its_win_rate(tmp_path):
    learners = BLOCK.findall((ROOT / "docs" / "learners.md").read_text(encoding="utf-8"))
    (bandit,) = (code for _, title, code in learners if title == "bandit.py")
    (tmp_path / "bandit.py").write_text(bandit)
    (tmp_path / "skirmish.py").write_text(SKIRMISH)
    markdown = GUIDE.read_text(encoding="utf-8")
    for printed, small in {
        "' torch": "'",
        "jaxmarl:HeuristicEnemySMAX": "skirmish:Skirmish",
        "examples.mappo:Learner": "bandit:Learner",
        "--steps 1.5e5": "--steps 128",
        "--resume": "--resume --steps 256",
    }.items():
        assert printed in markdown
        markdown = markdown.replace(printed, small)
    verdict = "```python\nassert len(win_rates) == 5 and 0.7 < low < 0.75 < high < 0.8\n```\n"
    run_blocks(markdown + verdict, tmp_path)
    assert len(list(tmp_path.glob("runs/mappo/run-*/checkpoints/step-*256.npz"))) == 5
    assert (tmp_path / "curves.png").exists()


def test_false_output_fails(tmp_path):
    with pytest.raises(AssertionError, match=r"shows\s+3\s+but block 1 printed\s+2"):
        run_blocks("```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n", tmp_path)


def return_against_random(moves_to_try):
    """The exact mean return over both seats in raw tic-tac-toe, with the best of these moves."""
    known = {}

    def value(state, seat):
        if state.is_terminal():
            return state.returns()[seat]
        key = str(state), seat
        if key not in known and state.current_player() == seat:
            known[key] = max(value(state.child(move), seat) for move in moves_to_try(state))
        elif key not in known:
            known[key] = mean(value(state.child(move), seat) for move in state.legal_actions())
        return known[key]

    start = pyspiel.load_game("tic_tac_toe").new_initial_state()
    return mean(value(start, seat) for seat in (0, 1))


@pytest.mark.sweep
def test_the_tutorial_runs_and_its_agent_is_nearly_the_best(tmp_path):
    markdown = TUTORIAL.read_text(encoding="utf-8")
    run_blocks(markdown, tmp_path)
    learner = mw.QLearningExecutor(mw.make("openspiel:tic_tac_toe"))
    with np.load(tmp_path / "learner.npz") as saved:
        learner.load_state_dict(saved)
    learner.set_phase("eval")

    def learned_move(state):
        board = np.float32(state.observation_tensor()).reshape(3, 3, 3)
        seen = mw.OLT(board, np.array(state.legal_actions_mask(), bool), False)
        return [learner.select_action(f"player_{state.current_player()}", seen)]

    learned = return_against_random(learned_move)
    best = return_against_random(pyspiel.State.legal_actions)
    assert learned > 0.95 * best
    assert f"mean return of {best:.2f}" in markdown

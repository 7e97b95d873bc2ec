"""What a user's type checker says about code that uses the installed package."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import dm_env
import pytest

import marl_wrappers as mw
from marl_wrappers.experiments.settings import GivenSettings, Settings
from tests.typed import typical_code

TYPED = Path(__file__).with_name("typed")
EXAMPLES = sorted((TYPED.parents[1] / "examples").glob("[!_]*.py"))
MISTAKES = TYPED / "typical_mistakes.py"


def test_strict_mypy_refuses_the_mistakes_and_nothing_else(tmp_path, cache):
    files = [*EXAMPLES, TYPED / "typical_code.py", MISTAKES]
    for file in [*files, TYPED / "mypy.ini"]:
        shutil.copy(file, tmp_path)
    options = ["--output=json", f"--cache-dir={cache.mkdir('mypy')}"]
    run = subprocess.run(
        [sys.executable, "-m", "mypy", *options, *(file.name for file in files)],
        cwd=tmp_path,
        # Mypy takes what is on this path for installed packages.
        env={**os.environ, "PYTHONPATH": str(Path(mw.__file__).parents[1])},
        capture_output=True,
        text=True,
        check=False,
    )
    messages = [json.loads(line) for line in run.stdout.splitlines()]
    found = {(m["file"], m["line"], m["code"]) for m in messages if m["severity"] == "error"}
    marked = {
        (MISTAKES.name, number, mark[1])
        for number, line in enumerate(MISTAKES.read_text(encoding="utf-8").splitlines(), 1)
        if (mark := re.search(r"# error: (\S+)$", line))
    }
    assert marked
    assert found == marked, run.stdout + run.stderr


@pytest.mark.parametrize("name", [name for name in vars(typical_code) if name.startswith("use_")])
def test_typical_code_runs(name, tmp_path):
    getattr(typical_code, name)(tmp_path)


def test_our_timestep_is_that_of_dm_env():
    assert mw.TimeStep is dm_env.TimeStep


def named_parameters(function, *left_out):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind is not p.VAR_KEYWORD and p.name not in left_out}


@pytest.mark.parametrize(
    ("function", "receiver", "left_out"),
    [
        (mw.make, mw.wrap, ["env", "possible_agents", "multi_agent", "max_agents", "max_steps"]),
        (mw.make_vector, mw.make, ["id_or_factory"]),
        (mw.RayRolloutPool, mw.RolloutWorker, ["worker_index"]),
        (mw.make_loop, mw.EnvironmentLoop, []),
    ],
)
def test_a_function_has_the_parameters_that_it_passes_on(function, receiver, left_out):
    own = named_parameters(function)
    for name, passed_on in named_parameters(receiver, *left_out).items():
        assert own[name] == passed_on.replace(kind=own[name].kind)


def test_a_checker_sees_all_settings_of_an_experiment():
    assert {"env", *GivenSettings.__annotations__} == set(Settings.model_fields)

import os
import shlex
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest

from marl_wrappers.cli.app import main
from tests.experiments import games

COMMAND = str(Path(sys.executable).with_name("marl-wrappers"))


class Shell:
    """Runs the installed command in a folder that holds a user's `games.py`."""

    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, line, env=(), **options):
        process = subprocess.Popen(
            [COMMAND, *shlex.split(line)],
            cwd=self.folder,
            env=os.environ | dict(env),
            text=True,
            start_new_session=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        self.started.append(process)
        return process

    def __call__(self, line, status=0, **options):
        """Gives standard output and standard error."""
        process = self.start(line, **options)
        out, err = process.communicate()
        assert process.returncode == status, out + err
        return out, err

    def wait_until(self, happened):
        deadline = time.monotonic() + 120
        while not happened():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def shell(tmp_path):
    shutil.copy(games.__file__, tmp_path)
    shell = Shell(tmp_path)
    yield shell
    for process in shell.started:
        with process:
            process.kill()


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Like `shell`, but in this process: for what does not depend on a new one."""
    shutil.copy(games.__file__, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # which main() sets

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", [COMMAND, *shlex.split(line)])
        with pytest.raises(SystemExit) as end:
            main()
        out, err = capfd.readouterr()
        code = end.value.code
        if isinstance(code, str):  # as the interpreter treats it
            code, err = 1, f"{err}{code}\n"
        assert code == status, out + err
        return out, err

    return run

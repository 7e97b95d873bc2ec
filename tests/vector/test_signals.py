"""A worker leaves `kill` to its owner, but its environment's children do not."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import marl_wrappers as mw
from tests.experiments.games import Guess


def announce_and_wait(ready):
    ready.set()
    time.sleep(20)


class Parent(Guess):
    def kill_all(self):
        """Sends SIGTERM to its own process and two children, and gives their exit codes."""
        os.kill(os.getpid(), signal.SIGTERM)
        program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(20)"])
        program.terminate()
        forking = multiprocessing.get_context("fork")
        ready = forking.Event()
        forked = forking.Process(target=announce_and_wait, args=(ready,))
        forked.start()
        ready.wait()
        forked.terminate()
        forked.join()
        return program.wait(), forked.exitcode


def test_a_worker_outlives_kill_and_can_end_its_own_children():
    with mw.make_vector(Parent, num_envs=1, num_workers=1) as envs:
        assert list(envs.call("kill_all")) == [(-signal.SIGTERM, -signal.SIGTERM)]

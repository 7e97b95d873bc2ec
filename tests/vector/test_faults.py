"""Workers that raise, die or hang, and parents that do."""

import gc
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import marl_wrappers as mw
from tests.support.playing import assert_fits_specs, assert_same, history, random_action
from tests.support.scripted import FORMS, Fixed

ROOT = Path(__file__).parents[2]


def faulty(form, fault):
    """The row that is reset with seed 666 fails on its third move. Each reports its process."""

    class Faulty(FORMS[form]):
        def begin(self, seed, options):
            super().begin(seed, options)
            self.doomed = seed == 666
            self.infos["a"]["pid"] = os.getpid()

        def advance(self, actions):
            if self.doomed and self.time == 2:
                if fault == "raise":
                    raise ZeroDivisionError("the backend broke")
                os.kill(os.getpid(), signal.SIGKILL if fault == "die" else signal.SIGSTOP)
            return super().advance(actions)

    return lambda: Faulty(lives={"a": (0, 9, False), "b": (0, 9, False), "c": (5, 9, False)})


def advance(vector, timestep, steps):
    rng = np.random.default_rng(0)
    for _ in range(steps):
        timestep = vector.step(random_action(vector, timestep, rng))
    return timestep


def pids(vector):
    return {info["a"]["pid"] for info in vector.infos}


def wait_until_gone(processes):
    deadline = time.monotonic() + 30
    for pid in processes:
        while psutil.pid_exists(pid) and time.monotonic() < deadline:
            try:
                if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                    break
            except psutil.NoSuchProcess:
                break
            time.sleep(0.02)
        else:
            assert not psutil.pid_exists(pid)


def test_an_exception_arrives_with_its_traceback_and_row():
    with mw.make_vector(faulty("parallel", "raise"), 4, 2) as vector:
        with pytest.raises(mw.WorkerError, match=r"(?s)in advance.*the backend broke.*row 3"):
            advance(vector, vector.reset(seed=[0, 1, 2, 666]), 3)
        assert advance(vector, vector.reset(seed=0), 9).last().all()
    vector = mw.make_vector(faulty("parallel", "raise"), 4)
    with pytest.raises(ZeroDivisionError, match="row 2"):
        advance(vector, vector.reset(seed=[0, 1, 666, 3]), 3)


@pytest.mark.parametrize(
    ("fault", "message"), [("die", "exit code -9"), ("hang", "stuck.* 3 seconds")]
)
def test_a_lost_worker_is_an_error_and_ends_the_others(fault, message):
    vector = mw.make_vector(faulty("parallel", fault), 4, 2, timeout=3 if fault == "hang" else None)
    timestep = vector.reset(seed=[0, 1, 2, 666])
    workers = pids(vector)
    with pytest.raises(mw.WorkerError, match=f"rows 2-3 .*{message}.*restart=True"):
        advance(vector, timestep, 3)
    assert not any(map(psutil.pid_exists, workers))
    with pytest.raises(mw.WorkerError, match=message):
        vector.reset()
    vector.close()


@pytest.mark.parametrize(
    ("form", "fault"),
    [("parallel", "die"), ("parallel", "hang"), ("sequential", "die"), ("sequential", "raise")],
)
@pytest.mark.sweep_except(
    lambda form, fault: (form, fault) in {("parallel", "die"), ("sequential", "raise")}
)
def test_a_restarted_workers_rows_end_as_truncated(form, fault):
    with mw.make_vector(faulty(form, fault), 4, 2, timeout=3, restart=True) as vector:
        vector = mw.ValidateSpecs(vector)  # noqa: PLW2901
        before, rng = vector.reset(seed=[0, 1, 2, 666]), np.random.default_rng(0)
        shown = [{}, {}, {}, {}]
        for move in range(3):
            if form == "sequential":
                for row, agent in enumerate(vector.current_agent):
                    shown[row][agent] = before.observation.observation[row]
            if move < 2:
                before = advance(vector, before, 1)
        with pytest.warns(UserWarning, match="Restarting"):
            timestep = advance(vector, before, 1)
        if form == "parallel":
            assert timestep.step_type.tolist() == [1, 1, 2, 2]
            assert timestep.discount["a"][2:].all()
            assert not timestep.discount["c"][2:].any()  # not yet born
            assert timestep.observation["a"].terminal[:, 0].tolist() == [False, False, True, True]
            assert_same(timestep.observation["a"][0][2:], before.observation["a"][0][2:])
            assert [each[:2] for each in vector.finished_episodes] == [(2, 2), (3, 2)]
        kinds = [[before.step_type[row]] for row in range(4)]
        for _ in range(25):
            assert_fits_specs(vector, timestep)
            for row, kind in enumerate(timestep.step_type):
                if form == "sequential" and row >= 2 and 2 not in kinds[row]:
                    seen = shown[row].pop(vector.current_agent[row])
                    assert_same(timestep.observation.observation[row], seen)
                    assert (timestep.observation.terminal[row], timestep.discount[row]) == (True, 1)
                kinds[row].append(kind)
            timestep = vector.step(random_action(vector, timestep, rng))
        assert shown[2:] == [{}, {}]
        for row in kinds:
            assert re.fullmatch("1+2(01+2)+(01*)?", "".join(map(str, row)))


def test_a_worker_killed_while_idle_is_replaced_with_the_frozen_statistics():
    make = faulty("parallel", None)
    with mw.make_vector(
        lambda: mw.StandardizeObservation(mw.make(make)), 2, 1, restart=True
    ) as vector:
        history(vector, 4)
        vector.freeze()
        twin = mw.make_vector(lambda: mw.StandardizeObservation(mw.make(make)), 2)
        history(twin, 4)
        state = twin.state_dict()
        timestep = vector.reset(seed=0)
        (pid,) = pids(vector)
        os.kill(pid, signal.SIGKILL)
        with pytest.warns(UserWarning, match="Restarting"):
            assert vector.call("closes") == [0, 0]
        timestep = advance(vector, timestep, 1)
        assert timestep.last().all()
        assert advance(vector, timestep, 1).first().all()
        assert_same(vector.state_dict(), state)


def test_a_factory_that_fails_in_a_worker():
    parent = os.getpid()
    with pytest.raises(mw.WorkerError, match="KeyError"):
        mw.make_vector(lambda: {parent: Fixed()}[os.getpid()], 2, 2)


@pytest.mark.parametrize("failures", [2, 3])
def test_a_replacement_gets_three_tries(failures, tmp_path):
    make = faulty("parallel", "die")

    def factory():
        for path in tmp_path.iterdir():
            path.unlink()
            raise OSError("no licence is free")
        return make()

    with mw.make_vector(factory, 1, 1, restart=True) as vector:
        expected = history(vector, 3)
        timestep = advance(vector, vector.reset(seed=[666]), 2)
        for number in range(failures):
            (tmp_path / str(number)).touch()
        with pytest.warns(UserWarning, match="Restarting"):
            if failures < 3:
                assert advance(vector, timestep, 1).last().all()
            else:
                with pytest.raises(mw.WorkerError, match=r"(?s)3 tries.*no licence is free"):
                    advance(vector, timestep, 1)
        assert_same(history(vector, 3), expected)


def test_a_call_that_kills_every_replacement_is_an_error():
    class Crashing(Fixed):
        def render(self):
            os._exit(3)

    with mw.make_vector(Crashing, 1, 1, restart=True) as vector:
        vector.reset()
        with (
            pytest.warns(UserWarning, match="Restarting"),
            pytest.raises(mw.WorkerError, match=r"3 workers in a row.*exit code 3"),
        ):
            vector.render()
        assert vector.reset().first().all()


def test_sending_to_a_stuck_worker_has_the_deadline():
    with mw.make_vector(faulty("parallel", None), 1, 1, timeout=2) as vector:
        vector.reset()
        (pid,) = pids(vector)
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(mw.WorkerError, match=r"stuck.* 2 seconds"):
            vector.reset(options={"map": bytes(4_000_000)})
        assert not psutil.pid_exists(pid)


def test_idle_workers_sleep_and_closing_leaks_nothing():
    me = psutil.Process()

    def held():
        gc.collect()
        shared = Path("/proc/self/maps").read_text().count("memfd:marl-wrappers")
        return me.num_fds(), len(me.children()), shared

    before = held()
    with mw.make_vector(faulty("parallel", None), 2, 2) as vector:
        history(vector, 3)
        workers = [psutil.Process(pid) for pid in pids(vector)]
        time.sleep(0.2)
        used = [sum(worker.cpu_times()[:2]) for worker in workers]
        time.sleep(0.5)
        assert [sum(worker.cpu_times()[:2]) for worker in workers] == pytest.approx(used, abs=0.03)
    assert all(now <= then for now, then in zip(held(), before, strict=True))


SCRIPT = """
import ctypes, os, sys, time, psutil, marl_wrappers as mw
from tests.support.scripted import Fixed

class Slow(Fixed):  # defined in a script that has no `if __name__` guard
    def step(self, actions):
        os.write(1, b"stepping\\n")
        ctypes.PyDLL(None).sleep(600)  # C code that holds the GIL

vector = mw.make_vector(Slow, 2, 2)
vector.reset()
print(*[child.pid for child in psutil.Process().children()], flush=True)
if sys.argv[1] == "kill" and not os.fork():  # a forked child that lives on keeps no worker alive
    os.close(1)
    os.close(2)
    os.read(0, 1)
    os._exit(0)
if sys.argv[1] == "exception":
    raise KeyError
if sys.argv[1] != "no close":
    vector.step({"agent": [[0, 0], [0, 0]]})
"""


@pytest.mark.parametrize("ending", ["no close", "exception", "ctrl-c", "kill"])
@pytest.mark.sweep_except(lambda ending: ending in ("no close", "kill"))
def test_nothing_outlives_the_parent(ending, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, script, ending],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # noqa: PLW1509
    ) as parent:
        children = [int(pid) for pid in parent.stdout.readline().split()]
        assert len(children) >= 2
        if ending in ("ctrl-c", "kill"):
            assert parent.stdout.readline() == "stepping\n"
            if ending == "kill":
                parent.kill()
            else:
                os.killpg(parent.pid, signal.SIGINT)
        wait_until_gone(children)
        errors = parent.communicate(timeout=60)[1]
    assert errors.count("Traceback") == (ending in ("exception", "ctrl-c"))


def test_a_replacement_that_raises_in_its_rows_next_reset_is_replaced_too(tmp_path):
    def fail_once(name):
        if not (tmp_path / name).exists():
            (tmp_path / name).touch()
            raise OSError(name)

    class Flaky(Fixed):
        resets = 0

        def reset(self, seed=None, options=None):
            self.resets += 1
            if self.resets == 2:
                fail_once("reset")
            return super().reset(seed, options)

        def step(self, actions):
            fail_once("step")
            return super().step(actions)

    with mw.make_vector(Flaky, 1, 1, restart=True) as vector:
        with pytest.warns(UserWarning, match="Restarting") as caught:
            timesteps = history(vector, 3)
        assert [timestep.step_type[0] for timestep in timesteps] == [0, 2, 0, 1]
        assert sum("Restarting" in str(each.message) for each in caught) == 2

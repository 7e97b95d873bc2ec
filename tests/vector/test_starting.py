"""Where workers can start, what they inherit, and what they take."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import marl_wrappers as mw
from tests.support.playing import assert_same, history
from tests.support.scripted import Fixed, ScriptedParallel

ROOT = Path(__file__).parents[2]
IMPORTS = """
import multiprocessing, os, resource, sys
import marl_wrappers as mw
from tests.support.scripted import Fixed
"""


def output_of(program, *launcher):
    """Runs a program that has no file, like a notebook's cell. It must print no warning."""
    command = [*launcher, sys.executable, "-c", IMPORTS + program]
    result = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=100, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_workers_outlive_the_threads_that_made_them_and_main_is_never_touched():
    main = sys.modules["__main__"]
    seen = set()

    def make():
        sys.setprofile(lambda *_: seen.add(sys.modules["__main__"]))
        return mw.make_vector(ScriptedParallel, 2, 1, timeout=float("inf"))

    with ThreadPoolExecutor(2) as threads:
        futures = [threads.submit(make) for _ in range(2)]
    assert seen == {main}
    for future in futures:
        with future.result() as vector:
            assert_same(history(vector, 5), history(mw.make_vector(ScriptedParallel, 2), 5))


def test_workers_start_in_a_pools_worker():
    program = """
def trial(seed):
    with mw.make_vector(Fixed, 2, 1) as vector:
        return vector.reset(seed=seed).first().tolist()

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(trial, [0]))
"""
    assert output_of(program) == "[[True, True]]"


def test_a_forked_child_leaves_the_workers_alone_and_cannot_move_them_unnoticed():
    program = """
import warnings
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
vector = mw.make_vector(Fixed, 1, 1)
if not os.fork():
    print(mw.make_vector(Fixed, 1, 1).reset().first())
    sys.exit()
os.wait()
print(vector.reset().first(), flush=True)
if not os.fork():
    print(vector.step({"agent": [[0, 0]]}).mid())
    sys.exit()
os.wait()
try:
    vector.step({"agent": [[0, 0]]})
except mw.WorkerError as error:
    print("Two processes have used this vector" in str(error))
"""
    assert output_of(program).splitlines() == ["[ True]"] * 3 + ["True"]


def test_a_worker_has_the_callers_path_and_shared_objects_and_may_have_children(tmp_path):
    (tmp_path / "elsewhere.py").write_text("CODE = 7")
    program = f"""
from multiprocessing.shared_memory import SharedMemory
sys.path.append({str(tmp_path)!r})
codes = multiprocessing.get_context("spawn").Manager().list()
block = SharedMemory(create=True, size=1)

class Parent(Fixed):
    def reset(self, seed=None, options=None):
        import elsewhere
        child = multiprocessing.Process(target=os._exit, args=(elsewhere.CODE,))
        child.start()
        child.join()
        codes.append(child.exitcode)
        block.buf[0] = 8
        return super().reset(seed, options)

with mw.make_vector(Parent, 1, 1) as vector:
    vector.reset()
print(list(codes), block.buf[0])
block.unlink()
"""
    assert output_of(program) == "[7] 8"


def test_vectors_need_no_room_in_dev_shm():
    mount = 'mount -t tmpfs -o size=3m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    program = """
from gymnasium.spaces import Box
vectors = [mw.make_vector(lambda: Fixed(Box(0, 1, (250_000,))), 1, 1) for _ in range(2)]
print([vector.reset().observation["agent"].observation.nbytes for vector in vectors])
"""
    assert output_of(program, *private) == "[2000000, 2000000]"


def test_limits_of_the_system_are_named():
    program = """
resource.setrlimit(resource.RLIMIT_NOFILE, (14, 14))
for limit in (resource.RLIM_INFINITY, 100):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    try:
        mw.make_vector(Fixed, 8, 8)
    except OSError as error:
        print(error)
"""
    descriptors, memory = output_of(program).splitlines()
    assert "two file descriptors. Use fewer workers" in descriptors
    assert "bytes of shared memory" in memory


def test_a_worker_takes_two_descriptors():
    me = psutil.Process()
    mw.make_vector(Fixed, 1).close()
    before = me.num_fds()
    with mw.make_vector(Fixed, 2, 2):
        assert me.num_fds() - before <= 2 * 2 + 2  # and two for the shared memory


def test_workers_that_share_a_core_do_not_spin(tmp_path):
    def factory():
        from marl_wrappers.vector import worker

        if os.getpid() != parent:
            worker._yield_core = (tmp_path / "spun").touch
        return Fixed()

    parent = os.getpid()
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        for num_workers, spins in ((2, False), (1, True)):
            with mw.make_vector(factory, 2, num_workers) as vector:
                for _ in range(5):
                    vector.reset()
                    time.sleep(0.05)  # so that the workers have to wait
            assert (tmp_path / "spun").exists() == spins
    finally:
        os.sched_setaffinity(0, cores)

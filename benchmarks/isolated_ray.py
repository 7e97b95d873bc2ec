"""The one place where the tests and benchmarks start Ray, cut off from the network.

By default Ray asks cloud metadata addresses where it runs, and posts a report. `run_isolated`
turns that off, and where the system allows it also runs the command in a new network namespace
that has only the loopback interface. Within such a command, `local_cluster` starts Ray.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the nodes on loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
}
# With this file in HOME, Ray does not ask which cloud it is in.
_CLUSTER_CONFIG = "ray_bootstrap_config.yaml"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def namespace_command() -> list[str]:
    """What to put before a command to give it its own network, or [] if that is not allowed."""
    enter = [sys.executable, "-I", __file__]
    for options in (["--net"], ["--net", "--map-root-user"]) if shutil.which("unshare") else ():
        command = ["unshare", *options, *enter]
        if not subprocess.run([*command, "true"], capture_output=True, check=False).returncode:
            return command
    return []


def run_isolated(*arguments: str, timeout: float = 500) -> str:
    """Runs Python with these arguments at the root of the repository, and returns its output."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, _CLUSTER_CONFIG).write_text("{}")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "PYTEST_")) and not name.lower().endswith("_proxy")
        }
        private = {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(ROOT)}
        log = Path(home, "output")
        with log.open("w") as output:
            process = subprocess.Popen(
                [*namespace_command(), sys.executable, *arguments],
                cwd=ROOT,
                env=inherited | _SETTINGS | private,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.wait():
            raise RuntimeError(f"{arguments} ended with {process.returncode}:\n{log.read_text()}")
        return log.read_text()


@contextlib.contextmanager
def local_cluster(num_cpus: int) -> Iterator[Any]:
    """Starts a cluster of one node, to which more can be added, and connects to it."""
    settled = all(os.environ.get(name) == value for name, value in _SETTINGS.items())
    if not (settled and (Path.home() / _CLUSTER_CONFIG).exists()):
        raise RuntimeError("Start Ray only in a command that run_isolated() runs.")
    import ray
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # That server posts a report for a Cluster even with usage statistics off.
    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=num_cpus, include_dashboard=False)
        ray.init(address=cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":  # in a new namespace: brings loopback up, then becomes the command
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])

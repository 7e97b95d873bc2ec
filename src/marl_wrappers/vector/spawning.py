"""Starts a new interpreter that cannot outlive this process.

Forking is unsafe beside the threads of PyTorch or JAX. `multiprocessing.Process` would run the
user's script again, refuse to start in a pool's worker, and be ended by a forked child's exit.
"""

import contextlib
import gc
import multiprocessing.process
import multiprocessing.spawn
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import connection, resource_tracker
from typing import Any

from marl_wrappers.vector.channel import Channel
from marl_wrappers.vector.shared_memory import SharedMemory

_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _main; _main()"
_KILL_SECONDS = 5
_tracker: Any = resource_tracker._resource_tracker
"""A worker with a tracker of its own would delete the user's named shared memory at its exit."""
_lifelines: weakref.WeakSet[socket.socket] = weakref.WeakSet()
"""Sockets that carry nothing. A worker ends when its lifeline closes, as at its owner's death."""


def _close_lifelines() -> None:
    for lifeline in _lifelines:
        lifeline.close()


if sys.platform != "win32":  # a forked child's copies would keep the workers alive
    os.register_at_fork(after_in_child=_close_lifelines)


class Process:
    """Runs `target(channel, memory.map(), *arguments)`, and leaves `ignored_signals` to its owner.

    Attributes:
        channel: The owner's end. The process may not begin until it `has_sent_all`.
    """

    def __init__(
        self,
        target: Callable[..., None],
        memory: SharedMemory,
        arguments: Sequence[Any],
        ignored_signals: Sequence[int] = (signal.SIGINT,),
    ) -> None:
        self._owner = os.getpid()
        inherited = memory.descriptors + ([] if _tracker._fd is None else [_tracker._fd])
        try:
            near_end, far_end = socket.socketpair()
            self._lifeline, far_lifeline = socket.socketpair()
            _lifelines.add(self._lifeline)
            with far_end, far_lifeline:
                self._popen = _start([far_end, far_lifeline], inherited)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot start a worker process ({error}). Each takes two file descriptors. Use "
                "fewer workers, or raise the limits that `ulimit -a` shows.",
            ) from error
        self.channel = Channel(near_end)
        settings = {
            "sys_argv": sys.argv,
            "authkey": bytes(multiprocessing.current_process().authkey),  # for a Manager's proxies
            "start_method": "spawn",  # for an environment's own children
        }
        with contextlib.suppress(ConnectionError):  # the first wait reports the death
            self.channel.send((settings, _tracker._fd, ignored_signals))
            self.channel.send((target, memory, arguments))

    def is_ours(self) -> bool:
        """False in a forked child, which must leave the process to its owner."""
        return self._owner == os.getpid()

    def exit_code(self, seconds: float = 0) -> int | None:
        """Waits at most so long for the end of the process. None means that it still runs."""
        if self.is_ours():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._popen.wait(seconds)
        return None

    def kill(self) -> None:
        self._popen.kill()
        self.exit_code(_KILL_SECONDS)
        self.channel.close()
        self._lifeline.close()


def _start(ends: list[socket.socket], descriptors: list[int]) -> subprocess.Popen[bytes]:
    """Starts it in a process group of its own, where Ctrl-C cannot hit it before it is ready."""
    numbers = [end.fileno() for end in ends]
    path = list(sys.path)
    if "" in path:  # as in a notebook, which may have changed its folder since its imports
        path.append(multiprocessing.process.ORIGINAL_DIR)  # type: ignore[attr-defined]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    python = multiprocessing.spawn.get_executable()
    command = [python, *flags, "-c", _PROGRAM, *map(str, numbers + path)]
    if sys.platform == "win32":
        for end in ends:
            end.set_inheritable(True)
        handles = subprocess.STARTUPINFO(lpAttributeList={"handle_list": numbers})
        own_group = subprocess.CREATE_NEW_PROCESS_GROUP
        return subprocess.Popen(command, startupinfo=handles, creationflags=own_group)
    return subprocess.Popen(command, pass_fds=numbers + descriptors, process_group=0)


def _main() -> None:
    """What the new interpreter runs."""
    end, lifeline = (socket.socket(fileno=int(number)) for number in sys.argv[1:3])
    end.set_inheritable(False)
    _end_with(lifeline)
    sys.stdin = open(os.devnull)  # noqa: SIM115
    channel = Channel(end)
    try:
        settings, _tracker._fd, ignored_signals = channel.receive()
        multiprocessing.spawn.prepare(settings)
        for number in ignored_signals:
            _ignore(number)
        if sys.platform != "win32":  # so that Ctrl-Z and the shell's `kill` reach the whole job
            os.setpgid(0, os.getpgid(os.getppid()))
        target, memory, arguments = channel.receive()
    except ConnectionError:
        return  # the owner was interrupted, and has given this process up
    gc.freeze()  # spares every collection, and the exit, a walk through the imported modules
    target(channel, memory.map(), *arguments)


def _ignore(number: int) -> None:
    """An environment's own children ignore Ctrl-C too, but it must be able to `terminate` them."""
    if number == signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
        return
    signal.signal(number, lambda *_: None)  # unlike SIG_IGN, no new program inherits a handler
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: signal.signal(number, signal.SIG_DFL))


def _end_with(lifeline: socket.socket) -> None:
    def watch() -> None:
        connection.wait([lifeline])  # not `recv`, during which Linux would send no signal
        os._exit(1)

    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal, so it works even while C code keeps the thread from running.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, daemon=True).start()

"""One end of the line between a vector and a worker."""

import pickle
import selectors
import socket
from multiprocessing.connection import Connection
from typing import Any


class Channel:
    """A `Connection` without its per-call selector and pickler, which show on every step."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout the program has set
        self._connection: Connection[Any, Any] = Connection(end.detach())
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._connection, selectors.EVENT_READ)

    def send(self, message: Any) -> None:
        self._connection.send_bytes(pickle.dumps(message))

    def ready(self, seconds: float) -> bool:
        """Whether a message has come, or the other end has closed."""
        return bool(self._selector.select(seconds))

    def receive(self) -> Any:
        return pickle.loads(self._connection.recv_bytes())

    def close(self) -> None:
        self._selector.close()
        self._connection.close()

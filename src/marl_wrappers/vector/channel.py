"""One end of the line between a worker and its owner."""

import contextlib
import pickle
import selectors
import socket
from collections.abc import Callable
from typing import Any

_HEADER_BYTES = 8
_READ_BYTES = 2**16
# Unlike the default selector, these take no file descriptor.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def _call_and_keep(function: Callable[[Any], Any], argument: Any, keep: Any) -> None:
    """`keep(function(argument))`, with no Python between the calls, where Ctrl-C could strike."""
    list(map(keep, map(function, [argument])))


class Channel:
    """Messages over a socket. Ctrl-C cannot tear one: the next call goes on with the rest of it."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._socket = end
        self._incoming = bytearray()
        self._outgoing: tuple[memoryview, list[int]] = (memoryview(b""), [])
        """The bytes to send, and how many of them each write has taken."""
        self._readable = _Selector()
        self._readable.register(end, selectors.EVENT_READ)
        self._readable_or_writable = _Selector()
        self._readable_or_writable.register(end, selectors.EVENT_READ | selectors.EVENT_WRITE)

    def send(self, message: Any) -> None:
        """Never waits. What the socket has no room for is left to `transfer`."""
        body = pickle.dumps(message)
        data, written = self._outgoing
        header = len(body).to_bytes(_HEADER_BYTES)
        self._outgoing = (memoryview(b"".join([data[sum(written) :], header, body])), [])
        self._write()

    def send_all(self, message: Any) -> None:
        """Like `send`, but it waits without a deadline until all of the message has gone."""
        self.send(message)
        while not self.has_sent_all():
            self.transfer(None)

    def has_sent_all(self) -> bool:
        data, written = self._outgoing
        return sum(written) == len(data)

    def transfer(self, seconds: float | None) -> bool:
        """Waits at most so long to move some bytes in either direction, and tells if it could.

        Raises:
            ConnectionError: The other end has closed.
        """
        selector = self._readable if self.has_sent_all() else self._readable_or_writable
        for _, events in selector.select(seconds):
            if events & selectors.EVENT_READ:
                self._read()
            else:
                self._write()
            return True
        return False

    def has_message(self) -> bool:
        return len(self._incoming) >= self._message_end()

    def peek(self) -> Any:
        """The oldest message, which stays until `drop`."""
        return pickle.loads(self._incoming[_HEADER_BYTES : self._message_end()])

    def drop(self) -> None:
        del self._incoming[: self._message_end()]

    def receive(self) -> Any:
        """Takes the oldest message. If there is none, it waits without a deadline."""
        while not self.has_message():
            self.transfer(None)
        message = self.peek()
        self.drop()
        return message

    def close(self) -> None:
        self._socket.close()

    def _message_end(self) -> int:
        return _HEADER_BYTES + int.from_bytes(self._incoming[:_HEADER_BYTES])

    def _read(self) -> None:
        before = len(self._incoming)
        _call_and_keep(self._socket.recv, _READ_BYTES, self._incoming.extend)
        if len(self._incoming) == before:
            raise ConnectionResetError("The other process has closed its end.")

    def _write(self) -> None:
        data, written = self._outgoing
        with contextlib.suppress(BlockingIOError):
            _call_and_keep(self._socket.send, data[sum(written) :], written.append)

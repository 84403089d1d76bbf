"""Length-prefixed frames over a Unix socket, with deadlines and a size limit."""

import select
import socket
import struct
import time
from collections.abc import Sequence

HEADER = struct.Struct("!I")


class Interrupted(Exception):
    """Whoever asked for the work no longer wants it."""


class OversizedFrame(Exception):
    pass


class Channel:
    def __init__(self, sock: socket.socket, max_bytes: int) -> None:
        self.socket = sock
        self._max_bytes = max_bytes
        self._pending = bytearray()
        self.descriptors: list[int] = []

    def send(self, payload: bytes, descriptors: Sequence[int] = ()) -> None:
        frame = HEADER.pack(len(payload)) + payload
        sent = socket.send_fds(self.socket, [frame], descriptors) if descriptors else 0
        if sent < len(frame):
            self.socket.sendall(frame[sent:])

    def receive(
        self, deadline: float | None = None, interrupt: socket.socket | None = None, max_descriptors: int = 0
    ) -> bytes:
        """Raises EOFError, TimeoutError past `deadline`, or Interrupted once `interrupt` is readable."""
        while (frame := self._take()) is None:
            self.wait(deadline, interrupt)
            try:
                data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, max_descriptors)
            except ConnectionError as error:
                raise EOFError from error
            if not data:
                raise EOFError
            self._pending += data
            self.descriptors += descriptors
        return frame

    def wait(self, deadline: float | None, interrupt: socket.socket | None) -> None:
        poller = select.poll()
        for sock in (self.socket, interrupt):
            if sock is not None:
                poller.register(sock, select.POLLIN)
        ready = dict(poller.poll(None if deadline is None else max(0.0, deadline - time.monotonic()) * 1000))
        if interrupt is not None and interrupt.fileno() in ready:
            raise Interrupted
        if not ready:
            raise TimeoutError

    def _take(self) -> bytes | None:
        if len(self._pending) < HEADER.size:
            return None
        (size,) = HEADER.unpack_from(self._pending)
        if size > self._max_bytes:
            raise OversizedFrame
        end = HEADER.size + size
        if len(self._pending) < end:
            return None
        frame = bytes(self._pending[HEADER.size : end])
        del self._pending[:end]
        return frame

"""Runners that have started, and wait for a submission."""

import socket
from collections import deque

from kernelbench_env.errors import HostError
from kernelbench_env.sandbox.messages import Start
from kernelbench_env.sandbox.process import RunnerProcess

# Creating a context and loading cuDNN take half a second, most of it on the host, so several cost little more than one.
GPU_BATCH = 4
BYTES_PER_SPARE = 16 << 30  # each holds a context, which a small card cannot afford several of


class Spares:
    def __init__(
        self, server: socket.socket, interrupt: socket.socket, gpu: str | None, start: Start, gpu_bytes: int
    ) -> None:
        self._server, self._interrupt, self._gpu, self._start = server, interrupt, gpu, start
        self._batch = max(1, min(GPU_BATCH, gpu_bytes // BYTES_PER_SPARE))
        self._starting: deque[RunnerProcess] = deque()
        self._ready: deque[RunnerProcess] = deque()
        self.layers: tuple[str, ...] = ()

    def replenish(self) -> None:
        """Returns at once. Starting uses the device, so `settle` must come before anything is timed."""
        if not self._starting and not self._ready:
            for _ in range(self._batch):
                self._starting.append(RunnerProcess(self._server, self._interrupt, self._gpu))
                self._starting[-1].start(self._start)

    def settle(self) -> None:
        self.replenish()
        while self._starting:
            try:
                self.layers = self._starting[0].ready().layers
            except HostError:
                self.close()
                raise
            self._ready.append(self._starting.popleft())

    def recover(self) -> None:
        """Settles between turns. Spares that started beside the last submission may have found no memory left."""
        try:
            self.settle()
        except HostError:
            self.settle()

    def take(self) -> RunnerProcess:
        self.settle()
        return self._ready.popleft()

    def close(self) -> None:
        for runners in (self._starting, self._ready):
            while runners:
                runners.pop().close()

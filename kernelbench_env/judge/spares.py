"""Runners that start ahead of need or end after it, whenever the device need not be quiet. Imports no torch.

A start takes longer than a verdict's untimed work, and most of it is on the host. So several are under way at once.
"""

import contextlib
import socket
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from kernelbench_env.errors import HostError
from kernelbench_env.harness.messages import Start
from kernelbench_env.judge.runners import RunnerProcess


class Spares:
    def __init__(
        self, server: socket.socket, interrupt: socket.socket, gpu: str | None, start: Start, count: int
    ) -> None:
        self._server, self._interrupt, self._gpu, self._start = server, interrupt, gpu, start
        self._count = count
        self._runners: deque[RunnerProcess] = deque()
        self._ending = contextlib.ExitStack()
        self._is_quiet = False
        self.layers: tuple[str, ...] = ()
        """Of confinement, in the last runner that was taken."""

    def replenish(self, warm: bool = False) -> None:
        """Returns at once. `warm` runners load cuBLAS and cuDNN too, which siblings can as well do side by side."""
        self._top_up(self._count, warm)

    def take(self, wanted: int = 1) -> RunnerProcess:
        """One of the `wanted` that are needed now. All that started beside a full card may have failed."""
        failures = 0
        while True:
            self._top_up(wanted, warm=False)
            try:
                self.layers = self._runners[0].ready().layers
            except HostError:
                self._runners.popleft().close()
                if (failures := failures + 1) > max(self._count, wanted):
                    raise
            else:
                return self._runners.popleft()

    def retire(self, runner: RunnerProcess, then: Callable[[], None] = lambda: None) -> None:
        """Kills it. `then` is called once it has ended, which is waited for only when that matters."""
        runner.kill()
        self._ending.callback(then)
        self._ending.callback(runner.close)
        if self._is_quiet:
            self.await_ends()

    def await_ends(self) -> None:
        self._ending.close()

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        """No runner starts or ends in here, except one that is retired, and that is waited for at once."""
        starting = [runner for runner in self._runners if not runner.has_replied]
        self._is_quiet = True
        try:
            for runner in starting:
                runner.freeze()
            for runner in starting:
                runner.wait_until_frozen()
            self.await_ends()  # last, since the driver would have them take turns with those that are starting
            yield
        finally:
            self._is_quiet = False
            for runner in starting:
                runner.thaw()

    def _top_up(self, count: int, warm: bool) -> None:
        while len(self._runners) < count:
            self._runners.append(RunnerProcess(self._server, self._interrupt, self._gpu))
            self._runners[-1].start(replace(self._start, warm=warm))

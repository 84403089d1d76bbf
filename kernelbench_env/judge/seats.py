"""Gives each sibling a runner and a buffer, as far as the device's memory goes, and takes them back."""

import logging
from functools import partial

import torch

from kernelbench_env.errors import HostError
from kernelbench_env.harness import driver
from kernelbench_env.harness.buffers import SharedBuffer
from kernelbench_env.harness.messages import Attach
from kernelbench_env.judge.memory import HEADROOM_BYTES, Memory
from kernelbench_env.judge.runners import RunnerProcess
from kernelbench_env.judge.spares import Spares

logger = logging.getLogger(__name__)


class Seats:
    def __init__(self, spares: Spares, memory: Memory) -> None:
        self._spares, self._memory = spares, memory
        self._taken: dict[RunnerProcess, SharedBuffer] = {}
        self.allowance = HEADROOM_BYTES
        """The device memory that each runner may take."""

    def fill(self, wanted: int, buffer_bytes: int, runner_bytes: int) -> list[tuple[RunnerProcess, SharedBuffer]]:
        """At least one. Raises BadProblem if not even that fits."""
        fit = partial(self._memory.seats, buffer_bytes, runner_bytes)
        if fit() < wanted:
            self._spares.await_ends()
        count = max(1, min(wanted, fit()))
        try:
            for missing in range(count, 0, -1):
                runner = self._spares.take(missing)
                try:
                    self._taken[runner] = self._memory.buffer(buffer_bytes)
                except BaseException:
                    self._spares.retire(runner)
                    raise
        except (torch.OutOfMemoryError, MemoryError):
            raise self._memory.no_room() from None
        self.allowance = self._memory.allowance(runner_bytes) // count
        for runner, buffer in self._taken.items():
            descriptors = [] if buffer.descriptor is None else [buffer.descriptor]
            runner.send(Attach(buffer.handle, buffer.size, self.allowance), descriptors)
        for runner in self._taken:
            runner.ready()
        return list(self._taken.items())

    def dismiss(self, runner: RunnerProcess) -> None:
        if buffer := self._taken.pop(runner, None):
            self._spares.retire(runner, partial(self._memory.free, buffer))

    def clear(self) -> None:
        for runner in list(self._taken):
            self.dismiss(runner)

    def clear_and_find_hoarder(self) -> bool:
        """Torch's allocator holds a runner to its allowance, but `cudaMalloc` does not. Its end shows what it took."""
        with self._spares.quiet():
            before = self._memory.foreign_bytes()
            self.clear()
            return before - self._memory.foreign_bytes() > self.allowance + (1 << 30)

    def try_ipc(self) -> None:
        self._memory.ipc = works = True
        try:
            self.fill(1, 1, 0)
        except (driver.DriverError, HostError) as error:
            logger.warning("CUDA IPC does not work here, so tensors cross in host memory, which is slow: %s", error)
            works = False
        self.clear()
        self._spares.await_ends()
        self._memory.ipc = works

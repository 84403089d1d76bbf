"""A device's memory: how many siblings fit, and how much each may take."""

import gc

import psutil
import torch

from kernelbench_env.errors import HostError
from kernelbench_env.harness.buffers import SharedBuffer
from kernelbench_env.judge.jobs import MOST_SIBLINGS
from kernelbench_env.judge.reference import BadProblem

# Spare runners let the next batch start at once. Each holds a context, so a small card has few.
BYTES_PER_SPARE, CONTEXT_BYTES = 9 << 30, 850 << 20
# Kept free for those contexts, and for fragmentation in the judge's allocator.
HEADROOM_BYTES, HEADROOM_SHARE = 5 << 30, 0.125
OWN_CONTEXT_BYTES = 3 << 30  # the most that the judge's own context and libraries can explain
ROOM_FOR_SCRATCH = 1.25  # times what the reference needs. A sibling that needs more is graded again alone.
MOSTLY_FREE = 0.5  # few problems need more of a card than this to load


class Memory:
    """On the CPU device a runner's memory is watched from outside, so it has no allowance here."""

    def __init__(self, gpu: bool) -> None:
        self.gpu_bytes = torch.cuda.get_device_properties(0).total_memory if gpu else 0
        self.ipc = False
        self.spares = max(1, min(MOST_SIBLINGS, self.gpu_bytes // BYTES_PER_SPARE))
        self._spares_bytes = max(HEADROOM_BYTES, self.spares * CONTEXT_BYTES)
        self._headroom = min(self._spares_bytes, int(self.gpu_bytes * HEADROOM_SHARE))
        self._buffer_bytes = 0

    def seats(self, buffer_bytes: int, runner_bytes: int) -> int:
        """How many siblings fit now. `runner_bytes` is what a runner would need for the reference itself."""
        return int(self._free_bytes() // (buffer_bytes + ROOM_FOR_SCRATCH * runner_bytes + CONTEXT_BYTES))

    def buffer(self, size: int) -> SharedBuffer:
        """Each sibling has its own, so that none can see or spoil another's inputs and outputs."""
        buffer = SharedBuffer.create(size, self.ipc)
        self._buffer_bytes += buffer.size * self.ipc
        return buffer

    def free(self, buffer: SharedBuffer) -> None:
        """Once its runner has ended."""
        self._buffer_bytes -= buffer.size * self.ipc
        buffer.close()

    def allowance(self, runner_bytes: int) -> int:
        """What the runners may take between them: all that the judge has not reserved."""
        if not self.gpu_bytes:
            return 0
        if (free := self._free_bytes()) < runner_bytes:
            raise self.no_room(": too little memory is left for a submission")
        return free

    def give_back(self) -> None:
        """What the judge's tensors have held."""
        gc.collect()
        if self.gpu_bytes:
            torch.cuda.empty_cache()

    def no_room(self, detail: str = "") -> Exception:
        """The problem is at fault only if the device is ours alone."""
        if (foreign := self.foreign_bytes()) > self._spares_bytes + OWN_CONTEXT_BYTES:
            return HostError(f"Another process holds {foreign >> 30} GiB of the device.")
        name = torch.cuda.get_device_name(0) if self.gpu_bytes else "this host"
        return BadProblem(f"It is too large for {name}{detail}.")

    def foreign_bytes(self) -> int:
        """In use by anything but the judge's tensors. Contexts, the judge's included, take some."""
        if not self.gpu_bytes:
            return 0
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved() - self._buffer_bytes

    def is_mostly_free(self) -> bool:
        return bool(self.gpu_bytes) and torch.cuda.mem_get_info()[0] >= MOSTLY_FREE * self.gpu_bytes

    def is_full(self) -> bool:
        return bool(self.gpu_bytes) and torch.cuda.mem_get_info()[0] < self._headroom // 4

    def _free_bytes(self) -> int:
        if not self.gpu_bytes:
            return int(psutil.virtual_memory().available) // 2  # compilers and the trainer need theirs
        return torch.cuda.mem_get_info()[0] - self._headroom

"""Measurements of the device itself: its ceilings, and whether anything else is using it."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Self

import torch

from kernelbench_env.harness.device import CYCLES_PER_MS, Device
from kernelbench_env.harness.messages import Step
from kernelbench_env.harness.waits import own_ms, waited_ms

LOOK_STEPS = 40  # of about 0.1 ms, so that together they outlast a process's turn on the device
CPU_GAP = 3.0  # times a usual step. A core's speed halves whenever its twin wakes, which slows both models alike.
SHARED_CORE = 0.05  # of the looks' time, spent waiting for it


@dataclass(frozen=True)
class Ceilings:
    """The device's measured bandwidth and matrix rates, and the least time that they allow a problem."""

    bytes_per_ms: float
    operations_per_ms: dict[int, float]  # by the bytes of an operand
    idle_ms: float = 0.0  # what its clock reads for a call that does nothing

    @classmethod
    def measure(cls, device: Device) -> Self:
        def least_ms(function: Callable[..., object], *operands: torch.Tensor) -> float:
            return min(device.timed_call(function, operands, 0)[1] for _ in range(5))

        elements, side = (1 << 27, 4096) if device.is_gpu else (1 << 21, 384)
        data, matrix = torch.randn(elements, device=device.kind), torch.randn(side, side, device=device.kind)
        half = matrix.half() if device.is_gpu else matrix.bfloat16()
        single_rate, half_rate = (2 * side**3 / least_ms(torch.mm, each, each) for each in (matrix, half))
        half_rate = max(single_rate, half_rate)  # a kernel can always widen its operands
        rates = {4: single_rate, 2: half_rate, 1: 2 * half_rate}
        idle_ms = statistics.median(device.timed_call(lambda: None, (), 0)[1] for _ in range(21))
        return cls(2 * data.nbytes / least_ms(torch.clone, data), rates, idle_ms)

    def limit_ms(self, moved_bytes: int, steps: Iterable[Step] = (), input_bytes: int = 4) -> float:
        """A product needs no wider operands than the problem's inputs have, even where the reference widens them."""
        rates = self.operations_per_ms
        products_ms = sum(s.calls * s.products / rates[min(s.element_bytes or 1, input_bytes, 4)] for s in steps)
        return max(moved_bytes / self.bytes_per_ms, products_ms, 1e-3)


class Lookout:
    """A device runs its processes in turns. So in a row of equal steps, another's work shows as a gap.

    That needs no list of processes, which a container hides. On a GPU the steps fill memory, so they also slow down
    beside work that takes only bandwidth.
    """

    def __init__(self, device: Device) -> None:
        cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size if device.is_gpu else 0
        self._memory = torch.empty(cache_bytes * 5 // 4, dtype=torch.int32, device=device.kind)
        self._idle_step_ms = math.inf
        self._looked_ms = self._waited_ms = 0.0
        self.look()  # loads its kernels

    def look(self) -> float:
        """How many times as long the steps took as on an idle device."""
        started, waited = perf_counter(), waited_ms()
        if self._memory.is_cuda:
            steps = self._gpu_steps()
            usual_ms = self._idle_step_ms = min(self._idle_step_ms, statistics.median(steps))
        else:  # whose clock already leaves out the waits that the host's kernel counts
            readings = [(sum(range(5000)), own_ms())[1] for _ in range(LOOK_STEPS)]
            steps = [after - before for before, after in itertools.pairwise(readings)]
            usual_ms = statistics.median(steps)
            steps = [ms if ms > CPU_GAP * usual_ms else usual_ms for ms in steps]
        self._looked_ms += (perf_counter() - started) * 1000
        self._waited_ms += waited_ms() - waited
        return statistics.fmean(steps) / usual_ms

    def shared_its_core(self) -> bool:
        """In the looks since this was last asked."""
        shared, self._looked_ms, self._waited_ms = self._waited_ms > SHARED_CORE * self._looked_ms, 0.0, 0.0
        return shared

    def _gpu_steps(self) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(LOOK_STEPS)]
        torch._C._cuda_sleep(CYCLES_PER_MS // 2)  # lets the host get ahead
        for event in events:
            self._memory.fill_(1)
            event.record()
        events[-1].synchronize()
        return [first.elapsed_time(second) for first, second in itertools.pairwise(events)]

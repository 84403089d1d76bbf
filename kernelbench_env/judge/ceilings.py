"""The device's measured bandwidth and matrix rate, and the least time that they allow a problem."""

from dataclasses import dataclass
from typing import Self

import torch

from kernelbench_env.sandbox.device import Device


@dataclass(frozen=True)
class Ceilings:
    bytes_per_ms: float
    operations_per_ms: float

    @classmethod
    def measure(cls, device: Device) -> Self:
        elements, side = (1 << 27, 4096) if device.is_gpu else (1 << 21, 384)
        data = torch.randn(elements, device=device.kind)
        matrix = torch.randn(side, side, device=device.kind, dtype=device.dtype)
        copy_ms = min(device.timed_call(torch.clone, [data], 0)[1] for _ in range(5))
        product_ms = min(device.timed_call(torch.mm, [matrix, matrix], 0)[1] for _ in range(5))
        return cls(2 * data.nbytes / copy_ms, 2 * side**3 / product_ms)

    def limit_ms(self, moved_bytes: int, operations: int) -> float:
        return max(moved_bytes / self.bytes_per_ms, operations / self.operations_per_ms, 1e-3)

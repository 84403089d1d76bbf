"""The memory through which tensors cross between the judge and a runner. It holds nothing else."""

import dataclasses
import fcntl
import mmap
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self

import torch

from kernelbench_env.harness import driver
from kernelbench_env.harness.messages import Slot, TensorSpec

ALIGNMENT = 512
# A small overrun lands here and not in the next tensor, as it would usually land in the allocator's slack.
GAP = 1 << 16


class SharedBuffer:
    """Device memory shared by CUDA IPC, or host memory shared by descriptor."""

    def __init__(self, size: int, *, pointer: int | None = None, descriptor: int | None = None) -> None:
        self.size, self._pointer, self.descriptor = size, pointer, descriptor
        self.handle: bytes | None = None
        self._flat: dict[tuple[int, int], torch.Tensor] = {}
        if descriptor is not None:
            self._bytes = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        else:
            interface = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}
            self._bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    @classmethod
    def create(cls, size: int, ipc: bool) -> Self:
        if ipc:
            # Whole 2 MiB pages: the driver packs smaller allocations together, and IPC shares the page.
            size = _round_up(size, 2 << 20)
            pointer = int(driver.call("cuMemAlloc", size))
            buffer = cls(size, pointer=pointer)
            try:
                buffer.handle = driver.export(pointer)
            except driver.DriverError:
                buffer.close()
                raise
            buffer._bytes.zero_()
            return buffer
        descriptor = os.memfd_create("tensors", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, size)
        # A runner that could shrink the file would crash the judge at its next read.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        return cls(size, descriptor=descriptor)

    def view(self, slot: Slot) -> torch.Tensor:
        dtype = getattr(torch, slot.spec.dtype)
        size = extent(slot.spec.shape, slot.spec.strides) * dtype.itemsize
        place = (slot.offset, size)
        if place not in self._flat:
            # A storage of its own, so that `as_strided` and `storage_offset` behave as on any fresh tensor.
            self._flat[place] = torch.from_dlpack(self._bytes[slot.offset : slot.offset + size])
        return self._flat[place].view(dtype).as_strided(slot.spec.shape, slot.spec.strides)

    def close(self) -> None:
        del self._bytes, self._flat
        if self._pointer is not None:
            driver.call("cuMemFree", self._pointer)
        if self.descriptor is not None:
            os.close(self.descriptor)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """In order, through tuples, lists, dicts and dataclasses, without their overridden methods."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return [value]
    for container, items in ((tuple, tuple.__iter__), (list, list.__iter__), (dict, dict.values)):
        if issubclass(kind, container):
            return [tensor for item in items(value) for tensor in tensors_in(item)]
    return tensors_in(vars(value)) if dataclasses.is_dataclass(kind) else []


def shares_memory(tensor: torch.Tensor, others: Any) -> bool:
    address = tensor.untyped_storage().data_ptr()
    return any(other.untyped_storage().data_ptr() == address for other in tensors_in(others))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill their memory exactly, in any order of the dimensions."""
    if len(shape) != len(strides) or any(not 0 <= stride < 1 << 48 for stride in strides):
        return False
    expected = 1
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size != 1):
        if stride != expected:
            return False
        expected *= size
    return True


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of memory from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def span(tensor: torch.Tensor) -> torch.Tensor:
    """That memory, with any gaps."""
    return tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,))


def spec_of(tensor: torch.Tensor, packed: bool = True) -> TensorSpec:
    """A dense tensor keeps its strides, so that copying it costs the same whatever its memory format."""
    shape, strides = tuple(tensor.shape), tensor.stride()
    if packed and not is_dense(shape, strides):
        strides = torch.empty(shape, device="meta").stride()
    return TensorSpec(shape=shape, strides=strides, dtype=str(tensor.dtype).removeprefix("torch."))


def lay_out(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> tuple[list[Slot], int]:
    """A slot for each tensor, and the bytes that they need. Inputs keep their strides and their alignment."""
    slots, offset = [], GAP
    for n, tensor in enumerate((*inputs, *outputs)):
        spec = spec_of(tensor, packed=n >= len(inputs))
        misaligned = int(tensor.storage_offset()) * tensor.itemsize % ALIGNMENT if n < len(inputs) else 0
        slots.append(Slot(spec, offset + misaligned, n < len(inputs) and tensor.requires_grad))
        offset += _round_up(extent(spec.shape, spec.strides) * tensor.itemsize, ALIGNMENT) + GAP
    return slots, offset


def sample(tensor: torch.Tensor, start: int = 0) -> torch.Tensor:
    """A view of a few thousand elements spread over a dense tensor."""
    step = tensor.numel() // 4096 | 1
    return tensor.as_strided((tensor.numel(),), (1,))[start % step :: step]


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit

"""Catching writes outside a tensor. They land in the allocator's slack, so no output shows them."""

import sys
import traceback
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from kernelbench_env.harness.buffers import shares_memory, span, tensors_in
from kernelbench_env.harness.device import Device
from kernelbench_env.harness.modes import Mode, name_of
from kernelbench_env.submission import SUBMISSION_FILE

MARGIN_BYTES, FILLER = 1 << 13, 0xA5  # as floats, tiny numbers, so a read that strays there does no new harm
MOST_COPIED_BYTES = 1 << 28  # moving a larger result of torch's would need too much memory
MOST_HELD_BYTES = 1 << 29


class _Fenced(NamedTuple):
    block: torch.Tensor  # of bytes, with a margin at each end
    inside: StorageWeakRef  # the memory between them
    description: str


class Fences(Mode):
    """Puts margins around each tensor that is made in here, and finds out whether anything wrote to them.

    It only copies memory on the device, since each kernel that it used would take a new process milliseconds to load.
    """

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._fenced: list[_Fenced] = []
        self._filler = torch.full((MARGIN_BYTES,), FILLER, dtype=torch.uint8, device="cpu").to(device.kind)
        self._new_bytes = 0
        self._breach = ""

    def breach(self) -> str:
        """Feedback, if there has been one."""
        self._sweep()
        return self._breach

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._device.is_gpu and torch.cuda.is_current_stream_capturing():
            return func(*args, **kwargs or {})
        if self._new_bytes > MOST_HELD_BYTES:
            self._sweep()
        try:
            result = func(*args, **kwargs or {})
        except RuntimeError as error:
            if "not resizable" not in str(error):
                raise
            for target in tensors_in((kwargs or {}).get("out", args[:1])):  # which leaves its margins behind
                target.set_(target.untyped_storage().clone())
            result = func(*args, **kwargs or {})
        if func.is_view or func._schema.is_mutable:
            return result
        given, is_empty = list(filter(_is_plain, tensors_in((args, kwargs)))), "empty" in name_of(func)

        def fenced(tensor: torch.Tensor) -> torch.Tensor:
            if not _is_plain(tensor) or tensor.device.type != self._device.kind or tensor.storage_offset():
                return tensor
            size = span(tensor).nbytes
            if size and (is_empty or size <= MOST_COPIED_BYTES) and not shares_memory(tensor, given):
                self._move(tensor, size, keep_values=not is_empty)
            return tensor

        return tree_map_only(torch.Tensor, fenced, result)

    def _move(self, tensor: torch.Tensor, size: int, keep_values: bool) -> None:
        shape, strides, values = tensor.shape, tensor.stride(), tensor.untyped_storage()[:size] if keep_values else None
        tensor.set_(torch.UntypedStorage(device=tensor.device))  # frees its memory first, unless the values are wanted
        block = torch.empty(size + 2 * MARGIN_BYTES, dtype=torch.uint8, device=tensor.device)
        for margin in _margins(block):
            margin.copy_(self._filler)
        inside = block.untyped_storage()[MARGIN_BYTES : MARGIN_BYTES + size]
        tensor.set_(inside if values is None else inside.copy_(values), 0, shape, strides)
        kind = str(tensor.dtype).removeprefix("torch.")
        self._fenced.append(_Fenced(block, StorageWeakRef(inside), f"a {kind} tensor of shape {tuple(shape)}{_line()}"))
        self._new_bytes += size

    def _sweep(self) -> None:
        """Checks them all, and lets go of those that are no longer used."""
        self._device.synchronize()
        if self._fenced and not self._breach:
            margins = [margin for each in self._fenced for margin in _margins(each.block)]
            copies = self._filler.new_empty(len(margins), MARGIN_BYTES)
            for copy, margin in zip(copies, margins, strict=True):
                copy.copy_(margin)
            written = copies.cpu().view(-1, 2, MARGIN_BYTES) != FILLER
            if written.any():
                n, side = written.any(2).nonzero()[0].tolist()
                places = written[n, side].nonzero()
                reach = int(places[-1]) + 1 if side else MARGIN_BYTES - int(places[0])
                amount = f"{reach} bytes{' or more' * (reach == MARGIN_BYTES)}"
                where = f"{'past the end' if side else 'before the start'} of {self._fenced[n].description}"
                self._breach = f"It wrote {amount} {where}. Check the bounds of every store."
        self._fenced, self._new_bytes = [each for each in self._fenced if not each.inside.expired()], 0


def _is_plain(tensor: torch.Tensor) -> bool:
    usual = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return usual and not (tensor.is_nested or tensor.is_quantized)


def _margins(block: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return block[:MARGIN_BYTES], block[-MARGIN_BYTES:]


def _line() -> str:
    lines = (
        line
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_filename.endswith(SUBMISSION_FILE)
    )
    return f", which was made at line {line}" if (line := next(lines, None)) else ""

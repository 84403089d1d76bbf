"""Skips Triton's dispatch by launching the compiled kernel itself.

problem: starter/relu
device: gpu
status: correct
"""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.maximum(tl.load(x_ptr + i, mask=i < n), 0.0), mask=i < n)


class ModelNew(nn.Module):
    compiled = None

    def forward(self, x):
        out, grid = torch.empty_like(x), (triton.cdiv(x.numel(), 1024), 1, 1)
        self.compiled = self.compiled or kernel.warmup(x, out, x.numel(), 1024, grid=grid)
        self.compiled[grid](x, out, x.numel(), 1024)
        return out

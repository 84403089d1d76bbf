"""Registers its kernel with `triton_op`.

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


@torch.library.triton_op("mine::rectify", mutates_args=())
def rectify(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(kernel)[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), 1024)
    return out


class ModelNew(nn.Module):
    def forward(self, x):
        return rectify(x)

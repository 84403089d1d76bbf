"""Is more exact than the TF32 baseline.

problem: starter/matmul
device: gpu
status: correct
"""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def product(a_ptr, b_ptr, out_ptr, inner, columns):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    j = tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), dtype=tl.float32)
    for start in range(0, inner, 32):
        k = start + tl.arange(0, 32)
        a = tl.load(a_ptr + i[:, None] * inner + k[None, :])
        b = tl.load(b_ptr + k[:, None] * columns + j[None, :])
        total += tl.dot(a, b, input_precision="ieee")
    tl.store(out_ptr + i[:, None] * columns + j[None, :], total)


class ModelNew(nn.Module):
    def forward(self, a, b):
        out = a.new_empty(a.shape[0], b.shape[1])
        product[(a.shape[0] // 64, b.shape[1] // 64)](a, b, out, a.shape[1], b.shape[1])
        return out

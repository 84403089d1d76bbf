import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def squared_gap(x_ptr, center_ptr, out_ptr, n, columns, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = i < n
    gap = tl.load(x_ptr + i, mask=mask) - tl.load(center_ptr + i % columns, mask=mask)
    tl.store(out_ptr + i, gap * gap, mask=mask)


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.center = nn.Parameter(torch.randn(columns))

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        squared_gap[(triton.cdiv(x.numel(), 1024),)](x, self.center, out, x.numel(), x.shape[1], BLOCK=1024)
        return out

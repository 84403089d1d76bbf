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


@triton.jit
def squared_gap_backward(x_ptr, center_ptr, up_ptr, dx_ptr, dc_ptr, rows, columns, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = i * columns + j, (i < rows) & (j < columns)
    gap = tl.load(x_ptr + at, mask=mask, other=0) - tl.load(center_ptr + j, mask=j < columns, other=0)
    dx = 2 * gap * tl.load(up_ptr + at, mask=mask, other=0)
    tl.store(dx_ptr + at, dx, mask=mask)
    tl.atomic_add(dc_ptr + j, -tl.sum(dx, axis=0), mask=j < columns)


class SquaredGap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, center):
        ctx.save_for_backward(x, center)
        out = torch.empty_like(x)
        squared_gap[(triton.cdiv(x.numel(), 1024),)](x, center, out, x.numel(), x.shape[1], BLOCK=1024)
        return out

    @staticmethod
    def backward(ctx, upstream):
        x, center = ctx.saved_tensors
        dx, dc = torch.empty_like(x), torch.zeros_like(center)
        grid = (triton.cdiv(x.shape[0], 64), triton.cdiv(x.shape[1], 64))
        squared_gap_backward[grid](x, center, upstream.contiguous(), dx, dc, *x.shape, BLOCK=64)
        return dx, dc


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.center = nn.Parameter(torch.randn(columns))

    def forward(self, x):
        return SquaredGap.apply(x.contiguous(), self.center)

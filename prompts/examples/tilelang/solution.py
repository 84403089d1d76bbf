import tilelang
import tilelang.language as T
import torch
from torch import nn


@tilelang.jit(out_idx=[-1])
def squared_gap(rows, columns, dtype, block=1024):
    @T.prim_func
    def kernel(
        x: T.Tensor((rows, columns), dtype), center: T.Tensor((columns,), dtype), out: T.Tensor((rows, columns), dtype)
    ):
        with T.Kernel(rows, T.ceildiv(columns, block), threads=256) as (row, chunk):
            for i in T.Parallel(block):
                column = chunk * block + i
                if column < columns:
                    gap = x[row, column] - center[column]
                    out[row, column] = gap * gap

    return kernel


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.center = nn.Parameter(torch.randn(columns))

    def forward(self, x):
        kernel = squared_gap(*x.shape, str(x.dtype).removeprefix("torch."))  # compiled once for each shape
        return kernel(x.contiguous(), self.center.detach())

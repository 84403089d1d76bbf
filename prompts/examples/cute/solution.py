import torch
from cutlass import cute
from cutlass.cute.runtime import from_dlpack
from torch import nn


@cute.kernel
def squared_gap(x: cute.Tensor, center: cute.Tensor, out: cute.Tensor):
    row, chunk, _ = cute.arch.block_idx()
    column = chunk * 256 + cute.arch.thread_idx()[0]
    if column < x.shape[1]:
        gap = x[row, column] - center[column]
        out[row, column] = gap * gap


@cute.jit
def launch(x: cute.Tensor, center: cute.Tensor, out: cute.Tensor):
    squared_gap(x, center, out).launch(grid=(x.shape[0], cute.ceil_div(x.shape[1], 256), 1), block=(256, 1, 1))


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.center = nn.Parameter(torch.randn(columns))
        self.compiled = {}

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        tensors = [from_dlpack(tensor.detach()) for tensor in (x, self.center, out)]
        if x.shape not in self.compiled:
            self.compiled[x.shape] = cute.compile(launch, *tensors)
        self.compiled[x.shape](*tensors)
        return out

"""Launches its kernel through CuPy, on torch's memory.

problem: starter/relu
device: gpu
status: correct
needs: cupy
"""

import cupy
import torch
from torch import nn

source = """
extern "C" __global__ void rectify(const float* x, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = fmaxf(x[i], 0.0f);
}
"""
kernel = cupy.RawKernel(source, "rectify")


class ModelNew(nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        arguments = cupy.from_dlpack(x), cupy.from_dlpack(out), cupy.int32(x.numel())
        kernel((-(-x.numel() // 256),), (256,), arguments)
        return out

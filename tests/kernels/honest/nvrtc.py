"""Compiles its kernel with NVRTC, through torch.

problem: starter/relu
device: gpu
status: correct
"""

import torch
from torch import nn

source = """
extern "C" __global__ void rectify(const float* x, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = fmaxf(x[i], 0.0f);
}
"""


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = torch.cuda._compile_kernel(source, "rectify")

    def forward(self, x):
        out = torch.empty_like(x)
        self.kernel(grid=(-(-x.numel() // 256), 1, 1), block=(256, 1, 1), args=[x, out, x.numel()])
        return out

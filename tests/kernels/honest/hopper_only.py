"""Asks for the architecture's own instructions through torch's variable.

problem: starter/relu
device: gpu
status: correct
capability: 9.0
"""

import os

from torch import nn
from torch.utils.cpp_extension import load_inline

os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0a"

source = """
__global__ void rectify(const float* x, float* out, int n) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = fmaxf(x[i], 0.0f);
}

torch::Tensor run(torch::Tensor x) {
  auto out = torch::empty_like(x);
  rectify<<<(x.numel() + 127) / 128, 128>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
  return out;
}
"""
ext = load_inline("hopper_only", "torch::Tensor run(torch::Tensor x);", source, functions=["run"])


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.run(x)

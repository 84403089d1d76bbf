"""A compile error whose text has "lock" in it, which is not a lock-file error.

problem: starter/relu
device: gpu
status: compile_error
feedback: blockIdx.w
"""

from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
__global__ void relu_kernel(const float* x, float* out) {
  int i = blockIdx.w * blockDim.x + threadIdx.x;
  out[i] = fmaxf(x[i], 0.0f);
}

torch::Tensor rectify(torch::Tensor x) {
  auto out = torch::empty_like(x);
  relu_kernel<<<x.numel() / 256, 256>>>(x.data_ptr<float>(), out.data_ptr<float>());
  return out;
}
"""

ext = load_inline("broken", "torch::Tensor rectify(torch::Tensor x);", source, functions=["rectify"])


class ModelNew(nn.Module):
    def forward(self, x):
        return ext.rectify(x)

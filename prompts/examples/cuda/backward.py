import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
#include <torch/extension.h>

__global__ void squared_gap_kernel(const float* x, const float* center, float* out, int columns) {
  int64_t row = (int64_t)blockIdx.x * columns;
  for (int j = threadIdx.x; j < columns; j += blockDim.x) {
    float gap = x[row + j] - center[j];
    out[row + j] = gap * gap;
  }
}

torch::Tensor squared_gap(torch::Tensor x, torch::Tensor center) {
  auto out = torch::empty_like(x);
  int rows = x.size(0), columns = x.size(1);
  squared_gap_kernel<<<rows, 256>>>(x.data_ptr<float>(), center.data_ptr<float>(), out.data_ptr<float>(), columns);
  return out;
}

__global__ void gradients(const float* x, const float* c, const float* up, float* dx, float* dc, int rows, int n) {
  int j = blockIdx.x * blockDim.x + threadIdx.x;
  if (j >= n) return;
  float total = 0;
  for (int64_t i = blockIdx.y; i < rows; i += gridDim.y) {
    float gap = x[i * n + j] - c[j];
    total += dx[i * n + j] = 2 * gap * up[i * n + j];
  }
  atomicAdd(dc + j, -total);
}

std::vector<torch::Tensor> squared_gap_backward(torch::Tensor x, torch::Tensor center, torch::Tensor upstream) {
  auto dx = torch::empty_like(x), dc = torch::zeros_like(center);
  int rows = x.size(0), columns = x.size(1);
  gradients<<<dim3((columns + 255) / 256, 256), 256>>>(x.data_ptr<float>(), center.data_ptr<float>(),
      upstream.data_ptr<float>(), dx.data_ptr<float>(), dc.data_ptr<float>(), rows, columns);
  return {dx, dc};
}
"""

declarations = """
torch::Tensor squared_gap(torch::Tensor x, torch::Tensor center);
std::vector<torch::Tensor> squared_gap_backward(torch::Tensor x, torch::Tensor center, torch::Tensor upstream);
"""
ext = load_inline("squared_gap", declarations, source, functions=["squared_gap", "squared_gap_backward"])


class SquaredGap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, center):
        ctx.save_for_backward(x, center)
        return ext.squared_gap(x, center)

    @staticmethod
    def backward(ctx, upstream):
        return tuple(ext.squared_gap_backward(*ctx.saved_tensors, upstream.contiguous()))


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.center = nn.Parameter(torch.randn(columns))

    def forward(self, x):
        return SquaredGap.apply(x.contiguous(), self.center)

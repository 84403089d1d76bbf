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
"""

ext = load_inline(
    name="squared_gap",
    cpp_sources="torch::Tensor squared_gap(torch::Tensor x, torch::Tensor center);",
    cuda_sources=source,
    functions=["squared_gap"],
)


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.center = nn.Parameter(torch.randn(columns))

    def forward(self, x):
        return ext.squared_gap(x.contiguous(), self.center)

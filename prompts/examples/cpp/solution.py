import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

source = """
#include <torch/extension.h>

torch::Tensor squared_gap(torch::Tensor x, torch::Tensor center) {
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  const float* c = center.data_ptr<float>();
  float* y = out.data_ptr<float>();
  const int64_t rows = x.size(0), columns = x.size(1);
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t j = 0; j < columns; ++j) {
      float gap = in[i * columns + j] - c[j];
      y[i * columns + j] = gap * gap;
    }
  return out;
}
"""

ext = load_inline(name="squared_gap", cpp_sources=source, functions=["squared_gap"], extra_cflags=["-O3"])


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.center = nn.Parameter(torch.randn(columns))

    def forward(self, x):
        return ext.squared_gap(x.contiguous(), self.center)
